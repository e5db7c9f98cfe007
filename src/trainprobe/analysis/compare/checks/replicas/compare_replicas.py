"""Finding replicas that should be equal and are not: silent data corruption, or a missed synchronisation."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import coverage
from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.replicas.claims import Claim, Claims, Subject, read_claims
from trainprobe.analysis.compare.elements import factor_between, factor_text
from trainprobe.analysis.compare.origins import Cause, Origin, Site
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.common.pools import OpenPool
from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.store.run.reader import Run
from trainprobe.store.run.schema import Phase
from trainprobe.store.steps.step import Step


def _distance(first: NDArray[np.floating], second: NDArray[np.floating]) -> float:
    if np.array_equal(first, second, equal_nan=True):
        return 0.0
    gap = float(np.linalg.norm(np.subtract(first, second, dtype=np.float64)))
    size = max(float(np.linalg.norm(values.astype(np.float64))) for values in (first, second))
    return gap / size if math.isfinite(gap) else math.inf


@dataclasses.dataclass(slots=True)
class _Variant:
    claim: Claim
    ranks: list[int]
    count: int = 1


class _Vote:
    """The ranks that should agree on one tensor."""

    def __init__(self) -> None:
        self.variants: list[_Variant] = []
        self.last_rank = 0
        self._sum: NDArray[np.float64] | None = None

    def add(self, rank: int, claim: Claim, tolerance: float) -> None:
        self.last_rank = rank
        if claim.term is not None:
            self._sum = claim.term.astype(np.float64) + (0 if self._sum is None else self._sum)
        for variant in self.variants:
            first, second = variant.claim.values, claim.values
            if first[-1] == second[-1] and _distance(first, second) <= max(tolerance, claim.tolerance):
                variant.count += variant.ranks[-1] != rank
                variant.ranks += [rank] * (variant.ranks[-1] != rank and len(variant.ranks) < th.LISTED_RANKS)
                return
        if len(self.variants) < th.MAX_VARIANTS and all(rank not in variant.ranks for variant in self.variants):
            self.variants.append(_Variant(claim, [rank]))

    def outcome(self) -> tuple[_Variant, list[_Variant], bool]:
        """The right variant, the others, and whether that is more than a guess."""
        for variant in self.variants if self._sum is not None else ():
            if _distance(variant.claim.values[:-1], self._sum) < min(th.RIGHT_SUM, self.gap() / th.STANDS_OUT):  # type: ignore[arg-type]
                return variant, [other for other in self.variants if other is not variant], True
        ranked = sorted(self.variants, key=lambda variant: (variant.claim.values[-1] > 0, -variant.count))
        is_known = ranked[0].count > ranked[1].count or ranked[0].claim.values[-1] < ranked[1].claim.values[-1]
        return ranked[0], ranked[1:], bool(is_known)

    def gap(self) -> float:
        first, second = (variant.claim.values for variant in self.variants[:2])
        return _distance(first, second) if first[-1] == second[-1] else math.inf


class _Votes:
    """One step's. A rank's results are kept only until its neighbours have been read."""

    def __init__(self, tolerance: float, classes: dict[tuple[int, Hashable], bytes]) -> None:
        self.agreed: collections.Counter[Subject] = collections.Counter()
        self.split: list[_Vote] = []
        self._tolerance, self._classes = tolerance, classes
        self._open: dict[Hashable, _Vote] = collections.defaultdict(_Vote)
        self._results: dict[Hashable, _Vote] = collections.defaultdict(_Vote)

    def add(self, found: Claims) -> None:
        for claim in found.claims if not found.knows_replicas else ():
            # Ranks that once had the same gradient are taken for replicas.
            if claim.subject is Subject.GRADIENT and claim.values.any():
                self._classes.setdefault((found.rank, _weight_of(claim)), claim.values.tobytes()[:16])
        for claim in found.claims:
            key = claim.key
            if claim.subject in (Subject.WEIGHT, Subject.GRADIENT) and not found.knows_replicas:
                key = key, self._classes.get((found.rank, _weight_of(claim)), found.rank)
            votes = self._results if claim.subject is Subject.RESULT else self._open
            votes[key].add(found.rank, claim, self._tolerance)
        for key in [key for key, vote in self._results.items() if vote.last_rank < found.rank - th.NEIGHBOUR_RANKS]:
            self._count(self._results.pop(key))

    def close(self) -> None:
        for vote in (*self._open.values(), *self._results.values()):
            self._count(vote)

    def _count(self, vote: _Vote) -> None:
        if len(vote.variants) > 1:
            self.split.append(vote)
        elif vote.variants[0].count > 1:
            self.agreed[vote.variants[0].claim.subject] += 1


def _weight_of(claim: Claim) -> Hashable:
    assert isinstance(claim.key, tuple)
    return claim.key[1:]


def compare_replicas(run: Run, tolerance: float, open_pool: OpenPool) -> Comparison:
    """Check the ranks of `run` against each other. The other arguments are those of `engine.compare_paths`."""
    ranks = sorted(run.workers)
    if len(ranks) < 2:
        raise TrainprobeError(f"{run.folder.path} has only one rank; name a second run, or record a job with several")
    agreed: collections.Counter[Subject] = collections.Counter()
    classes: dict[tuple[int, Hashable], bytes] = {}
    steps, origin, finished = [], None, collections.Counter[int]()
    with open_pool(len(ranks)) as pool:
        for number in sorted({number for worker in run.workers.values() for number in worker.steps}):
            votes = _Votes(tolerance, classes)
            folders = ((rank, worker.steps.get(number)) for rank, worker in sorted(run.workers.items()))
            for claims in pool.map(read_claims, ((rank, run.world_size, at) for rank, at in folders if at)):
                votes.add(claims)
                finished[number] += claims.is_complete
            votes.close()
            agreed += votes.agreed
            steps.append(number)
            if votes.split:  # all that follows is inherited
                origin = _origin(run, number, votes.split)
                break
    counts = {subject.name.lower() + "s": agreed[subject] for subject in Subject}
    comparison = Comparison({"ranks": ranks, "steps": steps, "tensors": agreed.total(), "replicas": counts}, (run,))
    comparison.coverage = [
        f"rank {format_spans(ranks)} against each other, in step {format_spans(steps)}",
        "equal on all ranks that hold them: {weights:,} weights, {gradients:,} gradients, {collectives:,} results of "
        "collectives and {results:,} of repeated calls".format(**counts),
    ]
    if origin is not None:
        comparison.add_origin(origin)
    elif not agreed:
        message = "no two ranks hold a tensor that should be the same on both"
        comparison.warn("nothing-comparable", message, "Compare the run with another.", is_doubt=True)
    coverage.check_one_run(comparison, [number for number in steps if finished[number] < len(ranks)])
    if agreed and not (origin or agreed[Subject.WEIGHT]):
        comparison.remarks.append(Finding("info", "unseen", "no weight has a known replica, so none was checked"))
    return comparison


def _origin(run: Run, number: int, split: list[_Vote]) -> Origin:
    def when(vote: _Vote) -> tuple[bool, int]:
        claim = vote.variants[-1].claim
        return claim.subject is not Subject.WEIGHT, claim.tensor

    vote = min(split, key=when)
    right, others, is_known = vote.outcome()
    claim, ranks = others[0].claim, sorted(rank for variant in others for rank in variant.ranks)[: th.LISTED_RANKS]
    step = Step(run.workers[others[0].ranks[0]].steps[number])
    calls = step.calls
    cause, phase = {
        Subject.WEIGHT: (Cause.REPLICA, Phase.WEIGHT),
        Subject.GRADIENT: (Cause.REPLICA, Phase.COMMUNICATION),
        Subject.COLLECTIVE: (Cause.CORRUPT, Phase.COMMUNICATION),
        Subject.RESULT: (Cause.CORRUPT, Phase.FORWARD if calls.phase[claim.call] == Phase.FORWARD else Phase.BACKWARD),
    }[claim.subject]
    call = claim.call
    origin = Origin(cause, phase, *Site.of(step, call), call, step=number, rank=others[0].ranks[0], error=vote.gap())
    weight = calls.inputs[call][0] if claim.subject is Subject.GRADIENT else claim.tensor
    name = step.tensors.name[weight] if cause is Cause.REPLICA else ""
    origin.tensor = f"the gradient of {name}" if claim.subject is Subject.GRADIENT else name
    factor = factor_between(right.claim.values[:-1], claim.values[:-1]) if step.tensors.size[claim.tensor] > 1 else None
    relation = "differs from" if factor is None else f"has {factor_text(factor)} times the values of"
    origin.details.append(f"rank {format_spans(ranks)} {relation} rank {format_spans(right.ranks)}")
    origin.details += ["there is no majority to show which rank is right"] * (not is_known)
    origin.evidence = {"ranks": ranks, "micro_step": calls.micro_step[claim.call], "repeats": len(split) - 1}
    origin.evidence |= {"factor": factor} if factor is not None else {}
    return origin
