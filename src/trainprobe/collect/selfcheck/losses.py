"""What the loss counts, read from the gradient of the logits.

For cross-entropy, however it is written, a position's gradient is `weight * (softmax - one_hot(target))`. So it tells
which positions count, against which token, and by how much.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from trainprobe.collect.callsite import NOWHERE, Site
from trainprobe.collect.selfcheck.batch import Batch
from trainprobe.collect.selfcheck.framework import Framework, Tensor, Values
from trainprobe.collect.selfcheck.layout import Kind, Layout, View
from trainprobe.collect.selfcheck.trace import ModuleKey
from trainprobe.store.run.selfcheck import Check, Outcome, Status

_ELEMENTS = 1 << 24  # widened at a time
_TARGETS_SHARE = 0.35  # of a row's gradient. It is a half, less what label smoothing and other terms take.
_MOST = 0.9
_SHIFTS = (1, 0, 2, -1, 3)
_LEAST_TOKENS = 6
_UNEQUAL = 1.05  # times the count of another micro-batch


@dataclasses.dataclass
class Targets:
    """By sample and position."""

    tokens: Values  # -1 where there is none, or it lies in another rank's part of the vocabulary
    weights: Values  # 0 where the position is not counted
    width: int
    view: View
    head: ModuleKey | None = None  # the call that returned the logits


@dataclasses.dataclass
class MicroBatch:
    step: int
    model: int
    batch: Batch | None  # only the first few are kept
    heads: list[Targets] = dataclasses.field(default_factory=list)
    loss: tuple[str, Site] | None = None  # the call that computed it
    mean: tuple[int, float] | None = None  # of a loss without logits: how many terms it has, and the weight of each
    backward: tuple[int, Site] | None = None  # that call's number, and its place

    def weighting(self) -> tuple[int, float] | None:
        """How many terms count, and the weight of each. None unless they have one."""
        if not self.heads:
            return self.mean
        weights = self.heads[0].weights[self.heads[0].weights != 0]
        if not len(weights):
            return None
        middle = float(np.median(weights))
        return (len(weights), middle) if np.mean(abs(weights / middle - 1) < 0.2) > _MOST / 2 + 0.25 else None


def watch_logits(
    framework: Framework,
    tensor: Tensor,
    layout: Layout,
    found: Callable[[Targets], None],
    guarded: Callable[..., object],
) -> bool:
    """Calls `found` in the backward pass, if the tensor turns out to hold logits. False if it cannot."""
    view, width = layout.view(tuple(tensor.shape)), tensor.shape[-1] if tensor.shape else 0
    is_shaped = view.kind is not Kind.WHOLE and view.rows * view.length * width == math.prod(tensor.shape)
    likeliest: list[tuple[Values, Values]] = []

    def arrived(gradient: Tensor) -> None:
        if likeliest and (targets := _targets(framework, gradient, view, *likeliest.pop())) is not None:
            found(Targets(*targets, width, view))

    if (
        is_shaped
        and width > 1
        and framework.array(tensor) is not None
        and framework.on_gradient(tensor, functools.partial(guarded, arrived))
    ):
        likeliest.append(_likeliest(framework, tensor))
    return bool(likeliest)


def _chunks(framework: Framework, tensor: Tensor) -> list[tuple[slice, Tensor]]:
    array = framework.array(tensor)
    assert array is not None
    rows = array.reshape(-1, array.shape[-1])
    count = max(1, _ELEMENTS // rows.shape[1])
    return [(part := slice(start, start + count), rows[part]) for start in range(0, len(rows), count)]


def _likeliest(framework: Framework, logits: Tensor) -> tuple[Values, Values]:
    """Each row's two likeliest tokens, and their probabilities. One of them is not the target."""
    xp, tokens, chances = framework.arrays, [], []
    for _, chunk in _chunks(framework, logits):
        wide = framework.widened(chunk)
        top = xp.amax(wide, -1)[:, None]
        odds = xp.exp(wide - top)
        others = xp.where(wide < top, odds, 0)
        tokens.append([framework.to_host(own.argmax(-1)) for own in (odds, others)])
        chances.append([framework.to_host(xp.amax(own, -1) / odds.sum(-1)) for own in (odds, others)])
    return np.concatenate(tokens, 1), np.concatenate(chances, 1)


