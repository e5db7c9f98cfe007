"""Finding replicas that should be equal and are not: silent data corruption, or a missed synchronisation."""

from __future__ import annotations

import collections
import dataclasses
import enum
import hashlib
import math
from collections.abc import Hashable, Iterator

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import coverage
from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import group_size
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.distance import factor_between, factor_text
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.options import Options
from trainprobe.analysis.compare.origins import Cause, Origin, Site
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit
from trainprobe.store.folder import Folder
from trainprobe.store.run.reader import Run
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.sharding import ShardedStep
from trainprobe.store.steps.step import Step, parse_arguments

_SAME_ON_ALL = ("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor")


class Held(enum.Enum):
    WEIGHT = enum.auto()
    GRADIENT = enum.auto()
    COLLECTIVE = enum.auto()
    RESULT = enum.auto()  # of a call whose inputs are the same on another rank


@dataclasses.dataclass(slots=True)
class Claim:
    """A tensor of one rank that other ranks should hold too."""

    subject: Held
    key: Hashable  # equal where the values should be
    call: int
    tensor: int
    values: NDArray[np.float32]  # the sketch, and the count of what is not finite
    tolerance: float
    bits: int  # their digest, or 0
    term: NDArray[np.float32] | None = None  # what this rank put into a sum
    group: str = ""  # of a collective
    sequence: int = 0


@dataclasses.dataclass
class Claims:
    rank: int
    claims: list[Claim]
    # False where shards may be cut in a way that the run does not tell: a weight's name then proves no replica.
    knows_replicas: bool
    is_complete: bool
    collectives: dict[str, int]  # of a complete step, by group


def read_claims(rank: int, world_size: int, folder: Folder) -> Claims:
    step = ShardedStep(folder)
    calls = step.calls
    collectives = [call for call, kind in enumerate(calls.kind) if kind == Kind.COLLECTIVE]
    inside = {_name(step, call) for call in collectives if calls.parent[call] >= 0} - {"send", "recv"}
    has_own_experts = any(name.startswith("all_to_all") for name in inside)
    knows = bool(step.shards) or not inside
    # Ring attention sends from inside a module, and a pipeline from outside.
    sent = (call for call in collectives if _name(step, call) in ("send", "recv") and calls.parent[call] < 0)
    stage = frozenset(_stage(step, call, rank, world_size) for call in sent)
    claims = [*_weights(step, stage, world_size, has_own_experts), *_collectives(step, collectives), *_results(step)]
    if not (inside or step.shards):  # otherwise a frozen weight may be a shard
        claims += _frozen_weights(step, stage)
    claims = [claim for claim in claims if step.tensors.role[claim.tensor] is not Role.UNREAD]
    return Claims(rank, claims, knows, step.complete, step.marker.get("collectives", {}) if step.complete else {})


def _name(step: ShardedStep, call: int) -> str:
    return canonical(step.calls.op[call]).rpartition(".")[2]


def _stage(step: ShardedStep, call: int, rank: int, world_size: int) -> Hashable:
    """A pipeline's stages may use the same names. A stage is known by its place among them."""
    values = parse_arguments(step.calls.args[call])
    peer = values.get("peer")
    if isinstance(peer, int) and peer != rank and group_size(str(values.get("group"))) == world_size:
        return rank // abs(peer - rank)  # the peer is not numbered within a pipeline, but is one stage away
    return str(values.get("member"))


def _claim(step: ShardedStep, subject: Held, key: Hashable, call: int, tensor: int) -> Claim:
    tensors = step.tensors
    values = np.append(tensors.sketch[tensor], np.float32(tensors.nans[tensor] + tensors.infs[tensor]))
    is_computed = subject in (Held.GRADIENT, Held.RESULT)
    rounding = th.REPLICA_ROUNDINGS * (unit(tensors.dtype[tensor]) if is_computed else FLOAT32)
    tolerance = max(th.REPEATED_RESULT, rounding) if is_computed else rounding
    return Claim(
        subject, (subject, key, tensors.shape[tensor]), call, tensor, values, tolerance, tensors.bit_digest[tensor]
    )


