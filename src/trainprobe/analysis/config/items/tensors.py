"""The `weights` and `dataset` items."""

from __future__ import annotations

import base64
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.config.rows import Level, Row
from trainprobe.numerics import fingerprint, onebit
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit
from trainprobe.store.config import Config, TensorSummary

_STATISTICS = ("max", "min", "mean", "norm")
_DIFFERENCES = tuple(f"{name}_relative_diff" for name in _STATISTICS)
WEIGHT_COLUMNS = ("step", "rank", "weight_name", "equal", *_DIFFERENCES, "error")
BATCH_COLUMNS = ("step", "rank", "tag", "equal", *_DIFFERENCES, "error")
_NOISE = 10 * FLOAT32  # one tensor's fingerprint, computed on two kinds of device
_NORM_NOISE = 1e-2  # msprobe takes a batch's norm in its own dtype, and sums a large weight in float32
_SHARE_OF_TRAINING = 0.5
_ADVICE = {
    "weight": "Load one checkpoint in both jobs: one seed gives different weights on different devices.",
    "batch": "Check the data files, the tokenizer, the sampler's seed and the number of ranks.",
}

Tensors = dict[str, TensorSummary]


class Judgement(NamedTuple):
    level: Level
    what: str = ""  # empty if they are equal
    error: float | None = None


def compare_weights(bench: Config, cmp: Config) -> list[Row]:
    rows: list[Row] = []
    first: Tensors | None = None
    has_buffers = not (bench.is_from_msprobe or cmp.is_from_msprobe)
    for step, pair in enumerate(zip(bench.micro_steps, cmp.micro_steps, strict=False)):
        if all(side.weights is not None for side in pair):
            ours, theirs = (
                {n: t for n, t in (side.weights or {}).items() if has_buffers or not t.is_buffer} for side in pair
            )
            found = list(_rows("weight", "weight_name", step, bench.rank, ours, theirs))
            # Adam turns rounding noise into large errors in single weights, so only the whole can be judged.
            if first is not None and _apart(ours, theirs) <= _SHARE_OF_TRAINING * _apart(ours, first):
                for row in (row for row in found if row.level != "pass"):
                    row.level, row.why = "pass", "It is small beside what training has changed."
            first = ours if first is None else first
            rows += found
    return rows


def _apart(ours: Tensors, theirs: Tensors) -> float:
    judged = [(judge(ours[name], theirs[name]), ours[name].norm or 1.0) for name in ours.keys() & theirs.keys()]
    return math.hypot(
        *((math.inf if j.error is None and j.level == "error" else j.error or 0) * norm for j, norm in judged)
    )


def compare_batches(bench: Config, cmp: Config) -> list[Row]:
    rows: list[Row] = []
    for step, (ours, theirs) in enumerate(zip(bench.micro_steps, cmp.micro_steps, strict=False)):
        if ours.batch is None or theirs.batch is None:
            continue
        if _is_of_graph(ours.batch) != _is_of_graph(theirs.batch):
            rows += _rows_across_modes(step, bench.rank, ours.batch, theirs.batch)
        else:
            # One script may pass by position what the other passes by name.
            only_ours = [name for name in ours.batch if name not in theirs.batch]
            only_theirs = [name for name in theirs.batch if name not in ours.batch]
            renamed = dict(zip(only_theirs, only_ours, strict=True)) if len(only_ours) == len(only_theirs) else {}
            batch = {renamed.get(name, name): tensor for name, tensor in theirs.batch.items()}
            rows += _rows("batch", "tag", step, bench.rank, ours.batch, batch)
    return rows


def _is_of_graph(batch: Tensors) -> bool:
    return any(name.startswith("graph.") for name in batch)


