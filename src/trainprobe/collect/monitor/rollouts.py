"""Telling which model generates in a sampled step, and how far its weights are from the trained model's."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.collect.monitor.readings import Readings, Tensors, rms
from trainprobe.collect.monitor.updates import spacing_of
from trainprobe.store.run.metrics import Values

_TOKENS = 3  # decoded one after another
_ACTIONS = 8  # calls of a policy that takes observations
_FEWER = 4  # times fewer observations in such a call than in a training pass
_ADAPTED = ".base_layer"  # PEFT's name for the frozen layer under an adapter


@dataclasses.dataclass
class _Calls:
    length: int = 0
    tokens: int = 0
    actions: int = 0
    size: int = 0  # of the largest observation


class Rollouts:
    """Of one sampled step. A model that only scores, as a reference or a teacher does, gets whole sequences."""

    def __init__(self) -> None:
        self._calls: dict[int, _Calls] = {}
        self._trained_size = 0
        self._stores: dict[int, Callable[[], None] | None] = {}  # by model that may be generating

    def note_training(self, size: int) -> None:
        self._trained_size = max(self._trained_size, size)

    def note(self, model: Any, shape: tuple[int, ...], *, is_tokens: bool, has_cache: bool) -> bool:
        """For a pass that trains nothing, by its first input. True if a model that is not yet added generates."""
        calls = self._calls.setdefault(id(model), _Calls())
        if is_tokens:
            length = shape[-1] if shape else 1
            is_next = has_cache or length in (1, calls.length + 1)
            calls.length, calls.tokens = length, calls.tokens + 1 if is_next else 0
        else:
            calls.actions, calls.size = calls.actions + 1, max(calls.size, math.prod(shape))
        return id(model) not in self._stores and (calls.tokens >= _TOKENS or calls.actions >= _ACTIONS)

    def add(self, model: Any, store: Callable[[], None] | None) -> None:
        """`store` is from `read_copy`, or None for the trained model."""
        self._stores[id(model)] = store

    def store(self) -> None:
        """Where the trained model generates too, a frozen copy is an opponent or a baseline."""
        generating = (model for model in self._stores if self._calls[model].size * _FEWER <= self._trained_size)
        stores = [self._stores[model] for model in generating]
        for store in filter(None, stores) if all(stores) else ():
            store()


def pair_weights(copy: Tensors, trained: Tensors) -> dict[str, str]:
    """The trained model's name for each weight of a copy. Either model may lie inside a wrapper."""
    plain = {name.replace(_ADAPTED, ""): name for name in trained}
    endings = {name.split(".", depth)[-1]: own for name, own in reversed(plain.items()) for depth in range(4)} | plain
    pairs = {}
    for name, weight in copy.items():
        shortened = (name.replace(_ADAPTED, "").split(".", depth)[-1] for depth in range(4))
        other = next((endings[ending] for ending in shortened if ending in endings), None)
        if other is not None and tuple(trained[other].shape) == tuple(weight.shape):
            pairs[name] = other
    if 2 * len(pairs) < len(copy):
        return {}
    # Adapters that the copy lacks are merged into its layers.
    learning = {name: other for name, other in pairs.items() if trained[other].requires_grad}
    return learning or {name: other for name, other in pairs.items() if _ADAPTED in other and name.endswith("weight")}


def read_copy(
    readings: Readings, prefix: str, copy: Tensors, trained: Tensors, part_of: Callable[[Any], Any]
) -> Callable[[], None]:
    """Read both models as `copy` generates. What it returns stores the readings, once they are fetched."""
    gauge, pairs = readings.gauge, pair_weights(copy, trained)
    own = {name: part for name in pairs if (part := part_of(copy[name])) is not None}
    others = {name: part for name in own if (part := part_of(trained[pairs[name]])) is not None}
    others = {name: part for name, part in others.items() if gauge.size(part) == gauge.size(own[name])}
    spacings = {name: max(spacing_of(gauge.dtype(side[name])) for side in (own, others)) for name in others}
    merged = {name for name in own if not trained[pairs[name]].requires_grad}
    samples: dict[str, Values] = {}
    originals: dict[str, Values] = {}
    readings.samples(own, samples.update)
    readings.samples(others, originals.update)

    def store() -> None:
        for name, sample in samples.items():
            shown = f"{prefix}.{name}".lstrip(".")
            readings.put("rollout.checksum", zlib.crc32(sample.tobytes()), shown)
            if name in originals:
                readings.put("rollout.gap", _gap(sample, originals[name], spacings[name]), shown)
            if name in merged:
                readings.put("rollout.merged", 1, shown)

    return store


def _gap(copy: Values, original: Values, spacing: float) -> float:
    """The relative distance, without what a cast to the narrower dtype explains."""
    distance = np.abs(copy - original)
    distance[distance <= spacing * np.abs(original) + 1e-7] = 0
    return rms(distance) / (max(rms(original), rms(copy)) or 1)
