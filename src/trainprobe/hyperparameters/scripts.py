"""The settings of a launch script."""

from __future__ import annotations

import dataclasses
import os
import re

from trainprobe.errors import TrainprobeError
from trainprobe.hyperparameters.arguments import argument_settings, named_documents, plain_name
from trainprobe.hyperparameters.documents import EXTENSIONS, document_settings
from trainprobe.hyperparameters.shell.interpreter import Interpreter
from trainprobe.hyperparameters.shell.launches import DISTRIBUTED, Launch
from trainprobe.hyperparameters.shell.unknowns import MARKS, TooLarge
from trainprobe.hyperparameters.shell.variables import elements_of
from trainprobe.redaction import Redactor
from trainprobe.store.config import UNRESOLVED, Setting

Places = dict[str, list[tuple[str, int]]]


@dataclasses.dataclass
class Script:
    settings: list[Setting]
    environment: dict[str, str]  # what the job would be started with
    passed_on: list[str]  # variables that the script sets and does not use itself
    documents: list[str]  # YAML and JSON files that the launch names
    read: list[str]  # itself, and the scripts that it sources or starts


def read_script(path: str, redactor: Redactor) -> Script:
    shell = Interpreter(os.environ, redactor)
    try:
        shell.run_script(os.path.abspath(path), [])
    except (TooLarge, RecursionError) as error:
        reason = "it nests or calls too deeply" if isinstance(error, RecursionError) else error
        raise TrainprobeError(f"{path} cannot be worked out: {reason}; collect with ConfigChecker instead") from error
    shell.file = os.path.abspath(path)
    spelled = _where_spelled(shell)
    launches = _main_first(
        [(launch, _settings_of(launch, shell, spelled)) for launch in shell.launches or shell.other_programs]
    )
    if launches:
        environment, settings = launches[0][0].environment, list(launches[0][1])
    else:
        environment, settings = shell.variables.environment(), _own_variables(shell)
    documents = []
    for name in named_documents(settings):
        if name not in shell.documents and (found := shell.locate(name)) and os.path.isfile(found):
            documents.append(found)
    for number, (_, others) in enumerate(launches[1:], 2):
        settings += [dataclasses.replace(setting, name=f"command {number}: {setting.name}") for setting in others]
    settings += _written_documents(shell)
    for what, (reason, file, line) in shell.notes.items():
        settings.append(Setting(what, None, file=os.path.basename(file), line=line, unresolved=reason))
    known = {name: shell.unknowns.known(value) for name, value in environment.items() if name != "PWD"}
    variables = {name: UNRESOLVED if value is None else value for name, value in known.items()}
    passed_on = [name for name in variables if variables[name] != os.environ.get(name) and name not in shell.read_names]
    return Script(settings, variables, passed_on, documents, list(shell.texts))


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
    return settings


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
                settings.append(Setting(f"file {name}", None, unresolved=shell.unknowns.render(str(error))))
    return settings
