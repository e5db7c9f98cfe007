"""Comparing two runs that spread the same training differently over ranks and micro-batches.

The run that holds its tensors whole is the reference. Each rank of the other is laid against it at the modules'
boundaries, and the differences are judged along the reference's calls.
"""

from __future__ import annotations

import collections
import math
from typing import Any

from trainprobe.analysis.compare import coverage
from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.sharded.blame import Gap
from trainprobe.analysis.compare.checks.sharded.boundaries import Side
from trainprobe.analysis.compare.checks.sharded.judge import Judge, Terms
from trainprobe.analysis.compare.checks.sharded.read_ranks import Against, Reports, read_rank
from trainprobe.analysis.compare.checks.sharded.reference import (
    Reference,
    Wholes,
    assemble,
    forget_reference,
    load_reference,
    read_shards,
)
from trainprobe.analysis.compare.options import COLUMNS, Options, Row
from trainprobe.analysis.compare.origins import Origin
from trainprobe.analysis.compare.readers.subjects import target_is_reference
from trainprobe.analysis.compare.verdict import RUN_NAMES, Comparison
from trainprobe.common.pools import Pool
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding
from trainprobe.store.run.reader import Run
from trainprobe.store.steps.sharding import read_outline


def compare_layouts(bench: Run, target: Run, options: Options) -> Comparison:
    """Compare `bench` and `target` up to the first step that differs. Either of them may be the reference."""
    is_swapped = target_is_reference(bench, target)
    whole, sharded = (target, bench) if is_swapped else (bench, target)
    mapping = options.mapping or Mapping()
    mapping = mapping.inverse() if is_swapped else mapping
    ranks, steps = sorted(sharded.workers), whole.workers[min(whole.workers)].steps
    shared = sorted(number for number in steps if all(number in worker.steps for worker in sharded.workers.values()))
    terms, tally = Terms(options.tolerance, RUN_NAMES[is_swapped]), _Tally(is_swapped)
    try:
        with options.open_pool(len(ranks)) as pool:
            for number in shared:
                against = Against(steps[number], _wholes(whole, number, pool), mapping, whole.world_size == 1)
                reference = load_reference(against.folder, against.wholes)
                reports = Reports(reference, has_all_ranks=len(ranks) >= sharded.world_size)
                for report in pool.map(read_rank, ((n, sharded.workers[n].steps[number], against) for n in ranks)):
                    reports.add(report)
                judge = Judge(number, reference, reports, terms)
                tally.add(number, reference, reports, judge, is_alone=whole.world_size == 1)
                options.give_rows(_row(number, reference, gap, is_swapped, tally.origin) for gap in judge.gaps)
                if tally.origin is not None:  # all that follows is inherited
                    break
    finally:
        forget_reference()
    return tally.conclude(bench, target, shared)


def _wholes(run: Run, number: int, pool: Pool) -> Wholes:
    folders = [worker.steps[number] for worker in run.workers.values() if number in worker.steps]
    outline = read_outline(folders[0])
    is_sharded = outline is not None and outline.whole > outline.weights
    return assemble(pool.map(read_shards, ((folder,) for folder in folders))) if is_sharded else {}


def _row(number: int, reference: Reference, gap: Gap, is_swapped: bool, origin: Origin | None) -> Row:
    tensors, key = reference.step.tensors, gap.key
    status = "differs" if gap.exceeds else "inherited" if gap.measure.error else "equal"
    cells: dict[str, Any] = {
        "rank": gap.measure.ranks[0],
        "step": number,
        "phase": "weight" if key.side is Side.WEIGHT else "backward" if "gradient" in key.side.value else "forward",
        "kind": "module",
        "module": key.module,
        "tensor": f"{key.side.value} {key.name}",
        "status": "origin" if origin is not None and gap.origin is origin else status,
        "error": gap.relative,
        "expected": gap.explained / gap.norm if gap.norm else None,
        "shape": str(list(tensors.shape[key.tensors[0]])),
        "target_norm" if is_swapped else "bench_norm": gap.norm,
        "where": None if gap.measure.is_exact else "only norms were compared",
    }
    return [cells.get(name) for name in COLUMNS]


