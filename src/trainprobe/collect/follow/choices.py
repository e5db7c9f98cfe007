"""Putting a leader's discrete choice in the place of the follower's, and measuring how near a tie it was."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trainprobe.collect.follow.party import Choice, Tensors, Values


class Change(NamedTuple):
    changed: int
    total: int
    loss: float  # the largest distance between the scores of the two choices
    largest: float  # of the scores
    result: Values
    chosen_scores: Values | None

    def apply(self, tensors: Tensors, choice: Choice) -> None:
        """In place, so that the backward pass finds the leader's choice among its saved tensors."""
        tensors.write(choice.result, self.result)
        if self.chosen_scores is not None:
            tensors.write(choice.chosen_scores, self.chosen_scores)


def change_to(leaders: Values, tensors: Tensors, choice: Choice) -> Change | None:
    """None if they agree, or if the leader's choice is none among these scores."""
    own = tensors.read(choice.result)
    if own is None or np.array_equal(own, leaders := leaders.reshape(own.shape)):
        return None
    if (scores := tensors.read(choice.scores)) is None:
        return None
    differs, chosen = own != leaders, None
    with np.errstate(invalid="ignore"):
        if choice.other is not None:
            other = choice.other if isinstance(choice.other, int | float) else tensors.read(choice.other)
            if other is None:
                return None
            gaps = np.broadcast_to(np.abs(scores.astype(np.float64) - other), own.shape)[differs]
        else:
            axis, flat = choice.axis or 0, scores.reshape(-1) if choice.axis is None else scores
            if not 0 <= leaders.min() <= leaders.max() < flat.shape[axis]:
                return None
            shape = list(flat.shape)
            shape[axis] = -1
            ours, theirs = (
                np.take_along_axis(flat, np.clip(each.reshape(shape), 0, flat.shape[axis] - 1), axis).astype(np.float64)
                for each in (own, leaders)
            )
            if choice.chosen_scores is not None and (chosen := tensors.read(choice.chosen_scores)) is not None:
                chosen = np.where(differs, theirs.reshape(own.shape), chosen)
            if not choice.is_ordered:
                ours, theirs = np.sort(ours, axis), np.sort(theirs, axis)
            gaps = np.abs(ours - theirs)[ours != theirs]
    sizes = np.abs(scores[np.isfinite(scores)].astype(np.float64))
    loss = float(np.nan_to_num(gaps, nan=0.0, posinf=np.inf).max(initial=0.0))
    return Change(int(differs.sum()), own.size, loss, float(sizes[sizes < 1e30].max(initial=0.0)), leaders, chosen)
