"""What a script has done so far. Words, conditions and commands read and change it."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Mapping

from tree_sitter import Node

from trainprobe.common.redaction import Redactor
from trainprobe.formats.settings.text import locate
from trainprobe.formats.shell.launches import Launch
from trainprobe.formats.shell.paths import Jump, Leaving, Paths
from trainprobe.formats.shell.unknowns import MARKS, TooLarge, Unknowns
from trainprobe.formats.shell.variables import POSITIONAL, Value, Variables, array_of

MAX_COMMANDS = 50_000
Truth = bool | None  # None where only running the script would tell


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
