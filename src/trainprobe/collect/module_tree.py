"""The tree of a model's modules, in either framework."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainprobe.store.run.schema import Role

SEARCHES_PER_STEP = 4  # of all Python objects, for the model that holds a module
Weight = tuple[Role, str, Any]


def instances_of(cls: type) -> list[Any]:
    """All in the process. No object is asked for its class, since a proxy would run code to answer."""
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(cls.__subclasscheck__, map(type, objects))))


class AllModules:
    """Listing them reads every Python object, so a profiler has that done before its first step."""

    def __init__(self, find: Callable[[], list[Any]]) -> None:
        self._find = find
        self._listed: list[weakref.ref[Any]] = []

    def list_ahead(self) -> None:
        self._listed = list(map(weakref.ref, self._find()))

    def around(self, member: object) -> list[Any]:
        """The list that was made ahead, if `member` existed by then."""
        listed = [module for own in self._listed if (module := own()) is not None]
        return listed if id(member) in map(id, listed) else self._find()


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}".strip(".")


@dataclasses.dataclass(frozen=True)
class ModuleTree:
    children: Callable[[Any], list[tuple[str, Any]]]  # the name is empty where a wrapper would add one
    own_weights: Callable[[Any], Iterable[Weight]]

    def walk(self, root: Any) -> dict[int, tuple[Any, str]]:
        """Each module and its path, by its id, in the order of `named_modules()`."""
        found: dict[int, tuple[Any, str]] = {}
        stack = [(root, "")]
        while stack:
            module, path = stack.pop()
            if id(module) not in found:
                found[id(module)] = module, path
                stack += [(child, joined(path, name)) for name, child in reversed(self.children(module))]
        return found

    def named_weights(self, model: Any) -> Iterator[Weight]:
        """A tied weight comes once, under its first name."""
        seen: set[int] = set()
        for module, path in self.walk(model).values():
            for role, name, tensor in self.own_weights(module):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield role, joined(path, name), tensor

    def parameters(self, model: Any) -> list[Any]:
        return [weight for role, _, weight in self.named_weights(model) if role is Role.PARAMETER]

    def outermost(self, modules: list[Any]) -> list[Any]:
        inner = {id(child) for module in modules for _, child in self.children(module)}
        return [module for module in modules if id(module) not in inner]

    def largest_holder(self, member: Any, roots: Iterable[Any]) -> Any:
        """Of a module or a weight. A script may call only the parts of its model. None if no root holds it."""
        holders = [
            (len(tree), root)
            for tree, root in ((self.walk(root), root) for root in roots)
            if id(member) in tree or any(tensor is member for *_, tensor in self.named_weights(root))
        ]
        return max(holders, key=lambda holder: holder[0], default=(0, None))[1]

    def by_path(self, roots: Iterable[tuple[int, Any, str]]) -> dict[str, Any]:
        """For models with their numbers and prefixes. Of a wrapper and its model, it gives the model.

        The parts of one model may share a path, such as the empty one. A later one's then ends with its number.
        """
        found: dict[str, Any] = {}
        for number, root, prefix in roots:
            for path, module in {joined(prefix, path): module for module, path in self.walk(root).values()}.items():
                found[path if found.get(path, module) is module else f"{path}#{number}"] = module
        return found
