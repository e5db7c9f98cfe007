"""A job's models as a leader and its follower describe them: their weights, and the modules that are boundaries."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import inspect
from collections.abc import Sequence
from typing import Any

from trainprobe.collect.module_tree import ModuleTree, joined
from trainprobe.store.run.schema import Role

_PARTS_OF_A_BLOCK = 12  # attention has fewer; a longer row of plain modules is a row of layers


@dataclasses.dataclass(slots=True)
class Weight:
    name: str
    tensor: Any
    owner: str  # the class of the module that holds it
    is_parameter: bool


@dataclasses.dataclass
class Model:
    key: str  # the same in both jobs, whatever they call the model
    root: Any
    is_called: bool = False
    paths: dict[int, str] = dataclasses.field(default_factory=dict)  # by a module's id
    weights: list[Weight] = dataclasses.field(default_factory=list)  # a tied one under each of its names


class Models:
    """For the whole job."""

    def __init__(self, tree: ModuleTree) -> None:
        self._tree = tree
        self._models: dict[int, Model] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def __iter__(self) -> Any:
        return iter(self._models.values())

    def of(self, root: Any) -> Model:
        if id(root) not in self._models:
            kind = "trained" if any(weight.requires_grad for weight in self._tree.parameters(root)) else "frozen"
            self._counts[kind] += 1
            self._models[id(root)] = Model(f"{kind}{self._counts[kind]}", root)
        return self._models[id(root)]

    def describe(self, model: Model) -> None:
        """At each step, since the job may have replaced modules and weights."""
        modules = self._tree.walk(model.root)
        model.paths = {key: path for key, (_, path) in modules.items()}
        model.weights = [
            Weight(joined(path, name), tensor, type(module).__name__, role is Role.PARAMETER)
            for module, path in modules.values()
            for role, name, tensor in self._tree.own_weights(module)
        ]

    def boundaries(self, model: Model, globs: Sequence[str]) -> list[str]:
        """By default, all modules but the parts of the innermost blocks, such as attention, and lone activations."""
        modules = {path: module for module, path in self._tree.walk(model.root).values()}  # without wrappers
        if globs:
            return [path for path in modules if path and any(fnmatch.fnmatchcase(path, glob) for glob in globs)]
        parts: set[int] = set()
        for path, module in modules.items():
            children = [child for _, child in self._tree.children(module)]
            is_list = type(module).__name__.endswith(("List", "Dict"))
            if path and not is_list and len(children) <= _PARTS_OF_A_BLOCK and all(map(self._is_plain, children)):
                parts.update(map(id, children))
        return [
            path
            for path, module in modules.items()
            if path and id(module) not in parts and (self._tree.children(module) or any(self._tree.own_weights(module)))
        ]

    def _is_plain(self, module: Any) -> bool:
        """No module inside it has parameters."""
        return not any(self._tree.parameters(child) for _, child in self._tree.children(module))


def is_trained(tensor: Any) -> bool:
    return bool(getattr(tensor, "requires_grad", False))  # in MindSpore, only a parameter has that


def code_of(module: Any, method: str) -> str:
    """The function that a module runs. A library may have set another on the class, or on the module itself."""
    function = inspect.unwrap(getattr(module, method))
    function = getattr(function, "__func__", function)
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__name__)}"
