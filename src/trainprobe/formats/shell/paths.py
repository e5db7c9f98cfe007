"""Following both arms of a condition that is not known, and joining them again."""

from __future__ import annotations

import enum
from collections.abc import Callable

from trainprobe.formats.shell.unknowns import Unknowns
from trainprobe.formats.shell.variables import Variables


class Leaving(enum.IntEnum):
    """In the order in which the script goes on after them."""

    CONTINUE = enum.auto()
    BREAK = enum.auto()
    RETURN = enum.auto()
    EXIT = enum.auto()


class Jump(Exception):
    def __init__(self, kind: Leaving, succeeded: bool | None = True) -> None:
        self.kind, self.succeeded = kind, succeeded


class Paths:
    def __init__(self, variables: Variables, unknowns: Unknowns, place: Callable[[], str]) -> None:
        self.variables = variables
        self.forks = 0  # how many unknown conditions enclose this point
        self.waiting: list[tuple[Leaving, Variables]] = []  # paths that have jumped ahead
        self._unknowns, self._place = unknowns, place

    @property
    def is_certain(self) -> bool:
        return not (self.forks or self.waiting)

    def fork(self, *arms: Callable[[], object]) -> None:
        start, place = self.variables, self._place()
        ends: list[Variables] = []
        jumped: list[tuple[Leaving, Variables]] = []
        self.forks += 1
        for arm in arms:
            self.variables = start.copy()
            try:
                arm()
                ends.append(self.variables)
            except Jump as jump:
                jumped.append((jump.kind, self.variables))
        self.forks -= 1
        if ends:
            self.waiting += [path for path in jumped if path[0] is not Leaving.EXIT]
            self._join(ends, place)
            return
        (kind, self.variables), *others = sorted(jumped, key=lambda path: path[0])
        self.waiting += [path for path in others if path[0] is not Leaving.EXIT]
        raise Jump(kind, None)

    def until(self, kind: Leaving, body: Callable[[], bool | None]) -> bool | None:
        """Run `body`, at whose end the paths that leave by `kind` arrive. Returns whether it succeeded."""
        earlier, place = len(self.waiting), self._place()
        onward, succeeded = None, None
        try:
            succeeded = body()
        except Jump as jump:
            succeeded, onward = jump.succeeded, jump if jump.kind is not kind else None
        arriving = [variables for by, variables in self.waiting[earlier:] if by is kind]
        self.waiting[earlier:] = [path for path in self.waiting[earlier:] if path[0] is not kind]
        if onward is not None and not arriving:
            raise onward
        if onward is not None and onward.kind is not Leaving.EXIT:
            self.waiting.append((onward.kind, self.variables))
        self._join(arriving if onward is not None else [self.variables, *arriving], place)
        return None if arriving else succeeded

    def _join(self, ends: list[Variables], place: str) -> None:
        self.variables = ends[0]
        for other in ends[1:]:
            self.variables.merge(other, self._unknowns, f"it depends on a condition near {place}")
