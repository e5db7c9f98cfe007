"""The settings of a launch script.

The containers of a Kubernetes job count too: variables go by their names, and a command is read as a script.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Iterator

from trainprobe.common.redaction import Redactor
from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.arguments import argument_settings, parse_command, plain_name
from trainprobe.formats.settings.documents import EXTENSIONS, document_settings
from trainprobe.formats.settings.following import Command
from trainprobe.formats.settings.schedulers import (
    MAX_TASKS,
    array_tasks,
    directive_settings,
    directive_variables,
    sizes_in,
    slurm_variables,
    variables_in,
)
from trainprobe.formats.settings.text import locate, read_text
from trainprobe.formats.shell.interpreter import Interpreter
from trainprobe.formats.shell.launches import DISTRIBUTED, Launch
from trainprobe.formats.shell.values import MARKS, TooLarge, elements_of
from trainprobe.store.config import UNRESOLVED, Setting, unread

_NUMBER = re.compile(r"(--?[\w.-]+=|[\w.]+=)?\d[\d.e-]*")
_TASK = "SLURM_ARRAY_TASK_ID"
Places = dict[str, list[tuple[str, int]]]

_CONTAINER = re.compile(r"(.*[cC]ontainers\.\d+\.)(?:command|args|env\.\d+\.name)")


@dataclasses.dataclass
class Script:
    settings: list[Setting]
    environment: dict[str, str]  # what the job would be started with
    passed_on: list[str]  # variables that the script sets, and that are no setting's value
    commands: list[Command]  # the main one first
    written: dict[str, bool]  # files that it writes, and whether their settings are among its own
    read: list[str]  # itself, and the scripts that it sources or starts


def read_script(path: str, redactor: Redactor, text: str = "", given: dict[str, str] | None = None) -> Script:
    """`text` is a script that the file holds, and `given` are variables that it starts with."""
    own = text or read_text(path)
    tasks = array_tasks(own)
    if not 0 < len(tasks) <= MAX_TASKS or _TASK not in own or _TASK in os.environ:
        return _read(path, own, redactor, given or {})
    first, *others = (_read(path, own, redactor, {}, {_TASK: task}) for task in tasks)
    # What differs between an array's tasks becomes a list, with a value for each.
    by_name = [{setting.name: setting for setting in script.settings} for script in (first, *others)]
    first.settings = []
    for name, setting in {name: setting for task in by_name for name, setting in task.items()}.items():
        values = [task[name].value if name in task else None for task in by_name]
        is_shared = values.count(values[0]) == len(values)
        first.settings.append(setting if is_shared else dataclasses.replace(setting, value=values))
    for name in dict.fromkeys(name for script in (first, *others) for name in script.environment):
        each = [script.environment.get(name, "") for script in (first, *others)]
        first.environment[name] = each[0] if len(set(each)) == 1 else " ".join(each)
    for other in others:
        first.commands += other.commands
        first.passed_on += [name for name in other.passed_on if name not in first.passed_on]
    return first


def _read(path: str, own: str, redactor: Redactor, given: dict[str, str], task: dict[str, str] | None = None) -> Script:
    of_slurm = slurm_variables(directive_settings(own, path)) | (task or {})
    shell = Interpreter(of_slurm | dict(os.environ) | directive_variables(own) | given, redactor)
    shell.texts[os.path.abspath(path)] = MARKS.sub("", own)
    try:
        shell.run_script(os.path.abspath(path), [])
    except (TooLarge, RecursionError) as error:
        reason = "it nests or calls too deeply" if isinstance(error, RecursionError) else error
        raise TrainprobeError(f"{path} cannot be worked out: {reason}; collect with ConfigChecker instead") from error
    shell.file = os.path.abspath(path)
    spelled = _where_spelled(shell)
    # An unfamiliar program that is given numbers may be the one that trains.
    others = [o for o in shell.other_programs if not shell.launches or any(map(_NUMBER.fullmatch, o.words))]
    launches = _main_first([(launch, _settings_of(launch, shell, spelled)) for launch in shell.launches + others])
    commands = [_command(*found, shell, number) for number, found in enumerate(launches, 1)]
    settings = [dataclasses.replace(s, name=command.prefix + s.name) for command in commands for s in command.settings]
    environment = launches[0][0].environment if launches else shell.variables.environment()
    rest = _written_documents(shell) + ([] if launches else _own_variables(shell))
    directives = {s.name: s for script, text in shell.texts.items() for s in directive_settings(text, script)}
    settings += rest + list(directives.values())
    settings += [unread(what, why, os.path.basename(file), line) for what, (why, file, line) in shell.notes.items()]
    known = {name: shell.unknowns.known(value) for name, value in environment.items() if name != "PWD"}
    variables = {name: UNRESOLVED if value is None else value for name, value in known.items()}
    variables = {name: value for name, value in variables.items() if name in os.environ or name not in of_slurm}
    for name, value in variables.items():
        redactor.learn(name, value)
    values = {str(setting.value) for setting in settings}
    is_a_setting = {name for name in shell.read_names if variables.get(name) in values}
    passed_on = [name for name in variables if variables[name] != os.environ.get(name) and name not in is_a_setting]
    rest += [Setting(name, variables[name]) for name in passed_on if variables[name] != UNRESOLVED]  # may name files
    commands.append(Command(rest, "", [os.getcwd(), os.path.dirname(shell.file)]))
    written = {name: name.lower().endswith(EXTENSIONS) for name in shell.documents}
    written |= dict.fromkeys(shell.changed, False)
    written = {os.path.normpath(shell.unknowns.render(name)): is_read for name, is_read in written.items()}
    return Script(settings, variables, passed_on, commands, written, list(shell.texts))


def _command(launch: Launch, settings: list[Setting], shell: Interpreter, number: int) -> Command:
    program, *arguments = launch.words[parse_command(launch.words, shell.unknowns)[1] :]
    return Command(
        settings,
        shell.unknowns.render(program),
        [launch.folder, os.path.dirname(launch.file)],
        f"command {number}: " if number > 1 else "",
        has_arguments=any(shell.unknowns.as_bash_sees(word) not in ("", "-") for word in arguments),
    )


def _where_spelled(shell: Interpreter) -> Places:
    spelled: Places = {}
    for path, text in shell.texts.items():
        for number, line in enumerate(text.split("\n"), 1):
            for match in re.finditer(r"--([\w.-]+)|(?<![\w.-])([\w.-]+)=", re.sub(r"(^|\s)#.*", "", line)):
                spelled.setdefault(match[1] or match[2], []).append((path, number))
    return spelled


def _settings_of(launch: Launch, shell: Interpreter, spelled: Places) -> list[Setting]:
    settings = argument_settings(launch.words, shell.unknowns)
    for setting in settings:
        places = spelled.get(setting.name, [])
        path, setting.line = places[0] if len(places) == 1 else (launch.file, launch.line)
        setting.file = os.path.basename(path)
    asked = [Setting(f"job_step.{name}", value) for name, value in dict(sizes_in(launch.wrapper)).items()]
    asked += _runtime_environment(launch, shell)
    _variables_from_files(launch, shell)
    if "xargs" in launch.wrapper:
        shell.note(f"what xargs passes at line {launch.line}", "only running it would tell")
    file = os.path.basename(launch.file)
    return settings + [_resolved(dataclasses.replace(s, file=file, line=launch.line), shell) for s in asked]


def _wrapper_options(launch: Launch) -> Iterator[tuple[str, str]]:
    words = (part for word in launch.wrapper for part in (word.split("=", 1) if word.startswith("--") else [word]))
    return itertools.pairwise(words)


def _variables_from_files(launch: Launch, shell: Interpreter) -> None:
    """As a container's runtime reads them. A variable on its command line wins."""
    for name in (value for option, value in _wrapper_options(launch) if option == "--env-file"):
        path = locate(name, [launch.folder, os.path.dirname(launch.file)]) or shell.unknowns.render(name)
        try:
            lines = re.findall(r"(?m)^[ \t]*(?:export +)?(\w+)=(.*)", shell.documents.get(name) or read_text(path))
            launch.environment |= dict(lines) | variables_in(launch.wrapper)
        except TrainprobeError as error:
            shell.note(f"file {name}", str(error))


