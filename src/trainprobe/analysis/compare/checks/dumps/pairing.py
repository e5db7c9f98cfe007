"""Which calls of two dumps correspond, and how far apart their tensors are.

The calls' numbers are ignored: one extra call would shift the rest.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.align.sequences import align
from trainprobe.analysis.compare.distance import as_real, factor_between, measure
from trainprobe.analysis.compare.readers.checkpoints import plain_name
from trainprobe.analysis.compare.readers.dumps import LossScale, relative_scale, take_out_scaling
from trainprobe.formats.checkpoints.stored import Array
from trainprobe.formats.msprobe_dump import Dump, Dumped, DumpedCall
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit

Tensors = list[tuple[Dumped, Dumped]]


@dataclasses.dataclass(slots=True)
class Gap:
    """How far apart two tensors are: exactly from their files, and else at least as far as their statistics."""

    bench: Dumped
    target: Dumped
    norm: float  # the benchmark's, without what is masked
    absmax: float
    error: float = 0.0  # relative; infinite with a mismatch
    is_exact: bool = False
    mismatch: str = ""  # "shape", "nan", "mask", "integer" or "checksum"
    scale: float = 1.0  # how much larger the target's values are meant to be

    def factor(self) -> float | None:
        """The constant by which the target's tensor is off, if that is what the difference is."""
        ours, theirs = self.bench, self.target
        if self.mismatch or not (self.error and is_float(ours.dtype)):
            return None
        if ours.size > 1 and (values := ours.values()) is not None and (others := theirs.values()) is not None:
            return factor_between(as_real(values), as_real(others) / np.float64(self.scale))
        right, other = (np.array([t.max, t.min, t.mean, t.norm], np.float64) for t in (ours, theirs))
        with np.errstate(all="ignore"):
            size = other[3] / right[3] / self.scale
            # Any two numbers are in proportion, so a scalar's factor says something only if it is a count.
            count = max(size, 1 / size)
            is_count = count > th.LEAST_COUNT and abs(count - np.round(count)) < th.WHOLE_COUNT
            if not 0 < size < math.inf or (ours.size == 1 and not is_count):
                return None
            for factor, expected in ((size, right[:3]), (-size, right[[1, 0, 2]])):
                rest = np.abs(other[:3] / self.scale - factor * expected).max()
                if rest < th.DUMP_FACTOR_REST * min(size, abs(factor - 1)) * self.absmax:
                    return float(factor)
        return None

    @property
    def bits_differ(self) -> bool:
        ours, theirs = self.bench, self.target
        is_alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        return is_alike and bool(ours.checksum and theirs.checksum) and ours.checksum != theirs.checksum


@dataclasses.dataclass
class Pair:
    bench: DumpedCall
    target: DumpedCall
    position: int  # in the target
    inputs: list[Gap]
    parameters: list[Gap]
    outputs: list[Gap]
    lone: tuple[list[DumpedCall], list[DumpedCall]]  # what only the benchmark, and only the target, called just before


def pair_calls(
    bench: Dump, target: Dump, mapping: Mapping
) -> tuple[list[Pair], tuple[list[DumpedCall], list[DumpedCall]], LossScale]:
    """The pairs in the target's order, the lone calls after the last one, and the target's relative loss scale."""
    scales = [take_out_scaling(dump) for dump in (bench, target)]
    partner = _partners(bench, target, mapping)
    taken, after = set(partner.values()), collections.defaultdict(list)
    waiting: list[DumpedCall] = []
    for b, call in enumerate(bench.calls):
        if b in taken:
            after[b], waiting = waiting, []
        else:
            waiting.append(call)
    paired = [(bench.calls[b], target.calls[t]) for t, b in sorted(partner.items())]
    loss_scale = relative_scale((bench, target), scales, paired)
    scale = loss_scale.ratio
    pairs: list[Pair] = []
    lone: list[DumpedCall] = []
    for t, theirs in enumerate(target.calls):
        if t not in partner:
            lone.append(theirs)
            continue
        ours, factor = bench.calls[partner[t]], 1.0 if theirs.direction == "forward" else scale
        if theirs.direction == "parameters_grad":
            results = _by_name(ours.outputs, theirs.outputs)
        elif theirs.direction == "backward" and ours.op != theirs.op:
            results = _by_values(ours.outputs, theirs.outputs, scale)
        else:
            results = _by_place(ours.outputs, theirs.outputs)
        inputs, outputs = _gaps(_by_place(ours.inputs, theirs.inputs), factor), _gaps(results, factor)
        parameters = _gaps(_by_name(ours.parameters, theirs.parameters), 1.0)
        pairs.append(Pair(ours, theirs, t, inputs, parameters, outputs, (after[partner[t]], lone)))
        lone = []
    return pairs, (waiting, lone), loss_scale


