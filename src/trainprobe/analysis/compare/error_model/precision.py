"""How much rounding each run is entitled to."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.error_model.coarse_kernels import is_coarse
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import FLOAT32, unit
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import Step


def _applies_weight_matrix(step: Step, call: int) -> bool:
    calls, tensors = step.calls, step.tensors
    if calls.phase[call] != Phase.FORWARD or calls.kind[call] == Kind.MODULE:
        return False
    kind = family(calls.op[call])
    if kind.is_product:
        return any(tensors.name[t] or tensors.requires_grad[t] for t in calls.inputs[call])
    is_own_code = calls.kind[call] == Kind.OPAQUE and not kind.has_rule and not calls.is_left_over(call)
    return is_own_code and any(
        tensors.role[t] is Role.PARAMETER and len(tensors.shape[t]) > 1 for t in calls.inputs[call]
    )


def _working_dtype(step: Step) -> str:
    """The dtype of nearly all the calls that apply a weight matrix."""
    counts = collections.Counter(
        step.tensors.dtype[tensor]
        for call in range(step.calls.count)
        if _applies_weight_matrix(step, call)
        for tensor in step.calls.outputs[call][:1]
    )
    narrow = [(count, dtype) for dtype, count in counts.items() if unit(dtype) > FLOAT32]
    if narrow and sum(count for count, _ in narrow) >= th.RUN_WIDE_SHARE * counts.total():
        return max(narrow)[1]
    return step.autocast


class Precision:
    """The benchmark may always round as its dtypes do. The target may round more only run-wide."""

    def __init__(self, bench: Step, target: Step) -> None:
        self.dtypes = _working_dtype(bench), _working_dtype(target)
        self.run_wide = self.dtypes[0] != self.dtypes[1]
        self.working = max(map(unit, self.dtypes))
        # Autocast keeps different operators in float32 on different kinds of device.
        self.other_policy = bench.device != target.device
        self.has_cpu = "cpu" in (bench.device, target.device)
        settings = [step.reduced_precision for step in (bench, target)]
        self.reduced = {name: [setting.get(name) for setting in settings] for name in ("matmul", "conv")}
        self.products = {name: max(unit(str(kind)) for kind in kinds) for name, kinds in self.reduced.items()}
        dtypes = (dtype for step in (bench, target) for dtype in set(step.tensors.dtype))
        self.coarsest = max(self.working, *self.products.values(), *map(unit, dtypes))  # anywhere in either step
        self.exponential = (
            th.FAST_EXPONENTIAL if is_coarse(bench) != is_coarse(target) else 0.0
        )  # on both sides it cancels
        # Below this, float16 has fewer digits; a loss scale moves gradients away from it.
        scales = [step.loss_scale for step in (bench, target)]
        self.smallest_gradient = max(
            (6e-8 / scale for dtype, scale in zip(self.dtypes, scales, strict=True) if dtype == "float16"),
            default=0.0,
        )

    def remarks(self, names: tuple[str, str] = ("benchmark", "target")) -> Iterator[Finding]:
        advice = "A fault smaller than that rounding cannot be seen; record both runs in float32 to look closer."
        if self.run_wide:
            message = f"the {names[1]} computes in {self.dtypes[1]} and the {names[0]} in {self.dtypes[0]} throughout"
            yield Finding("warning", "precision-differs", message, advice)
        for op, (ours, theirs) in self.reduced.items():
            if ours != theirs:
                uses = f"{theirs or 'float32'} in the {names[1]}, {ours or 'float32'} in the {names[0]}"
                yield Finding("warning", "precision-differs", f"float32 {op} may use {uses}", advice, op=op)

    def allowed(self, bench_dtypes: Iterable[str], target_dtypes: Iterable[str]) -> float:
        own = max(map(unit, bench_dtypes), default=FLOAT32)
        if self.run_wide or self.other_policy:
            return max(own, min(self.working, max(map(unit, target_dtypes), default=FLOAT32)))
        return own