def _rows_across_modes(step: int, rank: int, bench: Tensors, cmp: Tensors) -> Iterator[Row]:
    """A graph's arguments hold the model's among others, such as the labels, and in any order."""
    graph, eager = (bench, cmp) if _is_of_graph(bench) else (cmp, bench)
    for name, tensor in eager.items():
        alike = [other for other in graph.values() if other.shape == tensor.shape]
        alike = alike or [other for other in graph.values() if _has_other_batch_size(other, tensor)]
        if not alike:
            what = f"{name} is made inside the other job's graph, so it was not compared"
            yield Row("warning", "batch-differs", what, "", {"step": step, "rank": rank, "tag": name}, [rank], step)
            continue
        twin = min(alike, key=functools.partial(_unlikeness, tensor))
        ours, theirs = (twin, tensor) if graph is bench else (tensor, twin)
        yield from _rows("batch", "tag", step, rank, {name: ours}, {name: theirs})


def _has_other_batch_size(ours: TensorSummary, theirs: TensorSummary) -> bool:
    return bool(ours.shape and theirs.shape and (ours.dtype, ours.shape[1:]) == (theirs.dtype, theirs.shape[1:]))


def _unlikeness(ours: TensorSummary, theirs: TensorSummary) -> tuple[bool, bool, float]:
    judged = judge(ours, theirs)
    return judged.level == "error", ours.dtype != theirs.dtype, judged.error or 0.0


def _rows(kind: str, column: str, step: int, rank: int, bench: Tensors, cmp: Tensors) -> Iterator[Row]:
    for name in {**bench, **cmp}:
        ours, theirs = bench.get(name), cmp.get(name)
        cells: dict[str, object] = {"step": step, "rank": rank, column: name}
        if ours is None or theirs is None:
            is_buffer = (ours or cmp[name]).is_buffer
            judged = Judgement("warning" if is_buffer else "error", f"is only in {'bench' if ours else 'cmp'}")
        else:
            judged = judge(ours, theirs)
            cells |= dict(zip(_DIFFERENCES, _relative_differences(ours, theirs), strict=True))
        advice = _ADVICE[kind] if judged.level == "error" else ""
        cells |= {"equal": not judged.what, "error": judged.error}
        yield Row(judged.level, f"{kind}-differs", judged.what and f"{name} {judged.what}", advice, cells, [rank], step)


def _relative_differences(ours: TensorSummary, theirs: TensorSummary) -> list[float | None]:
    pairs = ((getattr(ours, name), getattr(theirs, name)) for name in _STATISTICS)
    return [None if None in (a, b) else 0.0 if a == b else abs(a - b) / abs(a) if a else None for a, b in pairs]


def _row_of(tensor: TensorSummary) -> NDArray[np.float64]:
    return np.frombuffer(base64.b64decode(tensor.fingerprint), "<f4").astype(np.float64)


