"""The paths of cells, and of the parameters and tensors that they hold."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterator

from mindspore import Parameter, Tensor, nn
from mindspore.experimental import optim

from trainprobe.collect.backends.mindspore.internals import BUFFERS, CHILDREN, PARAMETERS
from trainprobe.collect.module_tree import SEARCHES_PER_STEP, AllModules, ModuleTree
from trainprobe.store.run.schema import Role

OPTIMIZERS = (nn.Optimizer, optim.Optimizer)
_WRAPPER_HOMES = ("mindspore.nn.wrap.", "mindspore.train.", "mindspore.boost.", "mindspore.common.recompute")


def children(cell: nn.Cell) -> list[tuple[str, nn.Cell]]:
    # Through vars(), because the search meets cells whose __init__ has not finished.
    return [(name, child) for name, child in vars(cell).get(CHILDREN, {}).items() if child is not None]


@functools.lru_cache(maxsize=4096)
def _is_wrapper_class(cls: type) -> bool:
    return any(base.__module__.startswith(_WRAPPER_HOMES) for base in cls.__mro__)


def is_wrapper(cell: nn.Cell) -> bool:
    """A cell that adds a loss, a cast or an optimizer to a model. It is no part of any path."""
    return _is_wrapper_class(cell.__class__) or any(isinstance(child, OPTIMIZERS) for _, child in children(cell))


def models_in(cell: nn.Cell) -> list[nn.Cell]:
    if isinstance(cell, OPTIMIZERS):
        return []
    if is_wrapper(cell):
        return [model for _, child in children(cell) for model in models_in(child)]
    return [cell] if has_weights(cell) else []


def _named_children(cell: nn.Cell) -> list[tuple[str, nn.Cell]]:
    hides = _is_wrapper_class(cell.__class__)
    return [("" if hides else name, child) for name, child in children(cell) if not isinstance(child, OPTIMIZERS)]


def own_weights(cell: nn.Cell) -> Iterator[tuple[Role, str, Tensor]]:
    """By attribute: a parameter's own name is the script's to choose, and need not say which cell holds it."""
    attributes = vars(cell)
    if _is_wrapper_class(cell.__class__):
        return
    for name, parameter in attributes.get(PARAMETERS, {}).items():
        if parameter is not None:
            is_statistic = name.startswith(("moving_", "running_"))
            yield Role.BUFFER if is_statistic else Role.PARAMETER, name.replace(".", "_"), parameter
    # A mask or a table is commonly a plain attribute. Those of MindSpore's own cells are only their constants.
    plain = {} if type(cell).__module__.startswith("mindspore.") else attributes
    for name, tensor in (*attributes.get(BUFFERS, {}).items(), *plain.items()):
        if issubclass(type(tensor), Tensor) and not issubclass(type(tensor), Parameter) and name != "init_tensor":
            yield Role.BUFFER, name, tensor


TREE = ModuleTree(_named_children, own_weights)
walk, named_weights = TREE.walk, TREE.named_weights


def has_weights(cell: nn.Cell) -> bool:
    """False for a loss or a data transform, whose calls are no forward pass."""
    return next(cell.get_parameters(), None) is not None


def _all_cells() -> list[nn.Cell]:
    kinds = subclasses(nn.Cell)
    return [c for c in gc.get_objects() if type(c) in kinds and not (isinstance(c, OPTIMIZERS) or is_wrapper(c))]


class Names:
    def __init__(self) -> None:
        self.all_modules = AllModules(_all_cells)
        self._roots: list[weakref.ref[nn.Cell]] = []
        self._paths: dict[int, str] = {}
        self._weights: dict[int, tuple[Role, str, weakref.ref[Tensor]]] = {}
        self._searches = 0
        # A parameter of no cell, such as an accumulator, is looked for only once.
        self._searched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def refresh(self) -> None:
        """At each step, since the job may have replaced cells and parameters."""
        self._paths, self._weights, self._searches = {}, {}, 0
        taken: set[str] = set()
        for number, reference in enumerate(self._roots, 1):
            if (root := reference()) is None:
                continue
            for key, (_, path) in walk(root).items():
                self._paths.setdefault(key, path)
            for role, name, tensor in named_weights(root):
                if id(tensor) not in self._weights:
                    name += f"#{number}" if name in taken else ""  # a second model with the same names
                    taken.add(name)
                    self._weights[id(tensor)] = role, name, weakref.ref(tensor)

    def models(self) -> list[nn.Cell]:
        return [root for reference in self._roots if (root := reference()) is not None]

    def cells_by_path(self) -> dict[str, nn.Cell]:
        roots = ((number, reference(), "") for number, reference in enumerate(self._roots, 1))
        return TREE.by_path(root for root in roots if root[1] is not None)

    def parameters_by_model(self) -> list[dict[str, Tensor]]:
        weights = map(TREE.parameters, self.models())
        return [{self._weights[id(w)][1]: w for w in own if id(w) in self._weights} for own in weights]

    def path(self, cell: nn.Cell, *, search: bool) -> str | None:
        if search and id(cell) not in self._paths:
            self._find_root(cell)
        return self._paths.get(id(cell))

    def weight(self, tensor: Tensor) -> tuple[Role, str] | None:
        is_parameter = isinstance(tensor, Parameter)
        if is_parameter and id(tensor) not in self._weights and self._searched.get(id(tensor)) is not tensor:
            self._searched[id(tensor)] = tensor
            self._find_root(tensor)
        known = self._weights.get(id(tensor))
        if known is not None and known[2]() is tensor:  # a cell may have replaced a tensor that it caches
            return known[:2]
        return (Role.PARAMETER, "") if is_parameter else None

    def _find_root(self, member: nn.Cell | Tensor) -> None:
        searches = self._searches + 1
        candidates = [member] if isinstance(member, nn.Cell) and not isinstance(member, OPTIMIZERS) else []
        if searches <= SEARCHES_PER_STEP:
            candidates += TREE.outermost(self.all_modules.around(member))
        if (root := TREE.largest_holder(member, candidates)) is not None:
            self._roots = [reference for reference in self._roots if reference() is not None]
            if not any(reference() is root for reference in self._roots):
                self._roots.append(weakref.ref(root))
            self.refresh()
        self._searches = searches


def subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(subclasses, kind.__subclasses__()))
