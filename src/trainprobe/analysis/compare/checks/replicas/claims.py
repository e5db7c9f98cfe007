"""What one rank holds that other ranks should hold too."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import math
from collections.abc import Hashable, Iterator

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import group_size
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.numerics.dtypes import FLOAT32, is_float, unit
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import Kind, Phase, Role
from trainprobe.store.steps.sharding import ShardedStep
from trainprobe.store.steps.step import parse_arguments

_SAME_ON_ALL = ("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor")


class Subject(enum.Enum):
    WEIGHT = enum.auto()
    GRADIENT = enum.auto()
    COLLECTIVE = enum.auto()
    RESULT = enum.auto()  # of a call whose inputs are the same on another rank


@dataclasses.dataclass(slots=True)
class Claim:
    subject: Subject
    key: Hashable  # equal where the values should be
    call: int
    tensor: int
    values: NDArray[np.float32]  # the sketch, and the count of what is not finite
    tolerance: float
    term: NDArray[np.float32] | None = None  # what this rank put into a sum


@dataclasses.dataclass
class Claims:
    rank: int
    claims: list[Claim]
    # False where shards may be cut in a way that the run does not tell: a weight's name then proves no replica.
    knows_replicas: bool
    is_complete: bool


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
    return Claims(
        rank, [claim for claim in claims if step.tensors.role[claim.tensor] is not Role.UNREAD], knows, step.complete
    )


def _name(step: ShardedStep, call: int) -> str:
    return canonical(step.calls.op[call]).rpartition(".")[2]


def _stage(step: ShardedStep, call: int, rank: int, world_size: int) -> Hashable:
    """A pipeline's stages may use the same names. A stage is known by its place among them."""
    values = parse_arguments(step.calls.args[call])
    peer = values.get("peer")
    if isinstance(peer, int) and peer != rank and group_size(str(values.get("group"))) == world_size:
        return rank // abs(peer - rank)  # the peer is not numbered within a pipeline, but is one stage away
    return str(values.get("member"))


def _claim(step: ShardedStep, subject: Subject, key: Hashable, call: int, tensor: int) -> Claim:
    tensors = step.tensors
    values = np.append(tensors.sketch[tensor], np.float32(tensors.nans[tensor] + tensors.infs[tensor]))
    is_computed = subject in (Subject.GRADIENT, Subject.RESULT)
    tolerance = (
        max(th.REPEATED_RESULT, th.REPLICA_ROUNDINGS * unit(tensors.dtype[tensor]))
        if is_computed
        else th.REPLICA_ROUNDINGS * FLOAT32
    )
    return Claim(subject, (subject, key, tensors.shape[tensor]), call, tensor, values, tolerance)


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
            yield _claim(step, Subject.WEIGHT, key, call, weight)
            if not (shard and shard.is_partial):
                yield _claim(step, Subject.GRADIENT, key, call, gradient)


def _frozen_weights(step: ShardedStep, stage: Hashable) -> Iterator[Claim]:
    calls, tensors = step.calls, step.tensors
    seen = {tensors.name[calls.inputs[call][0]] for call, kind in enumerate(calls.kind) if kind == Kind.UPDATE} | {""}
    for call in range(calls.count):
        for tensor in calls.inputs[call]:
            if tensors.role[tensor] is Role.PARAMETER and tensors.name[tensor] not in seen:
                seen.add(tensors.name[tensor])
                yield _claim(step, Subject.WEIGHT, (tensors.name[tensor], stage, ()), call, tensor)


def _collectives(step: ShardedStep, collectives: list[int]) -> Iterator[Claim]:
    calls = step.calls
    for call in (call for call in collectives if _name(step, call) in _SAME_ON_ALL):
        values = parse_arguments(calls.args[call])
        for place, tensor in enumerate(calls.outputs[call] if values.get("group") else ()):
            key = calls.op[call], str(values.get("group")), str(values.get("sequence")), calls.line[call], place
            claim = _claim(step, Subject.COLLECTIVE, key, call, tensor)
            if values.get("reduction") == "sum" and len(calls.inputs[call]) == len(calls.outputs[call]):
                claim.term = step.tensors.sketch[calls.inputs[call][place]].copy()
            yield claim


def _results(step: ShardedStep) -> Iterator[Claim]:
    calls, tensors = step.calls, step.tensors
    for call in range(calls.count):
        source = call if calls.phase[call] == Phase.FORWARD else calls.forward[call]
        if (
            source < 0
            or calls.kind[call] != Kind.API
            or calls.random_state[source]
            or not family(calls.op[call]).is_pure
        ):
            continue
        read = list(calls.inputs[call]) + (list(calls.inputs[source]) if source != call else [])
        # Equal fingerprints prove little where there is nothing to sketch.
        if not calls.inputs[call] or any(tensors.role[n] is Role.UNREAD or not tensors.norm[n] for n in read):
            continue
        facts = (
            calls.op[call],
            calls.phase[call],
            calls.module[call],
            calls.args[source],
            [(tensors.pattern[n], tensors.digest[n]) for n in read],
        )
        inputs = hashlib.blake2b(repr(facts).encode() + tensors.sketch[read].tobytes(), digest_size=12).digest()
        for place, tensor in enumerate(calls.outputs[call]):
            if is_float(tensors.dtype[tensor]):
                yield _claim(step, Subject.RESULT, (inputs, place), call, tensor)