def _partners(bench: Dump, target: Dump, mapping: Mapping) -> dict[int, int]:
    ours, theirs = ([n for n, call in enumerate(dump.calls) if call.direction == "forward"] for dump in (bench, target))
    has_modules = "L1" not in (bench.level, target.level)

    def key(call: DumpedCall, module: str) -> tuple[Hashable, ...]:
        identity = (call.is_module, module if has_modules else "", "" if call.is_module else canonical(call.op))
        return identity, call.source, tuple(tensor.shape for tensor in call.outputs[:1] + call.inputs[:1])

    left = [key(bench.calls[b], bench.calls[b].module) for b in ours]
    right = [key(target.calls[t], mapping.bench_name(target.calls[t].module)) for t in theirs]

    def score(i: int, j: int) -> float:
        if left[i][0] != right[j][0]:
            return 0.0
        a, b = bench.calls[ours[i]], target.calls[theirs[j]]
        return 1.0 + 2 * (left[i][1] == right[j][1]) + (left[i][2] == right[j][2]) + 4 * _agree(a, b) + 8 * a.is_module

    partner = {theirs[j]: ours[i] for i, j in align(left, right, score)}
    forward = {target.calls[t].name: bench.calls[b].name for t, b in partner.items()}
    followers = {(call.direction, call.forward): b for b, call in enumerate(bench.calls) if call.direction != "forward"}
    for t, call in enumerate(target.calls):
        if (b := followers.pop((call.direction, forward.get(call.forward, "")), None)) is not None:
            partner[t] = b
    return partner


def _agree(ours: DumpedCall, theirs: DumpedCall) -> bool:
    if not (ours.outputs and theirs.outputs):
        return False
    a, b = ours.outputs[0], theirs.outputs[0]
    return a.size == b.size and all(
        math.isclose(x or 0, y or 0, rel_tol=th.ALIKE) for x, y in ((a.norm, b.norm), (a.max, b.max))
    )


def _gaps(pairs: Tensors, scale: float) -> list[Gap]:
    return [gap for ours, theirs in pairs if (gap := gap_between(ours, theirs, scale)) is not None]


def _by_name(ours: list[Dumped], theirs: list[Dumped]) -> Tensors:
    named = {plain_name(tensor.name): tensor for tensor in theirs}
    return [(tensor, named[name]) for tensor in ours if (name := plain_name(tensor.name)) in named]


def _by_place(ours: list[Dumped], theirs: list[Dumped]) -> Tensors:
    """An argument may be given by keyword in one dump, or stand elsewhere in the other framework."""
    names, sizes = ([sorted(getattr(t, trait) for t in side) for side in (ours, theirs)] for trait in ("name", "size"))
    if names[0] == names[1] or len(ours) != len(theirs):
        return [(a, b) for a, b in _by_name(ours, theirs) if names[0] == names[1] or a.size == b.size]
    if sizes[0] == sizes[1]:
        ours, theirs = (sorted(side, key=lambda tensor: -tensor.size) for side in (ours, theirs))
    return list(zip(ours, theirs, strict=True))


def _by_values(ours: list[Dumped], theirs: list[Dumped], scale: float) -> Tensors:
    """Two frameworks return a call's gradients in different orders, and not for the same inputs."""
    candidates = [
        (abs((a.norm or 0.0) - (b.norm or 0.0) / scale), i, j)
        for (i, a), (j, b) in itertools.product(enumerate(ours), enumerate(theirs))
        if a.size == b.size
    ]
    chosen: dict[int, int] = {}
    for _, i, j in sorted(candidates):
        if i not in chosen and j not in chosen.values():
            chosen[i] = j
    return [(ours[i], theirs[j]) for i, j in chosen.items()]


