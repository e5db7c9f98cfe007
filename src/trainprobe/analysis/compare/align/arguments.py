"""Differences between the arguments of two paired calls."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from trainprobe.analysis.compare import thresholds as th
from trainprobe.store.steps.step import parse_arguments

_ABSENT = "(not given)"
# These switch to another formula, though the two may agree to within rounding.
_FORMULAS = ("approximate",)
# These number the calls or the ranks, which the pairing has already dealt with.
_BOOKKEEPING = ("sequence", "group")
_WEIGHTS = ("weight", "bias")  # named alike in every framework


@dataclasses.dataclass(frozen=True)
class Difference:
    name: str
    bench: Any
    target: Any
    changes_formula: bool = False  # as opposed to another way to spell the same call
    gap: float = math.inf  # relative, between two numbers
    is_dialect: bool = False  # the calls are two frameworks', and only one has the argument
    kind: str = "argument"  # what a message calls `name`

    @property
    def is_given_in_both(self) -> bool:
        return _ABSENT not in (self.bench, self.target)

    @property
    def is_guess(self) -> bool:
        """The inputs of code that was not seen are only the tensors that it might have read."""
        return self.is_dialect or self.name.startswith(("recent.", "result."))

    def __str__(self) -> str:
        is_identifier = " " not in self.name and "`" not in self.name
        subject = f"the {self.kind} `{self.name}`" if is_identifier else self.name
        return f"{subject} is {self.target} in the target and {self.bench} in the benchmark"


def _gap(ours: Any, theirs: Any) -> float | None:
    """The relative distance between numbers, or lists of them, of which one is a float."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        gaps = [0.0 if a == b else _gap(a, b) for a, b in zip(ours, theirs, strict=True)]
        return None if None in gaps else max(gap or 0.0 for gap in gaps)
    if {type(ours), type(theirs)} not in ({float}, {int, float}):
        return None
    if ours != ours or theirs != theirs:
        return 0.0 if ours != ours and theirs != theirs else 1.0
    smallest, largest = sorted((abs(ours), abs(theirs)))
    if smallest >= th.FLOAT16_MASK and largest > th.FLOAT32_MASK and ours * theirs > 0:
        return 0.0
    return float(abs(ours - theirs) / largest) if math.isfinite(largest) else 1.0


def _is_one_hidden(ours: Any, theirs: Any) -> bool:
    """Numbers that may be tokens are not stored. The results show whether they differ."""
    hidden = [isinstance(value, str) and value.endswith(" values>") for value in (ours, theirs)]
    return hidden[0] != hidden[1] and isinstance(theirs if hidden[0] else ours, int | list)


def differences(bench_text: str, target_text: str, least_gap: float = th.SAME_CONSTANT) -> list[Difference]:
    if bench_text == target_text:
        return []
    return differences_between(parse_arguments(bench_text), parse_arguments(target_text), least_gap)


def differences_between(
    bench: dict[str, Any], target: dict[str, Any], least_gap: float = th.SAME_CONSTANT
) -> list[Difference]:
    found = []
    for name in dict.fromkeys([*bench, *target]):
        ours, theirs = bench.get(name, _ABSENT), target.get(name, _ABSENT)
        if ours == theirs or name in _BOOKKEEPING or _is_one_hidden(ours, theirs):
            continue
        gap = _gap(ours, theirs)
        if gap is None:
            found.append(Difference(name, ours, theirs, name in _FORMULAS))
        elif gap > least_gap:
            found.append(Difference(name, ours, theirs, True, gap))
    return found


def with_tensors(found: list[Difference], ours: Sequence[str], theirs: Sequence[str]) -> list[Difference]:
    """Add the arguments that are a tensor in only one call. `ours` and `theirs` name each call's tensors."""
    by_name = {difference.name: difference for difference in found}
    for name in sorted(set(ours) ^ set(theirs)):
        known = by_name.get(name, Difference(name, _ABSENT, _ABSENT))
        by_name[name] = Difference(
            name, "a tensor" if name in ours else known.bench, "a tensor" if name in theirs else known.target
        )
    return list(by_name.values())


def across_frameworks(found: list[Difference]) -> list[Difference]:
    """Each framework has arguments of its own, which say nothing about the other's call."""
    return [
        difference
        if difference.is_given_in_both or difference.name in _WEIGHTS
        else dataclasses.replace(difference, is_dialect=True, changes_formula=False)
        for difference in sorted(found, key=lambda difference: difference.name not in _WEIGHTS)
    ]


def group_size(group: str) -> int:
    """A group is written as 0,1,2,3 or, if it is large, as 0..63/64."""
    count = group.rpartition("/")[2]
    return int(count) if "/" in group and count.isdecimal() else group.count(",") + 1 if "," in group else 0
