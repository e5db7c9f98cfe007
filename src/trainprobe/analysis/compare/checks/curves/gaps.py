"""Two runs' curves, and the logarithms of their ratios."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.monitor.analysis import no_steps
from trainprobe.analysis.monitor.job import Lockstep, WholeJob
from trainprobe.analysis.monitor.layers import Order, aligned
from trainprobe.store.folder import Folder
from trainprobe.store.run.metrics import Series, Values, find_attempts

EVERY_STEP = ("lr", "loss", "grad_norm", "gradient.norm")
EVERY_SAMPLE = ("weight.norm", "activation.rms", "activation_gradient.rms", "update.ratio")
NOT_FINITE = 100.0  # the gap where only one run has a number
_NOISE = 5e-3  # of the usual gradient. A key bias's is all rounding, and Adam turns that into full-size updates


class Curves:
    """Of a job's first attempt, with its ranks joined."""

    def __init__(self, run: Folder) -> None:
        workers, job = find_attempts(run).get(0, {}), WholeJob()
        self.ranks, self.order = sorted(workers), Order()
        self.points: dict[str, dict[int, Series]] = {metric: {} for metric in (*EVERY_STEP, *EVERY_SAMPLE)}
        self.batches: dict[int, float] = {}
        self.steps: list[int] = []
        self.skipped: set[int] = set()
        for frames in Lockstep().steps(workers, is_over=True):
            if len(frames) < len(workers) or any("unfinished" in frame.metrics for frame in frames.values()):
                continue
            whole, first = job.frame(frames), frames[self.ranks[0]]
            self.order.learn(whole)
            self.steps.append(whole.step)
            if "skipped" in whole.metrics:
                self.skipped.add(whole.step)
            if "batch" in first.metrics:
                self.batches[whole.step] = first.number("batch")
            # A skipped step has a loss, but its gradients have overflowed on purpose.
            for metric in ("loss",) if "skipped" in whole.metrics else self.points.keys() & whole.metrics.keys():
                names, values = whole.series(metric)
                self.points[metric][whole.step] = Series(names, values.copy())  # a view would keep its whole file
        if not self.steps:
            raise no_steps(run)


@dataclasses.dataclass
class Gaps:
    """A row for each step, and a column for each name."""

    steps: NDArray[np.int64]
    names: tuple[str, ...]
    bench: Values
    target: Values
    logs: Values

    def row_at(self, step: int) -> int:
        """The first at or after it."""
        return int(np.searchsorted(self.steps, step))


def _gaps(metric: str, bench: dict[int, Series], target: dict[int, Series]) -> Gaps | None:
    steps = sorted(bench.keys() & target.keys())
    theirs = {name for names in {target[step].names for step in steps} for name in names}
    layouts = dict.fromkeys(bench[step].names for step in steps)
    names = tuple(name for name in dict.fromkeys(name for names in layouts for name in names) if name in theirs)
    if not names:
        return None
    absent = 0.0 if metric == "gradient.norm" else -np.inf
    first, second = (np.stack([aligned(run[step], names, absent) for step in steps]) for run in (bench, target))
    sizes = np.where(np.isfinite(first), np.abs(first), 0)
    # Ratios of what is next to nothing say nothing: a loss that has been learnt away, or a gradient of noise.
    floor = 0.02 * sizes[0] if metric == "loss" else 1e-3 * np.median(sizes, axis=1, keepdims=True) + 1e-300
    logs = np.log((np.abs(second) + floor) / (np.abs(first) + floor))
    logs = np.where(np.isfinite(logs), logs, NOT_FINITE * (np.isfinite(first) != np.isfinite(second)))
    logs[np.isneginf(first) | np.isneginf(second)] = 0
    return Gaps(np.array(steps), names, first, second, logs)


def gaps_between(bench: Curves, target: Curves) -> dict[str, Gaps]:
    with np.errstate(all="ignore"):
        found = {m: gaps for m in bench.points if (gaps := _gaps(m, bench.points[m], target.points[m])) is not None}
    if (gradients := found.get("gradient.norm")) is not None:
        usual = np.median(np.nan_to_num(gradients.bench, posinf=0), axis=0)
        noise = {
            name for name, size in zip(gradients.names, usual, strict=True) if 0 < size < _NOISE * np.median(usual)
        }
        for gaps in (found[metric] for metric in ("gradient.norm", "weight.norm", "update.ratio") if metric in found):
            gaps.logs[:, [name in noise for name in gaps.names]] = 0
    if (updates := found.get("update.ratio")) is not None and (weights := found.get("weight.norm")) is not None:
        sizes = [
            aligned(Series(weights.names, weights.logs[weights.row_at(s)]), updates.names, 0) for s in updates.steps
        ]
        updates.logs += np.where(np.isfinite(updates.bench) & (updates.logs != 0), sizes, 0)  # the updates' own sizes
    if len(bench.ranks) != len(target.ranks):
        found.pop("update.ratio", None)  # shards are sampled at other elements
        for gaps in (found[metric] for metric in ("loss", "activation_gradient.rms") if metric in found):
            gaps.logs -= _split_factor(float(np.median(gaps.logs[0])), len(target.ranks) / len(bench.ranks))
    return found


def _split_factor(first_gap: float, ratio: float) -> float:
    """A rank's loss is a mean in one script, and its part of a sum in another."""
    factors = np.log(np.arange(1, round(max(ratio, 1 / ratio)) + 1)) * np.sign(first_gap)
    return first_gap if np.abs(factors - first_gap).argmin() else 0.0