def _weights(step: ShardedStep, stage: Hashable, world_size: int, has_own_experts: bool) -> Iterator[Claim]:
    for call in (call for call, kind in enumerate(step.calls.kind) if kind == Kind.UPDATE):
        weight, gradient = step.calls.inputs[call][:2]
        name, shard = step.tensors.name[weight], step.shards.get(call)
        is_unplaced = not (shard.whole or shard.is_partial) if shard else has_own_experts and "expert" in name
        placement = step.placement(call)
        is_alone = placement is not None and world_size * math.prod(placement.shape) < th.LONE_SHARD * math.prod(
            placement.whole
        )
        if name and not (is_unplaced or is_alone):
            key = name, stage, tuple(shard.start) if shard else ()
            yield _claim(step, Held.WEIGHT, key, call, weight)
            if not (shard and shard.is_partial):
                yield _claim(step, Held.GRADIENT, key, call, gradient)


def _frozen_weights(step: ShardedStep, stage: Hashable) -> Iterator[Claim]:
    calls, tensors = step.calls, step.tensors
    seen = {tensors.name[calls.inputs[call][0]] for call, kind in enumerate(calls.kind) if kind == Kind.UPDATE} | {""}
    for call in range(calls.count):
        for tensor in calls.inputs[call]:
            if tensors.role[tensor] is Role.PARAMETER and tensors.name[tensor] not in seen:
                seen.add(tensors.name[tensor])
                yield _claim(step, Held.WEIGHT, (tensors.name[tensor], stage, ()), call, tensor)


def _collectives(step: ShardedStep, collectives: list[int]) -> Iterator[Claim]:
    calls = step.calls
    for call in (call for call in collectives if _name(step, call) in _SAME_ON_ALL):
        values = parse_arguments(calls.args[call])
        for place, tensor in enumerate(calls.outputs[call] if values.get("group") else ()):
            claim = _claim(step, Held.COLLECTIVE, (calls.op[call], calls.line[call], place), call, tensor)
            claim.group, claim.sequence = str(values["group"]), int(values.get("sequence", 0))
            if values.get("reduction") == "sum" and len(calls.inputs[call]) == len(calls.outputs[call]):
                claim.term = step.tensors.sketch[calls.inputs[call][place]].copy()
            yield claim


def _results(step: ShardedStep) -> Iterator[Claim]:
    calls, tensors = step.calls, step.tensors
    for call in range(calls.count):
        source = call if calls.phase[call] == Phase.FORWARD else calls.forward[call]
        is_repeatable = source >= 0 and calls.kind[call] == Kind.API and not calls.random_state[source]
        if not (is_repeatable and family(calls.op[call]).is_pure):
            continue
        read = list(calls.inputs[call]) + (list(calls.inputs[source]) if source != call else [])
        # Equal fingerprints prove little where there is nothing to sketch.
        if not calls.inputs[call] or any(tensors.role[n] is Role.UNREAD or not tensors.norm[n] for n in read):
            continue
        facts = calls.op[call], calls.phase[call], calls.module[call], calls.args[source], *map(tensors.identity, read)
        inputs = hashlib.blake2b(repr(facts).encode(), digest_size=12).digest()
        for place, tensor in enumerate(calls.outputs[call]):
            if is_float(tensors.dtype[tensor]):
                yield _claim(step, Held.RESULT, (inputs, place), call, tensor)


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
            allowed = max(tolerance, claim.tolerance, th.SAME_BITS * (variant.claim.bits == claim.bits != 0))
            if first[-1] == second[-1] and _distance(first, second) <= allowed:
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
        self.agreed: collections.Counter[Held] = collections.Counter()
        self.split: list[_Vote] = []
        self._tolerance, self._classes = tolerance, classes
        self._counts: dict[str, int] = {}
        self._open: dict[Hashable, _Vote] = collections.defaultdict(_Vote)
        self._results: dict[Hashable, _Vote] = collections.defaultdict(_Vote)

    def add(self, found: Claims) -> None:
        for claim in found.claims if not found.knows_replicas else ():
            # Ranks that once had the same gradient are taken for replicas.
            if claim.subject is Held.GRADIENT and claim.values.any():
                mark = claim.bits.to_bytes(8, "little", signed=True) if claim.bits else claim.values.tobytes()[:16]
                self._classes.setdefault((found.rank, _weight_of(claim)), mark)
        # A rank counts from its first pass, which a pipeline's later stage begins after it has been handed a tensor.
        shifts = {group: self._counts.setdefault(group, count) - count for group, count in found.collectives.items()}
        for claim in found.claims:
            key = claim.key
            if claim.subject is Held.COLLECTIVE:
                key = key, claim.group, claim.sequence + shifts.get(claim.group, 0)
            if claim.subject in (Held.WEIGHT, Held.GRADIENT) and not found.knows_replicas:
                key = key, self._classes.get((found.rank, _weight_of(claim)), found.rank)
            votes = self._results if claim.subject is Held.RESULT else self._open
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