def judge(ours: TensorSummary, theirs: TensorSummary) -> Judgement:
    if None in (ours.norm, theirs.norm):
        return Judgement("warning", "could not be read, so it was not compared")
    if not (ours.fingerprint and theirs.fingerprint):
        return _by_statistics(ours, theirs)
    if ours.shape != theirs.shape:
        return Judgement("error", f"has shape {ours.shape} in bench and {theirs.shape} in cmp")
    bench, cmp = _row_of(ours), _row_of(theirs)
    counts = [(row[fingerprint.NANS], row[fingerprint.INFS] + row[fingerprint.EXTREMES]) for row in (bench, cmp)]
    is_moved = abs(bench[fingerprint.PATTERN] - cmp[fingerprint.PATTERN]) > 1e-3 * math.sqrt(abs(sum(counts[0])))
    if counts[0] != counts[1] or is_moved:
        return Judgement("error", "has NaN, infinite or masked elements in other places")
    dtypes = f"is {ours.dtype} in bench and {theirs.dtype} in cmp" if ours.dtype != theirs.dtype else ""
    is_exact = not (is_float(ours.dtype) or is_float(theirs.dtype))
    with np.errstate(all="ignore"):
        distance = float(np.linalg.norm(np.where(bench == cmp, 0, bench - cmp)[: fingerprint.SKETCH]))
    is_whole = math.prod(ours.shape or ()) <= fingerprint.SKETCH
    distance /= 1 if is_whole else fingerprint.WIDTH
    error = distance / (ours.norm or theirs.norm or 1.0)
    size = math.prod(ours.shape or ())
    has_digests = is_exact and (size >= onebit.FEW or ours.salt == theirs.salt)
    if is_exact:
        error = math.sqrt(min(1.0, max(float(has_digests), 2 * distance**2) / (size or 1)))
    elif any(tensor.salt is not None and row[fingerprint.ABSMAX] > 1 for tensor, row in ((ours, bench), (theirs, cmp))):
        found = _by_statistics(ours, theirs)
        return found if found.level == "error" else Judgement("warning", f"{dtypes}, so only statistics were compared")
    if ours.digest == theirs.digest if has_digests else not error:
        return Judgement(
            "pass" if is_exact or not dtypes else "warning", dtypes and f"{dtypes}, with equal values", 0.0
        )
    if not is_exact and error <= _NOISE and not dtypes:
        return Judgement("pass", f"differs only by float32 rounding ({error:.1e})", error)
    coarsest = max((ours.dtype, theirs.dtype, ours.fits, theirs.fits), key=unit)
    if not is_exact and error <= max(_NOISE, 2 * unit(coarsest)):
        return Judgement(
            "warning", f"{dtypes + ', and ' if dtypes else ''}differs by {coarsest} rounding ({error:.1e})", error
        )
    has_same_ends = ours.mean is not None and (ours.max, ours.min) == (theirs.max, theirs.min)
    if has_same_ends and _gap(ours, theirs) < min(1e-5, error / 1000):
        return Judgement("error", "seems to hold the same values in another order", error)
    return Judgement("error", "holds other values" if is_exact else f"differs by {error:.1e} of its norm", error)


def _gap(ours: TensorSummary, theirs: TensorSummary, names: tuple[str, ...] = _STATISTICS) -> float:
    """The largest difference of a statistic, against the tensor's scale: a mean near zero is mostly noise."""
    largest = max((abs(x) for x in (ours.max, ours.min, ours.mean) if x is not None and math.isfinite(x)), default=0.0)
    gaps = [0.0]
    for name in names:
        a, b = getattr(ours, name), getattr(theirs, name)
        if a is not None and b is not None and a != b and not (math.isnan(a) and math.isnan(b)):
            gap = abs(a - b) / ((abs(a) if name == "norm" else largest) or 1.0)
            gaps.append(gap if math.isfinite(gap) else math.inf)
    return max(gaps)


def _by_statistics(ours: TensorSummary, theirs: TensorSummary) -> Judgement:
    """msprobe's packs have no fingerprints, so a permutation is not seen."""
    if any(
        tensor.salt is not None and tensor.mean is None and 0 not in (tensor.shape or ()) for tensor in (ours, theirs)
    ):
        return Judgement("warning", "has no statistics, which would show its tokens, so it was not compared")
    gap = _gap(ours, theirs)
    if dtype := ours.dtype or theirs.dtype:  # the two tools sum in different ways, and ours leaves masks out
        is_masked = not max(abs(ours.max or 0), abs(ours.min or 0)) < 1e15
        is_masked |= ours.salt is not None or theirs.salt is not None  # the norm is that of its bits
        allowed = {"max": 0.0, "min": 0.0, "mean": 4 * unit(dtype), "norm": math.inf if is_masked else _NORM_NOISE}
        gaps = [(_gap(ours, theirs, (name,)), limit) for name, limit in allowed.items()]
        gap = max((found for found, limit in gaps if found > limit), default=0.0)
    if gap <= _NOISE:
        return Judgement("pass", f"differs only by float32 rounding ({gap:.1e})" if gap else "", gap)
    return Judgement("error", f"differs by {gap:.1e} in its largest, smallest or mean value, or its norm", gap)
