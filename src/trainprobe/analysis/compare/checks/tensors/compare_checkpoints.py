"""Two checkpoints. They hold no order of events, so the origin is the tensor that differs most."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.tensors.gaps import Gap, as_real, measure
from trainprobe.analysis.compare.checks.tensors.pairing import Pairing, is_training_state, unstack_experts
from trainprobe.analysis.compare.elements import element_statistics
from trainprobe.analysis.compare.factors import factor_between, factor_text
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.result import Comparison
from trainprobe.analysis.compare.table import Row
from trainprobe.findings import Finding, worst_first
from trainprobe.formats.checkpoints.detection import open_checkpoint
from trainprobe.formats.checkpoints.stored import Stored, Tensors
from trainprobe.store.run.schema import Phase

COLUMNS = (
    "tensor", "bench_tensor", "status", "paired_by", "error", "expected", "bench_shape", "target_shape", "bench_dtype",
    "target_dtype", "bench_norm", "target_norm", "bench_nans", "target_nans", "cosine", "max_abs_error",
    "max_rel_error", "where",
)  # fmt: skip
_LISTED = 10
_DERIVED = re.compile(r"(num_batches_tracked|inv_freq|position_ids|_extra_state)$")  # savers differ in keeping these
_ADVICE = "Check how it was converted or loaded. For two trainings, record both to find the first call that differs."
_PAIRING_ADVICE = "If the other checkpoint has it under another name, pair the two with --mapping."


def compare_checkpoints(
    bench_path: str, target_path: str, tolerance: float, mapping: Mapping | None, on_row: Callable[[Row], None] | None
) -> Comparison:
    bench, target = open_checkpoint(bench_path), open_checkpoint(target_path)
    bench, target = unstack_experts(bench, target), unstack_experts(target, bench)
    pairing = Pairing(bench, target, mapping)
    judge = _Judge(bench, target, pairing, tolerance, on_row)
    for name in filter(pairing.pairs.__contains__, target):
        judge.pair(pairing.pairs[name], name)
    judge.lone("benchmark", pairing.lone_bench, bench)
    judge.lone("target", pairing.lone_target, target)
    return judge.conclude()


class _Judge:
    def __init__(
        self, bench: Tensors, target: Tensors, pairing: Pairing, tolerance: float, on_row: Callable[[Row], None] | None
    ) -> None:
        self._bench, self._target, self._pairing = bench, target, pairing
        self._tolerance, self._on_row = tolerance, on_row
        self._faults: list[tuple[Origin, Finding]] = []
        self._doubts: list[Finding] = []
        self._remarks: list[Finding] = []
        self._statuses: collections.Counter[str] = collections.Counter()
        self._dtypes: collections.Counter[tuple[str, str]] = collections.Counter()

    def pair(self, bench_name: str, name: str) -> None:
        ours, theirs = self._bench[bench_name], self._target[name]
        label = name if name == bench_name else f"{name} ({bench_name} in the benchmark)"
        cells: dict[str, Any] = {"tensor": name, "bench_tensor": bench_name, "paired_by": self._pairing.how[name]}
        cells |= _described("bench", ours) | _described("target", theirs)
        dtypes = ours.dtype, theirs.dtype
        a, b = as_real(ours.read()), as_real(theirs.read())
        is_transposed = a.ndim == 2 and a.shape == b.shape[::-1]
        if a.shape != b.shape and not a.size == b.size == 1:
            message = f"{label} has shape {list(theirs.shape)} in the target and {list(ours.shape)} in the benchmark"
            if is_transposed and not measure(a, b.T, dtypes).exceeds(self._tolerance):
                message += ": it is transposed"
            self._fault(Cause.WEIGHT, name, message, math.inf)
            self._row("other shape", cells)
            return
        gap = measure(a, b, dtypes)
        is_wrong = gap.exceeds(self._tolerance)
        elements = element_statistics(a, b) if is_wrong or (self._on_row and not gap.is_equal) else None
        if gap.unlike:
            self._fault(Cause.NAN, name, f"{label} has {_non_finite(gap)}", math.inf, elements=elements)
        elif is_wrong:
            message = f"{label} differs by {gap.error:.1e}"
            if is_transposed and not measure(a, b.T, dtypes).exceeds(self._tolerance):
                message += ": it is transposed"
            if (factor := factor_between(a, b) if gap.rounding else None) is not None:
                message += f": it is {factor_text(factor)} times the benchmark's"
            self._fault(Cause.WEIGHT, name, message, gap.error, expected=gap.rounding, elements=elements, factor=factor)
        elif gap.nans[0] and not self._doubts:
            advice = "Compare with a checkpoint from before the first NaN."
            self._doubts.append(Finding("warning", Cause.NAN.value, f"{label} has NaN in both checkpoints", advice))
        if dtypes[0] != dtypes[1]:
            self._dtypes[dtypes] += 1
        cells |= {"error": gap.error, "expected": gap.rounding, **(elements or {})}
        cells |= dict(
            zip(("bench_norm", "target_norm", "bench_nans", "target_nans"), gap.norms + gap.nans, strict=True)
        )
        self._row("differs" if is_wrong else "equal" if gap.is_equal else "rounded", cells)

    def lone(self, side: str, tensors: Tensors, everything: Tensors) -> None:
        """A file may leave out the optimizer, a buffer that the model computes, or the second name of a tied weight."""
        spare, column = [], "bench" if side == "benchmark" else "target"
        for name, tensor in tensors.items():
            if is_training_state(name) or _DERIVED.search(name) or _is_tied(name, tensors, everything):
                spare.append(name)
            else:
                self._fault(Cause.WEIGHT, name, f"only the {side} has {name}", math.inf, advice=_PAIRING_ADVICE)
            self._row(
                f"only in {side}",
                {"bench_tensor" if column == "bench" else "tensor": name} | _described(column, tensor),
            )
        if spare:
            more = f" and {len(spare) - 1:,} more" if len(spare) > 1 else ""
            message = f"only the {side} has {spare[0]}{more}: training state, a derived buffer or a tied weight"
            self._remarks.append(Finding("warning", "tensor-missing", message, evidence={"tensors": spare[:100]}))

    def _fault(
        self, cause: Cause, name: str, message: str, error: float, *, advice: str = _ADVICE, expected: float = 0.0,
        elements: dict[str, Any] | None = None, factor: float | None = None,
    ) -> None:  # fmt: skip
        phase = Phase.OPTIMIZER if is_training_state(name) else Phase.WEIGHT
        origin = Origin(cause, phase, name.rpartition(".")[0], "", "", 0, "", 0, tensor=name)
        origin.error, origin.expected = error, expected
        origin.evidence = {"tensor": name} | ({"elements": elements} if elements else {})
        origin.evidence |= {"factor": factor} if factor is not None else {}
        placeless: dict[str, Any] = dict.fromkeys(("rank", "step", "op", "file", "line"))
        finding = dataclasses.replace(origin.finding("error"), message=message, advice=advice, **placeless)
        self._faults.append((origin, finding))

    def _row(self, status: str, cells: dict[str, Any]) -> None:
        self._statuses[status] += 1
        if self._on_row is not None:
            self._on_row([status if column == "status" else cells.get(column) for column in COLUMNS])

    def conclude(self) -> Comparison:
        pairs, how = self._pairing.pairs, collections.Counter(self._pairing.how.values())
        faults = sorted(self._faults, key=lambda f: (f[0].phase != Phase.WEIGHT, f[0].cause != Cause.NAN, -f[0].error))
        if all(map(is_training_state, pairs)) and not (pairs and all(map(is_training_state, self._target))):
            message = "the checkpoints have no weight in common, by name or by values"
            faults, self._doubts = [], [Finding("warning", "nothing-comparable", message, _PAIRING_ADVICE)]
        for (ours, theirs), count in self._dtypes.items():
            message = f"{count:,} of the tensors are {theirs} in the target and {ours} in the benchmark"
            self._remarks.append(
                Finding(
                    "warning",
                    "precision-differs",
                    message,
                    "A difference smaller than the rounding of the less precise dtype cannot be seen.",
                )
            )
        if guessed := how["values"] + how["shape"]:
            message = f"{guessed:,} of the tensors have different names, and were paired by shape and values"
            self._remarks.append(Finding("info", "renamed", message, "--save-mapping FILE shows the pairs."))
        coverage = [f"{len(pairs):,} pairs of tensors", ", ".join(f"{n:,} {s}" for s, n in self._statuses.items())]
        return Comparison(
            "diverged" if faults else "inconclusive" if self._doubts else "match",
            worst_first([*(finding for _, finding in faults[:_LISTED]), *self._doubts, *self._remarks]),
            {"kind": "checkpoints", "ranks": [], "steps": [], "tensors": len(pairs), "statuses": dict(self._statuses)},
            [],
            [],
            faults[0][0] if faults else None,
            (),
            coverage,
            Mapping(weights={theirs: ours for theirs, ours in pairs.items() if theirs != ours}),
        )


def _described(side: str, tensor: Stored) -> dict[str, Any]:
    return {f"{side}_shape": str(list(tensor.shape)), f"{side}_dtype": tensor.dtype}


def _non_finite(gap: Gap) -> str:
    ours, theirs = (f"{gap.nans[side]:,} NaN and {gap.infinities[side]:,} infinite values" for side in (0, 1))
    return f"its {theirs} in other places" if ours == theirs else f"{theirs} in the target, {ours} in the benchmark"


def _is_tied(name: str, lone: Tensors, everything: Tensors) -> bool:
    """Whether it is an embedding or an output layer that repeats a matrix which was compared."""
    tensor = everything[name]
    if len(tensor.shape) != 2 or not re.search(r"head|embed|output|decoder|wte|shared", name):
        return False
    twins = [other for key, other in everything.items() if other.shape == tensor.shape and key not in lone]
    values = tensor.read() if twins else None
    return any((twin.read() == values).all() for twin in twins[:_LISTED] + twins[_LISTED:][-_LISTED:])
