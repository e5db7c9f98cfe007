"""One simple command: an assignment, a builtin, a function, a launch, or something that is passed over."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.schedulers import variables_in
from trainprobe.formats.shell import utilities, words
from trainprobe.formats.shell.conditions import Condition
from trainprobe.formats.shell.expansion import Expander, Vanishing
from trainprobe.formats.shell.launches import Launch, has_settings, quoted_launch, start_of_launch
from trainprobe.formats.shell.state import Jump, Leaving, Shell, Truth
from trainprobe.formats.shell.values import MARKS, POSITIONAL, Value, Variables, array_of, elements_of

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[(.*?)\])?(\+?)=(.*)", re.DOTALL | re.ASCII)
_DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
# The job depends on these, so they are taken to succeed.
_QUIET = {":", "true", "mkdir", "touch", "chmod", "cp", "mv", "rm", "ln", "sleep", "wait", "trap", "ulimit", "shopt"}
_SHELLS = ("bash", "sh", "zsh")
_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch", ".sub")
_EDITORS = ("sed", "yq", "perl")


class Commands:
    def __init__(self, shell: Shell, expander: Expander) -> None:
        self._shell, self._expander = shell, expander
        self._unknowns = shell.unknowns
        self._locals: list[dict[str, Value | None]] = []  # what each running function has hidden
        self._builtins: dict[str, Callable[[str, list[str]], Truth]] = {
            **dict.fromkeys(("[", "test"), self._test),
            **dict.fromkeys(("source", "."), self._source),
            **dict.fromkeys(("cd", "pushd", "popd"), self._change_folder),
            **dict.fromkeys(("exit", "return", "break", "continue"), self._leave),
            **dict.fromkeys(("read", "mapfile", "readarray", "getopts"), self._read),
            **dict.fromkeys(("set", "shift"), self._set_arguments),
            "unset": self._unset,
            "let": self._let,
        }

    def run(self, command: words.Command) -> Truth:
        shell, raw = self._shell, command.words
        count = next((n for n, word in enumerate(raw) if not _ASSIGNMENT.fullmatch(word)), len(raw))
        if count < len(raw) and raw[count] in _DECLARATIONS:
            return self._declare(raw[count], raw[count + 1 :])
        fields = self._expander.fields(raw[count:])
        while fields and (isinstance(fields[0], Vanishing) or fields[0] in ("time", "exec", "nohup", "builtin")):
            del fields[0]
        if not fields:
            assigned = [self._assign(word) for word in raw[:count]]
            is_computed = any(re.search(r"\$\((?!\()|`", word) for word in raw[:count])
            return None if is_computed and any(MARKS.search(str(shell.variables.scalar(n))) for n in assigned) else True
        if command.output is not None:
            shell.changed.add(self._expander.text(command.output))
        if fields[0] in ("cp", "mv", "tee") or (fields[0] in _EDITORS and any(re.match("-p?i", w) for w in fields)):
            shell.changed.add(fields[-1])
        values, exported, output = dict(shell.variables.values), set(shell.variables.exported), shell.output
        names = [self._assign(word) for word in raw[:count]]
        shell.variables.exported.update(names)
        shell.output = None if command.output is not None else output
        try:
            return self._dispatch(fields)
        finally:
            shell.output = output
            for name in names:
                shell.variables.set(name, values.get(name))
            shell.variables.exported -= set(names) - exported

    def _dispatch(self, fields: list[str]) -> Truth:
        shell, name = self._shell, fields[0]
        arguments = [word for word in fields[1:] if not isinstance(word, Vanishing)]
        if name in shell.functions:
            return self._call(name, arguments)
        if name in self._builtins:
            return self._builtins[name](name, arguments)
        if name in _QUIET or name == "false":
            shell.print("" if name in (":", "true", "false") else None, name)
            return name != "false"
        if name == "eval":
            return shell.evaluate(" ".join(fields[1:]))
        if name == "echo":
            flags = arguments[0] if arguments and re.fullmatch("-[neE]+", arguments[0]) else ""
            text = " ".join(fields[2 if flags else 1 :]) + ("" if "n" in flags else "\n")
            shell.print(None if "e" in flags and "\\" in text else text, name)
            return True
        if name == "printf" and arguments[:1] == ["-v"] and len(arguments) > 1:
            shell.assign(arguments[1], self._utility(name, arguments[2:]) or self._unknowns.derived(f"${arguments[1]}"))
            return True
        printed = self._utility(name, arguments)
        shell.print(printed, name)
        return True if printed is not None else self._program(fields)

    def _utility(self, name: str, arguments: list[str]) -> str | None:
        folder = self._shell.variables.scalar("PWD") or "."
        needed = [*arguments, folder] if name in ("pwd", "realpath", "readlink") else arguments
        return None if MARKS.search("".join(needed)) else utilities.output_of(name, arguments, folder)

    def _program(self, fields: list[str]) -> Truth:
        shell, start = self._shell, start_of_launch(fields)
        if shell.output is not None:
            return None
        environment, wrapper = shell.variables.environment(), fields[: start or 0]

        def launch(words: list[str]) -> Launch:
            folder = shell.variables.scalar("PWD") or "."
            return Launch(
                words, environment, shell.file, shell.line, shell.paths.is_certain, folder, shell.wrappers + wrapper
            )

        def child(body: Callable[[], Truth]) -> Truth:
            outer, shell.wrappers = shell.wrappers, shell.wrappers + wrapper
            try:
                return self._child(environment, body)
            finally:
                shell.wrappers = outer

        if (quoted := quoted_launch(fields)) is not None and (start is None or start >= quoted):
            wrapper = fields[:quoted]
            return child(lambda: shell.evaluate(fields[quoted].removeprefix("--wrap=")))
        if fields[0].startswith("--"):
            reason = "the command before it has ended, so bash does not pass it; check the backslashes"
            shell.note(f"the line that begins with {fields[0]}", reason)
        elif fields[1:2] == ["-c"] and "python" in fields[0] and re.search(r"[(,]\s*\w+=[\d.]", fields[-1]):
            shell.note(f"the Python code at line {shell.line}", "it passes numbers, and is not read")
        elif start is None and has_settings(fields):
            shell.other_programs.append(launch(fields))
        if start is None or fields[0].startswith("--"):
            return None
        environment |= variables_in(wrapper)
        program, *rest = fields = fields[start:]
        if os.path.basename(program) in _SHELLS:
            flags = rest[: next((n for n, word in enumerate(rest) if not word.startswith("-")), len(rest))]
            if not rest[len(flags) :]:
                return None
            program, *rest = rest[len(flags) :]
            if any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in flags):
                return child(lambda: shell.evaluate(program))
        elif not program.endswith(_SCRIPTS):
            shell.launches.append(launch(fields))
            return None
        if (path := self._script(program)) is not None:
            arguments = [word for word in rest if not isinstance(word, Vanishing)]
            child(lambda: shell.run_script(path, arguments))
        elif rest:  # a launcher of this kind takes the whole training command as one argument
            split = [part for word in rest for part in (word.split() if ".py " in word else [word])]
            shell.launches.append(launch([program, *split]))
        return None

    def _child(self, environment: dict[str, str], body: Callable[[], Truth]) -> Truth:
        shell = self._shell

        def run() -> Truth:
            values: dict[str, Value] = {**environment, "PWD": shell.variables.scalar("PWD") or "."}
            shell.paths.variables, shell.functions = Variables(values, set(environment)), {}
            return body()

        return shell.subshell(run)

    def _script(self, name: str) -> str | None:
        shell, known = self._shell, self._unknowns.known(name)
        path = shell.locate(known) if known else None
        if name in shell.documents or name in shell.changed:
            shell.note(f"script {name}", "the script writes it as it runs, so what it sets is left out")
            return None
        if path is not None and os.path.isfile(path):
            return path
        shell.note(f"script {name}", "it was not found, so what it sets is left out")
        return None

    def _source(self, _: str, arguments: list[str]) -> Truth:
        shell = self._shell
        if not arguments or (path := self._script(arguments[0])) is None:
            return None
        try:
            return (
                self._with_arguments(arguments[1:], lambda: shell.source(path)) if arguments[1:] else shell.source(path)
            )
        except TrainprobeError as error:
            shell.note(f"script {arguments[0]}", str(error))
            return None

    def _with_arguments(self, arguments: list[str], body: Callable[[], Truth]) -> Truth:
        outer = self._shell.variables.values.get(POSITIONAL)
        self._shell.variables.set(POSITIONAL, array_of(arguments))
        try:
            return body()
        finally:
            self._shell.variables.set(POSITIONAL, outer)

    def _call(self, name: str, arguments: list[str]) -> Truth:
        shell, body = self._shell, self._shell.functions[name]
        self._locals.append({})
        try:
            return self._with_arguments(arguments, lambda: shell.paths.until(Leaving.RETURN, lambda: shell.run(body)))
        finally:
            for hidden, value in self._locals.pop().items():
                shell.variables.set(hidden, value)

    def _assign(self, word: str, *, is_expanded: bool = False) -> str:
        match = _ASSIGNMENT.fullmatch(word)
        assert match is not None
        shell, (name, subscript, appends, right) = self._shell, match.groups()
        if right.startswith("(") and right.endswith(")") and not is_expanded:
            shell.assign(name, self._array(name, right[1:-1], self._as_array(name) if appends else {}))
            return name
        value = right if is_expanded else self._expander.text(right)
        key = "0" if subscript is None else self._expander.key(name, subscript)
        array = self._as_array(name)
        before = array.get(key or "", "") if appends else ""
        if name in shell.variables.integers:
            value, before = self._expander.arithmetic(f"{before or 0}+({value or 0})"), ""
        if key is None:
            shell.assign(name, dict.fromkeys(array or ["0"], self._unknowns.derived(f"${name}")))
        elif subscript is None and not isinstance(shell.variables.values.get(name), dict):
            shell.assign(name, before + value)
        else:
            shell.assign(name, self._in_order(name, array | {key: before + value}))
        return name

    def _as_array(self, name: str) -> dict[str, str]:
        value = self._shell.variables.values.get(name)
        return dict(value) if isinstance(value, dict) else array_of(elements_of(value))

    def _in_order(self, name: str, array: dict[str, str]) -> dict[str, str]:
        is_indexed = name not in self._shell.variables.associative and all(key.isdecimal() for key in array)
        return dict(sorted(array.items(), key=lambda item: int(item[0]))) if is_indexed else array

    def _array(self, name: str, inside: str, array: dict[str, str]) -> dict[str, str]:
        expander = self._expander
        following = max((int(key) + 1 for key in array if key.isdecimal()), default=0)
        for word in (word for line in words.split_commands(inside) for word in line.words):
            if keyed := re.fullmatch(r"\[(.*?)\]=(.*)", word, re.DOTALL):
                key = expander.key(name, keyed[1]) or "?"
                array[key], following = expander.text(keyed[2]), int(key) + 1 if key.isdecimal() else following
            else:
                added = array_of(expander.fields([word]), following)
                array, following = array | added, following + len(added)
        return self._in_order(name, array)

    def _declare(self, builtin: str, raw: list[str]) -> Truth:
        shell, flags = self._shell, "".join(word for word in raw if word.startswith("-"))
        for word in () if "f" in flags or "p" in flags else (word for word in raw if not word.startswith("-")):
            is_written_out = bool(_ASSIGNMENT.fullmatch(word))
            for item in [word] if is_written_out else self._expander.fields([word]):
                if not (named := re.match(r"[A-Za-z_]\w*", item)):
                    if self._unknowns.known(item) is None:
                        shell.note(f"{builtin} {word}", "the variables that it sets are not known")
                    continue
                name, variables = named[0], shell.variables
                if self._locals and builtin in ("local", "declare", "typeset") and "g" not in flags:
                    self._locals[-1].setdefault(name, variables.values.get(name))
                    variables.set(name, variables.values.get(name) if "=" in item else None)
                variables.associative |= {name} if "A" in flags else set()
                variables.integers |= {name} if "i" in flags else set()
                if builtin == "export" and "n" in flags:
                    variables.exported.discard(name)
                elif builtin == "export" or "x" in flags:
                    variables.exported.add(name)
                if builtin != "export" and set(flags) & set("nlu"):
                    shell.assign(name, self._unknowns.derived(f"${name}"))
                elif _ASSIGNMENT.fullmatch(item):
                    self._assign(item, is_expanded=not is_written_out)
        return True

    def _test(self, name: str, arguments: list[str]) -> Truth:
        if name == "[" and arguments[-1:] != ["]"]:
            return False
        if any(self._unknowns.known(word) is None for word in arguments):
            return None
        return Condition(self._expander, arguments[:-1] if name == "[" else arguments, double=False).evaluate()

    def _change_folder(self, name: str, arguments: list[str]) -> Truth:
        shell, targets = self._shell, [word for word in arguments if word not in ("-P", "-L", "--")]
        here = shell.variables.scalar("PWD") or "."
        if name == "popd" or targets == ["-"] or not targets or MARKS.search(targets[0]):
            shell.assign("PWD", self._unknowns.derived("$PWD", *targets))
        else:
            folder = os.path.normpath(os.path.join(here, targets[0]))
            shell.assign("PWD", os.path.realpath(folder) if "-P" in arguments and not MARKS.search(here) else folder)
        shell.print("" if name == "cd" else None, name)
        return True

    def _leave(self, name: str, arguments: list[str]) -> Truth:
        shell, kind = self._shell, Leaving[name.upper()]
        code = self._unknowns.known(arguments[0]) if arguments else None
        if (
            kind is Leaving.EXIT
            and code != "0"
            and shell.paths.is_certain
            and not shell.launches
            and shell.output is None
        ):
            shell.note(f"exit at line {shell.line}", "run here with no arguments, the script stops before its launch")
            return True
        if kind <= Leaving.BREAK and code not in (None, "1"):
            shell.note(f"{name} {code}", "leaving several loops at once is not followed")
        raise Jump(kind, None if code is None else code == "0")

    def _read(self, name: str, arguments: list[str]) -> Truth:
        shell = self._shell
        if name == "getopts" and not shell.variables.values.get(POSITIONAL):
            shell.assign("OPTIND", "1")
            return False
        for target in [*filter(str.isidentifier, arguments), "OPTARG" if name == "getopts" else "REPLY"]:
            shell.assign(target, self._unknowns.mark(f"${target}", f"it is set by {name}"))
        return None

    def _set_arguments(self, name: str, arguments: list[str]) -> Truth:
        variables = self._shell.variables
        given = elements_of(variables.values.get(POSITIONAL))
        if name == "shift":
            count = int(arguments[0]) if arguments and re.fullmatch(r"\d{1,9}", arguments[0]) else 1
            variables.set(POSITIONAL, array_of(given[count:] if count <= len(given) else given))
            return count <= len(given)
        if "--" in arguments or (arguments and arguments[0][:1] not in "-+"):
            variables.set(POSITIONAL, array_of(arguments[arguments.index("--") + 1 if "--" in arguments else 0 :]))
        elif "allexport" in arguments or any(re.fullmatch(r"[-+][a-z]*a[a-z]*", word) for word in arguments):
            self._shell.exports_all = arguments[0].startswith("-")
        return True

    def _unset(self, _: str, arguments: list[str]) -> Truth:
        variables = self._shell.variables
        for word in arguments:
            name, _, subscript = word.rstrip("]").partition("[")
            key = self._expander.key(name, subscript) if subscript else None
            variables.set(name, {k: v for k, v in self._as_array(name).items() if k != key} if subscript else None)
            variables.exported.discard(word)
        return True

    def _let(self, _: str, arguments: list[str]) -> Truth:
        return self._expander.holds(",".join(arguments))