def _runtime_environment(launch: Launch, shell: Interpreter) -> list[Setting]:
    """Ray's. Its variables go into the launch's environment."""
    settings = []
    for option, value in _wrapper_options(launch):
        try:
            if option == "--runtime-env-json":
                settings += document_settings(value, "--runtime-env-json.json")
            elif option == "--runtime-env":
                path = locate(value, [launch.folder, os.path.dirname(launch.file)]) or shell.unknowns.render(value)
                settings += document_settings(shell.documents.get(value) or read_text(path), path)
        except TrainprobeError as error:
            shell.note("Ray's runtime environment", shell.unknowns.render(str(error)))
    for setting in settings:
        if setting.name.startswith("env_vars."):
            launch.environment[setting.name.removeprefix("env_vars.")] = str(setting.value)
    others = (setting for setting in settings if not setting.name.startswith(("env_vars.", "excludes")))
    return [dataclasses.replace(setting, name=f"runtime_env.{setting.name}") for setting in others]


def _main_first(launches: list[tuple[Launch, list[Setting]]]) -> list[tuple[Launch, list[Setting]]]:
    """A script may also prepare data or convert a checkpoint, and may choose between launches of one program."""
    kept: list[tuple[Launch, list[Setting]]] = []
    by_program: dict[str, tuple[Launch, list[Setting]]] = {}
    for launch, settings in launches:
        first, known = by_program.setdefault(settings[0].value, (launch, settings))
        if first is launch or (first.is_certain and launch.is_certain and first.words != launch.words):
            kept.append((launch, settings))
        else:
            _keep_what_agrees(known, settings, f"it depends on which launch runs, line {first.line} or {launch.line}")
            for name in first.environment.keys() | launch.environment.keys():
                if first.environment.get(name) != launch.environment.get(name):
                    first.environment[name] = UNRESOLVED

    def weight(found: tuple[Launch, list[Setting]]) -> tuple[bool, int]:
        return any(DISTRIBUTED.fullmatch(os.path.basename(word)) for word in found[0].words[:3]), len(found[1])

    main = max(kept, key=weight, default=None)
    return sorted(kept, key=lambda found: found is not main)