def gap_between(bench: Dumped, target: Dumped, scale: float = 1.0) -> Gap | None:
    """None if the dumps say nothing of its values. `scale` is how much larger the target's are meant to be."""
    finite = [abs(value) for value in (bench.max, bench.min) if value is not None and _is_plain(value, bench)]
    absmax = max(finite, default=0.0)
    has_norm = len(finite) == 2 and absmax / 2 <= abs(bench.norm or 0.0) < math.inf  # it may overflow, or underflow
    norm = abs(bench.norm or 0.0) if has_norm else absmax * math.sqrt(bench.size) / 3
    gap = Gap(bench, target, norm, absmax, scale=scale)
    if "bool" in (bench.dtype, target.dtype) and bench.dtype != target.dtype:
        return None  # two forms of a mask; what it does to the results is judged
    if bench.size != target.size:
        return _mismatched(gap, "shape")
    if not bench.size:
        return None
    has_checksums = bool(bench.checksum and target.checksum) and (bench.dtype, scale) == (target.dtype, 1)
    if has_checksums and bench.checksum == target.checksum and _statistics(bench) == _statistics(target):
        gap.is_exact = True
        return gap
    if bench.file and target.file and (ours := bench.values()) is not None and (theirs := target.values()) is not None:
        return _from_values(gap, _masked(ours, bench), _masked(theirs, target), scale)
    if None in (bench.max, bench.min, target.max, target.min):
        return _mismatched(gap, "checksum") if gap.bits_differ else None
    return _from_statistics(gap, scale)


def _statistics(tensor: Dumped) -> str:
    return repr((tensor.max, tensor.min))


def _mismatched(gap: Gap, mismatch: str) -> Gap:
    gap.error, gap.mismatch = math.inf, mismatch
    return gap


def _limit(tensor: Dumped) -> float:
    return th.DUMP_FLOAT16_MASK if tensor.dtype == "float16" else th.DUMP_MASK


def _is_plain(value: float, tensor: Dumped) -> bool:
    return abs(value) < _limit(tensor)


def _masked(values: Array, tensor: Dumped) -> Array:
    values = as_real(values)
    if values.dtype.kind != "f" or not (extreme := np.abs(values) >= _limit(tensor)).any():
        return values
    return np.where(extreme, np.copysign(np.inf, values), values)


def _from_values(gap: Gap, ours: Array, theirs: Array, scale: float) -> Gap:
    unscaled = theirs if scale == 1 else theirs.astype(np.float64) / scale
    found = measure(ours, unscaled, (gap.bench.dtype, gap.target.dtype))
    gap.error, gap.norm, gap.is_exact = found.error, found.norms[0], True
    if found.unlike:
        return _mismatched(gap, "nan" if found.nans[0] != found.nans[1] else "mask")
    return _mismatched(gap, "integer") if found.error and not found.rounding else gap


def _from_statistics(gap: Gap, scale: float) -> Gap:
    bench, target = gap.bench, gap.target
    ends = [(bench.max or 0.0, target.max or 0.0), (bench.min or 0.0, target.min or 0.0)]
    if any(math.isnan(ours) != math.isnan(theirs) for ours, theirs in ends):
        return _mismatched(gap, "nan")
    if any(_is_plain(ours, bench) != _is_plain(theirs, target) for ours, theirs in ends):
        return _mismatched(gap, "mask")
    ends = [(ours, theirs / scale) for ours, theirs in ends if _is_plain(ours, bench)]
    largest = max((abs(value) for pair in ends for value in pair), default=0.0)
    errors = [abs(ours - theirs) / (gap.absmax or largest) for ours, theirs in ends if ours != theirs]
    # The sums are rounded themselves: to the tensor's dtype, and in an order that each device chooses.
    size = bench.size
    rounded = th.DUMP_ROUNDINGS * max(unit(bench.dtype), unit(target.dtype))
    summed = FLOAT32 * (math.sqrt(size) / 8 + size / 2000)
    sums = (bench.mean, target.mean, gap.norm / math.sqrt(size)), (bench.norm, target.norm, gap.norm)
    for ours, theirs, whole in sums if len(ends) == 2 and gap.norm == bench.norm else ():
        if whole and ours is not None and theirs is not None and math.isfinite(ours + theirs):
            slack = (rounded + summed) * abs(ours) + FLOAT32 * whole
            errors.append((abs(ours - theirs / scale) - slack) / whole)
    gap.error = max([0.0, *errors])
    is_integer = not (is_float(bench.dtype) or is_float(target.dtype))
    return _mismatched(gap, "integer") if is_integer and (gap.error or gap.bits_differ) else gap
