"""Following the errors through one step, in the target's order."""

from __future__ import annotations

import math

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.calls.compiled import CompiledResults
from trainprobe.analysis.compare.checks.calls.following import Following
from trainprobe.analysis.compare.checks.calls.given_tensors import Sources
from trainprobe.analysis.compare.checks.calls.gradient_checks import (
    check_lone_gradients,
    first_bad_recomputation,
    report_recomputation,
    wrong_directions,
)
from trainprobe.analysis.compare.checks.calls.graphs import check_batches, check_statistics
from trainprobe.analysis.compare.checks.calls.joined_weights import FusedWeights, find_tie
from trainprobe.analysis.compare.checks.calls.paired_calls import PairedCalls
from trainprobe.analysis.compare.checks.calls.regions import Regions
from trainprobe.analysis.compare.checks.calls.settings import check_settings, check_unseen_settings
from trainprobe.analysis.compare.checks.calls.step_pair import UNSURE, Link, StepPair
from trainprobe.analysis.compare.checks.calls.unwritten import Unwritten
from trainprobe.analysis.compare.checks.calls.updates import judge_averages, judge_update
from trainprobe.analysis.compare.origins import Cause
from trainprobe.common.progress import tracked
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.run.schema import HIDDEN_FP8, Kind, Phase
from trainprobe.store.steps.step import Tensors, parse_arguments


def judge_step(pair: StepPair) -> None:
    regions = Regions(pair, Sources(pair))
    following = Following(pair, regions)
    Unwritten(pair, following.overwritten).set_aside()
    paired_calls = PairedCalls(pair, regions)
    calls, partner = pair.target.calls, pair.target.partner
    recomputation = first_bad_recomputation(pair.target)
    check_unseen_settings(pair)
    due = judge_averages(pair) | find_tie(pair)
    misdirected = wrong_directions(pair)
    compiled = CompiledResults(pair)
    modules: list[int] = []
    check_batches(pair)
    for t in tracked(range(calls.count), "calls"):
        pair.position, kind = t, calls.kind[t]
        following.reach(t)
        if t in due:
            pair.report(due[t])
            pair.gradients_are_void |= due[t].cause is Cause.TIED  # they add up in other places
        if recomputation is not None and t == recomputation[0]:
            report_recomputation(pair, *recomputation)
        elif partner[t] < 0:
            pass
        elif kind == Kind.MODULE and calls.phase[t] == Phase.FORWARD:
            _enter_module(pair, regions, t)
            modules.append(t)
        elif kind == Kind.MODULE:
            pair.show(t, pair.outputs(t))
        elif kind == Kind.UPDATE:
            judge_update(pair, regions, t)
        else:
            paired_calls.judge(t)
            if kind == Kind.LOSS:
                _note_loss(pair, t)
        if t in misdirected and not pair.disturbed:
            pair.report(misdirected[t])
        following.check_choice(t)
        paired_calls.note_escape(t)
        compiled.judge(t)
        while modules and pair.target.last_inside.get(modules[-1], 0) <= t:
            following.consider(t + 1, calls.outputs[modules[-1]])
            _leave_module(pair, regions, modules.pop())
    following.finish()
    check_statistics(pair)
    fused = FusedWeights(pair, regions).judge()
    with following.unless_reported(Cause.GRADIENT, Cause.TIED):
        check_lone_gradients(pair, fused)
    _check_all_gradients(pair)
    paired_calls.remark_on_undone_differences()
    _settle_written_weights(pair, regions)
    _doubt_unseen_values(pair)
    skipped = [side.name for side in (pair.bench, pair.target) if side.step.update_skipped]
    if len(skipped) == 1 and not pair.disturbed:
        message = f"GradScaler skipped step {pair.number} in the {skipped[0]} only, so later results are not comparable"
        pair.doubt("update-skipped", message, "Give GradScaler a lower init_scale, and record again.")
        pair.disturbed = pair.tally.parted = True


def _doubt_unseen_values(pair: StepPair) -> None:
    for side in (pair.bench, pair.target):
        if side.step.unreadable:
            message = (
                f"the {side.name} uses tensors of the class `{side.step.unreadable[0]}`, whose values cannot be read"
            )
            pair.doubt("tensors-unreadable", message, "Give that class a `dequantize` method, or record without it.")
        if HIDDEN_FP8 in side.step.notes and pair.tally.differs:
            message = f"in the {side.name}, kernels round to FP8 inside, and that rounding could hide a fault"
            pair.doubt(UNSURE, message, "Record both runs with FP8 turned off.")


