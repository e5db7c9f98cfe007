"""Naming the module, the rank and the likely cause of a difference between two layouts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import Difference
from trainprobe.analysis.compare.checks.sharded.boundaries import Key, Measure, Side, Update
from trainprobe.analysis.compare.checks.sharded.flow import Trace
from trainprobe.analysis.compare.checks.sharded.read_ranks import Reports
from trainprobe.analysis.compare.checks.sharded.reference import Reference
from trainprobe.analysis.compare.distance import factor_text
from trainprobe.analysis.compare.error_model.weights import UpdateCheck
from trainprobe.analysis.compare.origins import Cause, Origin, Site
from trainprobe.common.module_paths import common_module, owner_of
from trainprobe.common.spans import format_spans
from trainprobe.store.run.schema import Phase


@dataclasses.dataclass
class Gap:
    """A boundary that has been judged."""

    key: Key
    measure: Measure
    norm: float
    explained: float
    trace: Trace
    inherited: float  # the relative error at the last boundary that agreed
    exceeds: bool = False
    origin: Origin | None = None  # what it has been taken for a sign of

    @property
    def relative(self) -> float:
        return self.measure.error / self.norm if self.norm else float(self.measure.error > 0)

    @property
    def factor(self) -> float | None:
        """The multiple of the reference that it is, if that is the whole difference."""
        factors = self.measure.worst_factor, self.measure.factor  # a mean over ranks that differ is nobody's factor
        return next((f for f in factors if f is not None and abs(f - 1) > th.NEARLY_ALL * self.relative), None)


class Blame:
    def __init__(self, reference: Reference, reports: Reports, reference_name: str) -> None:
        self._reference, self._reports = reference, reports
        self._theirs = f"the {reference_name}'s"
        self._is_swapped = reference_name == "target"

    def _of_target(self, factor: float) -> float:
        """Evidence gives the target's values over the benchmark's, whichever of them is the reference."""
        return 1 / factor if self._is_swapped and factor else factor

    def _site(self, module: str) -> Site:
        """In the sharded run, where it has that module."""
        reports, path = self._reports, module
        while path and path not in reports.sites:
            path = owner_of(path)
        fallback = reports.loss_site or Site("", "script", "", 0, "")
        return reports.sites.get(path, fallback._replace(module=""))

    def _origin(self, cause: Cause, phase: str, site: Site, ranks: Sequence[int], *details: str) -> Origin:
        evidence = {"ranks": list(ranks), "micro_step": 0}
        return Origin(cause, phase, *site, -1, rank=ranks[0], details=list(details), evidence=evidence)

    def _at(self, gap: Gap, cause: Cause, phase: str, module: str, *details: str) -> Origin:
        measure, tensors = gap.measure, self._reference.step.tensors
        origin = self._origin(cause, phase, self._site(module), measure.ranks, *details, *self._signs(gap))
        gap.origin = origin
        origin.error = math.inf if measure.mismatch or measure.is_incomplete else gap.relative
        origin.expected, origin.inherited = gap.explained / gap.norm if gap.norm else 0.0, gap.inherited
        origin.tensor, tensor = gap.key.name, gap.key.tensors[0]
        origin.evidence |= {"shape": list(tensors.shape[tensor]), "dtype": tensors.dtype[tensor]}
        if gap.factor is not None:
            origin.evidence["factor"] = self._of_target(gap.factor)
        if tensors.call[tensor] >= 0:
            origin.evidence["micro_step"] = self._reference.step.calls.micro_step[tensors.call[tensor]]
        return origin

    def _signs(self, gap: Gap) -> list[str]:
        """What the ranks' values have in common with the right ones."""
        measure, signs = gap.measure, []
        if measure.is_incomplete:
            signs.append("two ranks hold the same shard of it, and another shard is on no rank")
        elif th.SUM_MISSING * measure.sum_error < measure.error:
            signs.append(f"the ranks' values add up to {self._theirs}, so a sum over the ranks is missing")
        elif gap.factor is not None:
            is_everywhere = abs(gap.factor - (measure.factor or 1)) < th.SAME_FACTOR * abs(gap.factor - 1)
            where = "" if is_everywhere else f" on rank {format_spans(measure.ranks)}"
            signs.append(f"it is {factor_text(gap.factor)} times {self._theirs}{where}")
        elif measure.spread > th.REPLICAS_APART * measure.error > 0:
            signs.append(f"its replicas differ, and the one on rank {format_spans(measure.ranks)} is wrong")
        return signs + ["only norms could be compared"] * (not measure.is_exact)

    def weight(self, gap: Gap) -> Origin:
        return self._at(gap, Cause.WEIGHT, Phase.WEIGHT, gap.key.module)

    def activation(self, gap: Gap) -> Origin:
        key, trace, step = gap.key, gap.trace, self._reference.step
        phase = Phase.FORWARD if key.side in (Side.INPUT, Side.OUTPUT) else Phase.BACKWARD
        seen = f"first seen in the {key.side.value} `{key.name}` of {self._site(key.module).module or 'the model'}"
        if step.tensors.call[key.tensors[0]] < 0:
            return self._at(gap, Cause.INPUT, Phase.INPUT, key.module)
        if trace.sums:
            module = common_module(trace.sums)
            origin = self._at(gap, Cause.UNSUMMED, phase, module)
            origin.details = [f"they add up to {self._theirs}", seen]
            return origin
        # With no call between two boundaries, what lies between them is the caller's.
        is_own = key.side in (Side.OUTPUT, Side.INPUT_GRADIENT)
        module = trace.module if trace.module is not None else key.module if is_own else owner_of(key.module)
        origin = self._at(gap, Cause.NAN if gap.measure.mismatch == "nan" else Cause.BOUNDARY, phase, module)
        origin.details.append(seen)
        if trace.chance >= 0 and origin.cause is Cause.BOUNDARY:
            origin.cause = Cause.RANDOM if step.calls.random_state[trace.chance] else Cause.TIE
            origin.op = step.calls.op[trace.chance]
        return origin

    def samples(self, allowed: float) -> Origin | None:
        """Wrong gradients that follow from which samples there are, and how each is weighted."""
        reports = self._reports
        if reports.stray is not None:
            rank, site = reports.stray
            origin = self._origin(
                Cause.INPUT, Phase.INPUT, site, [rank], f"its samples are in none of {self._theirs} batches"
            )
            origin.tensor, origin.error = "the model's input", math.inf
            return origin
        low, high = reports.pass_weights.span()
        if high - low <= allowed * abs(high):
            return None
        rank = reports.pass_weights.furthest_rank(reports.pass_weights.total / reports.pass_weights.count)
        detail = f"from {low:.4g} to {high:.4g} times {self._theirs} weight"
        origin = self._origin(Cause.LOSS_WEIGHT, Phase.BACKWARD, reports.loss_site or self._site(""), [rank], detail)
        origin.error = 1 - low / high
        return origin

    def gradients(self, wrong: list[Gap], count: int) -> Origin:
        first = min(wrong, key=self._when_computed)
        is_everywhere = len(wrong) >= max(2, th.NEARLY_ALL * count)
        phase = Phase.COMMUNICATION if self._reports.ranks > 1 else Phase.BACKWARD
        cause = Cause.NAN if first.measure.mismatch else Cause.REDUCTION
        origin = self._at(first, cause, phase, "" if is_everywhere else first.key.module)
        if is_everywhere and not any(key.side is Side.OUTPUT for key in self._reports.boundaries):
            origin.details.append("no activation could be compared, so any module may be the cause")
        elif not any(key.side is Side.INPUT_GRADIENT for key in self._reports.boundaries):
            origin.details.append("no module's own gradient could be compared, so the backward pass may be the cause")
        if len(wrong) > 1:
            others = ", ".join(gap.key.name for gap in [gap for gap in wrong if gap is not first][:3])
            origin.details.append(f"{len(wrong) - 1} more of {count} gradients differ, such as those of {others}")
        return origin

    def _when_computed(self, gap: Gap) -> int:
        """A backward pass reaches the weights in the reverse order of their use."""
        return -self._reference.weights[gap.key.name].tensor

    def factor(self, allowed: float) -> Origin:
        factors = self._reports.gradient_factors
        low, high = factors.span()
        by_rank = high - low > allowed * abs(high)
        size = f"{low:.4g} to {high:.4g}" if by_rank else f"{low:.4g}"
        detail = f"they are {size} times {self._theirs}" + (", by rank" if by_rank else "")
        site = next((u.site for found in self._reports.updates.values() for _, u in found.values()), self._site(""))
        rank = factors.furthest_rank(1.0) if by_rank else self._reports.first_rank
        # A count of ranks or micro-batches makes a whole number; clipping makes any.
        count = max(abs(low), 1 / abs(low))
        phase = Phase.OPTIMIZER if by_rank or abs(count - round(count)) > allowed * count else Phase.COMMUNICATION
        origin = self._origin(Cause.FACTOR, phase, site._replace(module=""), [rank], detail)
        origin.error = max(abs(low - 1), abs(high - 1))
        origin.evidence |= {} if by_rank else {"factor": self._of_target(low)}
        return origin

    def update(
        self, name: str, update: Update, update_check: UpdateCheck | None, differences: list[Difference]
    ) -> Origin:
        cause = Cause.ARGUMENT if differences else Cause.UPDATE
        origin = self._origin(cause, Phase.OPTIMIZER, update.site, [update.rank], *map(str, differences))
        origin.tensor = name
        origin.error, origin.expected = (update_check.error, update_check.expected) if update_check else (math.inf, 0.0)
        return origin

    def lone_update(self) -> Origin | None:
        """A weight that both runs use, and only one updates."""
        reference, reports = self._reference, self._reports
        seen = {key.name for key in reports.boundaries if key.side is Side.WEIGHT}
        for name, weight in reference.weights.items():
            tensors = reference.step.calls.outputs[weight.update][:1] if weight.update >= 0 else ()
            is_moved = any(reference.step.tensors.norm[tensor] for tensor in tensors)
            is_lone = (is_moved and name not in reports.updates) or (weight.update < 0 and name in reports.updates)
            if name in seen and is_lone and reports.has_all_ranks and reports.is_complete:
                origin = self._origin(
                    Cause.NO_UPDATE, Phase.OPTIMIZER, self._site(owner_of(name)), [reports.first_rank], name
                )
                origin.tensor, origin.error = name, 1.0
                return origin
        return None
