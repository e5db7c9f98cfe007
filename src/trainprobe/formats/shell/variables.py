"""The shell's variables at one point of a script, on one path through it."""

from __future__ import annotations

import dataclasses

from trainprobe.formats.shell.unknowns import TooLarge, Unknowns

# An array maps its keys, as text, to its elements. Values are replaced, never changed.
Value = str | dict[str, str]
POSITIONAL = "@"
MAX_VALUE = 1 << 20


def array_of(elements: list[str], start: int = 0) -> dict[str, str]:
    return {str(index): element for index, element in enumerate(elements, start)}


def elements_of(value: Value | None) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else list(value.values())


@dataclasses.dataclass
class Variables:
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
