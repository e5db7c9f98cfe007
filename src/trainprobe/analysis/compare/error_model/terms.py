"""Tensors and calls as the error rules see them, and what a rule answers."""

from __future__ import annotations

import dataclasses
import math
from math import sqrt
from typing import Any, NamedTuple

ROUNDOFF = 2.0**-24
_EVEN_CREST = 8.0  # no element of a bell-shaped tensor is this many times its root mean square


class Allowance(NamedTuple):
    """The error that a healthy call puts out, as the norm of a difference."""

    likely: float
    slack: float = 1.0  # how many times larger it can be, where norms and shapes do not tell

    @property
    def widest(self) -> float:
        return self.likely * self.slack


UNBOUNDED = Allowance(math.inf)


@dataclasses.dataclass(slots=True)
class Term:
    name: str
    error: float
    norm: float
    absmax: float
    size: int
    shape: tuple[int, ...]
    is_weight: bool = False
    bulk: float = 0.0  # the relative error of its ordinary elements, where a few large ones make the norm
    is_low_rank: bool = False  # its error is shared by its rows, or lies in a few

    @property
    def relative(self) -> float:
        return max(self.bulk, self.error / self.norm) if self.norm else float(self.error > 0)

    @property
    def rms(self) -> float:
        return self.norm / sqrt(self.size)

    @property
    def error_rms(self) -> float:
        return self.error / sqrt(self.size)

    @property
    def crest(self) -> float:
        return self.absmax / self.rms if self.norm else 1.0

    @property
    def unevenness(self) -> float:
        """When a few large elements make the norm, the relative error says little about the rest."""
        return sqrt(max(1.0, self.crest / _EVEN_CREST))

    @property
    def peak(self) -> float:
        """The largest element's share of the norm. Near 1, the error is one draw and not an average."""
        return min(1.0, self.absmax / self.norm) if self.norm else 0.0


@dataclasses.dataclass(slots=True)
class Call:
    """A forward call: its float inputs, and the relative rounding that it is allowed."""

    op: str
    args: dict[str, Any]
    inputs: list[Term]
    rounding: float
    has_indices: bool = True  # it may be given integer tensors, which can pick one element many times
    is_proportional: bool = False  # each element of its first input has an error in proportion to its size
    is_opaque: bool = False  # the code of a whole module, which may be long
    sums_in_its_dtype: bool = False  # as the CPU's kernels for the gradients of a norm's weights do
    slope: float = 0.0  # the norm of its input's gradient over that of its result's, where that was recorded
    mask: float = 0.0  # the size of a finite mask that was added to its logits

    def number(self, name: str, default: float) -> float:
        value = self.args.get(name)
        return abs(value) if isinstance(value, int | float) and math.isfinite(value) else default

    def named(self, name: str) -> Term | None:
        return next((term for term in self.inputs if term.name == name), None)

    def length_along(self, term: Term) -> int:
        axis = self.args.get("dim")
        is_known = isinstance(axis, int) and -len(term.shape) <= axis < len(term.shape)
        return (term.shape[axis] if isinstance(axis, int) and is_known else max(term.shape, default=1)) or 1
