"""Which ranks hold the same weight, and the rules that compare ranks."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterator, Mapping, Sized

import numpy as np

from trainprobe.analysis.monitor.layers import some_of
from trainprobe.analysis.monitor.rules import fault
from trainprobe.common.module_paths import owner_of
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

Frames = Mapping[int, Frame]  # of one step, by rank
ByWeight = dict[str, dict[int, float]]  # and by rank
_DRIFT = 1e-5
_PERIODS = 3  # without averaging, after which it has stopped


def _has_stages(frames: Frames) -> bool:
    return any(name.startswith("send") for frame in frames.values() for name in frame.series("payload.calls").names)


def _by_weight(frames: Frames, metric: str) -> ByWeight:
    found: ByWeight = {}
    for rank, frame in frames.items():
        for name, value in frame.named(metric).items():
            found.setdefault(name, {})[rank] = value
    return found


class Replicas:
    """Ranks are replicas of a weight if DTensor says so, or if they have once held the same values or gradient.

    Zeros and ones are the same in every shard. Where something hints that the weight is cut, only gradients count.
    """

    def __init__(self) -> None:
        self.groups: dict[str, list[list[int]]] = {}
        self.ties: dict[str, int] = {}  # how many names a weight goes by
        self.averaged: Frames | None = None  # the latest step that began with an averaging of the weights

    def learn(self, frames: Frames) -> None:
        probes, gradients = _by_weight(frames, "weight.probe"), _by_weight(frames, "gradient.probe")
        constants, pieces = _by_weight(frames, "weight.constant"), _by_weight(frames, "weight.piece")
        cut = {owner_of(name) for name, own in probes.items() if len(set(own.values())) > 1}
        norms, has_stages = _by_weight(frames, "gradient.norm"), _has_stages(frames)
        self._learn_ties(probes, gradients)
        for name, own in probes.items():
            if name in self.groups:
                continue
            keys: Mapping[int, Hashable] = own
            if min(pieces.get(name, {}).values(), default=0) > 0:
                keys = pieces[name]
            elif "expert" in name and len(set(gradients.get(name, {}).values())) != 1:
                keys = gradients.get(name, {})  # each rank's own experts may start alike
            elif any(constants.get(name, {}).values()) and (name in pieces or owner_of(name) in cut or has_stages):
                keys = {rank: (probe, norms.get(name, {}).get(rank)) for rank, probe in gradients.get(name, {}).items()}
                if len(keys) < len(own) or len(set(keys.values())) == len(keys):
                    continue  # a later sample tells
            elif len(gradients.get(name, ())) == len(own) and len(set(gradients[name].values())) == 1:
                keys = gradients[name]
            groups: dict[Hashable, list[int]] = {}
            for rank, key in keys.items():
                groups.setdefault(key, []).append(rank)
            if groups:
                self.groups[name] = list(groups.values())

    def _learn_ties(self, probes: ByWeight, gradients: ByWeight) -> None:
        """The two ends of a pipeline hold a tied weight under two names."""
        holders: dict[tuple[float, float], list[tuple[str, int]]] = {}
        for name, own in gradients.items():
            for rank in own.keys() & probes.get(name, {}).keys():
                holders.setdefault((probes[name][rank], own[rank]), []).append((name, rank))
        for alike in holders.values():
            if len({rank for _, rank in alike}) == len(alike) and len(names := {name for name, _ in alike}) > 1:
                self.ties |= dict.fromkeys(names, len(names))

    def copies(self, name: str, rank: int) -> int:
        return next((len(group) for group in self.groups.get(name, ()) if rank in group), 1)


class Drift:
    """Under local SGD, replicas drift apart on purpose. They are then judged where they have just been averaged."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._reported: Finding | None = None
        self._rejoined = self._period = 0  # the last step in which they were seen to agree again; the longest wait

    def _is_general(self, weights: Sized) -> bool:
        """Local steps move all weights apart. A few that go astray are a fault, even if a later copy mends them."""
        return 2 * len(weights) > sum(max(map(len, groups)) > 1 for groups in self._replicas.groups.values())

    def _note_agreement(self, frames: Frames) -> None:
        """Drift that was reported before the first averaging is taken back."""
        step, reported = next(iter(frames.values())).step, self._reported
        probes = [frame.series("weight.probe").values for frame in frames.values()]
        if not all(len(own) and np.isfinite(own).all() for own in probes):
            return
        if reported is not None:
            if not (reported.step and self._is_general(reported.evidence["weights"])):
                return
            reported.severity, reported.code, reported.advice = "info", "replicas-averaged", ""
            reported.message = f"the replicas drift apart and agree again by step {step}, as under local SGD"
        self._reported, self._period, self._rejoined = None, max(self._period, step - self._rejoined), step

    def _apart(self, frames: Frames) -> dict[str, tuple[float, list[int]]]:
        probes, norms = _by_weight(frames, "weight.probe"), _by_weight(frames, "weight.norm")
        apart: dict[str, tuple[float, list[int]]] = {}
        for name, groups in self._replicas.groups.items():
            for group in groups:
                own = {
                    r: (probes[name][r], norms[name][r])
                    for r in group
                    if r in probes.get(name, ()) and r in norms.get(name, ())
                }
                if len(own) > 1:
                    usual = collections.Counter(own.values()).most_common(1)[0][0]
                    gaps = {r: max(abs(p - usual[0]), abs(n - usual[1]) / (usual[1] or 1)) for r, (p, n) in own.items()}
                    if odd := [rank for rank, gap in gaps.items() if _DRIFT < gap < math.inf]:
                        apart[name] = max(gaps[rank] for rank in odd), odd
        return apart

    def check(self, frames: Frames) -> Iterator[Finding]:
        averaged, self._replicas.averaged = self._replicas.averaged, None
        if averaged is not None and averaged is not frames:
            yield from self._judge(averaged, is_averaged=True)
        yield from self._judge(frames, is_averaged=averaged is frames)

    def _judge(self, frames: Frames, *, is_averaged: bool) -> Iterator[Finding]:
        apart = self._apart(frames)
        if not apart and (is_averaged or self._reported is not None):
            self._note_agreement(frames)
        is_between = not is_averaged and next(iter(frames.values())).step < self._rejoined + _PERIODS * self._period
        if not apart or self._reported is not None or (is_between and self._is_general(apart)):
            return
        weights = sorted(apart, key=lambda name: -apart[name][0])
        gap, odd = apart[weights[0]]
        finding = fault(
            frames[odd[0]],
            "replicas-drift",
            f"{some_of(weights)} differs between replicas by about {gap:.1e}, on rank {format_spans(odd)}",
            "Check that the ranks start from the same weights, and that every gradient is reduced before the update.",
            owner_of(weights[0]),
            weights=weights,
            ranks=odd,
            distance=gap,
        )
        finding.rank, self._reported = odd[0], finding
        yield finding


class SameBatch:
    """The ranks that share a model's work share its batch too. Any more than these read the same data."""

    def __init__(self) -> None:
        self._earlier: set[tuple[int, ...]] = set()
        self._has_fired = False

    def check(self, frames: Frames) -> Iterator[Finding]:
        readers: dict[float, list[int]] = {}
        for rank, frame in frames.items():
            if "batch" in frame.metrics:
                readers.setdefault(frame.number("batch"), []).append(rank)
        sharers = {rank: frame.number("batch.sharers", 1) for rank, frame in frames.items()}
        alike = [tuple(ranks) for ranks in readers.values() if len(ranks) > max(sharers[rank] for rank in ranks)]
        earlier, self._earlier = self._earlier, set(alike)
        if not self._has_fired and (group := next(filter(earlier.__contains__, alike), None)):
            self._has_fired = True
            message = f"ranks {format_spans(group)} read the same batch"
            advice = "Give each data-parallel rank its own part of the data, as `DistributedSampler` does."
            finding = fault(frames[group[0]], "same-batch", message, advice, None, ranks=list(group))
            finding.rank = group[0]
            yield finding