def compare_replicas(run: Run, options: Options) -> Comparison:
    """Check the ranks of `run` against each other, up to the first step in which some differ."""
    ranks = sorted(run.workers)
    if len(ranks) < 2:
        raise TrainprobeError(f"{run.folder.path} has only one rank; name a second run, or record a job with several")
    agreed: collections.Counter[Held] = collections.Counter()
    classes: dict[tuple[int, Hashable], bytes] = {}
    steps, origin, finished = [], None, collections.Counter[int]()
    with options.open_pool(len(ranks)) as pool:
        for number in sorted({number for worker in run.workers.values() for number in worker.steps}):
            votes = _Votes(options.tolerance, classes)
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
    counts = {subject.name.lower() + "s": agreed[subject] for subject in Held}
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
    if agreed and not (origin or agreed[Held.WEIGHT]):
        comparison.remarks.append(Finding("info", "unseen", "no weight has a known replica, so none was checked"))
    return comparison


def _origin(run: Run, number: int, split: list[_Vote]) -> Origin:
    def when(vote: _Vote) -> tuple[bool, int]:
        claim = vote.variants[-1].claim
        return claim.subject is not Held.WEIGHT, claim.tensor

    vote = min(split, key=when)
    right, others, is_known = vote.outcome()
    claim, ranks = others[0].claim, sorted(rank for variant in others for rank in variant.ranks)[: th.LISTED_RANKS]
    step = Step(run.workers[others[0].ranks[0]].steps[number])
    calls = step.calls
    cause, phase = {
        Held.WEIGHT: (Cause.REPLICA, Phase.WEIGHT),
        Held.GRADIENT: (Cause.REPLICA, Phase.COMMUNICATION),
        Held.COLLECTIVE: (Cause.CORRUPT, Phase.COMMUNICATION),
        Held.RESULT: (Cause.CORRUPT, Phase.FORWARD if calls.phase[claim.call] == Phase.FORWARD else Phase.BACKWARD),
    }[claim.subject]
    call = claim.call
    origin = Origin(cause, phase, *Site.of(step, call), call, step=number, rank=others[0].ranks[0], error=vote.gap())
    weight = calls.inputs[call][0] if claim.subject is Held.GRADIENT else claim.tensor
    name = step.tensors.name[weight] if cause is Cause.REPLICA else ""
    origin.tensor = f"the gradient of {name}" if claim.subject is Held.GRADIENT else name
    factor = factor_between(right.claim.values[:-1], claim.values[:-1]) if step.tensors.size[claim.tensor] > 1 else None
    relation = "differs from" if factor is None else f"has {factor_text(factor)} times the values of"
    origin.details.append(f"rank {format_spans(ranks)} {relation} rank {format_spans(right.ranks)}")
    origin.details += ["there is no majority to show which rank is right"] * (not is_known)
    origin.evidence = {"ranks": ranks, "micro_step": calls.micro_step[claim.call], "repeats": len(split) - 1}
    origin.evidence |= {"call_index": call} | ({"factor": factor} if factor is not None else {})
    return origin
