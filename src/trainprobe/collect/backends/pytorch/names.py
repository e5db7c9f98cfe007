"""The paths of modules, parameters and buffers."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.internals import (
    BUFFERS,
    CHILDREN,
    COMPILED_CHILD,
    PARAMETERS,
    WRAPPED_CHILDREN,
)
from trainprobe.collect.module_tree import SEARCHES_PER_STEP, AllModules, ModuleTree, instances_of, joined
from trainprobe.store.run.schema import Role

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "Float16Module"}
_SCALARS = frozenset({bool, int, float, str, type(None)})
OPTIMIZERS: weakref.WeakSet[Any] = weakref.WeakSet()  # the job's; they tell which of its models is trained


def _children(module: Module) -> list[tuple[str, Module]]:
    # Through vars(), because the search meets modules whose __init__ has not finished.
    return [(name, child) for name, child in vars(module).get(CHILDREN, {}).items() if child is not None]


def _is_hidden(module: Module, child: str) -> bool:
    is_wrapper = child == "module" and any(cls.__name__ in _WRAPPERS for cls in type(module).__mro__)
    return is_wrapper or child in WRAPPED_CHILDREN


def _named_children(module: Module) -> list[tuple[str, Module]]:
    return [("" if _is_hidden(module, name) else name, child) for name, child in _children(module)]


def _weights(module: Module) -> list[tuple[Role, str, torch.Tensor]]:
    groups = (Role.PARAMETER, PARAMETERS), (Role.BUFFER, BUFFERS)
    return [
        (role, name, tensor)
        for role, group in groups
        for name, tensor in vars(module).get(group, {}).items()
        if tensor is not None
    ]


TREE = ModuleTree(_named_children, _weights)
_walk, _parameters, named_weights = TREE.walk, TREE.parameters, TREE.named_weights


def uncompiled(module: Module) -> Module:
    return vars(module)[CHILDREN][COMPILED_CHILD] if COMPILED_CHILD in vars(module).get(CHILDREN, ()) else module


def unwrapped(module: Module) -> Module:
    """The model inside DDP, FSDP, compile and checkpoint wrappers."""
    inner = [child for name, child in _children(module) if _is_hidden(module, name)]
    return unwrapped(inner[0]) if inner else module


def inside_replicas(module: Module) -> Module:
    """Without the wrappers that only compile a model or average its gradients."""
    inner = uncompiled(module)
    if _is_hidden(module, "module") and type(module).__name__ != "Float16Module":
        inner = dict(_children(module)).get("module", module)
    return module if inner is module else inside_replicas(inner)


def has_weights(module: Module) -> bool:
    """False for a loss or a data transform, whose calls are no forward pass."""
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def is_trainable(root: Module) -> bool:
    return any(weight.requires_grad for weight in _parameters(root))


def _optimized() -> set[int]:
    groups = (group for optimizer in OPTIMIZERS for group in optimizer.param_groups)
    return {id(weight) for group in groups for weight in group["params"]}


def _steps_copies(models: list[Module]) -> bool:
    """An optimizer may step shards of some weights, and others as they are. A bare scalar is no such copy."""
    owned = {id(weight) for model in models for weight in _parameters(model)}
    groups = (group for optimizer in OPTIMIZERS for group in optimizer.param_groups)
    return any(id(weight) not in owned and weight.numel() > 1 for group in groups for weight in group["params"])


def _holds_any(root: Module, weights: set[int]) -> bool:
    return not weights.isdisjoint(map(id, _parameters(root)))


@dataclasses.dataclass
class _Root:
    """A module that no other holds."""

    reference: weakref.ref[Module]
    prefix: str  # of its modules' paths and its weights' names
    is_trained: bool


class _Weight(NamedTuple):
    role: Role
    name: str
    token: object


def _token(tensor: torch.Tensor) -> object:
    """Tells a tensor from a later one with its id. A weak reference would make torch.utils.swap_tensors fail.

    It is the tensor's own attribute dict, unless holding that would keep other objects alive.
    """
    attributes = vars(tensor)
    return attributes if _SCALARS.issuperset(map(type, attributes.values())) else type(tensor)


class Names:
    def __init__(self) -> None:
        self.all_modules = AllModules(lambda: instances_of(Module))
        self._roots: list[_Root] = []
        self._trained: set[int] = set()  # the modules of trained models
        self._paths: dict[int, str] = {}
        self._weights: dict[int, _Weight] = {}
        self._nameless: set[int] = set()
        self._searches = 0

    def refresh(self) -> None:
        """At each step, since the job may have replaced modules and parameters."""
        self._paths, self._weights, self._searches, self._nameless, self._trained = {}, {}, 0, set(), set()
        self._learn()

    def _learn(self) -> None:
        """What was known stays: FSDP swaps a module's shards for whole weights, and back."""
        seen: set[int] = set()
        taken: set[str] = set()
        for number, (root, known) in enumerate(self._alive(), 1):
            for key, (_, path) in _walk(root).items():
                self._paths.setdefault(key, joined(known.prefix, path))
                if known.is_trained:
                    self._trained.add(key)
            for role, name, tensor in named_weights(root):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    name = joined(known.prefix, name)
                    name += f"#{number}" if name in taken else ""  # each chunk of a pipeline has its own buffers
                    taken.add(name)
                    self._weights[id(tensor)] = _Weight(role, name, _token(tensor))

    def _alive(self) -> list[tuple[Module, _Root]]:
        """The trained ones first: what a teacher shares with them has their name."""
        alive = [(root, known) for known in self._roots if (root := known.reference()) is not None]
        return sorted(alive, key=lambda pair: bool(pair[1].prefix))

    def models(self) -> list[Module]:
        return [root for root, _ in self._alive()]

    def is_trained(self, module: Module) -> bool:
        self.path(module, search=True)
        return id(module) in self._trained

    def put_first(self, trained: list[Module]) -> tuple[dict[str, str], dict[str, str]] | None:
        """Where no optimizer told, a teacher that was called first has taken the trained model's names.

        Returns the new name for each old one, and by its class the new path of the model that had none.
        """
        alive = self._alive()
        own = [known for root, known in alive if not _walk(root).keys().isdisjoint(map(id, trained))]
        first = [(root, known) for root, known in alive if not known.prefix and _parameters(root)]
        if not own or not all(known.prefix for known in own) or len(first) != 1:
            return None
        before, (teacher, other) = self._all_names(), first[0]
        other.prefix, other.is_trained, own[0].prefix, own[0].is_trained = own[0].prefix, False, "", True
        self.refresh()
        after = self._all_names()
        return {name: after.get(key, name) for key, name in before.items()}, {type(teacher).__name__: other.prefix}

    def _all_names(self) -> dict[int, str]:
        return self._paths | {key: known.name for key, known in self._weights.items()}

    def master_copies(self) -> dict[int, torch.Tensor]:
        """Megatron's optimizers step float32 copies. By each copy's id, the parameter that it stands for."""
        weights = (tensor for root in self.models() for _, _, tensor in named_weights(root))
        return {id(copy): weight for weight in weights if (copy := vars(weight).get("main_param")) is not None}

    def modules_by_path(self) -> dict[str, Module]:
        return TREE.by_path((number, root, known.prefix) for number, (root, known) in enumerate(self._alive(), 1))

    def parameters_by_model(self) -> list[dict[str, torch.Tensor]]:
        return [{known.name: w for w in own if (known := self._known(w))} for own in map(_parameters, self.models())]

    def stands_for(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        role, name, _ = self._weights[id(original)]
        self._weights[id(copy)] = _Weight(role, name, _token(copy))

    def path(self, module: Module, *, search: bool) -> str | None:
        if search and id(module) not in self._paths:
            self._find_root(module)
        return self._paths.get(id(module))

    def weight(self, tensor: torch.Tensor) -> tuple[Role, str] | None:
        known = self._known(tensor)
        if known is None and isinstance(tensor, torch.nn.Parameter):
            if id(tensor) not in self._nameless:
                self._learn()
                if self._known(tensor) is None:
                    self._nameless.add(id(tensor))
                    self._find_root(tensor)
            if (known := self._known(tensor)) is None and tensor.is_leaf:
                return Role.PARAMETER, ""
        return None if known is None else (known.role, known.name)

    def _known(self, tensor: torch.Tensor) -> _Weight | None:
        known = self._weights.get(id(tensor))
        return known if known and (known.token is type(tensor) or known.token is vars(tensor)) else None

    def _find_root(self, member: Module | torch.Tensor) -> None:
        searches = self._searches + 1
        candidates = [member] if isinstance(member, Module) else []
        if searches <= SEARCHES_PER_STEP:
            candidates += TREE.outermost(self.all_modules.around(member))
        if (root := TREE.largest_holder(member, candidates)) is not None:
            if not any(known is root for known in self.models()):
                self._add_root(root, [other for other in candidates if other is not root])
            self._learn()
        self._searches = searches

    def _add_root(self, root: Module, others: list[Module]) -> None:
        """The trained model has no prefix, whichever is called first. Nor have its parts, if their names differ."""
        inside, alive = _walk(root), self._alive()
        self._roots = [known for earlier, known in alive if id(earlier) not in inside]  # it may have been built on one
        for key in inside if len(self._roots) < len(alive) else ():
            self._paths.pop(key, None)
        alive, optimized = self._alive(), _optimized()
        others = [*others, *(earlier for earlier, _ in alive)]
        if _holds_any(root, optimized) or not _parameters(root):
            is_trained = True
        elif any(_holds_any(other, optimized) for other in others) and not _steps_copies(others):
            is_trained = False
        else:  # there is no optimizer yet, or it steps copies of the weights
            rivals = others if optimized else [earlier for earlier, _ in alive]
            is_trained = is_trainable(root) or not any(map(is_trainable, rivals))
        first = [earlier for earlier, known in alive if not known.prefix]
        taken = {name: id(weight) for earlier in first for _, name, weight in named_weights(earlier)}
        own = [(name, id(weight)) for role, name, weight in named_weights(root) if role is Role.PARAMETER]
        follows_frozen = is_trainable(root) and any(_parameters(model) and not is_trainable(model) for model in first)
        clashes = follows_frozen or any(taken.get(name, key) != key for name, key in own)
        used = {known.prefix for _, known in alive} | {name.partition(".")[0] for name in taken}
        free = next(prefix for number in itertools.count(2) if (prefix := f"model{number}") not in used)
        self._roots.append(_Root(weakref.ref(root), "" if is_trained and not clashes else free, is_trained))
