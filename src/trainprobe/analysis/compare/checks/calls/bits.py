"""The first call of a step whose results differ in any bit.

A call that has the same inputs in both runs is blamed at once. Rewritten code may differ along the way and still end
at the same bits, so it is blamed only if the model's output, the loss, a gradient or an update differs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align import arguments
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair, matched
from trainprobe.analysis.compare.checks.calls.unwritten import is_side_result
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.common.module_paths import owner_of
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import DIGEST_KINDS
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.point import read_point
from trainprobe.store.steps.step import Step, Tensors

_FINAL = (Kind.LOSS, Kind.GRADIENT, Kind.UPDATE, Kind.SAVED)


def same_bits(pair: StepPair, link: Link) -> bool | None:
    """None if the fingerprints agree, and there are no digests to compare. An unread tensor has no bits."""
    ours, theirs, (_, b, t) = pair.bench.tensors, pair.target.tensors, link
    if Role.UNREAD in (ours.role[b], theirs.role[t]) or ours.size[b] == theirs.size[t] == 0:
        return True
    if ours.size[b] != theirs.size[t] or (ours.dtype[b] != theirs.dtype[t] and is_float(ours.dtype[b])):
        return False
    first, second = ours.bit_digest[b], theirs.bit_digest[t]
    has_digests = pair.bench.step.has_digests and pair.target.step.has_digests
    if has_digests and first and second and first % DIGEST_KINDS == second % DIGEST_KINDS:
        return bool(first == second)
    gap = pair.distance(link)
    if gap is not None and (gap.mismatch or gap.least > th.MARGIN * gap.blur):
        return False
    return None if gap is None or is_float(theirs.dtype[t]) else True


def restore_statistics(pair: StepPair) -> None:
    """A buffer that has no effect in training may have passed for a workspace. PyTorch's own layers have none."""
    for side in (pair.bench, pair.target):
        for call in (call for call in side.calls_of(Kind.OPAQUE) if side.calls.op[call].startswith("torch.nn.")):
            for n in side.calls.inputs[call]:
                if side.tensors.role[n] is Role.UNREAD and side.tensors.name[n] and side.tensors.bit_digest[n]:
                    side.tensors.role[n] = Role.BUFFER


def trace_bits(pair: StepPair) -> None:
    """Note in the tally where the runs stop being bit-identical, unless an earlier step has shown that."""
    bits = pair.tally.bits
    if bits.first is None and (origin := _Trace(pair).first()) is not None:
        bits.first = pair.placed(origin)
        origin.position = origin.evidence.pop("position")


def _value(tensors: Tensors, tensor: int) -> Hashable:
    digest = tensors.bit_digest[tensor] if is_float(tensors.dtype[tensor]) else tensors.digest[tensor]
    return digest, tensors.dtype[tensor], tensors.size[tensor]


def _left_by_updates(step: Step) -> dict[int, list[int]]:
    """By update: the rows that hold the digests of its weight, and then of each state."""
    left: dict[int, list[int]] = {}
    for tensor, role in enumerate(step.tensors.role):
        call = step.tensors.call[tensor]
        is_updates = role is Role.SAMPLE and call >= 0 and step.calls.kind[call] == Kind.UPDATE
        if is_updates and tensor not in step.calls.outputs[call]:
            left.setdefault(call, []).append(tensor)
    return left


