"""Faults of the backward pass that no pair of calls shows."""

from __future__ import annotations

import collections

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.calls.regions import cut_gradient
from trainprobe.analysis.compare.checks.calls.step_pair import StepPair
from trainprobe.analysis.compare.checks.calls.unwritten import is_side_result
from trainprobe.analysis.compare.distance import Distance, distance
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import unit
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import Step


def first_bad_recomputation(side: Side | Step) -> tuple[int, Distance] | None:
    """A recomputed call must repeat its own run's forward pass."""
    calls, tensors = side.calls, side.tensors
    for call in (call for call, phase in enumerate(calls.phase) if phase == Phase.RECOMPUTE):
        names = calls.output_names[call] or ("",)
        results = zip(names, calls.outputs[calls.forward[call]], calls.outputs[call], strict=False)
        for place, (name, first, again) in enumerate(results):
            may_differ = name.startswith("running") or is_side_result(side, calls.forward[call], place)
            gap = None if may_differ else distance(tensors, first, tensors, again)
            if gap is not None and (
                gap.mismatch or gap.relative > max(th.RECOMPUTED, th.RECOMPUTED_UNITS * unit(tensors.dtype[first]))
            ):
                return call, gap
    return None


def report_recomputation(pair: StepPair, t: int, gap: Distance) -> None:
    calls = pair.target.calls
    if first_bad_recomputation(pair.bench) is not None:
        message = f"in both runs, `{calls.op[t]}` gives a different result when it is recomputed"
        pair.remark(Cause.RECOMPUTE.value, t, message, "Restore the random state before recomputing.")
        return
    origin = Origin.at(Cause.RECOMPUTE, pair.target, t, *(["it drew new random numbers"] * bool(calls.random_state[t])))
    origin.error = gap.relative
    pair.report(origin)
    pair.gradients_are_void = True  # they now rest on activations that were never compared


def check_lone_gradients(pair: StepPair, fused: set[str]) -> None:
    """A parameter that has a gradient, or an update, in one run only. The `fused` ones have been judged."""
    if pair.disturbed or not (pair.bench.step.complete and pair.target.step.complete):
        return
    judged: set[tuple[str, ...]] = {(name,) for name in fused}
    unpaired = judged | _unpaired_weights(pair, judged)
    for kind, cause in ((Kind.GRADIENT, Cause.GRADIENT), (Kind.UPDATE, Cause.NO_UPDATE)):
        for side, other in ((pair.bench, pair.target), (pair.target, pair.bench)):
            present = {other.calls.output_names[call] for call in other.calls_of(kind)}
            present |= unpaired | {
                other.calls.output_names[call]
                for call in other.calls_of(Kind.UPDATE)
                if other.tensors.role[other.calls.inputs[call][1]] is Role.UNREAD  # its gradient lay inside a graph
            }
            if kind == Kind.GRADIENT:  # one in `main_grad` may be seen only as the optimizer takes it
                updates = other.calls_of(Kind.UPDATE)
                present |= {other.calls.output_names[call] for call in updates if _has_new_gradient(other, call)}
            lone = [
                call
                for call in side.calls_of(kind)
                if side.partner[call] < 0
                and side.calls.output_names[call] not in present
                and side.tensors.norm[side.calls.outputs[call][0]]
            ]
            if not lone or (kind == Kind.UPDATE and other.step.update_skipped):
                continue
            region = side.region(tensor for call in lone for tensor in side.calls.inputs[call])
            origin = cut_gradient(side, region, other) or Origin.at(cause, side, lone[0])
            origin.tensor, origin.error = side.calls.output_names[lone[0]][0], 1.0
            more = f" and {len(lone) - 1} more" if len(lone) > 1 else ""
            origin.details.append(f"only the {side.name} has one for {origin.tensor}{more}")
            pair.report(origin)
            return


def _has_new_gradient(side: Side, update: int) -> bool:
    gradient = side.calls.inputs[update][1]
    return bool(side.tensors.norm[gradient]) and side.tensors.role[gradient] is not Role.CARRIED


def _unpaired_weights(pair: StepPair, judged: set[tuple[str, ...]]) -> set[tuple[str, ...]]:
    """Where both runs train weights that the other lacks, they hold them in another form: fused, or transposed."""
    ours, theirs = (
        {side.calls.output_names[call] for call in side.calls_of(Kind.GRADIENT)}
        - {(name,) for name in set(other.tensors.name)}
        for side, other in ((pair.bench, pair.target), (pair.target, pair.bench))
    )
    ours, theirs = ours - theirs - judged, theirs - ours - judged  # those without a name are in both
    if not (ours and theirs):
        return set()
    message = (
        f"{len(theirs)} of the target's weights, such as {min(theirs)[0]}, match none of the benchmark's "
        f"{len(ours)}, such as {min(ours)[0]}; their gradients and updates were not compared"
    )
    advice = "If they have the same shapes, pair them in a --mapping file."
    pair.tally.remark(Finding("warning", "weights-unpaired", message, advice))
    return ours | theirs


def wrong_directions(pair: StepPair) -> dict[int, Origin]:
    """A norm's gradient has no part along its input. That holds whatever error came in, so it is a sharp test.

    By the last backward call of each of the target's modules in which only one run has such a part.
    """
    bench, target, found = pair.bench, pair.target, dict[int, Origin]()
    ours = _gradients_by_module(bench)
    for module, gradients in _gradients_by_module(target).items():
        shares = _share(bench, ours.get(target.partner[module], [])), _share(target, gradients)
        if shares[0] is None or shares[1] is None:
            continue
        rounding = max(pair.precision.coarsest, unit(target.tensors.dtype[gradients[0]]))
        small, large = sorted((shares[0], shares[1]))
        if large > max(
            th.DIRECTION_SHARE, th.DIRECTION_UNITS * rounding, th.DIRECTION_OVER_OTHER * small, pair.tally.tolerance
        ):
            call = max(target.tensors.call[gradient] for gradient in gradients)
            detail = (
                f"its component along that input is {shares[1]:.2%} in the target and {shares[0]:.2%} in the benchmark"
            )
            found[call] = origin = Origin.at(Cause.DIRECTION, target, call, detail)
            origin.error, origin.expected = large - small, rounding
    return found


def _gradients_by_module(side: Side) -> dict[int, list[int]]:
    calls, found = side.calls, collections.defaultdict(list)
    for gradient in side.step.directions:
        call = side.tensors.call[gradient]
        if call >= 0 and calls.phase[call] == Phase.BACKWARD and calls.kind[call] != Kind.SUM:
            found[calls.parent[calls.forward[call]]].append(gradient)
    return found


def _share(side: Side, gradients: list[int]) -> float | None:
    """In the median row. Plain code may return the gradient in parts, which cancel."""
    samples = [side.step.directions[gradient] for gradient in gradients]
    if len({side.tensors.size[sample] for sample in samples}) != 1 or side.tensors.size[samples[0]] % 2:
        return None
    parts = side.tensors.sketch[samples, : side.tensors.size[samples[0]]].astype(np.float64)
    along, lengths = np.split(parts, 2, axis=1)
    used = lengths.max(0) > 0
    if np.count_nonzero(used) < th.DIRECTION_ROWS:
        return None
    return float(np.median(np.abs(along.sum(0))[used] / lengths.max(0)[used]))
