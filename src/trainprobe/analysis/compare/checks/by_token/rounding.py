"""Finding the first point and token at which the error is more than rounding explains.

Rounding errors grow along the model, so each point is judged against the largest error before it.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.by_token.table import Flags, Floats, Table, is_within, middle
from trainprobe.common.module_paths import owner_of
from trainprobe.numerics import dtypes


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
        self.dtype = table.training.dtype_in("")
        self.rounding = max(th.TOKEN_ROUNDINGS * dtypes.unit(self.dtype), th.LEAST_TOKEN_ERROR)
        self.first: Excess | Flips | None = None
        self.suspect: Excess | None = None
        self.ties: list[Flips] = []
        self.is_flipped: Flags = np.zeros(count, bool)  # or it may be, where the engine's choice is not seen
        self.allowed: dict[int, float] = {}  # by column: the error that most tokens together would be blamed for
        self.last_error = 0.0  # the median at the last point
        self._so_far: Floats = np.zeros(count)
        self._groups = [table.is_decoded, ~table.is_decoded]
        self._medians = [0.0, 0.0]
        self._scan()

    def _scan(self) -> None:
        table, last = self._table, -1
        routers = sorted(table.training.choices.items(), key=lambda item: item[1][1])
        for column, own in enumerate(table.columns):
            while routers and routers[0][1][1] <= own.number and self.first is None:
                self._judge_router(routers.pop(0)[0])
            if self.first is not None:
                return
            # Each module that lies between two points adds its own rounding.
            unseen = own.number - last - 1 if len(table.training.points) > 1 else len(table.training.model.modules)
            excess = self._judge(column, self.rounding * math.sqrt(1 + unseen / 2))
            if excess is not None and self._is_other_form(excess):
                continue
            if excess is not None and excess.ratio > 1:
                self.first = excess
                return
            self.suspect, last = self.suspect or excess, own.number
            errors = np.nan_to_num(table.errors[:, column])
            self._so_far = np.maximum(self._so_far, errors)
            self._medians = [
                max(known, middle(table.errors[group, column]))
                for known, group in zip(self._medians, self._groups, strict=True)
            ]
            self.last_error = middle(table.errors[self._untouched(), column])

    def _untouched(self) -> Flags:
        """The tokens that no other choice of experts has reached."""
        return self._table.from_earlier_tokens(self.is_flipped.astype(float)) == 0

    def _inherited(self) -> Floats:
        earlier = th.FROM_EARLIER_TOKENS * self._table.from_earlier_tokens(self._so_far)
        return np.maximum(np.maximum(self._so_far, earlier), np.where(self._table.is_decoded, *self._medians))

    def _judge(self, column: int, rounding: float) -> Excess | None:
        errors, inherited = np.where(self.is_flipped, np.nan, self._table.errors[:, column]), self._inherited()
        allowed = np.maximum(th.TOKEN_MARGIN * np.maximum(inherited, rounding), self._tolerance)
        ratios = np.nan_to_num(errors / allowed, posinf=math.inf)
        ratio, tokens = float(ratios.max()), ratios > min(1, th.TOKEN_SUSPECT * ratios.max())
        self.allowed[column] = middle(allowed)
        for group, known in zip(self._groups, self._medians, strict=True):
            group = group & self._untouched() & ~np.isnan(errors)
            if group.sum() >= th.MANY_TOKENS:
                limit = max(th.TOKENS_MARGIN * max(known, rounding), self._tolerance)
                self.allowed[column] = min(self.allowed[column], limit)
                if (together := middle(errors[group]) / limit) > min(1, ratio):
                    ratio, tokens = (
                        max(ratio, together),
                        (ratios > 1) | (group & (errors > min(1, together) * limit * 0.99)),
                    )
        if ratio <= th.TOKEN_SUSPECT:
            return None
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
        if counterpart is None:
            self.is_flipped |= self._seems_flipped(key[0]) & ~(theirs["lead"] > near)
            return
        ours = counterpart[0]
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
        return errors > th.TOKENS_MARGIN * np.maximum(self._inherited(), self.rounding)
