"""One phase of one step, as columns: the tree, the dataflow, and what was found at each node.

The nodes' tensors, arguments and source are given a page of nodes at a time.
"""

from __future__ import annotations

import array
import collections
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from trainprobe.analysis.compare.align.calls import Pairing, partners_in
from trainprobe.analysis.compare.align.mapping import Mapping, infer_mapping, rename_benchmark
from trainprobe.analysis.compare.checks.calls.compare_rank import compare_rank
from trainprobe.analysis.compare.checks.calls.marks import heirs, is_rounding, with_twins
from trainprobe.analysis.compare.checks.calls.step_pair import Link, matched
from trainprobe.analysis.compare.distance import distance
from trainprobe.analysis.compare.options import Marks
from trainprobe.analysis.profile.trace.events import Numbering
from trainprobe.findings import Finding
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.step import Step, parse_arguments
from trainprobe.viewer.answers import accuracy
from trainprobe.viewer.call_tree import BENCH, PHASES, TARGET, CallTree, Half, Node
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site, one_of

NODES_A_PAGE = 128  # graph-node.js has the same
_MAX_TENSORS = 64  # a fused optimizer takes thousands


class Flag(enum.IntEnum):
    """graph-model.js has the same."""

    IN_BENCH = 1
    IN_TARGET = 2
    ORIGIN = 4
    INHERITS = 8
    NAN = 16
    INF = 32
    NAN_ORIGIN = 64
    PASSED = 128
    DOUBTFUL = 256
    WRONG = 512
    UNEXPLAINED = 1024


_AT_CALLS = {"compare": Flag.ORIGIN, "overflow": Flag.NAN_ORIGIN, "precheck": 0}  # and the flag of their errors


def read_steps(site: Site, rank: int, step: int) -> dict[int, Step]:
    """The benchmark's is left out if it has none to stand beside the target's."""

    def read() -> dict[int, Step]:
        site.path_of(Data.RECORDING)
        *others, target = accuracy.runs(site)
        worker = target.workers[one_of(rank, list(target.workers), "rank")]
        steps = {TARGET: Step(worker.steps[one_of(step, list(worker.steps), "recorded step")])}
        for bench in others:
            beside = min(bench.workers) if accuracy.layouts_differ(site) and rank not in bench.workers else rank
            if beside in bench.workers and step in bench.workers[beside].steps:
                steps[BENCH] = Step(bench.workers[beside].steps[step])
        return steps

    return site.remember("steps", (rank, step), read, most=2)


def graph(site: Site, rank: int, step: int, phase: str) -> dict[str, Any]:
    one_of(phase, PHASES, "phase")
    scene = site.remember("scene", (rank, step), lambda: _Scene(site, rank, step), most=1)
    return scene.columns(phase)


def _marks(site: Site, rank: int, number: int, steps: dict[int, Step]) -> Marks:
    count = steps[TARGET].calls.count
    unknown = array.array("f", [math.nan]) * count
    if BENCH not in steps or (compared := accuracy.compared(site)) is None:
        return Marks([-1] * count, unknown, unknown)
    if accuracy.layouts_differ(site):
        ours, theirs = Step(steps[BENCH].folder), steps[TARGET]
        rename_benchmark(ours, theirs, infer_mapping(ours, theirs, site.mapping or Mapping()))
        pairing = Pairing(ours, theirs, crosses_frameworks=ours.is_mindspore != theirs.is_mindspore)
        errors, calls = unknown[:], theirs.calls
        for call in (call for call, kind in enumerate(calls.kind) if kind == Kind.MODULE):
            names = [calls.module[call], *(steps[BENCH].calls.module[b] for b in [pairing.of_target[call]] if b >= 0)]
            found = (compared.boundaries.get((number, calls.phase[call], name)) for name in names)
            errors[call] = next((error for error in found if error is not None), math.nan)
        return Marks(with_twins(ours.calls, calls, pairing.of_target), errors, unknown)

    def compare() -> dict[int, Marks]:
        bench, target = accuracy.runs(site)
        options = dataclasses.replace(site.options(), offset=bench.offset)
        return compare_rank(rank, bench.workers[rank], target.workers[rank], options).marks

    return (compared.marks.get(rank) or site.remember("marks", rank, compare))[number]


