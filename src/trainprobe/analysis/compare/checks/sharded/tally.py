"""What the steps of a comparison between layouts have shown, and its verdict."""

from __future__ import annotations

import collections
import math
from typing import Any

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.sharded.boundaries import Side
from trainprobe.analysis.compare.checks.sharded.judge import Judge
from trainprobe.analysis.compare.checks.sharded.ranks import Reports
from trainprobe.analysis.compare.checks.sharded.reference import Reference
from trainprobe.analysis.compare.origins import Origin
from trainprobe.analysis.compare.result import Comparison
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding, worst_first
from trainprobe.store.run.reader import Run

_ENOUGH_COMPARED = 0.9
NAMES = ("benchmark", "target")


def inverse(mapping: Mapping) -> Mapping:
    return Mapping(*({ours: theirs for theirs, ours in names.items()} for names in (mapping.modules, mapping.weights)))


class Tally:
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
        self._is_covered = False  # some step has been judged in full
        self._shortfall = ""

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
            kind = {Side.WEIGHT: "weights", Side.WEIGHT_GRADIENT: "gradients"}.get(gap.key.side, "activations")
            self._counts.update(
                [kind, *["by_norms"] * (not gap.measure.is_exact), *["set_aside"] * (gap.exceeds and not self.origin)]
            )
        if is_alone and reports.has_all_ranks and reports.losses:
            step = reference.step
            own = [float(step.tensors.sketch[n, 0]) for call in reference.losses for n in step.calls.inputs[call][:1]]
            sums = [math.fsum(own), math.fsum(reports.losses.values())]
            # Where all else agrees, each rank has counted only a share of a loss that several hold.
            if self.origin is not None or math.isclose(*sums, rel_tol=0.1):
                self._losses.append(
                    {"step": number, "bench": sums[self._is_swapped], "target": sums[not self._is_swapped]}
                )
        for finding in reports.precision.remarks((NAMES[self._is_swapped], NAMES[not self._is_swapped])):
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
        tensors = reference.step.tensors
        losses = [tensor for call in reference.losses for tensor in reference.step.calls.inputs[call][:1]]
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
        if len(wanted) - len(missed) < _ENOUGH_COMPARED * total or not (trains or has_outputs):
            message = f"only {len(wanted) - len(missed)} of {total} weights could be compared between the layouts"
            self._shortfall = message if trains or has_outputs else "no module's output could be compared"
            if self._is_covered:
                self._doubt("nothing-comparable", message, "Check that both runs train the same weights in every step.")
            return
        self._is_covered = True
        if missed or reports.unpaired_weights:
            names = [*missed, *reports.unpaired_weights]
            message = f"{len(names)} weights have no counterpart of their shape, such as {names[0]}"
            self._remark(
                Finding(
                    "warning", "weights-unpaired", message, "Pair them with --mapping, if they only differ in name."
                )
            )
        if not has_outputs:
            message = "no activation has a counterpart, so only weights, gradients and updates were compared"
            self._remark(Finding("info", "unseen", message))

    def note_what_was_left_out(self, whole: Run, sharded: Run, shared: list[int]) -> None:
        if absent := set(range(sharded.world_size)) - sharded.workers.keys():
            message = f"the {NAMES[not self._is_swapped]} lacks rank {format_spans(absent)}, so no sum was checked"
            finding = Finding(
                "warning", "rank-missing", message, "Record all ranks, and copy every node's folder into the run."
            )
            (self._doubts if sharded.manifest.get("ranks") is None else self._remarks)["rank-missing"] = finding
        steps = {number for run in (whole, sharded) for worker in run.workers.values() for number in worker.steps}
        if not shared:
            self._doubt(
                "nothing-comparable", "the runs have no step in common", "Record both runs with the same --steps."
            )
        elif lone := steps - set(shared):
            message = f"not all ranks of both runs have step {format_spans(lone)}, which was not compared"
            self._remark(Finding("warning", "step-missing", message, "Record both runs with the same --steps."))
        if self._counts["by_norms"]:
            message = f"{self._counts['by_norms']:,} tensors were compared by their norms only"
            self._remark(
                Finding(
                    "info",
                    "norms-only",
                    message,
                    "Use the same micro-batch size in both runs; for weights, add `record --shard`.",
                )
            )

    def conclude(self, bench: Run, target: Run, ranks: list[int]) -> Comparison:
        origin, counts = self.origin, self._counts
        if not (origin or self._is_covered or self._doubts):
            advice = "Record all ranks of the same model for a whole step, and pair names that differ with --mapping."
            self._doubt("nothing-comparable", self._shortfall or "every step was skipped or left unfinished", advice)
        fault = origin if origin is not None and origin.is_fault else None
        findings = [origin.finding("error" if fault else "warning")] if origin else []
        kinds = {kind: counts[kind] for kind in ("activations", "weights", "gradients", "by_norms", "set_aside")}
        total = kinds["activations"] + kinds["weights"] + kinds["gradients"]
        layouts = [f"{run.world_size} rank{'s' * (run.world_size > 1)}" for run in (target, bench)]
        coverage = [
            f"two layouts, {layouts[0]} against {layouts[1]}, in step {format_spans(self._steps)}",
            "{activations:,} tensors at module boundaries, {weights:,} weights and {gradients:,} gradients".format(
                **kinds
            ),
        ]
        if kinds["set_aside"]:
            coverage.append(f"{kinds['set_aside']:,} of them differ because of the layout, but their results agree")
        return Comparison(
            "diverged" if fault else "inconclusive" if origin or self._doubts else "match",
            worst_first([*findings, *self._doubts.values(), *self._remarks.values()]),
            {"ranks": ranks, "steps": self._steps, "tensors": total, "layouts": kinds},
            self._losses,
            [],
            fault,
            (bench, target),
            coverage if self._steps else ["nothing"],
            inverse(self._mapping) if self._is_swapped else self._mapping,
        )
