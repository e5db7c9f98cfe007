"""Naming one call in a region: a stretch of code that the two runs do not share."""

from __future__ import annotations

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.dense_experts import without_twins
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.common.module_paths import common_module
from trainprobe.numerics.dtypes import is_float, unit
from trainprobe.store.run.schema import Kind, Phase, Role


def blame(bench: Side, ours: list[int], target: Side, theirs: list[int]) -> Origin | None:
    """`ours` and `theirs` are the region's calls in each run. None if neither has any of its own."""
    drawn = [call for call in theirs if target.calls.random_state[call]]
    if drawn and any(bench.calls.random_state[call] for call in ours):
        return Origin.at(Cause.RANDOM, target, drawn[0], "the two runs draw them in different calls")
    ours, theirs = _computing(bench, ours), _computing(target, theirs)
    if cut := cut_gradient(bench, ours, target) or cut_gradient(target, theirs, bench):
        return cut
    ours, theirs = without_twins(bench.step, ours, target.step, theirs)
    coarsest = max((_unit(bench, call) for call in ours), default=0.0)
    narrowing = [call for call in theirs if _narrows(target, call) and _unit(target, call) > coarsest]
    if narrowing:
        dtype = target.tensors.dtype[target.calls.outputs[narrowing[0]][0]]
        origin = Origin.at(Cause.DTYPE if is_float(dtype) else Cause.CODE, target, narrowing[0])
        origin.details.append(f"its result is {dtype}")
    elif theirs and (_substantial(target, theirs) or not _substantial(bench, ours)):
        origin = Origin.at(Cause.CODE, target, _foremost(target, theirs))
    elif ours:
        origin = Origin.at(Cause.MISSING, bench, _foremost(bench, ours))
    else:
        return None
    if origin.cause in (Cause.CODE, Cause.MISSING):
        # The first call may lie in a module that only begins the code, such as a fused projection.
        paths = [side.calls.module[call] for side, region in ((bench, ours), (target, theirs)) for call in region]
        origin.module = common_module(paths) or origin.module
    if len(ours) + len(theirs) > 1:
        origin.details.append(
            f"the target calls {_listing(target, theirs)}; the benchmark calls {_listing(bench, ours)}"
        )
    return origin


def cut_gradient(flowing: Side, region: list[int], stopped: Side) -> Origin | None:
    """A call that both runs make, but only one differentiates."""
    for call in region:
        forward = flowing.calls.forward[call]
        if forward < 0 or flowing.partner[call] >= 0 or flowing.calls.kind[call] == Kind.SUM:
            continue
        twin = flowing.partner[forward]
        if twin < 0 or family(flowing.calls.op[forward]).rearranges:
            continue
        origin = Origin.at(Cause.GRADIENT, flowing, call)
        # The gradient stops somewhere after that call, within the views of its result.
        results = set(stopped.calls.outputs[twin])
        for later in range(twin + 1, stopped.calls.count):
            if stopped.calls.phase[later] == Phase.FORWARD and not results.isdisjoint(stopped.calls.inputs[later]):
                if canonical(stopped.calls.op[later]) in ("detach", "data") and stopped.partner[later] < 0:
                    origin = Origin.at(Cause.GRADIENT, stopped, later, phase=Phase.BACKWARD)
                    break
                if family(stopped.calls.op[later]).rearranges:
                    results.update(stopped.calls.outputs[later])
        return origin
    return None


def _computing(side: Side, region: list[int]) -> list[int]:
    """Without bookkeeping, and without forward calls that a backward region only reads from."""
    calls = side.calls
    own = [call for call in region if calls.kind[call] not in (Kind.SUM, Kind.ALIAS) and side.partner[call] < 0]
    return [call for call in own if calls.phase[call] == Phase.BACKWARD] or own


def _unit(side: Side, call: int) -> float:
    """Integers and booleans hold less of a float than any float type does."""
    dtypes = side.dtypes(side.calls.outputs[call][:1])
    return max((unit(dtype) if is_float(dtype) else _to_integer(side, call) for dtype in dtypes), default=0.0)


def _to_integer(side: Side, call: int) -> float:
    return float(any(map(is_float, side.dtypes(side.calls.inputs[call]))))


def _narrows(side: Side, call: int) -> bool:
    inputs = [dtype for dtype in side.dtypes(side.calls.inputs[call]) if is_float(dtype)]
    return bool(inputs) and _unit(side, call) > max(map(unit, inputs))


def _substantial(side: Side, region: list[int]) -> list[int]:
    """Calls that do more than change a tensor's shape or dtype."""
    calls = side.calls
    return [
        call
        for call in region
        if canonical(calls.op[call]) not in ("to", "contiguous", "clone")
        and not all(side.tensors.role[tensor] is Role.VIEW for tensor in calls.outputs[call])
    ]


def _foremost(side: Side, region: list[int]) -> int:
    """The first call that computes with the model's values, rather than on masks, indices or shapes."""
    substantial = _substantial(side, region) or region
    differentiable = [c for c in substantial if any(side.tensors.requires_grad[t] for t in side.calls.outputs[c])]
    kinds = ((call, family(side.calls.op[call])) for call in differentiable)
    computing = [call for call, kind in kinds if not (kind.rearranges or kind.picks)]
    return (computing or differentiable or substantial)[0]


def _listing(side: Side, region: list[int]) -> str:
    names = [side.calls.op[call].rpartition(".")[2] for call in region]
    more = f" and {len(names) - th.LISTED_CALLS} more" if len(names) > th.LISTED_CALLS else ""
    return ", ".join(names[: th.LISTED_CALLS]) + more if names else "nothing"