@dataclasses.dataclass
class _Place:
    """Where a finding is."""

    finding: int
    side: int
    call: int


class _Scene:
    def __init__(self, site: Site, rank: int, number: int) -> None:
        steps, compared = read_steps(site, rank, number), accuracy.compared(site)
        self._rank, self._number, self._marks = rank, number, _marks(site, rank, number, steps)
        self._halves = {TARGET: Half(steps[TARGET], self._marks.partner)}
        if BENCH in steps:
            self._halves[BENCH] = Half(steps[BENCH], partners_in(self._marks.partner, steps[BENCH].calls.count))
        self._flags: dict[tuple[int, int], int] = collections.defaultdict(int)
        self._places = list(self._place_findings(site.ask("analysed")["findings"], compared.doubts if compared else []))
        if compared and BENCH in steps:
            self._mark_errors(compared)
        self._mark_prechecks(site)

    def _place_findings(self, findings: list[dict[str, Any]], doubts: list[Finding]) -> Iterator[_Place]:
        for finding in findings:
            evidence, source = finding["evidence"], finding["source"]
            is_here = finding["rank"] in (self._rank, None) or self._rank in list(evidence.get("ranks") or ())
            # A NaN that is older than the recording has no call here.
            is_placed = source in _AT_CALLS and evidence.get("located", True) and (finding["op"] or finding["module"])
            if not (is_here and is_placed and finding["step"] == self._number and (place := self._call_of(finding))):
                continue
            yield _Place(finding["number"], *place)
            if finding["severity"] == "error":
                self._flags[place] |= _AT_CALLS[source]
            elif any(doubt.message == finding["message"] for doubt in doubts):
                self._flags[place] |= Flag.UNEXPLAINED

    def _call_of(self, finding: dict[str, Any]) -> tuple[int, int] | None:
        """The one that the analysis has named. Without one, or on another rank, the first of the likeliest."""
        for side, key in ((TARGET, "call_index"), (BENCH, "benchmark_call_index")):
            if key in finding["evidence"] and side in self._halves and finding["rank"] == self._rank:
                return side, finding["evidence"][key]
        best = max(self._likenesses(finding), key=lambda found: found[0], default=None)
        return best and best[1]

    def _likenesses(self, finding: dict[str, Any]) -> Iterator[tuple[tuple[bool, ...], tuple[int, int]]]:
        evidence, op, module = finding["evidence"], finding["op"], finding["module"]
        phase = Phase.FORWARD if evidence.get("phase") in (Phase.WEIGHT, Phase.INPUT) else evidence.get("phase")
        for side, half in self._halves.items():
            calls = half.calls
            for call in range(calls.count):
                if calls.op[call] == op or (calls.module[call] == module and calls.kind[call] == Kind.MODULE):
                    site = calls.op[call], calls.file[call], calls.line[call]
                    likeness = (
                        site == (op, finding["file"], finding["line"]),
                        phase in (calls.phase[call], half.phases[call]),
                        calls.module[call] == module,
                        finding["source"] == "overflow" and bool(_health(half.step, call)[1]),
                        calls.micro_step[call] == evidence.get("micro_step", 0),
                        call == evidence.get("call_index"),
                    )
                    yield likeness, (side, call)

    def _mark_errors(self, compared: accuracy.Compared) -> None:
        """An origin is one only if a finding says so. The rest have come from another rank, or follow from chance."""
        marks, bench, target = self._marks, self._halves[BENCH].calls, self._halves[TARGET].calls
        partings = [f for f in compared.findings if "error" in f.evidence and f.severity != "info"]
        faults = {(f.code, f.op, f.file, f.line) for f in partings if f.severity == "error"}
        for origin in marks.origins:
            is_fault = (origin.code, origin.op, origin.file, origin.line) in faults
            self._flags[BENCH if origin.in_benchmark else TARGET, origin.call] |= Flag.ORIGIN * is_fault
        sources = {place for place, flags in self._flags.items() if flags & Flag.ORIGIN}
        sources |= {(BENCH if origin.in_benchmark else TARGET, origin.call) for origin in marks.origins}
        if any(f.step == self._number and f.rank != self._rank for f in partings):
            received = (call for call, phase in enumerate(target.phase) if phase == Phase.COMMUNICATION)
            sources |= {(TARGET, call) for call in received if marks.errors[call] != 0}
        # A follower starts each step afresh. Any other run goes on with the weights that a fault has left.
        has_parted = not compared.is_followed and any((f.step or 0) < self._number for f in partings)
        inheriting = range(target.count) if has_parted else heirs(bench, target, marks, sources)
        for call, error in enumerate(marks.errors):
            if error > 0 and call in inheriting:
                self._flags[TARGET, call] |= Flag.INHERITS
            elif error > 0 and not is_rounding(error, marks.expected[call], compared.verdict):
                self._flags[TARGET, call] |= Flag.UNEXPLAINED

    def _mark_prechecks(self, site: Site) -> None:
        """Calls that fail alike are one finding: those of an operator, in a phase and a dtype."""
        findings, statuses = accuracy.precheck_report(site)
        failures = {
            (finding.op, finding.evidence.get("phase")): (finding.severity, finding.evidence.get("dtype"))
            for finding in reversed(findings)
        }
        half = self._halves[TARGET]
        calls, dtypes = half.calls, half.step.tensors.dtype
        for call in range(calls.count) if statuses else ():
            if calls.kind[call] in (Kind.API, Kind.FUNCTION) and statuses.get(calls.op[call], "skipped") != "skipped":
                severity, dtype = failures.get((calls.op[call], calls.phase[call]), ("info", None))
                is_alike = any(dtypes[tensor] == dtype for tensor in (*calls.inputs[call], *calls.outputs[call]))
                flag = {"error": Flag.WRONG, "warning": Flag.DOUBTFUL}.get(severity) if is_alike else None
                self._flags[TARGET, call] |= flag or Flag.PASSED

    def columns(self, phase: str) -> dict[str, Any]:
        strings: Numbering[str] = Numbering()
        parents: list[int] = []
        nodes: list[Node] = []
        numbers: list[dict[int, int]] = [{}, {}]
        for parent, node in CallTree(self._halves, phase).walk():
            for side, call in enumerate(node.calls):
                numbers[side][call] = len(nodes)
            parents.append(parent)
            nodes.append(node)
        target, marks = self._halves[TARGET].step, self._marks
        calls = [node.calls[TARGET] for node in nodes]
        healths = [_health(target, call) if call >= 0 else (math.nan, 0) for call in calls]
        return {
            "is_paired": BENCH in self._halves,
            "phases": [known for known in PHASES if any(known in half.phases for half in self._halves.values())],
            "parent": parents,
            **{name: [strings[getattr(node, name)] for node in nodes] for name in ("label", "op", "module")},
            "strings": list(strings),
            "calls": [[node.calls[BENCH] for node in nodes], calls],
            "error": _rounded(marks.errors, calls),
            "expected": _rounded(marks.expected, calls),
            "largest": [float(f"{largest:.3g}") for largest, _ in healths],
            "flags": [self._flags_of(node) | flags for node, (_, flags) in zip(nodes, healths, strict=True)],
            "edges": [list(self._edges(side, nodes, numbers[side])) for side in (BENCH, TARGET)],
            "found": {
                place.finding: [self._halves[place.side].phases[place.call], numbers[place.side].get(place.call)]
                for place in self._places
            },
        }

    def _flags_of(self, node: Node) -> int:
        flags = Flag.IN_BENCH * node.sides[BENCH] | Flag.IN_TARGET * node.sides[TARGET]
        flags |= self._flags.get((BENCH, node.calls[BENCH]), 0) | self._flags.get((TARGET, node.calls[TARGET]), 0)
        return int(flags)

    def _edges(self, side: int, nodes: list[Node], numbers: dict[int, int]) -> Iterator[int]:
        """From and to, in turn. A gradient that is handed on unchanged comes from the call that last did so."""
        if (half := self._halves.get(side)) is None:
            return
        makers: dict[int, int] = {}
        for call in sorted(node.calls[side] for node in nodes if node.calls[side] >= 0 and not node.children):
            for maker in {makers[tensor] for tensor in half.calls.inputs[call] if tensor in makers}:
                yield maker
                yield numbers[call]
            for tensor in half.calls.outputs[call]:
                makers[tensor] = numbers[call]


