"""The settings of the files that a user names, or of this process's own command line, without secrets."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from trainprobe.common.redaction import Redactor, is_secret
from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.arguments import parse_command
from trainprobe.formats.settings.following import Command, Follower
from trainprobe.formats.settings.hubs import mark_local_paths
from trainprobe.formats.settings.text import read_text
from trainprobe.formats.shell.values import Unknowns
from trainprobe.store.config import Setting, unread

_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch", ".sub", ".pbs", ".lsf", ".zsh", ".env")
_READS_A_VARIABLE = re.compile(r"(?:\$\{(?:(?:oc\.)?env:)?|(?:environ|environ\.get|getenv)[(\[]')([A-Z_][A-Z\d_]*)\b")


@dataclasses.dataclass
class Files:
    settings: list[Setting]
    environment: dict[str, str]
    passed_on: list[str]
    scripts: list[str]


def read_files(paths: Sequence[str], redactor: Redactor) -> Files:
    from trainprobe.formats.settings.documents import EXTENSIONS
    from trainprobe.formats.settings.scripts import open_containers, read_script

    named = _distinct(paths)
    documents = [path for path in named if path.lower().endswith(EXTENSIONS)]
    for path in named:
        if not (path in documents or path.lower().endswith(_SCRIPTS) or re.match(r"#!.*sh\b", read_text(path))):
            kinds = ", ".join(_SCRIPTS + EXTENSIONS)
            raise TrainprobeError(f"{path} is not a shell script or a config; pass files that end in {kinds}")
    files, inherited = Files([], dict(os.environ), [], []), dict(os.environ)
    scripts = {path: read_script(path, redactor) for path in named if path not in documents}
    written = {name: is_read for script in scripts.values() for name, is_read in script.written.items()}
    follower = Follower(documents, written, lambda settings, path: open_containers(settings, path, redactor))
    sourced = {os.path.realpath(path) for script in scripts.values() for path in script.read[1:]}
    for script in [
        script for path, script in scripts.items() if os.path.realpath(path) not in sourced
    ] or scripts.values():
        followed = [setting for command in script.commands for setting in follower.command(command)]
        files.settings += script.settings + followed
        if not (script.settings or script.passed_on):
            files.settings += _nothing_in(script.read[0])
        elif not (script.commands[0].has_arguments or followed or documents):
            reason = "the script passes it no settings, and its own code is not read"
            files.settings.append(unread(f"program {os.path.basename(script.commands[0].program)}", reason))
        files.environment |= {name: value for name, value in script.environment.items() if inherited.get(name) != value}
        for name in inherited.keys() - script.environment.keys() - {"PWD", "IFS"}:
            files.environment.pop(name, None)
        files.passed_on += script.passed_on
        files.scripts += script.read
    for path in documents:
        if not follower.has_read(path):
            files.settings += follower.file(path, [os.getcwd()]) or _nothing_in(path)
    files.passed_on += sorted({name for s in files.settings for name in _READS_A_VARIABLE.findall(str(s.value))})
    files.settings = without_secrets(mark_local_paths(files.settings + follower.unread), redactor)
    return files


def command_line_settings(words: Sequence[str], redactor: Redactor) -> list[Setting]:
    is_interpreter = re.fullmatch(r"python[\d.]*", os.path.basename(words[0]))
    first = words[0] if is_interpreter else os.path.splitext(words[0])[0] + ".py"
    settings, program = parse_command([first, *words[1:]], Unknowns())
    for setting in settings:
        setting.file = "command line"
    follower = Follower()
    settings += follower.command(Command(list(settings), words[program], [os.getcwd()]))
    return without_secrets(mark_local_paths(settings + follower.unread), redactor)


def without_secrets(settings: list[Setting], redactor: Redactor) -> list[Setting]:
    names = _names_of_values(settings)
    for name, setting in zip(names, settings, strict=True):
        if isinstance(setting.value, str):
            redactor.learn(name, setting.value)

    def value_of(name: str, setting: Setting) -> Any:
        is_code = isinstance(setting.value, str) and setting.file.endswith(".py")
        return redactor.value(name, redactor.code(setting.value) if is_code else setting.value)

    return [
        dataclasses.replace(
            setting,
            name=redactor.text(setting.name),
            value=value_of(name, setting),
            unresolved=redactor.text(setting.unresolved),
            overridden=redactor.value(name, setting.overridden),
        )
        for name, setting in zip(names, settings, strict=True)
    ]


def _names_of_values(settings: list[Setting]) -> list[str]:
    """The name that tells whether each is a secret. In `{name: HF_TOKEN, value: x}` it is another setting's value."""
    values = {(setting.file, setting.name.lower()): setting.value for setting in settings}
    with_secrets = {s.file for s in settings if s.value == "Secret" and s.name.rpartition(" ")[2] == "kind"}
    names = []
    for setting in settings:
        name = setting.name.lower()
        field = re.search(r"(value|val|default)$|(?<=\.)1$", name)  # the second is a call's, as in `setdefault`
        kinds: tuple[str, ...] = () if not field else ("name", "key", "env", "var") if field[1] else ("0",)
        kinds += ("0",) * name.endswith(".default")  # as in `add_argument("--api-key", default=…)`
        labels = (values.get((setting.file, name[: field.start()] + kind)) for kind in kinds if field)
        label = next((label for label in labels if is_secret(str(label), setting.value, is_variable=True)), None)
        is_in_secret = setting.file in with_secrets and re.match(r"(document \d+: )?(data|stringdata)\.", name)
        names.append("secret" if is_in_secret or label else setting.name)
    return names


def _distinct(paths: Iterable[str]) -> list[str]:
    first: dict[str, str] = {}
    for path in paths:
        first.setdefault(os.path.realpath(path), path)
    return list(first.values())


def _nothing_in(path: str) -> list[Setting]:
    return [unread(f"file {os.path.basename(path)}", "it holds no settings")]
