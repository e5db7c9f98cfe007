"""The settings of the files that a user names, or of this process's own command line, without secrets."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence

from trainprobe.errors import TrainprobeError
from trainprobe.hyperparameters.arguments import argument_settings, named_documents
from trainprobe.hyperparameters.text import read_text
from trainprobe.redaction import Redactor
from trainprobe.store.config import Setting

_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch")


@dataclasses.dataclass
class Files:
    settings: list[Setting]
    environment: dict[str, str]
    passed_on: list[str]
    scripts: list[str]


def read_files(paths: Sequence[str], redactor: Redactor) -> Files:
    from trainprobe.hyperparameters.documents import EXTENSIONS
    from trainprobe.hyperparameters.scripts import read_script

    for path in paths:
        if not path.lower().endswith(_SCRIPTS + EXTENSIONS):
            kinds = ", ".join(_SCRIPTS + EXTENSIONS)
            raise TrainprobeError(f"{path} is not a shell script, YAML or JSON; pass files that end in {kinds}")
    files, inherited = Files([], dict(os.environ), [], []), dict(os.environ)
    named = _distinct(paths)
    scripts = {path: read_script(path, redactor) for path in named if path.lower().endswith(_SCRIPTS)}
    sourced = {os.path.realpath(path) for script in scripts.values() for path in script.read[1:]}
    for script in [
        script for path, script in scripts.items() if os.path.realpath(path) not in sourced
    ] or scripts.values():
        files.settings += script.settings or ([] if script.passed_on else _nothing_in(script.read[0]))
        files.environment |= {name: value for name, value in script.environment.items() if inherited.get(name) != value}
        for name in inherited.keys() - script.environment.keys() - {"PWD", "IFS"}:
            files.environment.pop(name, None)
        files.passed_on += script.passed_on
        files.scripts += script.read
    for path in _distinct([*named, *(path for script in scripts.values() for path in script.documents)]):
        if path not in scripts:
            files.settings += (_document(path) or _nothing_in(path)) if path in named else _named_document(path)
    files.settings = without_secrets(files.settings, redactor)
    return files


def command_line_settings(words: Sequence[str], redactor: Redactor) -> list[Setting]:
    settings = argument_settings([os.path.splitext(words[0])[0] + ".py", *words[1:]])
    for setting in settings:
        setting.file = "command line"
    for path in _distinct(named_documents(settings)):
        with contextlib.suppress(TrainprobeError):  # it may be an output
            settings += _document(path)
    return without_secrets(settings, redactor)


def without_secrets(settings: list[Setting], redactor: Redactor) -> list[Setting]:
    for setting in settings:
        if isinstance(setting.value, str):
            redactor.learn(setting.name, setting.value)
    return [
        dataclasses.replace(
            setting,
            name=redactor.text(setting.name),
            value=redactor.value(setting.name, setting.value),
            unresolved=redactor.text(setting.unresolved),
            overridden=redactor.value(setting.name, setting.overridden),
        )
        for setting in settings
    ]


def _distinct(paths: Iterable[str]) -> list[str]:
    first: dict[str, str] = {}
    for path in paths:
        first.setdefault(os.path.realpath(path), path)
    return list(first.values())


def _document(path: str) -> list[Setting]:
    from trainprobe.hyperparameters.documents import document_settings

    return document_settings(read_text(path), path)


def _nothing_in(path: str) -> list[Setting]:
    return [Setting(f"file {os.path.basename(path)}", None, unresolved="it holds no settings")]


def _named_document(path: str) -> list[Setting]:
    try:
        return _document(path)
    except TrainprobeError as error:
        return [Setting(f"file {os.path.basename(path)}", None, unresolved=str(error))]