def _health(step: Step, call: int) -> tuple[float, int]:
    """The largest magnitude among its results, and whether any holds NaN or Inf."""
    tensors, largest, flags = step.tensors, math.nan, 0
    for tensor in step.calls.outputs[call]:
        if tensors.nans[tensor] < tensors.size[tensor]:
            largest = max(tensors.absmax[tensor], largest)
        if tensors.nans[tensor] or tensors.infs[tensor]:
            flags |= Flag.NAN if tensors.nans[tensor] else Flag.INF
    return largest, flags


def _rounded(values: Sequence[float], calls: list[int]) -> list[float]:
    """JSON has no infinity, so a difference in kind is -1."""
    found = (values[call] if call >= 0 else math.nan for call in calls)
    return [-1 if value == math.inf else value and float(f"{value:.3g}") for value in found]


def nodes(site: Site, rank: int, step: int, phase: str, page: int) -> list[list[dict[str, Any] | None]]:
    calls = site.remember(
        "calls", (rank, step, phase), lambda: site.ask("graph", rank=rank, step=step, phase=phase)["calls"]
    )
    steps, described = read_steps(site, rank, step), []
    # A tensor is the result of one call, and the input of others.
    error_of = site.remember("errors", (rank, step), lambda: functools.cache(functools.partial(_error, steps)), most=1)
    for pair in zip(*(own[page * NODES_A_PAGE : (page + 1) * NODES_A_PAGE] for own in calls), strict=True):
        links = _links(steps, *pair) if min(pair) >= 0 and not accuracy.layouts_differ(site) else []
        errors = {link.target: error_of(link.bench, link.target) for link in links}
        described.append(
            [
                _call(steps[side], call, errors if side == TARGET else {}) if call >= 0 else None
                for side, call in enumerate(pair)
            ]
        )
    return described


