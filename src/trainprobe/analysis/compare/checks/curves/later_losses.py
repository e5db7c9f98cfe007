"""Whether the losses of two recorded jobs diverge in the steps that were not recorded."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.curves.divergence import NOT_FINITE, Gaps, find_parting
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Values
from trainprobe.store.run.reader import Run


def later_divergence(bench: Run, target: Run, compared: Collection[int], *, only_non_finite: bool) -> Finding | None:
    ours, theirs = bench.losses, target.losses
    steps = sorted(ours.by_step.keys() & theirs.by_step.keys())
    if not set(steps).difference(compared):
        return None
    first, second = (np.array([losses.by_step[step] for step in steps]) for losses in (ours, theirs))
    # Some of the ranks of two layouts have seen other samples.
    is_partial = any(len(run.workers) < run.world_size for run in (bench, target))
    is_same_data = not is_partial or (bench.world_size, bench.workers.keys()) == (
        target.world_size,
        target.workers.keys(),
    )
    with np.errstate(all="ignore"):
        gaps = _gaps(first, second / _constant_factor(first, second))
    # A step that a loss scaler skips may have overflowed, on purpose.
    is_lost = (np.isfinite(first) != np.isfinite(second)) & ~_passes(
        steps, ours.skipped | theirs.skipped, first, second
    )
    gaps = np.where(is_lost, NOT_FINITE, gaps if is_same_data and not only_non_finite else 0.0)
    curve = Gaps(np.array(steps), ("",), first[:, None], second[:, None], gaps[:, None])
    parting = find_parting({"loss": curve}, sorted(ours.skipped ^ theirs.skipped), starts_alike=True)
    lost = [step for step, gone in zip(steps, is_lost, strict=True) if gone]
    starts = [*([parting.step] if parting else []), *lost[:1]]
    step = next((step for step in steps if starts and step >= min(starts) and step not in compared), None)
    if step is None:
        return None
    is_sudden = parting is None or parting.is_sudden
    shown = step if is_sudden else steps[-1]
    when = f"diverge at step {step}" if is_sudden else f"diverge gradually from about step {step}"
    message = (
        f"the recorded steps agree, but the losses {when}: {'' if is_sudden else f'at step {shown} '}the target's is "
        f"{theirs.by_step[shown]:.5g} and the benchmark's {ours.by_step[shown]:.5g}"
    )
    if only_non_finite:
        message = message.removeprefix("the recorded steps agree, but ")
    if lost and lost[0] > step:
        message += f"; at step {lost[0]} only one is finite"
    # The update that is at fault comes before the first loss that shows it.
    there = f"{max(0, step - 2)}-{step}"
    evidence = {"sudden": is_sudden, "record_steps": there}
    advice = f"Record both jobs with --steps {there}, and compare those runs."
    return Finding("warning", "losses-diverge", message, advice, step=step, evidence=evidence)


def _passes(steps: list[int], skipped: set[int], first: Values, second: Values) -> NDArray[np.bool_]:
    """The skipped steps after which both jobs have a finite loss again."""
    recovered = np.flatnonzero(np.isfinite(first) & np.isfinite(second))
    last = steps[recovered[-1]] if len(recovered) else -1
    return np.array([step in skipped and step < last for step in steps])


def _constant_factor(first: Values, second: Values) -> float:
    """A rank's loss is a mean in one script, and its part of a sum, or a scaled one, in another."""
    ratio = float(second[0] / first[0])
    if not 1e-30 < ratio < 1e30:
        return 1.0
    whole = round(ratio) if ratio >= 1 else 1 / round(1 / ratio)
    return whole if abs(ratio / whole - 1) < th.ALIKE else ratio if abs(math.log(ratio)) > th.SCALED_LOSS else 1.0


def _gaps(first: Values, second: Values) -> Values:
    """The logarithm of the ratio, or what stands for it where a loss passes through zero."""
    finite = first[np.isfinite(first)]
    if not len(finite):
        return np.zeros(len(first))
    if finite.min() < 0 or not finite[0]:
        gaps = np.arcsinh((second - first) / max(float(np.quantile(np.abs(finite), 0.9)), th.CANCELLED_LOSS))
    else:
        floor = th.LEARNT_AWAY * finite[0]
        gaps = np.sign(second - first) * np.log1p(np.abs(second - first) / (np.clip(second, 0, first) + floor))
    found: Values = np.where(np.isfinite(gaps), np.clip(gaps, -NOT_FINITE / 4, NOT_FINITE / 4), 0.0)
    return found
