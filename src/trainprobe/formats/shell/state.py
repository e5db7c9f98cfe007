"""What a script has done so far, on each path through it. Words, conditions and commands read and change it."""

from __future__ import annotations

import abc
import enum
import os
from collections.abc import Callable, Mapping

from tree_sitter import Node

from trainprobe.common.redaction import Redactor
from trainprobe.formats.settings.text import locate
from trainprobe.formats.shell.launches import Launch
from trainprobe.formats.shell.values import MARKS, POSITIONAL, TooLarge, Unknowns, Value, Variables, array_of

MAX_COMMANDS = 50_000
Truth = bool | None  # None where only running the script would tell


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
    """Follows both arms of a condition that is not known, and joins them again."""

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


class Shell(abc.ABC):
    """A word or a command can hold further code. The interpreter supplies the methods that run it."""

    def __init__(self, environment: Mapping[str, str], redactor: Redactor) -> None:
        self.unknowns = Unknowns()
        self.launches: list[Launch] = []
        self.other_programs: list[Launch] = []  # unfamiliar ones that are given options
        self.notes: dict[str, tuple[str, str, int]] = {}  # what was not followed: why, file and line
        self.texts: dict[str, str] = {}  # the scripts that were read
        self.documents: dict[str, str] = {}  # files that the script writes from a here-document
        self.read_names: set[str] = set()
        self.changed: set[str] = set()  # files that it writes or edits in another way
        self.wrappers: list[str] = []  # the words, such as `srun -N 2`, that started the running script
        self.functions: dict[str, Node] = {}
        self.output: list[str] | None = None  # inside $(…)
        self.file, self.line = "", 0
        self.exports_all = False
        inherited = {name: MARKS.sub("", value) for name, value in environment.items() if name != "IFS"}
        variables = Variables({**inherited, "PWD": os.getcwd()}, set(inherited))
        self.paths = Paths(variables, self.unknowns, lambda: f"{os.path.basename(self.file)}:{self.line}")
        self._redactor, self._spent = redactor, 0

    @abc.abstractmethod
    def run(self, node: Node) -> Truth: ...

    @abc.abstractmethod
    def source(self, path: str) -> Truth: ...

    @abc.abstractmethod
    def evaluate(self, text: str) -> Truth: ...

    @abc.abstractmethod
    def output_of(self, commands: str, spelled: str) -> str: ...

    @property
    def variables(self) -> Variables:
        return self.paths.variables

    def spend(self, commands: int) -> None:
        self._spent += commands
        if self._spent > MAX_COMMANDS:
            raise TooLarge(f"it takes over {MAX_COMMANDS:,} commands")

    def note(self, what: str, reason: str) -> None:
        self.notes.setdefault(self.unknowns.render(what), (reason, self.file, self.line))

    def assign(self, name: str, value: Value) -> None:
        self.variables.set(name, value)
        if self.exports_all:
            self.variables.exported.add(name)
        if isinstance(value, str):
            self._redactor.learn(name, value)

    def write(self, path: str, text: str, *, appends: bool) -> None:
        if appends and path not in self.documents:
            self.changed.add(path)
        else:
            self.documents[path] = (self.documents[path] if appends else "") + text

    def locate(self, path: str) -> str | None:
        """From the working folder, or else from the script's folder or one above it."""
        return locate(path, [self.variables.scalar("PWD") or ".", os.path.dirname(self.file)])

    def run_script(self, path: str, arguments: list[str]) -> Truth:
        self.variables.values |= {"0": path, POSITIONAL: array_of(arguments)}
        return self.paths.until(Leaving.EXIT, lambda: self.source(path))

    def subshell(self, body: Callable[[], Truth]) -> Truth:
        variables, functions, waiting = self.variables.copy(), dict(self.functions), list(self.paths.waiting)
        try:
            return body()
        except Jump as jump:
            return jump.succeeded
        finally:
            self.paths.variables, self.functions, self.paths.waiting = variables, functions, waiting

    def print(self, text: str | None, program: str) -> None:
        if self.output is not None:
            is_known = text is not None and self.paths.is_certain
            self.output.append(text or "" if is_known else self.unknowns.mark(program, f"it needs {program} to run"))
