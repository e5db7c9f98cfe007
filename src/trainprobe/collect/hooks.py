"""A framework's entry points. Each is patched once, for as long as it has a subscriber."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from trainprobe.collect.patches import Patches

C = TypeVar("C")
Function = Callable[..., Any]
Run = Callable[[], Any]  # makes the job's call, and returns its result
Place = tuple[Any, str, str]  # an owner, its attribute, and the name that the calls get


@dataclasses.dataclass(slots=True)
class Call:
    function: Function
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Handler = Callable[[Call, Run], Any]


def chain(handlers: Iterable[Callable[[C, Run], Any]], call: C, run: Run) -> Run:
    """`run` inside the handlers, of which the first is the innermost."""
    for handler in handlers:
        run = functools.partial(handler, call, run)
    return run


def find(path: str) -> Any:
    """What a dotted path names, or None. It imports nothing."""
    if path in sys.modules or "." not in path:
        return sys.modules.get(path)
    owner, _, name = path.rpartition(".")
    return None if (found := find(owner)) is None else getattr(found, name, None)


def overrides(base: type | None, names: Iterable[str]) -> list[Place]:
    """Where a class and all its subclasses define these methods. One from a mixin counts as the subclass's own."""
    classes: list[type] = [] if base is None else [base]
    found: list[Place] = []
    for cls in classes:  # grows as we go
        children: list[type] = cls.__subclasses__()
        classes += [child for child in children if child not in classes]
        for name in names:
            home = next((parent for parent in cls.__mro__ if name in vars(parent)), None)
            if home is not None and (home is cls or not issubclass(home, classes[0])):
                found.append((cls, name, name))
    return found


@dataclasses.dataclass
class _Patch:
    original: Any
    wrapper: Any = None
    is_replaced: bool = False  # by a later wrapper of the same place


class Hook:
    """An entry point, or several of one kind.

    Args:
        places: Dotted paths, or functions that list places. Those that this release lacks are passed over.
        skip: Tells when a call must go straight through, as while a compiler reads it.
        stand_in: For a place that holds no plain function. Gets its value and the function that wraps a function.
        nests: False if a call that another one makes, as through `super()`, is only a part of that one.
        parts: If it does not nest, the calls that the handlers get in place of one. The first is the outermost.
    """

    def __init__(
        self,
        *places: str | Callable[[], Iterable[Place]],
        skip: Callable[[], bool] = bool,
        stand_in: Callable[[Any, Callable[[Function], Function]], Any] = lambda original, wrap: wrap(original),
        nests: bool = True,
        parts: Callable[[Call], list[Call]] = lambda call: [call],
    ) -> None:
        self.handlers: tuple[Handler, ...] = ()
        self._added: list[Handler] = []
        self._places, self._skip, self._stand_in = places, skip, stand_in
        self._nests, self._parts, self._thread = nests, parts, threading.local()
        self._patches = Patches()
        self._patched: set[tuple[int, str]] = set()
        # A script may have bound a wrapper, so the same one serves the next subscriber.
        self._known: dict[tuple[int, str], _Patch] = {}

    def places(self) -> list[Place]:
        found: list[Place] = []
        for place in self._places:
            if not isinstance(place, str):
                found += place()
                continue
            path, _, name = place.rpartition(".")
            if (owner := find(path)) is not None and getattr(owner, name, None) is not None:
                found.append((owner, name, name))
        return found

    def missing(self) -> list[str]:
        return [place for place in self._places if isinstance(place, str) and find(place) is None]

    def add(self, handler: Handler) -> None:
        """A handler that is added twice runs once."""
        self._added.append(handler)
        self.handlers = tuple(dict.fromkeys(self._added))
        self.refresh()

    def refresh(self) -> None:
        """Patch the places that have appeared since, such as a new subclass."""
        for owner, attribute, name in self.places() if self.handlers else ():
            if (key := (id(owner), attribute)) in self._patched:
                continue
            self._patched.add(key)
            original, patch = getattr(owner, attribute), self._known.get(key)
            if patch is not None and original is patch.wrapper:
                continue  # another library wrapped it meanwhile, and has since put it back
            if patch is None or patch.original is not original:
                if patch is not None:
                    patch.is_replaced = True
                patch = self._known[key] = _Patch(original)
                patch.wrapper = self._stand_in(original, functools.partial(self._wrap, patch, name))
            self._patches.set(owner, attribute, patch.wrapper)

    def remove(self, handler: Handler) -> None:
        self._added.remove(handler)
        self.handlers = tuple(dict.fromkeys(self._added))
        if not self.handlers:
            self._patched.clear()
            self._patches.undo()

    def _wrap(self, patch: _Patch, name: str, function: Function) -> Function:
        skip = self._skip

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if skip() or patch.is_replaced:
                return function(*args, **kwargs)
            call = Call(function, name, args, kwargs)
            run = functools.partial(function, *args, **kwargs)
            return chain(self.handlers, call, run)() if self._nests else self._run_outermost(call, run)

        return functools.wraps(function)(wrapper) if inspect.isfunction(function) else wrapper

    def _run_outermost(self, call: Call, run: Run) -> Any:
        if getattr(self._thread, "is_inside", False):
            return run()
        for part in reversed(self._parts(call)):
            run = chain(self.handlers, part, run)
        self._thread.is_inside = True
        try:
            return run()
        finally:
            self._thread.is_inside = False


class Subscriptions(contextlib.ExitStack):
    """`close` ends them all. A later subscriber's handler runs around an earlier one's."""

    def around(self, hook: Hook, handler: Handler) -> None:
        self.callback(hook.remove, handler)
        hook.add(handler)

    def before(self, hook: Hook, notice: Callable[[Call], object]) -> None:
        def handler(call: Call, run: Run) -> Any:
            notice(call)
            return run()

        self.around(hook, handler)

    def after(self, hook: Hook, notice: Callable[[Call, Any], object]) -> None:
        """`notice` gets the result too."""

        def handler(call: Call, run: Run) -> Any:
            notice(call, result := run())
            return result

        self.around(hook, handler)
