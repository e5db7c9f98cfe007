"""The paths of modules, parameters and buffers."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator

import torch
from torch.nn import Module

from trainprobe.store.schema import Role

_WRAPPED_ATTRIBUTES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "Float16Module"}
_SEARCHES_PER_STEP = 4


def _children(module: Module) -> list[tuple[str, Module]]:
    # Through vars(), because the search meets modules whose __init__ has not finished.
    return [(name, child) for name, child in vars(module).get("_modules", {}).items() if child is not None]


def _is_hidden(module: Module, child: str) -> bool:
    is_wrapper = child == "module" and any(cls.__name__ in _WRAPPERS for cls in type(module).__mro__)
    return is_wrapper or child in _WRAPPED_ATTRIBUTES


def _walk(root: Module) -> dict[int, tuple[Module, str]]:
    """As named_modules(), without the names that wrappers add."""
    found: dict[int, tuple[Module, str]] = {}
    stack = [(root, "")]
    while stack:
        module, path = stack.pop()
        if id(module) in found:
            continue
        found[id(module)] = module, path
        for name, child in reversed(_children(module)):
            stack.append((child, path if _is_hidden(module, name) else f"{path}.{name}".lstrip(".")))
    return found


def _weights(module: Module) -> list[tuple[Role, str, torch.Tensor]]:
    groups = (Role.PARAMETER, "_parameters"), (Role.BUFFER, "_buffers")
    return [
        (role, name, tensor)
        for role, group in groups
        for name, tensor in vars(module).get(group, {}).items()
        if tensor is not None
    ]


def uncompiled(module: Module) -> Module:
    return module._orig_mod if "_orig_mod" in vars(module).get("_modules", ()) else module


def unwrapped(module: Module) -> Module:
    """The model inside DDP, FSDP, compile and checkpoint wrappers."""
    inner = [child for name, child in _children(module) if _is_hidden(module, name)]
    return unwrapped(inner[0]) if inner else module


def named_weights(model: Module) -> Iterator[tuple[Role, str, torch.Tensor]]:
    """A tied weight comes once, under its first name."""
    seen: set[int] = set()
    for module, path in _walk(model).values():
        for role, name, tensor in _weights(module):
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield role, f"{path}.{name}".lstrip("."), tensor


def has_weights(module: Module) -> bool:
    """False for a loss or a data transform, whose calls are no forward pass."""
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def owner_of(weight: str) -> str:
    return weight.rpartition(".")[0]


class Names:
    def __init__(self) -> None:
        self._roots: list[weakref.ref[Module]] = []
        self._paths: dict[int, str] = {}
        self._weights: dict[int, tuple[Role, str]] = {}
        self._nameless: set[int] = set()
        self._searches = 0

    def refresh(self) -> None:
        """At each step, since the job may have replaced modules and parameters."""
        self._paths, self._weights, self._searches, self._nameless = {}, {}, 0, set()
        self._learn()

    def _learn(self) -> None:
        """What was known stays: FSDP swaps a module's shards for whole weights, and back."""
        seen: set[int] = set()
        taken: set[str] = set()
        for number, reference in enumerate(self._roots, 1):
            if (root := reference()) is None:
                continue
            for key, (_, path) in _walk(root).items():
                self._paths.setdefault(key, path)
            for role, name, tensor in named_weights(root):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    name += f"#{number}" if name in taken else ""  # a second model with the same names
                    taken.add(name)
                    self._weights[id(tensor)] = role, name

    def models(self) -> list[Module]:
        return [root for reference in self._roots if (root := reference()) is not None]

    def master_copies(self) -> dict[int, torch.Tensor]:
        """Megatron's optimizers step float32 copies. By each copy's id, the parameter that it stands for."""
        weights = (tensor for root in self.models() for _, _, tensor in named_weights(root))
        return {id(copy): weight for weight in weights if (copy := vars(weight).get("main_param")) is not None}

    def modules_by_path(self) -> dict[str, Module]:
        """Of a wrapper and its model, the model. A second model's duplicate paths end as its weights' names do."""
        found: dict[str, Module] = {}
        for number, reference in enumerate(self._roots, 1):
            if (root := reference()) is not None:
                for path, module in {path: module for module, path in _walk(root).values()}.items():
                    found[path if found.get(path, module) is module else f"{path}#{number}"] = module
        return found

    def parameters_by_model(self) -> list[dict[str, torch.Tensor]]:
        weights = ([w for role, _, w in named_weights(root) if role is Role.PARAMETER] for root in self.models())
        return [{self._weights[id(w)][1]: w for w in own if id(w) in self._weights} for own in weights]

    def stands_for(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        self._weights[id(copy)] = self._weights[id(original)]

    def path(self, module: Module, *, search: bool) -> str | None:
        if search and id(module) not in self._paths:
            self._find_root(module)
        return self._paths.get(id(module))

    def weight(self, tensor: torch.Tensor) -> tuple[Role, str] | None:
        if isinstance(tensor, torch.nn.Parameter) and not (id(tensor) in self._weights or id(tensor) in self._nameless):
            self._learn()
            if id(tensor) not in self._weights:
                self._nameless.add(id(tensor))
                self._find_root(tensor)
        if id(tensor) not in self._weights and tensor.is_leaf and isinstance(tensor, torch.nn.Parameter):
            return Role.PARAMETER, ""
        return self._weights.get(id(tensor))

    def _find_root(self, member: Module | torch.Tensor) -> None:
        """The largest module that holds `member`. A script may call only the parts of its model."""
        searches = self._searches + 1
        candidates = [member] if isinstance(member, Module) else []
        if searches <= _SEARCHES_PER_STEP:
            modules = [found for found in gc.get_objects() if issubclass(type(found), Module)]
            inner = {id(child) for module in modules for _, child in _children(module)}
            candidates += [module for module in modules if id(module) not in inner]
        trees = [(_walk(root), root) for root in candidates]
        holders = [
            (len(tree), root)
            for tree, root in trees
            if id(member) in tree
            or any(tensor is member for module, _ in tree.values() for _, _, tensor in _weights(module))
        ]
        if holders:
            root = max(holders, key=lambda holder: holder[0])[1]
            self._roots = [reference for reference in self._roots if reference() is not None]
            if not any(reference() is root for reference in self._roots):
                self._roots.append(weakref.ref(root))
            self._learn()
        self._searches = searches