def _keep_what_agrees(settings: list[Setting], others: list[Setting], reason: str) -> None:
    remaining = {plain_name(setting.name): setting for setting in others}
    for setting in settings:
        other = remaining.pop(plain_name(setting.name), None)
        if other is None or other.value != setting.value or other.unresolved:
            setting.unresolved = setting.unresolved or reason
    settings += [dataclasses.replace(setting, unresolved=reason) for setting in remaining.values()]


def _own_variables(shell: Interpreter) -> list[Setting]:
    """A script that launches nothing is a file of settings."""
    settings = []
    for name, value in shell.variables.values.items():
        if name.isidentifier() and name != "PWD" and name not in shell.variables.exported:
            text = " ".join(elements_of(value))
            if text.lstrip().startswith("--"):
                settings += argument_settings(["", *text.split()], shell.unknowns)[1:]
            else:
                settings.append(_resolved(Setting(name, text), shell))
    return [dataclasses.replace(setting, file=os.path.basename(shell.file)) for setting in settings]


def _resolved(setting: Setting, shell: Interpreter) -> Setting:
    values = setting.value if isinstance(setting.value, list) else [setting.value]
    if doubts := shell.unknowns.within(" ".join(value for value in values if isinstance(value, str))):
        setting.value, setting.unresolved = shell.unknowns.render(" ".join(map(str, values))), doubts[0].reason
    return setting


def _written_documents(shell: Interpreter) -> list[Setting]:
    settings = []
    for path, text in shell.documents.items():
        name = os.path.basename(shell.unknowns.render(path))
        if name.lower().endswith(EXTENSIONS):
            try:
                found = document_settings(text, name)
                settings += [_resolved(setting, shell) for setting in found if not MARKS.search(setting.name)]
            except TrainprobeError as error:
                settings.append(unread(f"file {name}", shell.unknowns.render(str(error))))
    return settings


def open_containers(settings: list[Setting], path: str, redactor: Redactor) -> tuple[list[Setting], list[Command]]:
    """The file's settings without what became a command, and the commands."""
    prefixes = dict.fromkeys(match[1] for setting in settings if (match := _CONTAINER.fullmatch(setting.name)))
    if not prefixes:
        return settings, []
    kept, commands = {setting.name: setting for setting in settings}, []
    for prefix in prefixes:
        variables = _take_variables(kept, prefix, redactor)
        parts = [kept[name] for name in (f"{prefix}command", f"{prefix}args") if name in kept]
        if not parts or not all(isinstance(part.value, list) for part in parts):
            continue
        words = ["entrypoint.py"] * (f"{prefix}command" not in kept) + [str(w) for part in parts for w in part.value]
        script = read_script(path, redactor, shlex.join(_expanded(word, variables) for word in words), variables)
        if len(script.commands) == 1:  # no launch, so the words are compared as they are
            continue
        for part in parts:
            del kept[part.name]
        own = [s for s in script.settings if not s.is_unread] + [
            Setting(f"env.{name}", redactor.variable(name, script.environment[name]), file=os.path.basename(path))
            for name in script.passed_on
            if script.environment[name] != variables.get(name)
        ]
        for setting in own:
            line = parts[-1].line if setting.file == parts[-1].file else setting.line
            kept[prefix + setting.name] = dataclasses.replace(setting, name=prefix + setting.name, line=line)
        kept |= {setting.name: setting for setting in script.settings if setting.is_unread}
        commands += script.commands
    return list(kept.values()), commands


def _expanded(word: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), word)


def _take_variables(kept: dict[str, Setting], prefix: str, redactor: Redactor) -> dict[str, str]:
    variables: dict[str, str] = {}
    number = 0
    while label := kept.get(f"{prefix}env.{number}.name"):
        if given := kept.pop(f"{prefix}env.{number}.value", None):
            name = str(label.value)
            value = variables[name] = _expanded(str(given.value), variables)
            redactor.learn(name, value)
            del kept[label.name]
            named = f"{prefix}env.{name}"
            kept[named] = dataclasses.replace(given, name=named, value=redactor.variable(name, value))
        number += 1
    return variables
