"""Two checkpoints. They hold no order of events, so the origin is the tensor that differs most."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.align.sequences import side_by_side
from trainprobe.analysis.compare.distance import (
    ExactGap,
    as_real,
    element_statistics,
    factor_between,
    factor_text,
    measure,
)
from trainprobe.analysis.compare.options import Options
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.readers.checkpoints import is_training_state, open_checkpoints, plain_name
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.common.module_paths import owner_of
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.formats.checkpoints.stored import Array, Stored, Tensors
from trainprobe.store.run.schema import Phase

COLUMNS = (
    "tensor", "bench_tensor", "status", "paired_by", "error", "expected", "bench_shape", "target_shape", "bench_dtype",
    "target_dtype", "bench_norm", "target_norm", "bench_nans", "target_nans", "cosine", "max_abs_error",
    "max_rel_error", "where",
)  # fmt: skip
_DERIVED = re.compile(r"(num_batches_tracked|inv_freq|position_ids|_extra_state)$")  # savers differ in keeping these
_ADVICE = "Check how it was converted or loaded. For two trainings, record both to find the first call that differs."
_PAIRING_ADVICE = "If the other checkpoint has it under another name, pair the two with --mapping."


def compare_checkpoints(bench_path: str, target_path: str, options: Options) -> Comparison:
    """Compare two checkpoints, tensor by tensor. Each path is a file, or a folder of shards."""
    bench, target = open_checkpoints(bench_path, target_path)
    pairing = Pairing(bench, target, options.mapping)
    judge = _Judge(bench, target, pairing, options)
    for name in filter(pairing.pairs.__contains__, target):
        judge.pair(pairing.pairs[name], name)
    judge.lone("benchmark", pairing.lone_bench, bench)
    judge.lone("target", pairing.lone_target, target)
    return judge.conclude()


class _Judge:
    def __init__(self, bench: Tensors, target: Tensors, pairing: Pairing, options: Options) -> None:
        self._bench, self._target, self._pairing = bench, target, pairing
        self._tolerance, self._on_row = options.tolerance, options.on_row
        self._faults: list[tuple[Origin, str, str]] = []  # each with its message and advice
        self._result = Comparison({"kind": "checkpoints", "ranks": [], "steps": [], "tensors": len(pairing.pairs)})
        self._statuses: collections.Counter[str] = collections.Counter()
        self._dtypes: collections.Counter[tuple[str, str]] = collections.Counter()

    def pair(self, bench_name: str, name: str) -> None:
        ours, theirs = self._bench[bench_name], self._target[name]
        label = name if name == bench_name else f"{name} ({bench_name} in the benchmark)"
        cells: dict[str, Any] = {"tensor": name, "bench_tensor": bench_name, "paired_by": self._pairing.how[name]}
        cells |= _described("bench", ours) | _described("target", theirs)
        dtypes = ours.dtype, theirs.dtype
        a, b = as_real(ours.read()), as_real(theirs.read())
        if a.shape != b.shape and not a.size == b.size == 1:
            message = f"{label} has shape {list(theirs.shape)} in the target and {list(ours.shape)} in the benchmark"
            self._fault(Cause.WEIGHT, name, message + self._if_transposed(a, b, dtypes), math.inf)
            self._row("other shape", cells)
            return
        gap = measure(a, b, dtypes)
        is_wrong = gap.exceeds(self._tolerance)
        elements = element_statistics(a, b) if is_wrong or (self._on_row and not gap.is_equal) else None
        if gap.unlike:
            self._fault(Cause.NAN, name, f"{label} has {_non_finite(gap)}", math.inf, elements=elements)
        elif is_wrong:
            message = f"{label} differs by {gap.error:.1e}" + self._if_transposed(a, b, dtypes)
            if (factor := factor_between(a, b) if gap.rounding else None) is not None:
                message += f": it is {factor_text(factor)} times the benchmark's"
            self._fault(Cause.WEIGHT, name, message, gap.error, expected=gap.rounding, elements=elements, factor=factor)
        elif gap.nans[0] and not self._result.doubts:
            advice = "Compare with a checkpoint from before the first NaN."
            self._result.warn(Cause.NAN.value, f"{label} has NaN in both checkpoints", advice, is_doubt=True)
        if dtypes[0] != dtypes[1]:
            self._dtypes[dtypes] += 1
        cells |= {"error": gap.error, "expected": gap.rounding, **(elements or {})}
        (cells["bench_norm"], cells["target_norm"]), (cells["bench_nans"], cells["target_nans"]) = gap.norms, gap.nans
        self._row("differs" if is_wrong else "equal" if gap.is_equal else "rounded", cells)

    def _if_transposed(self, a: Array, b: Array, dtypes: tuple[str, str]) -> str:
        may_be = a.ndim == 2 and a.shape == b.shape[::-1]
        return ": it is transposed" if may_be and not measure(a, b.T, dtypes).exceeds(self._tolerance) else ""

    def lone(self, side: str, tensors: Tensors, everything: Tensors) -> None:
        """A file may leave out the optimizer, a buffer that the model computes, or the second name of a tied weight."""
        spare, column = [], "bench" if side == "benchmark" else "target"
        for name, tensor in tensors.items():
            if is_training_state(name) or _DERIVED.search(name) or _is_tied(name, tensors, everything):
                spare.append(name)
            else:
                self._fault(Cause.WEIGHT, name, f"only the {side} has {name}", math.inf, advice=_PAIRING_ADVICE)
            cells = {"bench_tensor" if column == "bench" else "tensor": name} | _described(column, tensor)
            self._row(f"only in {side}", cells)
        if spare:
            more = f" and {len(spare) - 1:,} more" if len(spare) > 1 else ""
            message = f"only the {side} has {spare[0]}{more}: training state, a derived buffer or a tied weight"
            self._result.remarks.append(
                Finding("warning", "tensor-missing", message, evidence={"tensors": spare[:100]})
            )

    def _fault(
        self, cause: Cause, name: str, message: str, error: float, *, advice: str = _ADVICE, expected: float = 0.0,
        elements: dict[str, Any] | None = None, factor: float | None = None,
    ) -> None:  # fmt: skip
        phase = Phase.OPTIMIZER if is_training_state(name) else Phase.WEIGHT
        origin = Origin(cause, phase, owner_of(name), "", "", 0, "", 0, tensor=name)
        origin.error, origin.expected = error, expected
        origin.evidence = {"tensor": name} | ({"elements": elements} if elements else {})
        origin.evidence |= {"factor": factor} if factor is not None else {}
        self._faults.append((origin, message, advice))

    def _row(self, status: str, cells: dict[str, Any]) -> None:
        self._statuses[status] += 1
        if self._on_row is not None:
            self._on_row([status if column == "status" else cells.get(column) for column in COLUMNS])

    def conclude(self) -> Comparison:
        result, pairs, how = self._result, self._pairing.pairs, collections.Counter(self._pairing.how.values())
        faults = sorted(self._faults, key=lambda f: (f[0].phase != Phase.WEIGHT, f[0].cause != Cause.NAN, -f[0].error))
        if all(map(is_training_state, pairs)) and not (pairs and all(map(is_training_state, self._target))):
            message = "the checkpoints have no weight in common, by name or by values"
            faults, result.doubts = [], [Finding("warning", "nothing-comparable", message, _PAIRING_ADVICE)]
        for origin, message, advice in faults[: th.LISTED_ORIGINS]:
            result.add_origin(
                origin, message=message, advice=advice, rank=None, step=None, op=None, file=None, line=None
            )
        for (ours, theirs), count in self._dtypes.items():
            message = f"{count:,} of the tensors are {theirs} in the target and {ours} in the benchmark"
            advice = "A difference smaller than the rounding of the less precise dtype cannot be seen."
            result.warn("precision-differs", message, advice)
        if guessed := how["values"] + how["shape"]:
            message = f"{guessed:,} of the tensors have different names, and were paired by shape and values"
            result.remarks.append(Finding("info", "renamed", message, "--save-mapping FILE shows the pairs."))
        result.compared["statuses"] = dict(self._statuses)
        result.coverage = [
            f"{len(pairs):,} pairs of tensors",
            ", ".join(f"{n:,} {s}" for s, n in self._statuses.items()),
        ]
        result.mapping = Mapping(weights={theirs: ours for theirs, ours in pairs.items() if theirs != ours})
        return result


def _described(side: str, tensor: Stored) -> dict[str, Any]:
    return {f"{side}_shape": str(list(tensor.shape)), f"{side}_dtype": tensor.dtype}


def _non_finite(gap: ExactGap) -> str:
    ours, theirs = (f"{gap.nans[side]:,} NaN and {gap.infinities[side]:,} infinite values" for side in (0, 1))
    return f"its {theirs} in other places" if ours == theirs else f"{theirs} in the target, {ours} in the benchmark"


def _is_tied(name: str, lone: Tensors, everything: Tensors) -> bool:
    """Whether it is an embedding or an output layer that repeats a matrix which was compared."""
    tensor = everything[name]
    if len(tensor.shape) != 2 or not re.search(r"head|embed|output|decoder|wte|shared", name):
        return False
    twins = [other for key, other in everything.items() if other.shape == tensor.shape and key not in lone]
    values = tensor.read() if twins else None
    candidates = twins[: th.TIED_CANDIDATES] + twins[th.TIED_CANDIDATES :][-th.TIED_CANDIDATES :]
    return any((twin.read() == values).all() for twin in candidates)


class Pairing:
    """Which tensor of the benchmark each of the target's stands for.

    `pairs` leads from the target's names to the benchmark's, and `how` says what paired them.
    """

    def __init__(self, bench: Tensors, target: Tensors, mapping: Mapping | None) -> None:
        self.pairs: dict[str, str] = {}
        self.how: dict[str, str] = {}
        self.lone_bench, self.lone_target = dict(bench), dict(target)
        if mapping is not None:
            self._by_mapping(mapping)
        self._by_key("name", lambda name, tensor: name)
        self._by_key("spelling", lambda name, tensor: plain_name(name))
        self._by_values()
        # What is left of a renamed model is what differs. In one that kept its names, it is missing.
        if "values" in self.how.values():
            self._by_key("shape", lambda name, tensor: (*_kind(name, tensor), _numbers(name)))
            self._by_key("shape", _kind)

    def _pair(self, ours: str, theirs: str, how: str) -> None:
        self.pairs[theirs], self.how[theirs] = ours, how
        del self.lone_bench[ours], self.lone_target[theirs]

    def _by_mapping(self, mapping: Mapping) -> None:
        for theirs, ours in mapping.weights.items():
            for side, name, tensors in (("target", theirs, self.lone_target), ("benchmark", ours, self.lone_bench)):
                if name not in tensors:
                    raise TrainprobeError(f"the mapping names {name[:200]!r}, which the {side} lacks; correct it")
            self._pair(ours, theirs, "mapping")
        spelled = {plain_name(name): name for name in self.lone_bench}
        for theirs in list(self.lone_target):
            if (renamed := mapping.bench_name(theirs)) != theirs:
                ours = renamed if renamed in self.lone_bench else spelled.get(plain_name(renamed), "")
                if ours in self.lone_bench:
                    self._pair(ours, theirs, "mapping")

    def _groups(self, key: Callable[[str, Stored], Hashable]) -> list[tuple[list[str], list[str]]]:
        sides = ([(key(name, own[name]), name) for name in own] for own in (self.lone_bench, self.lone_target))
        return [group for group in side_by_side(*sides).values() if all(group)]

    def _by_key(self, how: str, key: Callable[[str, Stored], Hashable]) -> None:
        for ours, theirs in self._groups(key):
            if len(ours) == len(theirs) == 1:
                self._pair(ours[0], theirs[0], how)

    def _by_values(self) -> None:
        """The closest first. Among equals, such as norms that are all ones, names and then order decide."""
        for ours, theirs in self._groups(_kind):
            samples = np.stack([_sample(self.lone_bench[name]) for name in ours])
            norms = np.maximum(np.linalg.norm(samples, axis=1), 1e-30)
            candidates = []
            for place, name in enumerate(theirs):
                errors = np.linalg.norm(samples - _sample(self.lone_target[name]), axis=1) / norms
                for other in np.flatnonzero(errors <= min(th.GROSS, 2 * errors.min())).tolist():
                    unlike = _numbers(ours[other]) != _numbers(name)
                    candidates.append((errors[other], unlike, abs(other - place), ours[other], name))
            for *_, our_name, their_name in sorted(candidates):
                if our_name in self.lone_bench and their_name in self.lone_target:
                    self._pair(our_name, their_name, "values")


def _kind(name: str, tensor: Stored) -> tuple[Hashable, ...]:
    return tensor.shape, "float" in tensor.dtype, is_training_state(name)


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part.isdecimal())


def _sample(tensor: Stored) -> Array:
    size, most = math.prod(tensor.shape), th.CHECKPOINT_SAMPLES
    places = np.arange(size) if size <= most else np.random.default_rng(0).integers(size, size=most)
    values: Array = tensor.read().flat[places].real.astype(np.float64)
    return np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0).clip(-1e100, 1e100)
