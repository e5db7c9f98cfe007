"""Judging the weights, batches and draws that a follower would have had itself.

Other draws from the same distribution are a warning. Another distribution, or a tensor that differs alone, is a fault.
"""

from __future__ import annotations

import collections
import math

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.calls.step_pair import StepPair
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.common.units import counted
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import is_float, unit
from trainprobe.store.run.schema import Phase
from trainprobe.store.steps.lead import Followed, Kept, Own


def judge_own_values(pair: StepPair, followed: Followed) -> None:
    by_kind = collections.defaultdict(list)
    for own in followed.own if pair.target.calls.count else ():
        by_kind[own.kind].append(own)
    if not followed.is_first:
        _judge_later_weights(pair, by_kind[Kept.WEIGHT])
    elif pair.number:
        if any(_differs(pair, own) and own.error > th.GROSS for own in by_kind[Kept.WEIGHT]):
            message = f"the target had trained other weights by step {pair.number}; they were replaced, and not judged"
            pair.tally.remark(Finding("warning", "weights-replaced", message, "Follow from step 0 to judge them."))
    else:
        _judge_first_weights(pair, by_kind[Kept.WEIGHT])
    _judge_batches(pair, by_kind[Kept.BATCH])
    _judge_draws(pair, by_kind[Kept.DRAW])


def _differs(pair: StepPair, own: Own) -> bool:
    rounding = max(map(unit, own.dtypes)) if all(map(is_float, own.dtypes)) else 0.0
    return own.error > max(th.SAME_VALUES_UNITS * rounding, pair.tally.tolerance * bool(rounding))


def _is_related(own: Own) -> bool:
    return own.samples > 3 and abs(own.correlation) > math.tanh(th.RELATED_SIGMAS / math.sqrt(own.samples - 3))


def _other_distribution(own: Own) -> str:
    """For independent draws. Empty if they may come from one distribution."""
    if own.samples < 2:
        return ""
    if own.spread in (0, math.inf) or own.shift == math.inf:
        return "only one of the two is constant" if own.shift < math.inf else "it is another constant"
    limit = th.SPREAD_SIGMAS * own.spread_noise + th.SAME_DISTRIBUTION
    if own.samples >= th.DATA_SAMPLES and abs(math.log(own.spread)) > limit:
        return f"its standard deviation is {own.spread:.3g} times the benchmark's"
    if own.distribution_gap > th.OTHER_DISTRIBUTION * math.sqrt(2 / own.samples) + th.SAME_DISTRIBUTION:
        return "its values have another distribution"
    return ""


def _report(pair: StepPair, cause: Cause, own: Own, detail: str) -> None:
    """It was replaced, so no call is affected."""
    target, calls = pair.target, pair.target.calls
    call = min(own.call, calls.count - 1)
    if cause is Cause.WEIGHT:
        readers = (c for c in range(calls.count) if any(target.tensors.name[n] == own.name for n in calls.inputs[c]))
        call = next(readers, 0)
    origin = Origin.at(
        cause, target, call, detail, phase={Cause.WEIGHT: Phase.WEIGHT, Cause.INPUT: Phase.INPUT}.get(cause)
    )
    origin.module = own.module if cause is Cause.WEIGHT else origin.module
    origin.tensor, origin.error = own.name, own.error
    pair.tally.add_origin(pair.placed(origin))


def _judge_first_weights(pair: StepPair, weights: list[Own]) -> None:
    differing = [own for own in weights if _differs(pair, own)]
    varied = [own for own in differing if not own.is_constant]
    redrawn = [own for own in varied if not _is_related(own)]
    is_alone = len(varied) == 1 and sum(own.is_trained and not own.is_constant for own in weights) > 1
    others = []
    for own in differing:
        # An initialiser may add noise to a fixed pattern, so trained weights can be related though they are redrawn.
        is_changed = _is_related(own) and (not own.is_trained or (own.correlation > th.SAME_DATA and not redrawn))
        if detail := _other_distribution(own):
            _report(pair, Cause.WEIGHT, own, detail)
        elif is_changed or not (redrawn or own.is_trained):
            _report(pair, Cause.WEIGHT, own, "it is not another random draw")
        elif (is_alone and own in varied) or not varied:
            _report(pair, Cause.WEIGHT, own, "the other weights agree")
        else:
            others.append(own)
    if others:
        message = (
            f"{counted(len(others), 'weight')} of the target, such as {others[0].name}, began as other draws from the "
            "same distribution; the benchmark's were taken"
        )
        pair.tally.remark(Finding("warning", "weights-replaced", message, "Check that they are not to be loaded."))