def _targets(
    framework: Framework, gradient: Tensor, view: View, likeliest: Values, chances: Values
) -> tuple[Values, Values] | None:
    xp = framework.arrays
    columns: list[list[Values]] = []
    for part, chunk in _chunks(framework, gradient):
        wide = framework.widened(chunk)
        rows, sizes = framework.constant(np.arange(len(wide)), wide), abs(wide)
        # A sure but wrong prediction is as large as the target. Only a negative weight makes the target positive.
        is_negative = -xp.amin(wide, -1) >= _TARGETS_SHARE * sizes.sum(-1)
        top = xp.where(is_negative, wide.argmin(-1), wide.argmax(-1))
        at_likeliest = [wide[rows, framework.constant(own[part], wide)] for own in likeliest]
        columns.append(list(map(framework.to_host, (top, wide[rows, top], sizes.sum(-1), wide.sum(-1), *at_likeliest))))
    tokens, peaks, sizes, sums, first, second = np.concatenate(columns, 1).astype(np.float64)
    counts = sizes > 0
    has_target = counts & (abs(peaks) >= _TARGETS_SHARE * sizes) & (peaks * (sums - peaks) <= 0)
    is_elsewhere = counts & ~has_target & (abs(sums) > _MOST * sizes)
    if not np.isfinite(sizes).all() or not has_target.any() or (has_target | is_elsewhere).sum() < _MOST * counts.sum():
        return None
    is_first = likeliest[0] != tokens
    weights = np.where(is_first, first, second) / np.maximum(np.where(is_first, *chances), 1e-30)
    return view.of(np.where(has_target, tokens, -1).astype(int))[:, :, 0], view.of(weights * counts)[:, :, 0]


def shift_of(targets: Targets, batch: Batch) -> int | None:
    """How far ahead of its position each target stands among the tokens. None if the targets are other tokens."""
    if not batch.has_tokens or targets.view.kind is not Kind.TOKENS or batch.tokens.shape != targets.tokens.shape:
        return None
    tokens, length = batch.tokens % targets.width, batch.tokens.shape[1]
    scores: dict[int, float] = {}
    for shift in _SHIFTS:
        places = np.arange(length) + shift - batch.lag
        inside = (places >= 0) & (places < length)
        later = np.clip(places, 0, length - 1)
        # Where a token follows itself, as padding does, every shift fits.
        known = (targets.tokens >= 0) & inside & batch.real & batch.real[:, later]
        if known.sum() >= _LEAST_TOKENS and len(np.unique(targets.tokens[known])) > 2:
            scores[shift] = float(np.mean(targets.tokens[known] == tokens[:, later][known]))
    best = max(scores, key=lambda shift: scores[shift], default=None)
    return best if best is not None and scores[best] >= _MOST else None


def transposed(targets: Targets) -> Targets:
    return dataclasses.replace(targets, tokens=targets.tokens.T, weights=targets.weights.T)


def _failed(check: Check, code: str, message: str, micro_batch: MicroBatch) -> Outcome:
    op, (file, line) = micro_batch.loss or ("backward", micro_batch.backward[1] if micro_batch.backward else NOWHERE)
    return Outcome(check, Status.FAILED, message, code, "", op, file, line, step=micro_batch.step)


