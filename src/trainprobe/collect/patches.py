"""Replacing attributes, and putting them back."""

from __future__ import annotations

from typing import Any

_INHERITED = object()
# Patches that were undone while a later one lay on top, by their owner and name. They come off after that one.
_covered: dict[tuple[int, str], list[tuple[Any, Any]]] = {}


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._applied)

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        self._applied.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        while self._applied:
            owner, name, original, replacement = self._applied.pop()
            waiting = _covered.setdefault((id(owner), name), [])
            waiting.append((original, replacement))
            while top := [place for place, (_, own) in enumerate(waiting) if vars(owner).get(name) is own]:
                original, _ = waiting.pop(top[-1])
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
            if not waiting:
                del _covered[id(owner), name]
