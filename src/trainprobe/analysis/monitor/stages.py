"""Names for the layers of a pipeline whose stages use the same ones."""

from __future__ import annotations

import collections
import re

from trainprobe.analysis.monitor.replicas import Frames, Replicas

Renames = dict[int, dict[str, str]]  # by rank
_SEND = re.compile(r"send\[(\d{1,9})\]")
_NUMBERED = re.compile(r"((?:.*?\.)??)(\d{1,9})((?:\..+)?)")


def _stages(frames: Frames) -> dict[int, int]:
    """By rank: how many sends it lies from one that reads a batch."""
    stages = {rank: 0 for rank, frame in frames.items() if "batch" in frame.metrics}
    queue = list(stages)
    for rank in queue:  # grows as we go
        for match in filter(None, map(_SEND.fullmatch, frames[rank].series("payload.calls").names)):
            if (peer := int(match[1])) in frames and peer not in stages:
                stages[peer] = stages[rank] + 1
                queue.append(peer)
    return stages


def stage_names(frames: Frames, replicas: Replicas) -> Renames:
    """Layers that each stage numbers from 0 are numbered through. Any other name that stages share gets its stage."""
    stages = _stages(frames)
    if not any(stages.values()):
        return {}
    weights: dict[int, set[str]] = collections.defaultdict(set)
    names: dict[int, set[str]] = collections.defaultdict(set)
    for rank, stage in stages.items():
        weights[stage].update(frames[rank].series("weight.norm").names)
        names[stage].update(weights[stage], frames[rank].series("activation.rms").names)
    tied = {
        name
        for name, groups in replicas.groups.items()
        if not _NUMBERED.fullmatch(name) and any(len({stages.get(rank) for rank in group}) > 1 for group in groups)
    }
    holders = collections.Counter(name for own in weights.values() for name in own - tied)
    shared = {name for name, count in holders.items() if count > 1}
    # The chunks of an interleaved pipeline take turns, in an order that the names do not tell.
    is_interleaved = any("#" in name for own in weights.values() for name in own)
    lists = set() if is_interleaved else {match[1] for match in map(_NUMBERED.fullmatch, shared) if match}
    shared |= {name.rpartition(".")[0] for name in shared} - {""}
    offsets, renames = collections.Counter[str](), {}
    for stage in sorted(names):
        own, counts = dict[str, str](), collections.Counter[str]()
        for name in names[stage]:
            if (match := _NUMBERED.fullmatch(name)) and match[1] in lists:
                own[name] = f"{match[1]}{int(match[2]) + offsets[match[1]]}{match[3]}"
                counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
            elif name in shared or (is_interleaved and match):
                own[name] = f"stage{stage}.{name}"
        offsets += counts
        renames[stage] = own
    return {rank: renames[stage] for rank, stage in stages.items()}
