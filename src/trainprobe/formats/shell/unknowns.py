"""What only running the script would tell.

Each such thing stands in a string as one private-use character, so it travels through concatenation, word
splitting and `eval` like any other text.
"""

from __future__ import annotations

import dataclasses
import re

MARKS = re.compile("[\U000f0000-\U000ffffd]")
_FIRST, _CAPACITY = 0xF0000, 0xFFFD
_GROUP_NAME = re.compile(r"(?i)(args?|opts?|options?|flags|params|overrides|config|extra\w*)\W*$")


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