class _Trace:
    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        self._bench, self._target = pair.bench, pair.target
        self._known: dict[tuple[int, int], bool | None] = {}
        self._left = _left_by_updates(pair.bench.step), _left_by_updates(pair.target.step)

    def _same(self, link: Link) -> bool | None:
        if (key := link[1:]) not in self._known:
            self._known[key] = same_bits(self._pair, link)
            self._pair.tally.bits.unknown += self._known[key] is None
        return self._known[key]

    def _differing(self, links: list[Link]) -> list[Link]:
        return [link for link in links if self._same(link) is False]

    def first(self) -> Origin | None:
        calls, partner = self._target.calls, self._target.partner
        models: list[int] = []
        for t in range(calls.count):
            while models and self._target.last_inside.get(models[-1], 0) < t:
                if found := self._differing(self._pair.outputs(model := models.pop())):
                    return self._behind(model, found[0])
            if calls.phase[t] == Phase.RECOMPUTE:
                origin = self._in_recomputation(t)
            elif partner[t] < 0 or (calls.kind[t] == Kind.MODULE and calls.phase[t] != Phase.FORWARD):
                continue
            else:
                origin = self._in_sources(t) or (None if calls.kind[t] == Kind.MODULE else self._in_call(t))
            if origin is not None:
                return origin
            if calls.kind[t] == Kind.MODULE and calls.parent[t] < 0:
                models.append(t)
        found_last = ((model, link) for model in models for link in self._differing(self._pair.outputs(model)))
        return next((self._behind(*found) for found in found_last), None) or self._in_lone_update()

    def _in_sources(self, t: int) -> Origin | None:
        """A weight, a batch or a state. Calls that only share a name may take different ones."""
        ours, theirs, calls = self._bench.tensors, self._target.tensors, self._target.calls
        for link in self._pair.inputs(t):
            if ours.call[link.bench] >= 0 or theirs.call[link.target] >= 0 or self._same(link) is not False:
                continue
            name = theirs.name[link.target]
            if name != ours.name[link.bench] or link.name in ("sample.weight", "sample.gradient"):
                continue
            if name:
                origin = self._origin(t, link, f"`{name}`", phase=Phase.WEIGHT)
                origin.module = owner_of(name)
                return origin
            if theirs.role[link.target] is Role.SAMPLE:
                state = f"the optimizer's state `{link.name.removeprefix('sample.')}` of `{calls.output_names[t][0]}`"
                return self._origin(t, link, state)
            if calls.kind[t] == Kind.SAVED or not self._is_in_benchmark(link.target):
                what = "the batch" if theirs.role[link.target] is Role.INPUT else "a tensor from an earlier step"
                return self._origin(t, link, f"{what} (`{link.name}`)" if link.name else what, phase=Phase.INPUT)
        return None

    def _results(self, t: int) -> list[Link]:
        links, calls, b = self._pair.outputs(t), self._target.calls, self._target.partner[t]
        if calls.kind[t] == Kind.UPDATE:
            left = zip(self._left[0].get(b, ()), self._left[1].get(t, ()), strict=False)
            return [*(Link("state" if n else "weight", *each) for n, each in enumerate(left)), *links]
        if len(outputs := calls.outputs[t]) > 1 and calls.phase[t] == Phase.FORWARD:
            side = {tensor for place, tensor in enumerate(outputs) if is_side_result(self._target, t, place)}
            return [link for link in links if link.target not in side]
        return links

    def _in_call(self, t: int) -> Origin | None:
        is_final = self._target.calls.kind[t] in _FINAL
        given = [link for link in self._pair.inputs(t) if not link.name.startswith(("sample.", "part."))]
        if is_final and (found := self._differing(given)):
            return self._behind(t, found[0])
        if not (found := self._differing(self._results(t))):
            return None
        if (same := self._has_same_inputs(t)) is not False and not self._other_arguments(t):
            return self._at(t, found[0], same)
        return self._behind(t, found[0]) if is_final else None

    def _has_same_inputs(self, t: int) -> bool | None:
        """A backward call also reads what its forward call took."""
        ours, theirs, b = self._bench.calls, self._target.calls, self._target.partner[t]
        if b < 0:
            return False
        links = self._pair.inputs(t)
        if theirs.kind[t] == Kind.UPDATE:  # one run may have no state yet, which `_other_arguments` tells
            links = [link for link in links if link.name != "sample.gradient"]
        elif not len(links) == len(ours.inputs[b]) == len(theirs.inputs[t]):
            return False
        found = {self._same(link) for link in links}
        if theirs.forward[t] >= 0 and theirs.kind[t] != Kind.SUM:
            found.add(self._has_same_inputs(theirs.forward[t]))
        return False if False in found else None if None in found else True

    def _other_arguments(self, t: int) -> list[str]:
        """What a call depends on beside its tensors."""
        bench, target, b = self._bench, self._target, self._target.partner[t]
        if b < 0:
            return []
        found = list(map(str, arguments.differences(bench.calls.args[b], target.calls.args[t], least_gap=0.0)))
        if target.calls.forward[t] >= 0:
            found += self._other_arguments(target.calls.forward[t])
        if target.calls.kind[t] == Kind.UPDATE:
            name = target.calls.output_names[t][0]
            if (counts := [each.get(name, 0) for each in self._step_counts])[0] != counts[1]:
                found.append(str(arguments.Difference("the step count", counts[0], counts[1])))
            if bench.calls.input_names[b] != target.calls.input_names[t]:
                found.append("the optimizers hold different kinds of state")
        return found

    @functools.cached_property
    def _step_counts(self) -> list[dict[str, int]]:
        steps = self._bench.step, self._target.step
        is_known = all(step.has_digests for step in steps)
        return [read_point(step.folder, step.marker).step_counts if is_known else {} for step in steps]

    @functools.cached_property
    def _recomputed(self) -> dict[int, int]:
        calls = self._bench.calls
        return {calls.forward[b]: b for b in range(calls.count) if calls.phase[b] == Phase.RECOMPUTE}

    def _in_recomputation(self, t: int) -> Origin | None:
        ours, theirs, forward = self._bench.calls, self._target.calls, self._target.calls.forward[t]
        b = self._recomputed.get(self._target.partner[forward], -1) if forward >= 0 else -1
        if b < 0 or theirs.kind[t] == Kind.MODULE or self._differing(self._pair.outputs(forward)):
            return None
        links = matched(ours.output_names[b], ours.outputs[b], theirs.output_names[t], theirs.outputs[t])
        if not (found := self._differing(links[:1])):
            return None
        origin = self._origin(t, found[0], "", same_inputs=self._has_same_inputs(forward))
        origin.evidence["is_recomputed"] = True
        return origin

    def _in_lone_update(self) -> Origin | None:
        for side in (self._target, self._bench) if self._bench.step.complete and self._target.step.complete else ():
            for call in (call for call in side.calls_of(Kind.UPDATE) if side.partner[call] < 0):
                detail = f"only the {side.name} updates `{side.calls.output_names[call][0]}`"
                origin = Origin.at(Cause.BITS, side, call, detail)
                origin.error, origin.evidence = math.nan, {"equal_inputs": False, "position": self._target.calls.count}
                return origin
        return None

    @functools.cached_property
    def _bench_values(self) -> set[Hashable]:
        return {_value(self._bench.tensors, tensor) for tensor in range(self._bench.tensors.count)}

    def _is_in_benchmark(self, tensor: int) -> bool:
        """Whether any tensor there has its bits."""
        value = _value(self._target.tensors, tensor)
        return value != (0, *value[1:]) and value in self._bench_values  # type: ignore[index]

    def _ancestors(self, tensor: int) -> Iterator[int]:
        """The calls that lead to a tensor, back to those tensors that the benchmark has too."""
        target, stack, seen = self._target, [tensor], {-1}
        while stack:
            if (call := target.tensors.call[stack.pop()]) in seen:
                continue
            seen.add(call)
            yield call
            links = self._pair.inputs(call) if target.partner[call] >= 0 else []
            same = {link.target for link in links if self._same(link) is not False}
            stack += (n for n in target.reads(call) if n not in same and not self._is_in_benchmark(n))

    def _behind(self, t: int, link: Link) -> Origin:
        """The call at which a difference that has lasted began."""
        target = self._target
        for call in sorted(self._ancestors(link.target)):
            links = self._differing(self._pair.outputs(call)) if target.partner[call] >= 0 else []
            if links:
                return self._at(call, links[0], self._has_same_inputs(call))
            if target.partner[call] < 0 and _computes(target, call):
                origin = self._origin(call, link, "", same_inputs=False)
                is_compiled = target.calls.kind[call] == Kind.COMPILED
                detail = "its compiled kernels give other bits" if is_compiled else "only the target makes this call"
                origin.details, origin.tensors = [detail], None
                return origin
        return self._at(t, link, False)

    def _at(self, t: int, link: Link, same_inputs: bool | None) -> Origin:
        bench, target = self._bench, self._target
        origin = self._origin(t, link, "", same_inputs=same_inputs)
        origin.details, states = (
            self._other_arguments(t),
            (bench.calls.random_state[target.partner[t]], target.calls.random_state[t]),
        )
        if bench.tensors.dtype[link.bench] != target.tensors.dtype[link.target]:
            dtypes = bench.tensors.dtype[link.bench], target.tensors.dtype[link.target]
            origin.details.append(str(arguments.Difference("the dtype", *dtypes)))
        if target.calls.phase[t] != Phase.FORWARD and bench.step.loss_scale != target.step.loss_scale:
            scales = f"{bench.step.loss_scale:g}", f"{target.step.loss_scale:g}"
            origin.details.append(str(arguments.Difference("the loss scale", *scales)))
        if any(states) and (states[0] != states[1] or states[0] < 0 or target.step.is_mindspore):
            origin.details.append("it draws random numbers, and the generators are not known to be in one state")
        if same_inputs is False and not origin.details:
            origin.details.append("the code that leads to it differs")
        if origin.details:
            origin.evidence["equal_inputs"] = False
        if target.calls.kind[t] == Kind.UPDATE:
            name = f"`{target.calls.output_names[t][0]}`"
            origin.evidence["written"] = f"the optimizer's state of {name}" if link.name == "state" else name
        return origin

    def _origin(
        self, t: int, link: Link, source: str, *, phase: str | None = None, same_inputs: bool | None = None
    ) -> Origin:
        """`source` names the tensor that differs, if no call made it."""
        origin, gap = Origin.at(Cause.BITS, self._target, t, phase=phase), self._pair.distance(link)
        origin.tensor, origin.tensors = source, (link.bench, link.target)
        is_sample = self._target.tensors.role[link.target] is Role.SAMPLE
        origin.error = gap.relative if gap is not None and gap.absolute > gap.blur and not is_sample else math.nan
        origin.evidence = {"equal_inputs": same_inputs, "position": t, "device": self._target.step.device}
        return origin


def _computes(side: Side, call: int) -> bool:
    return any(side.tensors.role[n] is Role.RESULT and side.tensors.call[n] == call for n in side.calls.outputs[call])
