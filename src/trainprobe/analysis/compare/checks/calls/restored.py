"""Whether a resumed run has, in one step, what the run that went on without a break has."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align import arguments
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.checks.calls.bits import same_bits
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.restoring import DRIFTED, Part, numbers_differ
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.point import read_point
from trainprobe.store.steps.step import Step

_Found = Iterator[tuple[Part, Origin]]
_NO_STATE = ("weight", "gradient", "sample.weight", "sample.gradient")
_OF_THE_SCRIPT = (Kind.API, Kind.ALIAS, Kind.COLLECTIVE)


def set_totals_aside(step: Step) -> None:
    """What the script only logs, such as a running loss, begins anew in a resumed job. It counts as not read."""
    calls, tensors = step.calls, step.tensors
    needed = {n for n, name in enumerate(tensors.name) if name}
    shapes = {tensors.shape[n] for n in needed if tensors.size[n] > 1}  # a moving average has a weight's
    for call in reversed(range(calls.count)):
        is_scripts = calls.parent[call] < 0 and calls.forward[call] < 0 and calls.kind[call] in _OF_THE_SCRIPT
        if not is_scripts or not needed.isdisjoint(calls.outputs[call]):
            needed.update(calls.inputs[call])
    given = (n for n, role in enumerate(tensors.role) if role in (Role.INPUT, Role.CARRIED) and n not in needed)
    totals = {n for n in given if tensors.shape[n] not in shapes}
    for call in range(calls.count) if totals else ():
        if not totals.isdisjoint(calls.inputs[call]):
            totals.update(n for n in calls.outputs[call] if tensors.call[n] == call)
    for n in totals:
        tensors.role[n] = Role.UNREAD


def check_restored(pair: StepPair, offset: int) -> None:
    """A schedule or a sampler may be right in the first step, and wrong from the next one on."""
    if pair.tally.unrestored:  # everything later follows from it
        return
    for part, origin in _Resume(pair, offset).faults():
        origin.evidence["part"] = part.value
        pair.tally.unrestored.setdefault(part, pair.placed(origin))


class _Resume:
    def __init__(self, pair: StepPair, offset: int) -> None:
        self._pair, self._bench, self._target = pair, pair.bench, pair.target
        self._is_first = pair.number == max(0, -offset)  # of the resumed run
        self._points = [read_point(side.step.folder, side.step.marker) for side in (pair.bench, pair.target)]
        self._paired = [t for t, b in enumerate(pair.target.partner) if b >= 0]
        self._updates = [t for t in pair.target.calls_of(Kind.UPDATE) if pair.target.partner[t] >= 0]

    def faults(self) -> _Found:
        if self._is_first:
            yield from self._weights_and_state()
        if self._is_first or not self._pair.tally.escaped:  # or the model's results may have made the batch
            yield from self._data()
        yield from self._generators()
        if self._is_first or not self._pair.tally.parted:  # an update that one run skips delays all three
            yield from self._loss_scale()
            yield from self._counts()
            yield from self._schedule()

    def _at(self, part: Part, t: int, detail: str, link: Link | None = None) -> tuple[Part, Origin]:
        origin = Origin.at(Cause.UNRESTORED, self._target, t, detail, phase=part.phase)
        gap = self._pair.distance(link) if link else None
        origin.error = gap.relative if gap is not None and gap.absolute else math.nan
        return part, origin

    def _differs(self, link: Link) -> bool:
        """Another dtype is no fault of the resume, if the job now runs in it."""
        if self._bench.tensors.dtype[link.bench] == self._target.tensors.dtype[link.target]:
            return same_bits(self._pair, link) is False
        gap = self._pair.distance(link)
        return gap is not None and gap.relative > th.MARGIN * 2 * self._pair.precision.coarsest

    def _weights(self) -> dict[str, tuple[int, Link]]:
        """With the call that first takes each. A cache of another shape is left to the calls that read it."""
        ours, theirs, found = self._bench.tensors, self._target.tensors, dict[str, tuple[int, Link]]()
        by_name = {name: n for n, name in reversed(list(enumerate(ours.name))) if name and ours.call[n] < 0}
        for t in range(self._target.calls.count):
            for n in self._target.calls.inputs[t]:
                name = theirs.name[n]
                if name in by_name and theirs.call[n] < 0 and ours.shape[by_name[name]] == theirs.shape[n]:
                    found.setdefault(name, (t, Link(name, by_name[name], n)))
        return found

    def _weights_and_state(self) -> _Found:
        pair, weights = self._pair, self._weights()
        states = [(t, link) for t in self._updates for link in pair.inputs(t) if link.name not in _NO_STATE]
        wrong = [found for found in weights.values() if self._differs(found[1])]
        wrong_states = [found for found in states if self._differs(found[1])]
        # Two runs of one job drift apart in all that they train. Whatever is still equal came from the benchmark.
        trained = {self._target.calls.output_names[t][0] for t in self._updates if self._is_moved(t)}
        is_same_job = not trained <= {link.name for _, link in wrong} or any(
            self._bench.tensors.norm[link.bench] for _, link in set(states) - set(wrong_states)
        )
        worst = max(wrong, key=lambda found: self._apart(found[1]), default=None)
        if worst is not None and (is_same_job or self._apart(worst[1]) > th.GROSS or self._rounding(wrong)):
            t, link = worst
            detail = f"`{link.name}` differs" + f", as do {len(wrong) - 1} of the other {len(weights) - 1}" * (
                len(wrong) > 1
            )
            part, origin = self._at(Part.WEIGHTS, t, detail + self._rounding(wrong), link)
            origin.module = owner_of(link.name)
            yield part, origin
        elif worst is not None:
            message = f"all weights differ a little at the resume, `{worst[1].name}` by {self._apart(worst[1]):.1e}"
            pair.tally.doubts.pop("parted-earlier", None)
            pair.doubt("parted-earlier", message, DRIFTED)
            pair.tally.has_drifted = True
        yield from self._lost_state()
        if wrong_states and (not wrong or self._rounding(wrong_states)):
            t, link = max(wrong_states, key=lambda found: self._apart(found[1]))
            key, name = link.name.removeprefix("sample."), self._target.calls.output_names[t][0]
            yield self._at(Part.STATE, t, f"`{key}` of `{name}` differs{self._rounding(wrong_states)}", link)

    def _is_moved(self, t: int) -> bool:
        return bool(self._bench.tensors.norm[self._bench.calls.outputs[self._target.partner[t]][0]])

    def _apart(self, link: Link) -> float:
        gap = self._pair.distance(link)
        return 0.0 if gap is None else gap.relative

    def _rounding(self, wrong: list[tuple[int, Link]]) -> str:
        """Words for the 16-bit dtype that one run's sampled values have been through, if there is one."""
        names = {link.name for _, link in wrong}
        links = [link for _, link in wrong if link.name.startswith("sample.")] or [
            link
            for t in self._updates
            for link in self._pair.inputs(t)
            if link.name == "sample.weight" and self._target.calls.output_names[t][0] in names
        ]
        if not links:
            return ""
        ours = self._bench.tensors.sketch[[link.bench for link in links]]
        theirs = self._target.tensors.sketch[[link.target for link in links]]
        with np.errstate(all="ignore"):
            for dtype, fits in (
                ("bfloat16", lambda values: not (values.view(np.uint32) & 0xFFFF).any()),
                ("float16", lambda values: (values.astype(np.float16) == values).all()),
            ):
                if fits(ours) != fits(theirs) and ours.any() and theirs.any():
                    return f"; the values were rounded to {dtype}"
        return ""

    def _lost_state(self) -> _Found:
        for t in self._updates:
            held = [
                {
                    key.removeprefix("sample.")
                    for key, n in zip(side.calls.input_names[call], side.calls.inputs[call], strict=False)
                    if key not in _NO_STATE and side.tensors.norm[n]
                }
                for side, call in ((self._bench, self._target.partner[t]), (self._target, t))
            ]
            name = self._target.calls.output_names[t][0]
            counted = [point.step_counts.get(name) for point in self._points]
            is_counted_once = counted.count(None) == 1 and any(counted) and all(p.weights_sketch for p in self._points)
            if self._bench.calls.op[self._target.partner[t]] != self._target.calls.op[t]:
                continue
            if bool(held[0]) != bool(held[1]) or (is_counted_once and not held[0]):
                lacks = "target" if held[0] or (counted[0] and not held[1]) else "benchmark"
                yield self._at(Part.STATE, t, f"the {lacks} has none for `{name}`")
                return

    def _counts(self) -> _Found:
        for t in self._updates if self._is_first else ():
            name = self._target.calls.output_names[t][0]
            ours, theirs = (point.step_counts.get(name) for point in self._points)
            if ours != theirs and None not in (ours, theirs):
                yield self._at(Part.COUNT, t, str(Difference(f"the count of `{name}`", ours, theirs)))
                return

    def _schedule(self) -> _Found:
        for t in self._updates:
            for found in arguments.differences(
                self._bench.calls.args[self._target.partner[t]], self._target.calls.args[t]
            ):
                if (
                    found.name == "lr"
                    and found.gap < math.inf
                    and found.gap > th.ESCAPE_GAIN * self._pair.tally.escaped
                ):
                    yield self._at(Part.SCHEDULE, t, numbers_differ("the learning rate", found.bench, found.target))
                    return

    def _loss_scale(self) -> _Found:
        scales = self._bench.step.loss_scale, self._target.step.loss_scale
        is_scaled = all(side.step.marker["loss_scale"] for side in (self._bench, self._target))
        if is_scaled and scales[0] != scales[1]:
            for t in self._target.calls_of(Kind.LOSS)[:1]:
                yield self._at(Part.LOSS_SCALE, t, numbers_differ("the loss scale", *scales))

    def _other_generators(self) -> list[str]:
        ours, theirs = (point.generators for point in self._points)
        return [name for name in theirs if ours.get(name, theirs[name]) != theirs[name]]

    def _data(self) -> _Found:
        """What is read after the last loss, such as a moving average, is no batch."""
        ours, theirs, calls = self._bench.tensors, self._target.tensors, self._target.calls
        last = max(self._target.calls_of(Kind.LOSS), default=calls.count)
        for t in (t for t in self._paired if t <= last and calls.phase[t] == Phase.FORWARD):
            for link in self._pair.inputs(t):
                if ours.role[link.bench] is theirs.role[link.target] is Role.INPUT and not theirs.name[link.target]:
                    gap = self._pair.distance(link)
                    if gap is not None and (gap.mismatch or gap.relative > th.REDRAWN):
                        part, origin = self._at(Part.DATA, t, f"the batch differs (`{link.name}`)", link)
                        draws = any(calls.random_state)
                        origin.evidence |= {"generators": self._other_generators(), "model_draws": draws}
                        yield part, origin
                        return

    def _generators(self) -> _Found:
        """Only the first draw tells: another batch may take more numbers. Two kinds of device never draw alike."""
        pair, bench, target = self._pair, self._bench, self._target
        if bench.step.device != target.step.device or pair.crosses_frameworks:
            return
        own = "torch" if target.step.device == "cpu" else target.step.device
        for t in self._paired:
            states = bench.calls.random_state[target.partner[t]], target.calls.random_state[t]
            if not all(states) or target.calls.phase[t] != Phase.FORWARD:
                continue
            other = [link for link in pair.outputs(t) if self._apart(link) > th.REDRAWN]
            is_same_call = not any(map(self._differs, pair.inputs(t))) and not arguments.differences(
                bench.calls.args[target.partner[t]], target.calls.args[t]
            )
            is_hidden = states[1] < 0 or target.step.is_mindspore
            if other and (is_same_call if is_hidden else states[0] != states[1]):
                if is_same_call or own in self._other_generators():
                    yield self._at(Part.GENERATORS, t, f"`{target.calls.op[t]}` draws other numbers", other[0])
                return
