"""A monitored run's curves, and its layers and ranks step by step."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainprobe.analysis.compare.checks.curves.compare_curves import compare_curves
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.analysis.monitor.analysis import Health, analyse
from trainprobe.analysis.monitor.job import Lockstep, WholeJob
from trainprobe.analysis.monitor.layers import Order, aligned
from trainprobe.analysis.monitor.replicas import Frames
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.formats.curves.scalars import Steps, Values
from trainprobe.store.folder import open_folder
from trainprobe.store.run.metrics import Frame, Series, find_attempts
from trainprobe.viewer.answers import logged
from trainprobe.viewer.answers.live import state
from trainprobe.viewer.columns import MISSING, Columns, cells, extremes
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site, one_of

CURVES = ("loss", "grad_norm", "lr", "loss_scale", "seconds", "memory")
MAPS = (
    *("activation.rms", "activation.absmax", "activation_gradient.rms", "activation_gradient.underflow"),
    *("gradient.norm", "weight.norm", "update.ratio", "update.lost", "moment2.rms", "routing.busiest", "payload.rms"),
    *("attention.entropy", "attention.max_logit", "routing.entropy"),
)


@dataclasses.dataclass
class _Attempt:
    order: Order = dataclasses.field(default_factory=Order)
    curves: dict[str, list[tuple[int, float]]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    maps: dict[str, Columns] = dataclasses.field(default_factory=lambda: collections.defaultdict(Columns))
    of_ranks: set[str] = dataclasses.field(default_factory=set)  # the metrics that several ranks have


def _shown(frame: Frame) -> dict[str, Series]:
    """A skipped step's gradients have overflowed on purpose."""
    metrics = ("loss", "loss_scale") if "skipped" in frame.metrics else frame.metrics
    return {metric: frame.series(metric) for metric in metrics if frame.series(metric).names}


def _read(site: Site, side: str) -> tuple[Health, dict[int, _Attempt]]:
    """Nothing, for a job that has just started."""
    attempts: dict[int, _Attempt] = collections.defaultdict(_Attempt)

    def listen(number: int, frames: Frames, whole: Frame) -> None:
        attempt = attempts[number]
        attempt.order.learn(whole)
        attempt.of_ranks.update(*(frame.metrics for frame in frames.values() if len(frames) > 1))
        for metric, series in _shown(whole).items():
            if metric in CURVES:
                attempt.curves[metric].append((whole.step, whole.number(metric)))
            elif metric in MAPS:
                attempt.maps[metric].add(whole.step, whole.step, series)

    def read() -> tuple[Health, dict[int, _Attempt]]:
        try:
            return analyse(open_folder(path), [listen]), dict(attempts)
        except TrainprobeError:
            if attempts or state(site, side) != "running":
                raise
            return Health(), {}

    path = site.path_of(Data.METRICS, side)
    return site.remember("health", path, read)


def _frames(site: Site, side: str, attempt: int) -> Iterator[Frames]:
    workers = find_attempts(open_folder(site.path_of(Data.METRICS, side))).get(attempt, {})
    return Lockstep().steps(workers, is_over=True)


def findings(site: Site) -> list[Finding]:
    return _read(site, "target")[0].findings


def compared(site: Site) -> Comparison | None:
    """Of two monitored runs, once both have a step."""

    def compare() -> Comparison | None:
        runs = [open_folder(given.path) for given in site.having(Data.METRICS)]
        if len(runs) < 2 or not all(_read(site, side)[1] for side in ("bench", "target")):
            return None
        return compare_curves(runs[0], runs[1], site.options())

    return site.remember("curves", None, compare)


def curve_differences(site: Site) -> list[Finding]:
    return found.findings if (found := compared(site)) else []


def _offset(site: Site, attempt: int) -> int:
    """The benchmark's number for the target's step 0. Only first attempts are lined up."""
    return found.compared["offset"] if not attempt and (found := compared(site)) else 0


def _thinned(steps: Sequence[int] | Steps, values: Sequence[float] | Values, offset: int = 0) -> list[list[Any]]:
    kept = extremes(values := np.asarray(values))
    return [[int(steps[row]) - offset for row in kept], values[kept].tolist()]