def _check_all_gradients(pair: StepPair) -> None:
    """Many errors that are each excused can add up to another gradient."""
    if pair.number or pair.disturbed or pair.gradients_are_void:
        return
    if not th.OTHER_GRADIENT < pair.bench.error_of_all_gradients < math.inf:
        return
    # Where a student still equals its teacher, every gradient is pure noise from the loss on.
    bench, norm = pair.bench, pair.bench.tensors.norm
    gradients = (bench.calls.outputs[call][0] for call in bench.calls_of(Kind.GRADIENT))
    if any(bench.is_measured(n) and bench.error(n) < th.GROSS * norm[n] for n in gradients):
        error = _measured_error_of_gradients(pair)
        message = f"the gradients differ by {error:.0%} in step 0, but no single call explains the difference"
        pair.doubt("drifted", message, "Record both runs in float32, where rounding hides less.")


def _measured_error_of_gradients(pair: StepPair) -> float:
    paired = (t for t in pair.target.calls_of(Kind.GRADIENT) if pair.target.partner[t] >= 0)
    gaps = [(gap, link) for t in paired for link in pair.outputs(t)[:1] if (gap := pair.distance(link)) is not None]
    norm = math.hypot(*(pair.bench.tensors.norm[link.bench] for _, link in gaps))
    return math.hypot(*(gap.absolute for gap, _ in gaps)) / norm if norm else pair.bench.error_of_all_gradients


def _saw_the_same(pair: StepPair) -> bool:
    """Otherwise one run may have written a weight unseen."""
    ours, theirs = pair.bench.step, pair.target.step
    return ours.complete and theirs.complete and (ours.level, ours.notes) == (theirs.level, theirs.notes)


def _settle_written_weights(pair: StepPair, regions: Regions) -> None:
    """What the script writes into a weight is judged now; in the next step it would pass for drift."""
    sides = pair.bench, pair.target
    latest = [side.last_named for side in sides]
    updated = {*pair.bench.updates, *pair.target.updates}
    for name in dict.fromkeys([*latest[1], *latest[0]]):
        writers = [side.tensors.call[last[name]] for side, last in zip(sides, latest, strict=True) if name in last]
        if max(writers) < 0:
            continue
        if len(writers) == 2 and name not in updated and _saw_the_same(pair):
            regions.settle(Link(name, latest[0][name], latest[1][name]), pair.position, final=True)
        pair.tally.weights.written(name)


def _enter_module(pair: StepPair, regions: Regions, t: int) -> None:
    for link in pair.inputs(t):
        regions.settle(link, t, final=False)
    texts = pair.bench.calls.args[pair.target.partner[t]], pair.target.calls.args[t]
    modes = [parse_arguments(text).get("training") for text in texts]
    if modes[0] != modes[1] and None not in modes:
        pair.tally.modes_differ = True
        name = pair.target.calls.module[t] or "the model"
        message = f"{name} is in {'train' if modes[1] else 'eval'} mode in the target only"
        pair.tally.remark(Finding("warning", Cause.MODE.value, message, "Call `train()`, or `eval()`, in both runs."))


def _leave_module(pair: StepPair, regions: Regions, t: int) -> None:
    tally, target = pair.tally, pair.target
    links = pair.outputs(t)
    for link in links:
        regions.settle(link, t, final=True)
    pair.bench.narrow(target.partner[t])
    target.narrow(t)
    check_settings(pair, t)
    pair.show(t, links)
    is_model = target.calls.parent[t] < 0
    is_spreading = bool(tally.origins) and not tally.spread_is_complete
    if not (is_model or is_spreading):
        return
    gaps = [pair.distance(link) for link in links if is_float(target.tensors.dtype[link.target])]
    errors = [gap.relative for gap in gaps if gap is not None]
    if errors and is_spreading:
        tally.spread.append((target.calls.module[t], pair.number, max(errors)))
        tally.spread_is_complete = is_model
    if errors and is_model:
        tally.largest_output_error = max(tally.largest_output_error, *errors)
        if target.step.level == "module":  # the script's own calls are unseen
            tally.escaped = max(tally.escaped, min(max(errors), th.MOST_ESCAPED))


def _note_loss(pair: StepPair, t: int) -> None:
    ours, theirs = pair.bench.tensors, pair.target.tensors
    for link in pair.inputs(t)[:1]:
        if ours.size[link.bench] == theirs.size[link.target] == 1 and pair.distance(link) is not None:
            bench, target = _scalar(ours, link.bench), _scalar(theirs, link.target)
            pair.tally.losses.append({"step": pair.number, "bench": bench, "target": target})
            if not (math.isfinite(bench) or math.isfinite(target)):
                message = f"the loss is not finite in either run at step {pair.number}"
                pair.doubt("non-finite", message, "Compare with a benchmark that trains well.")


def _scalar(tensors: Tensors, tensor: int) -> float:
    if tensors.nans[tensor] or tensors.infs[tensor] or tensors.extremes[tensor]:
        return math.nan if tensors.nans[tensor] else math.inf
    return float(tensors.sketch[tensor, 0])
