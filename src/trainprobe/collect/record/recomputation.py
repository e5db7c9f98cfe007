"""Matching the calls that activation checkpointing repeats to their originals."""

from __future__ import annotations

import bisect

from trainprobe.store.run.schema import CallRow, Kind

_NEARBY = 8


class Originals:
    """A repeated call has the same operator, arguments and input tensors as its original."""

    def __init__(self, calls: list[CallRow]) -> None:
        self._calls = calls
        self._forward: list[int] = []
        self._by_key: dict[tuple[object, ...], list[int]] = {}
        self._by_operator: dict[tuple[object, ...], list[int]] = {}
        self._gathered: set[int] = set()
        self._repeated: set[int] = set()
        self._last = -1
        self._is_placed = False

    def position(self, *, is_repeating: bool) -> int:
        """Where the calls of a checkpoint that begins now will lie. One checkpoint may be repeating another."""
        return self._last + 1 if is_repeating else len(self._calls)

    def repeat_from(self, position: int) -> None:
        """Two checkpoints may begin with the same call on the same input, so the keys alone do not tell which it is."""
        self._last, self._is_placed = position - 1, True

    def add(self, index: int) -> None:
        self._forward.append(index)

    def gathered_again(self, tensor: int) -> None:
        """A weight that FSDP had freed, or a repeated collective's result. The original call read another tensor."""
        self._gathered.add(tensor)

    def find(self, repeat: CallRow, outputs: int, builds_graph: bool) -> int:
        """The original's index, or -1 for a call that backward makes for reasons of its own."""
        # Indexed only now: most steps never recompute.
        for index in self._forward:
            self._by_key.setdefault(_key(self._calls[index]), []).append(index)
            self._by_operator.setdefault(_key(self._calls[index])[:2], []).append(index)
        self._forward.clear()
        nearby = range(self._last + 1, min(self._last + 1 + _NEARBY, len(self._calls)))
        if -1 in repeat.inputs and builds_graph and self._last >= 0:
            alike = (index for index in nearby if _key(self._calls[index])[:2] == _key(repeat)[:2])
            # Two norms in a row differ only in their modules.
            candidates = [index for index in alike if repeat.module in ("", self._calls[index].module)]
        elif self._is_placed and not self._gathered.isdisjoint(_arguments(repeat)):
            candidates = self._apart_from_gathered(repeat, nearby if builds_graph else range(0))
        elif repeat.inputs or builds_graph:
            candidates = self._by_key.get(_key(repeat), [])
        else:
            return -1
        candidates = [index for index in candidates if len(self._calls[index].outputs) == outputs]
        if not candidates:
            return -1
        # Backward visits the checkpoints last to first, and the calls inside each first to last.
        following = [index for index in candidates if index in nearby and index not in self._repeated]
        if self._is_placed:
            following = [index for index in candidates if index > self._last]
        remaining = [index for index in candidates if index not in self._repeated]
        self._last = following[0] if following else (remaining or candidates)[-1]
        self._repeated.add(self._last)
        return self._last

    def _apart_from_gathered(self, repeat: CallRow, nearby: range) -> list[int]:
        """The next call that differs only in gathered inputs. If it has no module or other input, it is `nearby`."""
        alike, inputs = self._by_operator.get(_key(repeat)[:2], []), _arguments(repeat)
        is_distinct = bool(repeat.module) or not self._gathered.issuperset(inputs)
        for index in alike[bisect.bisect(alike, self._last) :]:
            firsts = _arguments(self._calls[index])
            if len(firsts) != len(inputs) or repeat.module not in ("", self._calls[index].module):
                continue
            pairs = list(zip(inputs, firsts, strict=True))
            if (is_distinct or index in nearby) and all(own == first or own in self._gathered for own, first in pairs):
                # A weight that the call hands back takes this number, and may stay gathered for the next micro-batch.
                self._gathered.update(first for own, first in pairs if own != first)
                return [index]
        return self._by_key.get(_key(repeat), [])


def _arguments(call: CallRow) -> list[int]:
    """A custom function's inputs end with the results that were made inside it, perhaps by a collective."""
    if call.kind != Kind.FUNCTION:
        return call.inputs
    named = zip(call.input_names, call.inputs, strict=True)
    return [number for name, number in named if not name.startswith("result.")]


def _key(call: CallRow) -> tuple[object, ...]:
    return call.op, call.args, *_arguments(call)