def health(site: Site, attempt: int = 0) -> dict[str, Any]:
    """The curves are by metric and side, in the target's steps."""
    drawn: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    if site.having(Data.CURVES):
        for metric, side, curve in logged.curves(site):
            drawn[metric][side] = _thinned(curve.steps, curve.values)
        return {"attempts": [0], "attempt": 0, "curves": drawn, "maps": [], "shared_maps": [], "of_ranks": []}
    if not (attempts := _read(site, "target")[1]):
        raise TrainprobeError("the job has not finished a step yet; open this view again when it has")
    attempt = attempt if attempt in attempts else min(attempts)
    target = attempts[attempt]
    bench = _read(site, "bench")[1].get(attempt, _Attempt()) if len(site.having(Data.METRICS)) == 2 else _Attempt()
    for metric in CURVES:
        for side, own, offset in (("bench", bench, _offset(site, attempt)), ("target", target, 0)):
            if points := own.curves.get(metric):
                steps, values = zip(*points, strict=True)
                drawn[metric][side] = _thinned(steps, values, offset)
    return {
        "attempts": list(attempts),
        "attempt": attempt,
        "curves": drawn,
        "maps": [metric for metric in MAPS if metric in target.maps],
        "shared_maps": [metric for metric in MAPS if metric in target.maps and metric in bench.maps],
        "of_ranks": sorted(target.of_ranks, key=lambda metric: (metric not in CURVES, metric != "loss", metric)),
    }


def _layers(site: Site, metric: str, attempt: int) -> tuple[Columns, tuple[str, ...]]:
    """The target's, and their names in the forward pass's order."""
    attempts = _read(site, "target")[1]
    found = attempts[one_of(attempt, list(attempts), "attempt")]
    names = (columns := found.maps[one_of(metric, list(found.maps), "metric")]).names()
    if metric.startswith(("gradient", "weight", "update", "moment")):
        return columns, tuple(found.order.of_weights(names))
    is_of_modules = metric.startswith(("activation", "attention"))
    return columns, tuple(sorted(names, key=found.order.place)) if is_of_modules else names


def heat(site: Site, metric: str, attempt: int = 0) -> dict[str, Any]:
    columns, names = _layers(site, metric, attempt)
    return {"names": names, "steps": columns.steps(), "values": cells(columns.grid(names))}


def _beside_the_benchmark(site: Site, attempt: int) -> dict[str, tuple[Columns, Columns, Columns]]:
    """By metric, in the target's columns: the benchmark's values, the ratios, and their inverses.

    A ratio is of one step in both runs. Those of merged columns would set different steps against each other.
    """
    found: dict[str, tuple[Columns, Columns, Columns]] = collections.defaultdict(
        lambda: (Columns(), Columns(), Columns())
    )
    benchs, targets = (map(WholeJob().frame, _frames(site, side, attempt)) for side in ("bench", "target"))
    bench, offset = next(benchs, None), _offset(site, attempt)
    for target in targets:
        while bench is not None and bench.step < target.step + offset:
            bench = next(benchs, None)
        others = _shown(bench) if bench is not None and bench.step == target.step + offset else {}
        for metric, (names, ours) in ((metric, own) for metric, own in _shown(target).items() if metric in MAPS):
            theirs = aligned(others[metric], names, MISSING) if metric in others else np.full(len(names), MISSING)
            with np.errstate(all="ignore"):
                ratios = np.where(ours == theirs, 1, np.abs(ours / theirs).clip(1e-30, 1e30))
            both = (np.where(theirs == MISSING, MISSING, own) for own in (ratios, 1 / ratios))
            for columns, values in zip(found[metric], (theirs, *both), strict=True):
                columns.add(target.step, target.step, Series(names, values))
    return found


def against(site: Site, metric: str, attempt: int = 0) -> dict[str, Any]:
    """For each cell of `heat`: the benchmark's value, and of its steps' ratios the one that is furthest from 1."""
    columns, names = _layers(site, metric, attempt)
    found = site.remember("against", attempt, lambda: _beside_the_benchmark(site, attempt))[metric]
    # A running job may have added steps since `heat` was read.
    bench, above, below = (own.grid(names)[:, : len(columns.columns)] for own in found)
    return {"bench": cells(bench), "ratios": cells(np.where(below > above, 1 / below, above))}


def ranks(site: Site, metric: str, attempt: int = 0) -> dict[str, Any]:
    """Of a metric with many names, a rank's largest value stands for all."""
    columns = Columns()
    for frames in _frames(site, "target", attempt):
        largest = {str(rank): own.values.max() for rank, frame in frames.items() if (own := _shown(frame).get(metric))}
        if largest:
            step = next(iter(frames.values())).step
            columns.add(step, step, Series(tuple(largest), np.array(list(largest.values()))))
    one_of(metric, [metric] * bool(columns.columns), "metric")
    names = tuple(sorted(columns.names(), key=int))
    return {"names": names, "steps": columns.steps(), "values": cells(columns.grid(names))}
