"""The settings in a command line."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence

from trainprobe.hyperparameters.shell.unknowns import MARKS, Unknowns
from trainprobe.store.config import Setting

PROGRAM = "program"
_OPTION = re.compile(r"(?s)--?([A-Za-z_][^=\s]*)(?:=(.*))?")
_OVERRIDE = re.compile(r"(?s)\+{0,2}([A-Za-z_][\w.@/-]*)=(.*)")
_NAMES_A_DOCUMENT = re.compile(r"config|cfg|deepspeed|yaml|^argument \d")


def plain_name(name: str) -> str:
    return name.lstrip("-+").replace("-", "_").lower()


def named_documents(settings: Sequence[Setting]) -> list[str]:
    """The YAML and JSON files from which the program takes more settings. A vocabulary is not one."""
    return [
        setting.value
        for setting in settings
        if isinstance(setting.value, str) and not setting.unresolved
        if re.search(r"(?i)\.ya?ml$", setting.value)
        or (setting.value.lower().endswith(".json") and _NAMES_A_DOCUMENT.search(plain_name(setting.name)))
    ]


def argument_settings(words: Sequence[str], unknowns: Unknowns | None = None) -> list[Setting]:
    """`words` begins with the program. An option takes the words up to the next one; the last repeat counts."""
    unknowns = unknowns or Unknowns()
    given: list[tuple[str, list[str]]] = []
    program, current, positionals = words[0], None, 0
    is_launcher = not program.endswith(".py")
    for before, word in itertools.pairwise(words):
        option, override = _OPTION.fullmatch(word), _OVERRIDE.fullmatch(word)
        alone = unknowns.within(word) if not MARKS.sub("", word) else []
        if is_launcher and (word.endswith(".py") or before in ("-m", "--module")) and not (option or override):
            program, is_launcher, current = word, word.startswith("torch.distributed") or "launch" in word, None
        elif word == "--" or (is_launcher and word in ("-m", "--module", "-u")):
            current = None
        elif alone and all(unknown.is_group for unknown in alone):
            if not all(unknown.unset for unknown in alone):
                given.append((word, [word]))
                current = None
        elif option:
            given.append((option[1], [] if option[2] is None else [option[2]]))
            current = given[-1][1] if option[2] is None else None
        elif override and current != []:
            given.append((override[1], [override[2]]))
            current = None
        elif current is not None:
            current.append(word)
        else:
            positionals += 1
            given.append((f"argument {positionals}", [word]))
    return _last_of_each([(PROGRAM, [os.path.basename(program)]), *given], unknowns)


def _last_of_each(given: list[tuple[str, list[str]]], unknowns: Unknowns) -> list[Setting]:
    settings: dict[str, Setting] = {}
    for name, values in given:
        doubts, shown = unknowns.within(name + "".join(values)), [unknowns.render(value) for value in values]
        setting = Setting(unknowns.render(name), True if not shown else shown[0] if len(shown) == 1 else shown)
        setting.unresolved = doubts[0].reason if doubts else ""
        if (earlier := settings.get(plain_name(setting.name))) is not None:
            setting.overridden = [*earlier.overridden, earlier.value]
        settings[plain_name(setting.name)] = setting
        for doubt in doubts:
            for word in doubt.options:
                if hidden := _OPTION.fullmatch(word) or _OVERRIDE.fullmatch(word):
                    spelled = unknowns.render(hidden[1])
                    settings[plain_name(spelled)] = Setting(spelled, f"in {doubt.text}", unresolved=doubt.reason)
    return list(settings.values())