def check_labels(micro_batches: list[MicroBatch], *, is_causal: bool) -> Outcome:
    """Of one model."""
    outcome = Outcome(Check.LABELS, Status.SKIPPED, "no cross-entropy over logits for each token was seen")
    for own in micro_batches:
        batch = own.batch
        heads = [head for head in own.heads if batch and head.tokens.shape == batch.real.shape and head.view.length > 1]
        if batch is None or not heads or not batch.has_tokens:
            continue
        shifts = [shift_of(head, batch) for head in heads]
        # Further heads may predict later tokens.
        shift = min((shift for shift in shifts if shift is not None), key=_SHIFTS.index, default=None)
        if shift not in (1, None) and (is_causal or shift != 0):
            words = {0: "its own token", -1: "the token before it"}.get(shift or 0, f"the token {shift} places on")
            return _failed(
                Check.LABELS, "labels-shifted", f"the loss pairs each position with {words}, not the next", own
            )
        counted = heads[shifts.index(shift)].weights != 0
        # The first padding token may stand for the end of the text, and the last one predicts its start.
        is_padding = ~batch.real & ~np.roll(batch.real, -1, 1) & ~np.roll(batch.real, batch.lag, 1)
        if (padding := int((counted & is_padding).sum())) > len(counted):
            message = f"the loss counts padding: {padding} of its {counted.sum()} positions"
            return _failed(Check.LABELS, "loss-counts-padding", message, own)
        if shift == 1 and not batch.lag and _leaves_out_ends(batch, counted):
            message = "the loss leaves out each text's end token, which is also the padding token"
            return _failed(Check.LABELS, "end-token-ignored", message, own)
        if shift == 1:
            outcome = Outcome(
                Check.LABELS, Status.PASSED, "the loss pairs each position with the next token, and counts no padding"
            )
        elif outcome.status is Status.SKIPPED:
            outcome.message = "the targets are not the next tokens of a causal model; no padding is counted"
    return outcome


def _leaves_out_ends(batch: Batch, counted: Values) -> bool:
    """The mask says that it is real, and the token before it is a target."""
    rows = np.flatnonzero(~batch.real.all(1) & (batch.real.sum(1) > 2))
    last = batch.real.shape[1] - 1 - batch.real[rows, ::-1].argmax(1)
    is_end = np.isin(batch.tokens[rows, last], batch.tokens[~batch.real]) & counted[rows, last - 2]
    return bool(is_end.any() and not counted[rows, last - 1][is_end].any())


def check_accumulation(micro_batches: list[MicroBatch]) -> Outcome:
    """Of one model. The whole batch's gradient gives every token one weight."""
    steps: dict[tuple[int, Site | None], list[tuple[MicroBatch, tuple[int, float] | None]]] = {}
    for own in micro_batches:
        if own.backward is not None:
            steps.setdefault((own.step, own.backward[1]), []).append((own, own.weighting()))
    outcome = Outcome(Check.ACCUMULATION, Status.SKIPPED, "a step has one micro-batch")
    # Passes that share a backward pass are the terms of one loss.
    for parts in (parts for parts in steps.values() if len({own.backward for own, _ in parts}) == len(parts) > 1):
        known = [weighting for _, weighting in parts if weighting is not None]
        if len(known) < len(parts) or min(weight for _, weight in known) <= 0:
            reason = "the loss is no plain mean over tokens or samples"
        elif _spread(counts := np.array([count for count, _ in known])) < math.log(_UNEQUAL):
            reason = "the micro-batches count equally many tokens or samples, so any mean is right"
        elif _spread((weights := np.array([weight for _, weight in known])) * counts) < _spread(weights) / 3:
            message = (
                f"each micro-batch is averaged by itself, although they count {counts.min()} to {counts.max()} "
                f"tokens or samples; one weighs up to {weights.max() / weights.min():.2f} times as much as another"
            )
            return _failed(Check.ACCUMULATION, "mean-of-means", message, parts[0][0])
        elif _spread(weights) < _spread(counts) / 3:
            outcome = Outcome(Check.ACCUMULATION, Status.PASSED, "every token of the micro-batches has the same weight")
            continue
        else:
            reason = "the loss is no plain mean over tokens or samples"
        outcome.message = reason if outcome.status is Status.SKIPPED else outcome.message
    return outcome


def _spread(values: Values) -> float:
    return math.log(values.max() / values.min())