class _Tally:
    """What the steps have shown."""

    def __init__(self, is_swapped: bool) -> None:
        self.origin: Origin | None = None
        self._is_swapped = is_swapped
        self._steps: list[int] = []
        self._counts: collections.Counter[str] = collections.Counter()
        self._losses: list[dict[str, Any]] = []
        self._doubts: dict[str, Finding] = {}
        self._remarks: dict[str, Finding] = {}
        self._mapping = Mapping()
        self._boundaries: dict[tuple[int, str, str], float] = {}
        self._is_covered = False  # some step has been judged in full
        self._shortfall = "every step was skipped or left unfinished"

    def _doubt(self, code: str, message: str, advice: str) -> None:
        self._doubts.setdefault(code, Finding("warning", code, message, advice))

    def _remark(self, finding: Finding) -> None:
        self._remarks.setdefault(finding.message, finding)

    def add(self, number: int, reference: Reference, reports: Reports, judge: Judge, *, is_alone: bool) -> None:
        self.origin, self._mapping = judge.origin(), reports.mapping
        self._steps.append(number)
        if self.origin is not None:
            self.origin.step = number
        for gap in judge.gaps:
            if gap.key.side in (Side.OUTPUT, Side.INPUT_GRADIENT):
                place = number, "forward" if gap.key.side is Side.OUTPUT else "backward", gap.key.module
                self._boundaries[place] = max(self._boundaries.get(place, 0.0), gap.relative)
            kind = {Side.WEIGHT: "weights", Side.WEIGHT_GRADIENT: "gradients"}.get(gap.key.side, "activations")
            self._counts.update(
                [kind, *["by_norms"] * (not gap.measure.is_exact), *["set_aside"] * (gap.exceeds and not self.origin)]
            )
        tensors = reference.step.tensors
        losses = [tensor for call in reference.losses for tensor in reference.step.calls.inputs[call][:1]]
        if is_alone and reports.has_all_ranks and reports.losses:
            sums = [math.fsum(float(tensors.sketch[loss, 0]) for loss in losses), math.fsum(reports.losses.values())]
            # Where all else agrees, each rank has counted only a share of a loss that several hold.
            if self.origin is not None or math.isclose(*sums, rel_tol=th.SAME_LOSS):
                self._losses.append(
                    {"step": number, "bench": sums[self._is_swapped], "target": sums[not self._is_swapped]}
                )
        for finding in reports.precision.remarks((RUN_NAMES[self._is_swapped], RUN_NAMES[not self._is_swapped])):
            self._remark(finding)
        for note in sorted({*reports.notes, *reference.step.notes}):
            self._remark(Finding("info", "unseen", note))
        if not (reports.is_complete and reference.step.complete):
            message = f"a run ended in the middle of step {number}; only its start was compared"
            self._remark(Finding("warning", "step-unfinished", message, "See the job's log.", step=number))
        if reports.update_skipped != reference.step.update_skipped:
            message = f"GradScaler skipped step {number} in one run only, so later results are not comparable"
            self._doubt("update-skipped", message, "Give GradScaler a lower init_scale, and record again.")
        if (drifted := judge.drifted) is not None:
            message = (
                f"{drifted.key.name} differs by {drifted.relative:.1e} at step {number}, when it is first compared"
            )
            self._doubt(
                "parted-earlier", message, "Record both runs from step 0, or from a checkpoint that they share."
            )
        if self.origin is None and (unsure := judge.unsure) is not None:
            tensor = f"the {unsure.key.side.value} `{unsure.key.name}` of {unsure.key.module or 'the model'}"
            message = f"{tensor} differs by {unsure.relative:.0%} in step {number}, and rounding could hide a fault"
            self._doubt("drifted", message, "Record both runs in float32, where rounding hides less.")
        if self.origin is None and any(tensors.nans[loss] or tensors.infs[loss] for loss in losses):
            self._doubt(
                "non-finite", f"the loss is not finite at step {number}", "Compare with a run that trains well."
            )
        elif self.origin is None:
            self._check_coverage(reference, reports, judge)

    def _check_coverage(self, reference: Reference, reports: Reports, judge: Judge) -> None:
        """A match needs nearly all gradients or, without an optimizer, nearly all weights and some outputs."""
        trains = any(weight.update >= 0 for weight in reference.weights.values())
        side = Side.WEIGHT_GRADIENT if trains else Side.WEIGHT
        wanted = {name for name, weight in reference.weights.items() if weight.update >= 0 or not trains}
        nans = reference.step.tensors.nans
        missed = sorted(wanted - {g.key.name for g in judge.gaps if g.key.side is side and not nans[g.key.tensors[0]]})
        has_outputs = any(gap.key.side is Side.OUTPUT for gap in judge.gaps)
        total = max(len(wanted), len(wanted) - len(missed) + len(reports.unpaired_weights))
        if judge.is_partial or (self._is_covered and not trains):
            return
        if len(wanted) - len(missed) < th.ENOUGH_COMPARED * total or not (trains or has_outputs):
            message = f"only {len(wanted) - len(missed)} of {total} weights could be compared between the layouts"
            self._shortfall = message if trains or has_outputs else "no module's output could be compared"
            if self._is_covered:
                self._doubt("nothing-comparable", message, "Check that both runs train the same weights in every step.")
            return
        self._is_covered = True
        if missed or reports.unpaired_weights:
            names = [*missed, *reports.unpaired_weights]
            message = f"{len(names)} weights have no counterpart of their shape, such as {names[0]}"
            advice = "Pair them with --mapping, if they only differ in name."
            self._remark(Finding("warning", "weights-unpaired", message, advice))
        if not has_outputs:
            message = "no activation has a counterpart, so only weights, gradients and updates were compared"
            self._remark(Finding("info", "unseen", message))

    def conclude(self, bench: Run, target: Run, shared_steps: list[int]) -> Comparison:
        sharded, name = (bench, "benchmark") if self._is_swapped else (target, "target")
        kinds = {kind: self._counts[kind] for kind in ("activations", "weights", "gradients", "by_norms", "set_aside")}
        total = kinds["activations"] + kinds["weights"] + kinds["gradients"]
        compared = {"ranks": sorted(sharded.workers), "steps": self._steps, "tensors": total, "layouts": kinds}
        mapping = self._mapping.inverse() if self._is_swapped else self._mapping
        comparison = Comparison(compared, (bench, target), losses=self._losses, mapping=mapping)
        comparison.boundaries = self._boundaries
        if self.origin is not None:
            comparison.add_origin(self.origin)
        comparison.doubts += self._doubts.values()
        comparison.remarks += self._remarks.values()
        coverage.check_other_layout(comparison, sharded, name, shared_steps)
        if kinds["by_norms"]:
            message = f"{kinds['by_norms']:,} tensors were compared by their norms only"
            advice = "Use the same micro-batch size in both runs; for weights, add `record --shard`."
            comparison.remarks.append(Finding("info", "norms-only", message, advice))
        if comparison.verdict == "match" and not self._is_covered:
            advice = "Record all ranks of the same model for a whole step, and pair names that differ with --mapping."
            comparison.warn("nothing-comparable", self._shortfall, advice, is_doubt=True)
        layouts = [f"{run.world_size} rank{'s' * (run.world_size > 1)}" for run in (target, bench)]
        counted = "{activations:,} tensors at module boundaries, {weights:,} weights and {gradients:,} gradients"
        lines = [
            f"two layouts, {layouts[0]} against {layouts[1]}, in step {format_spans(self._steps)}",
            counted.format(**kinds),
        ]
        if kinds["set_aside"]:
            lines.append(f"{kinds['set_aside']:,} of them differ because of the layout, but their results agree")
        comparison.coverage = lines if self._steps else ["nothing"]
        return comparison