def _links(steps: dict[int, Step], b: int, t: int) -> list[Link]:
    ours, theirs = steps[BENCH].calls, steps[TARGET].calls
    inputs = matched(ours.input_names[b], ours.inputs[b], theirs.input_names[t], theirs.inputs[t])
    outputs = matched(ours.output_names[b], ours.outputs[b], theirs.output_names[t], theirs.outputs[t])
    return [*inputs[:_MAX_TENSORS], *outputs[:_MAX_TENSORS]]


def _error(steps: dict[int, Step], b: int, t: int) -> float | str | None:
    """A difference in kind is named."""
    gap = distance(steps[BENCH].tensors, b, steps[TARGET].tensors, t)
    return gap and (gap.relative if math.isfinite(gap.relative) else gap.mismatch)


def _call(step: Step, call: int, errors: dict[int, float | str | None]) -> dict[str, Any]:
    calls = step.calls
    forward = calls.forward[call] if calls.forward[call] >= 0 else call
    described: dict[str, Any] = {
        name: getattr(calls, name)[call] for name in ("op", "module", "file", "line", "source")
    }
    described["arguments"] = {name: str(value) for name, value in parse_arguments(calls.args[forward]).items()}
    for title, tensors, names in (
        ("inputs", calls.inputs[call], calls.input_names[call]),
        ("outputs", calls.outputs[call], calls.output_names[call]),
    ):
        labelled = zip(tensors[:_MAX_TENSORS], itertools.chain(names, itertools.repeat("")), strict=False)
        described[title] = [_tensor(step, tensor, name) | {"error": errors.get(tensor)} for tensor, name in labelled]
    described["unlisted"] = sum(max(0, len(own[call]) - _MAX_TENSORS) for own in (calls.inputs, calls.outputs))
    return described


def _tensor(step: Step, tensor: int, name: str) -> dict[str, Any]:
    tensors = step.tensors
    described = {"name": name or tensors.name[tensor], "dtype": tensors.dtype[tensor], "shape": tensors.shape[tensor]}
    if tensors.role[tensor] is Role.UNREAD:
        return described
    return described | {column: getattr(tensors, column)[tensor] for column in ("norm", "absmax", "nans", "infs")}
