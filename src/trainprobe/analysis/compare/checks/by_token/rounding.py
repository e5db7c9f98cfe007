"""Finding the first point and token at which the error is more than rounding explains.

Rounding errors grow along the model, so each point is judged against the largest error before it.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.by_token.table import Flags, Floats, Table, is_within, middle
from trainprobe.common.module_paths import in_any_layer, owner_of
from trainprobe.numerics import dtypes

_STRETCHES = 16  # of positions
_SUMMANDS = 6  # the last points, of which a residual sum may be made
_LAYERS = 4  # before one, whose errors it is judged against


class _Group(NamedTuple):
    rows: NDArray[np.intp]
    medians: Floats  # by column


@dataclasses.dataclass
class Excess:
    """Tokens whose error jumps at one point."""

    column: int
    tokens: Flags
    error: float  # the median of those tokens, as is `inherited`
    inherited: float
    ratio: float  # to what is allowed


@dataclasses.dataclass
class Flips:
    """Tokens for which one router chooses other experts."""

    module: str
    tokens: Flags
    is_near_tie: bool


class Scan:
    def __init__(self, table: Table, tolerance: float) -> None:
        self._table, self._tolerance, count = table, tolerance, len(table.errors)
        self.dtype = table.dtype
        self.rounding = max(th.TOKEN_ROUNDINGS * dtypes.unit(self.dtype), th.LEAST_TOKEN_ERROR)
        self.first: Excess | Flips | None = None
        self.suspect: Excess | None = None
        self.ties: list[Flips] = []
        self.is_flipped: Flags = np.zeros(count, bool)  # or it may be, where the engine's choice is not seen
        self.allowed: dict[int, float] = {}  # by column: the error that most tokens together would be blamed for
        self.last_error = 0.0  # the median at the last point
        self._live: list[int] = []  # the columns so far, without those inside a module that has returned
        self._alike: dict[str, list[int]] = collections.defaultdict(list)  # the columns of one point in each layer
        self._errors = np.nan_to_num(table.errors, posinf=math.inf)
        self._groups = self._grouped()
        self._scan()

    def _scan(self) -> None:
        table, last = self._table, -1
        routers = sorted(table.training.choices.items(), key=lambda item: item[1][1])
        for column, own in enumerate(table.columns):
            flipped = self.is_flipped.sum()
            while routers and routers[0][1][1] <= own.number and self.first is None:
                self._judge_router(routers.pop(0)[0])
            if self.first is not None:
                return
            if self.is_flipped.sum() > flipped:
                self._groups = self._grouped()
            # Each module that lies between two points adds its own rounding.
            unseen = len(table.training.model.modules) if table.training.is_sealed else own.number - last - 1
            excess = self._judge(column, math.sqrt(1 + unseen / 2))
            if excess is not None and self._is_other_form(excess):
                continue
            if excess is not None and excess.ratio > 1:
                self.first = excess
                return
            self.suspect, last = self.suspect or excess, own.number
            if not own.trained.is_input and not np.isnan(table.errors[:, column]).any():
                self._live = [n for n in self._live if not is_within(table.columns[n].trained.module, own.module)]
            self._live.append(column)
            self._alike[in_any_layer(own.label)].append(column)
            self.last_error = middle(table.errors[self._untouched(), column])

    def _untouched(self) -> Flags:
        """The tokens that no other choice of experts has reached."""
        return ~self._table.from_earlier_tokens(self.is_flipped.astype(float)).astype(bool)

    def _grouped(self) -> list[_Group]:
        """Tokens that one fault may strike together: all decoded ones, those near one position, and one sequence's."""
        table, groups, is_untouched = self._table, [], self._untouched()
        for kind in (table.is_decoded & is_untouched, ~table.is_decoded & is_untouched):
            rows = np.flatnonzero(kind)
            in_order = rows[np.argsort(table.generation.tokens["index"][rows], kind="stable")]
            groups += [rows, *np.array_split(in_order, min(_STRETCHES, len(rows) // th.MANY_TOKENS) or 1)]
            groups += [span.start + np.flatnonzero(kind[span]) for span in table.spans]
        return [_Group(rows, _medians(table.errors[rows])) for rows in groups if len(rows) >= th.MANY_TOKENS]

    def _inherited(self) -> Floats:
        errors = self._errors[:, self._live]
        own, usual = errors.max(1, initial=0), np.zeros(len(errors))
        for kind in (self._table.is_decoded, ~self._table.is_decoded):
            usual[kind] = middle(own[kind])
        largest: Floats = np.max([own, usual, th.FROM_EARLIER_TOKENS * self._table.from_earlier_tokens(own)], 0)
        return largest

    def _cancellation(self, column: int) -> Floats:
        """Late layers take a massive activation out again, and leave its rounding behind."""
        table, now = self._table, np.maximum(self._table.outliers(column), 1)
        earlier = [
            n for n in self._live[-_SUMMANDS:] if table.columns[n].trained.width == table.columns[column].trained.width
        ]
        largest = np.max([np.ones(len(now)), *map(table.outliers, earlier)], 0)
        return np.where(largest > th.MASSIVE, np.maximum(largest / now, 1), 1)

    def _judge(self, column: int, growth: float) -> Excess | None:
        errors, inherited = np.where(self.is_flipped, np.nan, self._table.errors[:, column]), self._inherited()
        # A trained attention enlarges the error of a few channels, and earlier layers show by how much.
        own = self._table.columns[column]
        alike, before = self._alike[in_any_layer(own.label)][-_LAYERS:], self._table.columns[max(column - 1, 0)].trained
        # The projection after it may drop what all tokens share, and keep the error.
        gain = th.OWN_CODE if own.trained.is_input or (before.is_input and before.module == own.module) else 1
        usual = max((middle(self._table.errors[:, n]) for n in alike), default=0)
        likely = gain * np.maximum(inherited, max(self.rounding * growth, usual)) * self._cancellation(column)
        allowed = np.maximum(th.TOKEN_MARGIN * likely, self._tolerance)
        ratios, limits = np.nan_to_num(errors / allowed, posinf=math.inf), []
        # Among thousands of healthy tokens a few stand out, so a few alone need a larger error.
        several = np.sort(ratios)[-min(len(ratios), th.SEVERAL_TOKENS + len(ratios) // 200)]
        ratio = float(max(several, ratios.max() / th.LONE_TOKEN))
        for rows, medians in self._groups:
            limit = gain * th.TOKENS_MARGIN * max(medians[self._live + alike].max(initial=0), self.rounding * growth)
            limits.append(limit := max(limit, self._tolerance))
            together = np.minimum(self._errors[rows, column], medians[column]) / limit
            ratios[rows], ratio = np.maximum(ratios[rows], together), max(ratio, float(together.max()))
        self.allowed[column] = min(middle(allowed), max(limits, default=math.inf))
        if ratio <= th.TOKEN_SUSPECT:
            return None
        tokens = ratios > (1 if ratio > 1 else th.TOKEN_SUSPECT)
        return Excess(column, tokens, middle(errors[tokens]), middle(inherited[tokens]), ratio)

    def _is_other_form(self, excess: Excess) -> bool:
        """An engine may order a tensor's columns or rows in its own way, or apply a factor at another point.

        An enclosing module then agrees again.
        """
        table, own = self._table, self._table.columns[excess.column]
        for column in range(excess.column + 1, len(table.columns)):
            outer = table.columns[column].trained
            if outer.is_input or outer.module == own.trained.module or not is_within(own.trained.module, outer.module):
                continue
            errors = table.errors[excess.tokens, column]
            error, is_known = middle(errors), not np.isnan(errors).all()
            is_quiet = is_known and error <= 2 * max(excess.inherited, self.rounding)
            if is_quiet and (excess.error > th.LOST_ON_THE_WAY * max(error, self.rounding) or not own.is_named):
                return True
        return False

    def _judge_router(self, key: tuple[str, int]) -> None:
        table = self._table
        theirs, near = table.training.choices[key][0], th.NEAR_TIE * np.maximum(self._inherited(), self.rounding)
        counterpart = table.generation.choices.get((table.generated_name(key[0]), key[1]))
        if counterpart is None and len(table.generation.choices) == len(table.training.choices):
            counterpart = list(table.generation.choices.values())[list(table.training.choices).index(key)]
        may_be_flipped = self._seems_flipped(key[0]) & ~(theirs["lead"] > near)
        if counterpart is None:
            self.is_flipped |= may_be_flipped
            return
        ours = counterpart[0]
        self.is_flipped |= (ours["experts"] == 0) & may_be_flipped
        differs = (ours["experts"] != theirs["experts"]) & (ours["experts"] != 0) & (theirs["experts"] != 0)
        differs &= ~self.is_flipped
        leads = np.fmax(ours["lead"], theirs["lead"])
        is_common = differs.mean() > th.NEAR_TIE * middle(near)
        if (is_clear := differs & np.where(np.isnan(leads), is_common, leads > near)).any():
            self.first = Flips(key[0], differs if is_clear.sum() > 1 else is_clear, False)
        elif differs.any():
            self.ties.append(Flips(key[0], differs, True))
            self.is_flipped |= differs

    def _seems_flipped(self, router: str) -> Flags:
        """Where a fused kernel hides the engine's choice, the error after the experts tells."""
        table = self._table
        inside = [n for n, own in enumerate(table.columns) if is_within(own.trained.module, owner_of(router))]
        errors = np.nan_to_num(table.errors[:, inside]).max(1, initial=0)
        return np.asarray(errors > th.TOKENS_MARGIN * np.maximum(self._inherited(), self.rounding))


def _medians(errors: Floats) -> Floats:
    """Of each column, or 0 where too few tokens have an error."""
    counts = (~np.isnan(errors)).sum(0)
    medians = np.take_along_axis(np.sort(errors, 0), (np.maximum(counts, 1)[None] - 1) // 2, 0)[0]
    return np.where(counts >= th.MANY_TOKENS, medians, 0)
