"""The containers of a Kubernetes job: variables go by their names, and a command is read as a script."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex

from trainprobe.common.redaction import Redactor
from trainprobe.formats.settings.following import Command
from trainprobe.formats.settings.scripts import read_script
from trainprobe.store.config import Setting

_CONTAINER = re.compile(r"(.*[cC]ontainers\.\d+\.)(?:command|args|env\.\d+\.name)")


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
