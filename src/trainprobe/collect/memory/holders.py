"""The shortest way from a variable to each tensor. No method of the job's objects is called."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from trainprobe.collect.callsite import CallSites

MAX_OBJECTS = 5_000_000
_HIDDEN_NAMES = ("_modules", "_buffers", "_parameters", "_cells")
_NOT_ENTERED = (types.ModuleType, types.FrameType, types.CodeType)
_LRU_CACHE: Any = type(functools.cache(len))


def _variables(frame: types.FrameType) -> dict[str, Any]:
    found = frame.f_locals
    variables = dict(found)
    # Before Python 3.13 the frame keeps this copy, which would keep its tensors alive. The job may hold it too.
    if type(found) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(found) == 3:
        found.clear()
    return variables


def _attributes(holder: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        found |= object.__getattribute__(holder, "__dict__")
        if type(hooks := getattr(type(holder), "_backward_hooks", None)) is types.GetSetDescriptorType:
            found["_backward_hooks"] = hooks.__get__(holder)
    return found


def _name_in(names: dict[Any, Any], child: Any) -> str | None:
    key = next((key for key, value in list(dict.items(names)) if value is child), None)
    return key if type(key) is str and f"_{key}".isidentifier() and len(key) <= 60 else None


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """A search makes enough objects to start a collection, which would free the cycles that it looks for."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Search:
    def __init__(self, is_tensor: Callable[[type], bool], sites: CallSites) -> None:
        self._is_tensor, self._sites = is_tensor, sites
        self._parents: dict[int, tuple[Any, Any]] = {}  # an object, and its holder; or for a root, its name and place

    def tensors(self, thread: int, is_enough: Callable[[], bool]) -> Iterator[Any]:
        """Those that the job's running functions can reach come first, then the modules', then the unreachable."""
        modules = [module for module in list(sys.modules.values()) if issubclass(type(module), types.ModuleType)]
        spaces = [_attributes(module) for module in modules]
        closed = {id(object.__getattribute__(module, "__dict__")) for module in modules}
        scopes, homes = [], []
        for _, frame in sorted(sys._current_frames().items(), key=lambda item: item[0] != thread):
            current: types.FrameType | None = frame
            while current is not None:
                if self._sites.shown_name(current.f_code.co_filename):
                    homes.append(current.f_globals)
                    if current.f_code.co_name != "<module>":
                        place = f"{current.f_code.co_name}() in {os.path.basename(current.f_code.co_filename)}"
                        scopes.append((f"a variable of {place}", _variables(current)))
                current = current.f_back
        del frame
        for named in (
            [*self._globals(homes[::-1]), *scopes[::-1]],
            self._globals([space for space in spaces if not str(space.get("__name__")).startswith("trainprobe")]),
        ):
            yield from self._spread(named, closed)
            if is_enough():
                return
        # One that no Python object refers to is held by C++, as a graph's saved inputs are, and by no cycle.
        unreached = [found for found in gc.get_objects() if id(found) not in self._parents]
        for found in gc.get_referents(*unreached):
            if self._is_tensor(type(found)) and id(found) not in self._parents:
                yield found

    @staticmethod
    def _globals(spaces: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
        names = [os.path.basename(str(space.get("__file__"))) for space in spaces]
        return [
            (f"a global of {space.get('__name__') if name in ('None', '__init__.py') else name}", dict(space))
            for name, space in zip(names, spaces, strict=True)
        ]

    def _spread(self, scopes: list[tuple[str, dict[str, Any]]], closed: set[int]) -> Iterator[Any]:
        parents = self._parents
        queue: collections.deque[Any] = collections.deque()
        for place, variables in scopes:
            for name, value in variables.items():
                if id(value) not in parents and id(value) not in closed:
                    parents[id(value)] = value, _Root(name, place)
                    queue.append(value)
        while queue and len(parents) < MAX_OBJECTS:
            holder = queue.popleft()
            children = gc.get_referents(holder)
            if self._is_tensor(type(holder)):
                yield holder
                children += _attributes(holder).values()  # older tensors hide them from the collector
            if not issubclass(type(holder), _NOT_ENTERED):
                for child in children:
                    is_leaf = not gc.is_tracked(child) and type(child) not in (dict, tuple)
                    if not is_leaf and id(child) not in parents and id(child) not in closed:
                        parents[id(child)] = child, holder
                        queue.append(child)

    def describe(self, tensor: Any) -> tuple[str, str]:
        """The path to a tensor, and where it starts. Both are empty if there is none."""
        if id(tensor) not in self._parents:
            return "", ""
        chain = [tensor]
        while type(root := self._parents[id(chain[-1])][1]) is not _Root:
            chain.append(root)
        chain.reverse()
        path, is_namespace = str(root.name), False
        for holder, child in itertools.pairwise(chain):
            piece, is_namespace = _link(holder, child, is_namespace)
            path += piece
        # The limit must be that of what grows: a short queue may hold a list that does.
        bounded = next((at for at in reversed(range(len(chain))) if _limit(chain[at]) is not None), 0)
        limit = _limit(max(chain[bounded:], key=_length))
        return path + ("" if limit is None else f" (at most {limit} items)"), root.place


def _length(holder: Any) -> int:
    if type(holder) is _LRU_CACHE:
        return int(_LRU_CACHE.cache_info(holder).currsize)
    if type(holder) is dict and all(type(key) is str for key in holder):  # attributes, or the fields of one item
        return 0
    kind: Any = next((kind for kind in (dict, list, set, collections.deque) if issubclass(type(holder), kind)), None)
    return kind.__len__(holder) if kind else 0


def _limit(holder: Any) -> int | None:
    if type(holder) is _LRU_CACHE:
        return _LRU_CACHE.cache_info(holder).maxsize  # type: ignore[no-any-return]
    return holder.maxlen if type(holder) is collections.deque else None


class _Root:
    def __init__(self, name: str, place: str) -> None:
        self.name, self.place = name, place


def _link(holder: Any, child: Any, is_namespace: bool) -> tuple[str, bool]:
    """How code would spell this link, and whether the child's keys are spelled as attributes."""
    kind = type(holder)
    if issubclass(kind, dict):
        name = _name_in(holder, child)
        if name in _HIDDEN_NAMES:
            return "", True
        return (f".{name}" if is_namespace else f"[{name!r}]") if name else "[...]", False
    if issubclass(kind, list | tuple | set | frozenset | collections.deque):
        return "" if type(child) is types.CellType else "[...]", False
    if kind is types.FunctionType and child is holder.__closure__:
        return f".<closure of {holder.__name__}>", False
    if kind is types.CellType:
        return "", False
    attributes = _attributes(holder)
    if name := _name_in(attributes, child):
        return ("", True) if name in _HIDDEN_NAMES else (f".{name}", False)
    if type(child) is dict and child.keys() == attributes.keys():
        return "", True
    return f".<{kind.__name__}>", False
