"""A job's ranks, step by step, and their metrics as those of one process."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterator, Mapping

import numpy as np

from trainprobe.analysis.monitor.replicas import Frames, Replicas
from trainprobe.store.folder import Folder
from trainprobe.store.run.metrics import Frame, MetricsReader, Series, Values

_OWN = (
    "batch", "batch.sharers", "weight.probe", "gradient.probe", "weight.piece", "weight.constant", "grad_norm",
    "loader.lag", "loader.stream", "rollout.checksum", "rollout.merged", "model.checksum",
)  # fmt: skip
_OF_SHARDS = ("gradient.norm", "applied_gradient.norm", "weight.norm")
_BY_LAYER = (
    "activation", "activation_gradient", "applied_gradient", "gradient", "local_gradient", "moment1", "moment2",
    "attention", "routing", "update", "weight",
)  # fmt: skip
Renames = dict[int, dict[str, str]]  # by rank
_SEND = re.compile(r"send\[(\d{1,9})\]")
_NUMBERED = re.compile(r"((?:.*?\.)??)(\d{1,9})((?:\..+)?)")


class Lockstep:
    """It holds one file of each rank at a time. `steps` goes on where it stopped, so it can follow a running job."""

    def __init__(self) -> None:
        self._readers: dict[int, MetricsReader] = {}
        self._streams: dict[int, Iterator[Frame]] = {}
        self._next: dict[int, Frame] = {}

    def steps(self, workers: Mapping[int, Folder], *, is_over: bool) -> Iterator[Frames]:
        """While the job runs, a step waits for its last rank."""
        for rank in workers.keys() - self._readers.keys():
            self._readers[rank] = MetricsReader(workers[rank])
        ended: set[int] = set()
        while True:
            for rank in self._readers.keys() - self._next.keys() - ended:
                if (frame := self._read(rank)) is not None:
                    self._next[rank] = frame
                else:
                    ended.add(rank)
            if not self._next or (ended and not is_over):
                return
            step = min(frame.step for frame in self._next.values())
            yield {rank: self._next.pop(rank) for rank in sorted(self._next) if self._next[rank].step == step}

    def _read(self, rank: int) -> Frame | None:
        if (frame := next(self._streams.get(rank, iter(())), None)) is None:
            self._streams[rank] = self._readers[rank].frames()
            frame = next(self._streams[rank], None)
        return frame


@functools.lru_cache(maxsize=8)
def _cut_into_stages(layouts: tuple[tuple[str, ...], ...], links: frozenset[tuple[int, int]]) -> frozenset[str]:
    """Modules whose results on each stage are different things: containers of other layers, and layers that they share.

    `links` are the layouts of which one sends to the other. Unlike stages, a ring of ranks has most layers in common.
    """
    inside: dict[str, dict[int, set[str]]] = {}
    for number, names in enumerate(layouts):
        for name in filter(None, names):
            parts = name.split(".")
            for depth in range(len(parts)):
                inside.setdefault(".".join(parts[:depth]), {}).setdefault(number, set()).add(name)
    cut = {name for name, held in inside.items() if not set.intersection(*held.values())}
    for sender, receiver in ((set(layouts[a]), set(layouts[b])) for a, b in links):
        if len(shared := sender & receiver) <= len(sender | receiver) / 2:
            cut |= shared
    return frozenset(cut)


def _receivers(frame: Frame) -> list[int]:
    return [int(match[1]) for match in map(_SEND.fullmatch, frame.series("payload.calls").names) if match]


class WholeJob:
    """Norms add up over shards, with replicas counted once. Of the rest it takes the largest, or the mean."""

    def __init__(self) -> None:
        self.replicas = Replicas()
        self._renames: Renames = {}
        self._shares: dict[tuple[int, tuple[str, ...]], Values] = {}

    def frame(self, frames: Frames) -> Frame:
        first = next(iter(frames.values()))
        if len(frames) == 1:
            return Frame(first.step, {m: s for m, s in first.metrics.items() if m not in _OWN or m == "grad_norm"})
        if all("averaged" in frame.metrics for frame in frames.values()):
            self.replicas.averaged = frames
        if all(frame.is_sample for frame in frames.values()):
            self.replicas.learn(frames)
            self._shares, self._renames = {}, stage_names(frames, self.replicas)
        metrics = dict.fromkeys(metric for frame in frames.values() for metric in frame.metrics if metric not in _OWN)
        with np.errstate(all="ignore"):
            whole = Frame(first.step, {metric: self._joined(metric, frames) for metric in metrics})
            names, norms = whole.series("gradient.norm")
            if names:
                ties = self.replicas.ties
                ties = ties | {own[name]: ties[name] for own in self._renames.values() for name in own.keys() & ties}
                squares = norms**2 / [ties.get(name, 1) for name in names]
                whole.metrics["grad_norm"] = Series(("",), np.sqrt(squares.sum(keepdims=True)))
        return whole

    def _joined(self, metric: str, frames: Frames) -> Series:
        parts = {rank: frame.metrics[metric] for rank, frame in frames.items() if metric in frame.metrics}
        shown = {rank: part.names for rank, part in parts.items()}
        for rank in parts.keys() & self._renames.keys() if metric.partition(".")[0] in _BY_LAYER else ():
            shown[rank] = tuple(self._renames[rank].get(name, name) for name in shown[rank])
        layouts = dict.fromkeys(shown.values())
        names = tuple(dict.fromkeys(name for layout in layouts for name in layout))
        places = {name: place for place, name in enumerate(names)} if len(layouts) > 1 else {}
        columns = {layout: [places[name] for name in layout] if places else slice(None) for layout in layouts}
        is_size = metric in _OF_SHARDS or metric.endswith(".rms")
        is_largest = metric.endswith((".absmax", ".max_logit"))
        totals, counts = np.zeros(len(names)), np.zeros(len(names))
        for rank, (own, values) in parts.items():
            where = columns[shown[rank]]
            if is_largest:
                totals[where] = np.where(counts[where], np.maximum(totals[where], values), values)
            else:
                share = self._share(rank, own) if metric in (*_OF_SHARDS, "weight.size") else 1.0
                totals[where] += share * (values**2 if is_size else values)
            counts[where] += 1
        if not (is_largest or metric in (*_OF_SHARDS, "weight.size")):
            totals /= counts
        if metric.startswith("activation") and places:
            numbers = {layout: number for number, layout in enumerate(layouts)}
            of_rank = {rank: numbers[layout] for rank, layout in shown.items()}
            links = ((rank, peer) for rank in parts for peer in _receivers(frames[rank]) if peer in parts)
            cut = _cut_into_stages(tuple(layouts), frozenset((of_rank[rank], of_rank[peer]) for rank, peer in links))
            names, totals = tuple(name for name in names if name not in cut), totals[[n not in cut for n in names]]
        return Series(names, np.sqrt(totals) if is_size else totals)

    def _share(self, rank: int, names: tuple[str, ...]) -> Values:
        if (rank, names) not in self._shares:
            self._shares[rank, names] = np.array([1 / self.replicas.copies(name, rank) for name in names])
        return self._shares[rank, names]


def _stages(frames: Frames) -> dict[int, int]:
    """By rank: how many sends it lies from one that reads a batch."""
    stages = {rank: 0 for rank, frame in frames.items() if "batch" in frame.metrics}
    queue = list(stages)
    for rank in queue:  # grows as we go
        for peer in _receivers(frames[rank]):
            if peer in frames and peer not in stages:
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
