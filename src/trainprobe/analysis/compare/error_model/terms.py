"""Tensors and calls as the error rules see them, what a rule answers, and what an operator family is."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable
from math import sqrt
from typing import Any, NamedTuple

from trainprobe.analysis.compare import thresholds as th

ROUNDOFF = 2.0**-24


class Allowance(NamedTuple):
    """The error that a healthy call puts out, as the norm of a difference."""

    likely: float
    slack: float = 1.0  # how many times larger it can be, where norms and shapes do not tell

    @property
    def widest(self) -> float:
        return self.likely * self.slack


EXACT, UNBOUNDED = Allowance(0.0), Allowance(math.inf)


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
        return sqrt(max(1.0, self.crest / th.EVEN_CREST))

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


class Crossings(enum.Enum):
    """How many elements lie on other sides of a kink in the two runs."""

    UNKNOWN = enum.auto()
    NONE = enum.auto()  # the recorded signs agree
    SOME = enum.auto()  # they do not
    MANY_OR_NONE = enum.auto()  # the error looks like noise, which one or two crossings do not


@dataclasses.dataclass(slots=True)
class Backward:
    forward: Call
    result: Term  # of the forward call
    gradient: Term  # of that result
    largest_output: float  # the largest norm among the gradients that the call returns
    has_kink: bool | None  # None if its code was not seen
    crossings: Crossings

    def subject(self, out: Term) -> Term | None:
        """The forward input whose gradient `out` is."""
        return self.forward.named(out.name)


@dataclasses.dataclass(frozen=True)
class Family:
    """Operators that pass an error on in the same way. The flags are all that other code may ask of them."""

    operators: str  # a regular expression for their canonical names
    forward: Callable[[Call, Term], Allowance]  # the error of one output
    backward: Callable[[Backward, Term], Allowance]  # the error of one input's gradient
    has_rule: bool = True
    only_moves: bool = False  # it computes nothing, so it does not round
    rearranges: bool = False  # its result is its input in another shape or dtype, perhaps with a mask filled in
    picks: bool = False  # its first input is a table, such as an embedding's weight
    adds: bool = False
    multiplies: bool = False  # element by element
    normalises: bool = False  # it divides by its input's spread, beside an epsilon
    is_product: bool = False  # of matrices: its dtype is the run's working dtype
    is_attention: bool = False
    is_softmax: bool = False
    is_linear: bool = False  # its gradient does not depend on the values that went through it
    is_pure: bool = False  # ranks that give it the same arguments must get the same result
    has_kink: bool = False  # its derivative jumps
    has_pole: bool = False  # it is infinite for some ordinary input
    has_exponential: bool = False  # which some kernels compute less exactly
    has_proportional_error: bool = False  # each element of its result errs in proportion to its size
    needs_proportion: bool = False  # its rules read `Call.is_proportional`
    rounds_as_its_input: bool = False  # an accelerator's autocast widens only its last stage
    takes_logits: bool = False  # a large negative mask in its first input does not count
