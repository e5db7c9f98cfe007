"""The settings in a command line."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence

from trainprobe.formats.shell.values import MARKS, Unknowns
from trainprobe.store.config import Setting

PROGRAM = "program"
_OPTION = re.compile(r"(?s)--?([A-Za-z_][^=\s]*)(?:=(.*))?")
_OVERRIDE = re.compile(r"(?s)\+{0,2}([A-Za-z_][\w.@/-]*)=(.*)")
_TAKE_A_CONFIG = ("xtuner", "mim")  # their Python file is no program


def plain_name(name: str) -> str:
    return name.lstrip("-+").replace("-", "_").lower()


def argument_settings(words: Sequence[str], unknowns: Unknowns | None = None) -> list[Setting]:
    """`words` begins with the program. An option takes the words up to the next one; the last repeat counts."""
    return parse_command(words, unknowns or Unknowns())[0]


def parse_command(words: Sequence[str], unknowns: Unknowns) -> tuple[list[Setting], int]:
    """The settings, and the place in `words` of the program that a launcher starts."""
    given: list[tuple[str, list[str]]] = []
    program, current, positionals = 0, None, 0
    is_launcher = not words[0].endswith(".py") and os.path.basename(words[0]) not in _TAKE_A_CONFIG
    for place, (before, word) in enumerate(itertools.pairwise(words), 1):
        option, override = _OPTION.fullmatch(word), _OVERRIDE.fullmatch(word)
        alone = unknowns.within(word) if not MARKS.sub("", word) else []
        if is_launcher and (word.endswith(".py") or before in ("-m", "--module")) and not (option or override):
            program, current = place, None
            is_launcher = word.startswith("torch.distributed") or "launch" in word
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
    return _last_of_each([(PROGRAM, [os.path.basename(words[program])]), *given], unknowns), program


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
