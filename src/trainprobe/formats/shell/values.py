"""A script's variables, and the parts of their values that only running it would tell.

Each unknown part stands in a string as one private-use character, so it travels through concatenation, word
splitting and `eval` like any other text.
"""

from __future__ import annotations

import dataclasses
import re

MARKS = re.compile("[\U000f0000-\U000ffffd]")
_FIRST, _CAPACITY = 0xF0000, 0xFFFD
_GROUP_NAME = re.compile(r"(?i)(args?|opts?|options?|flags|params|overrides|config|extra\w*)\W*$")

# An array maps its keys, as text, to its elements. Values are replaced, never changed.
Value = str | dict[str, str]
POSITIONAL = "@"
MAX_VALUE = 1 << 20


class TooLarge(Exception):
    """The script is past one of the stated limits."""


@dataclasses.dataclass(frozen=True)
class Unknown:
    text: str  # as the script spells it
    reason: str
    unset: bool = False  # bash would see nothing here, unless the job's environment sets it
    is_group: bool = False  # it holds whole options, so it is not the value of the option before it
    options: tuple[str, ...] = ()  # words that it may hold


class Unknowns:
    def __init__(self) -> None:
        self._all: list[Unknown] = []
        self._marks: dict[Unknown, str] = {}

    def add(self, unknown: Unknown) -> str:
        if unknown not in self._marks:
            if len(self._all) == _CAPACITY:
                raise TooLarge(f"over {_CAPACITY:,} values are unknown")
            self._marks[unknown] = chr(_FIRST + len(self._all))
            self._all.append(unknown)
        return self._marks[unknown]

    def mark(self, text: str, reason: str, *, unset: bool = False) -> str:
        shown = " ".join(self.render(text).split())[:200]
        return self.add(Unknown(shown, reason, unset, is_group=bool(_GROUP_NAME.search(text))))

    def derived(self, text: str, *sources: str) -> str:
        """The result of computing with unknown values."""
        found = self.within("".join(sources))
        return self.mark(text, found[0].reason if found else "it is not worked out statically")

    def within(self, text: str) -> list[Unknown]:
        places = [ord(mark) - _FIRST for mark in MARKS.findall(text)]
        return [self._all[place] for place in places if place < len(self._all)]

    def render(self, text: str) -> str:
        return MARKS.sub(lambda mark: "".join(unknown.text for unknown in self.within(mark[0])), text)

    def as_bash_sees(self, text: str) -> str:
        """With unset variables empty."""
        return MARKS.sub(lambda mark: "" if all(u.unset for u in self.within(mark[0])) else mark[0], text)

    def known(self, text: str) -> str | None:
        seen = self.as_bash_sees(text)
        return None if MARKS.search(seen) else seen

    def either(self, name: str, first: list[str], second: list[str], reason: str) -> list[str]:
        """The words that two possible values share at both ends, around an unknown."""
        shortest = min(len(first), len(second))
        head = next((n for n in range(shortest) if first[n] != second[n]), shortest)
        tail = next((n for n in range(shortest - head) if first[-1 - n] != second[-1 - n]), shortest - head)
        middles = [" ".join(words[head : len(words) - tail]).split() for words in (first, second)]
        options = [word for words in middles for word in words if word.startswith("-") or "=" in word]
        options += [word for unknown in self.within("".join(middles[0] + middles[1])) for word in unknown.options]
        is_group = all(not words or self._begins_option(words[0]) for words in middles)
        mark = self.add(Unknown(f"${name}", reason, False, is_group, tuple(dict.fromkeys(options))))
        return [*first[:head], mark, *first[len(first) - tail :]]

    def _begins_option(self, word: str) -> bool:
        return bool(re.match(r"--|\+*[\w.]+=", word)) or any(unknown.is_group for unknown in self.within(word[0]))


def array_of(elements: list[str], start: int = 0) -> dict[str, str]:
    return {str(index): element for index, element in enumerate(elements, start)}


def elements_of(value: Value | None) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else list(value.values())


@dataclasses.dataclass
class Variables:
    """The shell's variables at one point of a script, on one path through it."""

    values: dict[str, Value]
    exported: set[str]
    integers: set[str] = dataclasses.field(default_factory=set)
    associative: set[str] = dataclasses.field(default_factory=set)

    def copy(self) -> Variables:
        return Variables(dict(self.values), set(self.exported), set(self.integers), set(self.associative))

    def scalar(self, name: str) -> str | None:
        value = self.values.get(name)
        return value.get("0") if isinstance(value, dict) else value

    def set(self, name: str, value: Value | None) -> None:
        if value is None:
            self.values.pop(name, None)
        elif sum(len(element) + 1 for element in elements_of(value)) > MAX_VALUE:
            raise TooLarge(f"{name} grows past {MAX_VALUE:,} characters")
        else:
            self.values[name] = value

    def environment(self) -> dict[str, str]:
        return {name: value for name in sorted(self.exported) if isinstance(value := self.values.get(name), str)}

    def merge(self, other: Variables, unknowns: Unknowns, reason: str) -> None:
        """Keep what holds on both paths."""
        self.exported |= other.exported
        self.integers |= other.integers
        self.associative |= other.associative
        for name in sorted(self.values.keys() | other.values.keys()):
            ours, theirs = self.values.get(name), other.values.get(name)
            if ours == theirs:
                continue
            if name in self.associative and isinstance(ours, dict) and isinstance(theirs, dict):
                mark = unknowns.mark(f"${name}", reason)
                self.values[name] = {
                    key: v if ours.get(key) == theirs.get(key) else mark for key, v in (ours | theirs).items()
                }
            elif isinstance(ours, dict) or isinstance(theirs, dict):
                self.values[name] = array_of(unknowns.either(name, elements_of(ours), elements_of(theirs), reason))
            else:
                texts = ours or "", theirs or ""
                words = unknowns.either(name, texts[0].split(), texts[1].split(), reason)
                # A space at either end keeps the value apart from what is joined to it later.
                left, right = (" " * any(text[end].isspace() for text in texts if text) for end in (0, -1))
                self.values[name] = left + " ".join(words) + right
