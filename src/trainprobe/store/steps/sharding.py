"""What a step holds for a comparison with another parallel layout."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainprobe.numerics import marginals
from trainprobe.numerics.fingerprint import SKETCH
from trainprobe.numerics.marginals import Marginals
from trainprobe.numerics.placement import Placement
from trainprobe.store.folder import Folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import damaged, read_json
from trainprobe.store.run.schema import CallRow, Kind, Phase, TensorRow
from trainprobe.store.steps.step import READ_ERRORS, Lists, Step, open_table


@dataclasses.dataclass
class Shard:
    """A parameter that is part of a larger one. `whole` and `start` are empty where its indices are not known."""

    call: int  # its update
    source: str
    whole: list[int]
    start: list[int]
    is_partial: bool  # its gradient is yet to be added to other ranks'
    placed: dict[str, int]  # tensors that hold a sketch or a sample in the whole's indices


@dataclasses.dataclass
class Outline:
    """Enough to tell whether two runs spread their work alike."""

    passes: int
    batch: int  # elements in the first argument of those passes
    stream: int  # elements in the first result of a module inside the model
    weights: int  # elements that the optimizers update
    whole: int  # the same, with each shard counted as its whole weight
    cuts: int  # a hash of those weights' sizes and placements
    is_model_cut: bool  # modules compute with shards, as under tensor parallelism, and not with gathered weights


def outline_of(calls: list[CallRow], tensors: list[TensorRow], shards: Sequence[Shard]) -> Outline:
    def size(numbers: list[int]) -> int:
        return math.prod(tensors[numbers[0]].shape) if numbers else 0

    firsts: dict[int, int] = {}
    for call in calls:
        if call.kind == Kind.MODULE and call.parent < 0 and any(tensors[n].requires_grad for n in call.outputs):
            firsts.setdefault(call.micro_step, size(call.inputs))
    inner = (call.outputs for call in calls if call.kind == Kind.MODULE and call.parent >= 0 and call.outputs)
    first_results = min(itertools.islice(inner, 8), default=[])
    updated = {number: size(call.inputs) for number, call in enumerate(calls) if call.kind == Kind.UPDATE}
    wholes = updated | {shard.call: math.prod(shard.whole) for shard in shards if shard.whole}
    cuts = [sorted(updated.values()), sorted((s.whole, s.start) for s in shards if s.source == "dtensor")]
    cut = {calls[shard.call].inputs[0] for shard in shards}
    users = (call for call in calls if call.phase == Phase.FORWARD and not cut.isdisjoint(call.inputs))
    return Outline(
        passes=len(firsts),
        batch=sum(firsts.values()),
        stream=size(first_results),
        weights=sum(updated.values()),
        whole=sum(wholes.values()),
        cuts=zlib.crc32(repr(cuts).encode()),
        is_model_cut=bool(cut) and any(tensors[n].requires_grad for call in users for n in call.outputs),
    )


def read_outline(step: Folder) -> Outline | None:
    found = read_json(step, schema.MARKER).get("outline")
    try:
        return None if found is None else msgspec.convert(found, Outline)
    except READ_ERRORS as error:
        raise damaged(step, schema.MARKER, error) from error


def marginal_table(by_tensor: Mapping[int, NDArray[np.float32]]) -> Any:
    offsets = np.cumsum([0, *map(len, by_tensor.values())], dtype=np.int32)
    values = np.concatenate([np.zeros(0, np.float32), *by_tensor.values()])
    lists = pa.ListArray.from_arrays(pa.array(offsets), pa.array(values))
    return pa.table({"tensor": pa.array(np.array(list(by_tensor), np.int32)), "margins": lists})


class ShardedStep(Step):
    """A step with its marginals and its shards."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        try:
            self.shards = {
                shard.call: shard for shard in (msgspec.convert(s, Shard) for s in self.marker.get("shards", ()))
            }
            for shard in self.shards.values():
                self._check(shard)
        except (*READ_ERRORS, IndexError) as error:
            raise damaged(folder, schema.MARKER, error) from error

    def _check(self, shard: Shard) -> None:
        shape = self.tensors.shape[self.calls.inputs[shard.call][0]]
        bounds = zip(shard.start, shape, shard.whole, strict=True) if shard.whole or shard.start else ()
        fits = all(0 <= start <= whole - length for start, length, whole in bounds)
        if not (fits and all(0 <= tensor < self.tensors.count for tensor in shard.placed.values())):
            raise ValueError("a shard lies outside its weight")

    def placement(self, update: int) -> Placement | None:
        shard = self.shards.get(update)
        if shard is None or not shard.whole:
            return None
        return Placement(tuple(shard.whole), tuple(shard.start), self.tensors.shape[self.calls.inputs[update][0]])

    @functools.cached_property
    def _marginals(self) -> dict[int, NDArray[np.float32]]:
        if schema.MARGINALS not in self.marker["crc32"]:
            return {}
        try:
            table = open_table(self.folder, schema.MARGINALS, self.marker["crc32"][schema.MARGINALS])
            lists = Lists(table["margins"], np.float32)
            return dict(zip(table["tensor"].to_pylist(), lists.arrays(), strict=True))
        except READ_ERRORS as error:
            raise damaged(self.folder, schema.MARGINALS, error) from error

    def has_hidden_rows(self, tensor: int) -> bool:
        return tensor in self._marginals and bool(np.isnan(self._marginals[tensor][:1]).any())

    def forget_marginals(self, tensor: int) -> None:
        self._marginals.pop(tensor, None)

    def marginals(self, tensor: int) -> Marginals | None:
        """None where they were not taken, or where NaN or a mask's values have drowned them. Hidden rows are NaN."""
        tensors = self.tensors
        size, shape = tensors.size[tensor], tensors.shape[tensor]
        is_special = tensors.nans[tensor] or tensors.infs[tensor] or tensors.extremes[tensor]
        if is_special or not size or tensors.role[tensor] is schema.Role.UNREAD or "complex" in tensors.dtype[tensor]:
            return None
        if size <= SKETCH:
            return marginals.marginals_of(tensors.sketch[tensor, :size].reshape(shape))
        values, rows = self._marginals.get(tensor), marginals.cells(size // shape[-1])
        if (
            values is None
            or len(values) != 2 * rows + marginals.cells(shape[-1])
            or not np.isfinite(values[2 * rows :]).all()
        ):
            return None
        if np.isinf(values).any():
            return None
        return Marginals(values[:rows], values[rows : 2 * rows], values[2 * rows :])