def _judge_later_weights(pair: StepPair, weights: list[Own]) -> None:
    """Both began the last step with the same weights, so they are at most one update apart."""
    tensors, first = pair.target.tensors, pair.target.first_named
    for own in (own for own in weights if own.name in first and _differs(pair, own)):
        norm = float(tensors.norm[first[own.name]])
        allowed = pair.tally.weights.allowance(own.name, pair.number, math.nan)
        if own.name not in pair.tally.affected_states and norm and own.error * norm > th.MARGIN * allowed:
            _report(pair, Cause.WEIGHT, own, "it has changed by more than its update since the last step")


def _judge_batches(pair: StepPair, batches: list[Own]) -> None:
    floor = th.ESCAPE_GAIN * pair.tally.escaped  # the script may feed back what the model has computed
    differing = [own for own in batches if _differs(pair, own) and own.error > floor * is_float(own.dtypes[1])]
    other_data = [own for own in differing if not own.is_constant and not _is_same_data(own)]
    for own in differing:
        beside = [other for other in batches if other.place == own.place and other.name != own.name]
        # What comes later may have been made from this very tensor, once it was replaced.
        has_same_data = any(other.call <= own.call and not other.is_constant for other in beside)
        is_alone = has_same_data and not any(other.error > floor and _differs(pair, other) for other in beside)
        # An earlier pass may have sampled the rest, for prompts that differ.
        is_alone &= not any(other.call < own.call and other.place != own.place for other in other_data)
        is_varied = not (own.is_constant or own.is_mask) and own.samples >= th.DATA_SAMPLES and is_float(own.dtypes[1])
        if own.lost_offset is not None:
            moved = {0: "", 1: ", moved one place ahead", -1: ", moved one place back"}.get(own.lost_offset, "")
            _report(
                pair, Cause.INPUT, own, f"in the benchmark it is the first batch{moved}, and in the target it is not"
            )
        elif own.both_count_up and own.error < math.inf:
            _report(pair, Cause.INPUT, own, "it counts from another number")
        elif not (other_data or own.is_noise):
            _report(pair, Cause.INPUT, own, "it is the benchmark's data, prepared differently")
        elif is_alone and not own.is_noise:
            _report(pair, Cause.INPUT, own, "the rest of the batch agrees")
        elif is_varied and not (
            1 / th.OTHER_DATA_SPREAD < own.spread < th.OTHER_DATA_SPREAD and own.shift < th.OTHER_DATA_SHIFT
        ):
            _report(pair, Cause.INPUT, own, "its values have another distribution")
        else:
            message = "the target would have had other batches; the benchmark's were taken"
            advice = "Give both jobs the same data to have its preparation checked too."
            pair.tally.remark(Finding("warning", "batches-replaced", message, advice))


def _is_same_data(own: Own) -> bool:
    return _is_related(own) and own.correlation > th.SAME_DATA


def _judge_draws(pair: StepPair, draws: list[Own]) -> None:
    for own in draws:
        # A few draws are all equal by chance, as the masks of stochastic depth are.
        if own.samples >= th.DATA_SAMPLES and 0 < own.spread < math.inf and (detail := _other_distribution(own)):
            _report(pair, Cause.DISTRIBUTION, own, detail)
        else:
            message = "the target would have drawn other random numbers; the benchmark's were taken"
            pair.tally.remark(Finding("info", "draws-replaced", message))
