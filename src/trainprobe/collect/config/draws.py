"""Counting random calls by source line, and following the generators of Python and NumPy."""

from __future__ import annotations

import functools
import random
import sys
import sysconfig
import threading
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from trainprobe.collect.callsite import CallSites, Site
from trainprobe.collect.patches import Patches
from trainprobe.common.redaction import Redactor
from trainprobe.store.config import Draw, Generator

_NOT_DRAWS = {"getstate", "get_state", "get_bit_generator", "set_bit_generator"}
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MAX_SITES, _MAX_SEEDS = 2000, 8

Generators = dict[str, Generator]


def host_generators() -> Generators:
    state: Any = np.random.get_state(legacy=False)["state"]
    numbers = b"".join(part.tobytes() if isinstance(part, np.ndarray) else b"%d" % part for part in state.values())
    return {
        "python": Generator(f"{zlib.crc32(np.array(random.getstate()[1], np.uint32).tobytes()):08x}"),
        "numpy": Generator(f"{zlib.crc32(numbers):08x}"),
    }


class Watched:
    """Stands in for a function. It hashes and compares as the function, so compilers' tables still find it."""

    def __init__(self, function: Callable[..., Any], op: str, log: DrawLog) -> None:
        functools.update_wrapper(self, function)
        self._function, self._op, self._log = function, op, log

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        log = self._log
        if not log.is_listening():
            return self._function(*args, **kwargs)
        log.note(self._op, (*args, *kwargs.values()))
        log.is_in_call = True  # one seeding function calls the others
        try:
            return self._function(*args, **kwargs)
        finally:
            log.is_in_call = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_function"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self._function == (other._function if isinstance(other, Watched) else other))

    def __hash__(self) -> int:
        return hash(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._function]),)  # the function alone, for a process that is not watched


class DrawLog:
    def __init__(
        self, sites: CallSites, generators: Callable[[], Generators], is_compiling: Callable[[], bool]
    ) -> None:
        self.is_open = True
        self.is_in_call = False
        self._thread = threading.get_ident()
        self._sites, self._generators, self._is_compiling = sites, generators, is_compiling
        self._untouched = generators()
        self._draws: dict[tuple[str, Site], Draw] = {}
        self._on_import: set[Site] = set()
        self._drawn_on_import: set[str] = set()
        self._used: set[str] = set()
        self._patches = Patches()
        self._places: list[tuple[Any, str]] = []
        self._watched: dict[int, Watched] = {}  # kept alive, since Numba holds its keys weakly

    def watch(self, owner: Any, prefix: str, names: list[str]) -> None:
        """Call it again after another library may have replaced these functions."""
        for name in names:
            function = getattr(owner, name, None)
            if callable(function) and id(function) not in self._watched:
                watched = Watched(function, f"{prefix}.{name}", self)
                self._watched[id(watched)] = watched
                self._patches.set(owner, name, watched)
                self._places.append((owner, name))

    def watch_host(self) -> None:
        for owner, prefix, public in (
            (random, "random", random.__all__),
            (np.random, "numpy.random", np.random.mtrand.__all__),
        ):
            self.watch(owner, prefix, [name for name in public if name[0].islower() and name not in _NOT_DRAWS])

    def generator_states(self) -> dict[str, str]:
        """A hash of each one's state."""
        return {name: generator.state for name, generator in self._generators().items()}

    def is_listening(self) -> bool:
        return (
            not self._is_compiling() and self.is_open and not self.is_in_call and threading.get_ident() == self._thread
        )

    def note(self, op: str, arguments: tuple[Any, ...] = ()) -> None:
        try:
            self._count(op, arguments)
        except Exception:  # this runs inside the job's own call
            self.is_open = False

    def _count(self, op: str, arguments: tuple[Any, ...]) -> None:
        site = self._sites.current()
        draw = self._draws.get((op, site))
        if draw is None:
            if site in self._on_import or (site[0].startswith(_LIBRARIES) and _is_imported_now(sys._getframe())):
                self._on_import.add(site)  # a library choosing a port or a temporary name
                self._drawn_on_import.add(_generator_of(op))
                return
            if len(self._draws) == _MAX_SITES:
                return
            draw = self._draws[op, site] = Draw(op, *site, "", count=0)
            self._used.add(_generator_of(op))
        draw.count += 1
        if "seed" in op and len(draw.seeds) < _MAX_SEEDS:
            seed = arguments[0] if arguments else None
            draw.seeds.append(str(seed) if isinstance(seed, int | np.integer | None) else f"<{type(seed).__name__}>")

    def take(self, redactor: Redactor) -> tuple[list[Draw], Generators]:
        """The calls since the last time, and the generators that matter.

        One that the job never touches was seeded by the system, differently in every process.
        """
        draws, self._draws = list(self._draws.values()), {}
        for draw in draws:
            draw.code = redactor.source_line(draw.file, draw.line)
        now = self._generators()
        self._used |= {name for name in now if now[name] != self._untouched.get(name)} - self._drawn_on_import
        return draws, {name: generator for name, generator in now.items() if name in self._used}

    def close(self) -> None:
        self.is_open = False
        self._patches.undo()
        # Two logs may close in the order in which they opened; the later has then put the earlier's back.
        places, self._places = self._places, []
        for owner, name in places:
            while isinstance(watched := getattr(owner, name), Watched) and not watched._log.is_open:
                setattr(owner, name, watched._function)


def _generator_of(op: str) -> str:
    return "python" if op.startswith("random.") else op.partition(".")[0]


def _is_imported_now(frame: FrameType | None) -> bool:
    """True in a library's own top-level code, but not where a user's module calls the library."""
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return (
        frame is not None
        and frame.f_code.co_filename.startswith(_LIBRARIES)
        and frame.f_globals.get("__name__") != "__main__"
    )
