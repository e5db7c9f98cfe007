"""Writes that PyTorch does not know of. A Triton or apex kernel changes a tensor, and leaves its version as it was.

So a tensor is read again where such a kernel may have run. Whether it has changed is known only at the end of the
step, when the fingerprints come from the device. If it has, the step gets a call that accounts for the change.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch

from trainprobe.collect.backends.pytorch.record.tensor_registry import Memory, TensorRegistry
from trainprobe.collect.callsite import Site
from trainprobe.collect.fingerprints.table import FingerprintTable, matrix_shape
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import NANS, NORM, PATTERN, SKETCH, WIDTH, reordering
from trainprobe.store.run.schema import OVERWRITTEN, CallRow, Kind, Role, TensorRow


@dataclasses.dataclass
class WriteSites:
    """A job's first recorded step reads every argument again. Later ones do so only where that found a change."""

    found: set[Site] = dataclasses.field(default_factory=set)
    is_searching: bool = True


class _Reread(int):
    """A tensor's number from its second reading on. It is that number in every way, until the step is written."""

    reading: int


@dataclasses.dataclass(slots=True)
class _Reading:
    number: int
    fingerprint: int
    position: int  # among the calls
    site: Site
    writer: Callable[[], CallRow]
    scale: torch.Tensor | None
    before: int  # the fingerprint of what a follower has put there, or -1


def _identity(number: int) -> tuple[int, int]:
    return int(number), getattr(number, "reading", -1)


def has_changed(table: FingerprintTable, before: int, after: int, tensor: TensorRow, scale: float = 1.0) -> bool:
    """By two fingerprints of one tensor, of which the first is `scale` times too large."""
    if not is_float(tensor.dtype):
        return table.digests.get(before) != table.digests.get(after)
    if scale == 1.0 and all(digests := (table.digest_of_bits(before), table.digest_of_bits(after))):
        return digests[0] != digests[1]
    first, second = table.rows[before], table.rows[after]
    if scale == 1.0 and first.tobytes() == second.tobytes():
        return False
    if not np.array_equal(first[NANS:PATTERN], second[NANS:PATTERN]):
        return True
    sides = sum(matrix_shape(tensor.shape, math.prod(tensor.shape))) if math.prod(tensor.shape) else 0
    with np.errstate(all="ignore"):
        gap = np.linalg.norm(first[:SKETCH].astype(np.float64) / scale - second[:SKETCH])
    return bool(gap > WIDTH * reordering(sides) * second[NORM])


class HiddenWrites:
    def __init__(self, calls: list[CallRow], registry: TensorRegistry, sites: WriteSites) -> None:
        self._calls, self._registry, self._sites = calls, registry, sites
        self._readings: list[_Reading] = []
        self._numbers: list[int] = []  # by reading, once they are accounted for
        self._replaced: dict[tuple[int, int], int | None] = {}

    def replaced(self, number: int, memory: Memory, fingerprint: int) -> None:
        """A follower's write is no kernel's. Other views of that memory have no fingerprint to be checked against."""
        self._replaced |= {_identity(other): None for other, _ in memory.views.values()}
        self._replaced[_identity(number)] = fingerprint

    def stored_number(self, number: int) -> int:
        return self._numbers[number.reading] if isinstance(number, _Reread) else number

    def is_suspected(self, site: Site) -> bool:
        return self._sites.is_searching or site in self._sites.found

    def read_again(
        self,
        number: int,
        tensor: torch.Tensor,
        memory: Memory,
        site: Site,
        writer: Callable[[], CallRow],
        scale: torch.Tensor | None,
    ) -> int:
        """The number to use from now on. `writer` makes the call to blame, and `scale` is the tensor's loss scale."""
        registry = self._registry
        if memory.exchanges or memory.uninitialised or memory.is_scaled_loss or registry.rows[number].fingerprint < 0:
            return number
        before = self._replaced.get(_identity(number), -1)
        if before is None or (before < 0 and type(number) is int and registry.is_unchanged(number, tensor)):
            return number
        if (fingerprint := registry.read_again(tensor, memory)) < 0:
            return number
        marked = _Reread(number)
        marked.reading = len(self._readings)
        self._readings.append(_Reading(number, fingerprint, len(self._calls), site, writer, scale, before))
        registry.bind(tensor, memory, marked)
        return marked

    def account(self, scaled: dict[int, torch.Tensor], factors: dict[int, float]) -> Callable[[int], int]:
        """Add a call and a tensor for each change. Returns the function that gives a call's new number.

        `scaled` has the gradients' loss scales, and `factors` the value of each scale, by its id.
        """
        self._sites.is_searching = False
        tensors, numbers, added = self._registry.rows, self._numbers, list[tuple[int, CallRow]]()
        current = self.stored_number
        for reading in self._readings:
            earlier, is_new = current(reading.number), self._has_changed(reading, scaled, factors)
            numbers.append(len(tensors) if is_new else earlier)
            if is_new:
                if earlier in self._registry.boundaries:
                    self._registry.boundaries.add(len(tensors))
                self._sites.found.add(reading.site)
                row = reading.writer()
                others = [(name, current(n)) for name, n in zip(row.input_names, row.inputs, strict=True) if n >= 0]
                inputs = [(OVERWRITTEN, earlier), *((name, n) for name, n in others if n != earlier)]
                row.input_names, row.inputs = [name for name, _ in inputs], [n for _, n in inputs]
                row.outputs, row.output_names = [len(tensors)], row.output_names if row.kind == Kind.SUM else [""]
                if reading.scale is not None:
                    scaled[len(tensors)] = reading.scale
                tensors.append(
                    dataclasses.replace(tensors[earlier], role=Role.RESULT, fingerprint=reading.fingerprint, whole="")
                )
                added.append((reading.position, row))
        return self._insert(added, current) if added else int

    def _has_changed(self, reading: _Reading, scaled: dict[int, torch.Tensor], factors: dict[int, float]) -> bool:
        tensor = self._registry.rows[reading.number]
        before, scale = tensor.fingerprint, scaled.get(reading.number)
        if isinstance(reading.number, _Reread):
            earlier = self._readings[reading.number.reading]
            before, scale = earlier.fingerprint, earlier.scale
        before = before if reading.before < 0 else reading.before
        is_unscaled = scale is not None and reading.scale is None  # by GradScaler, meanwhile
        factor = factors[id(scale)] if is_unscaled else 1.0
        return has_changed(self._registry.fingerprints, before, reading.fingerprint, tensor, factor)

    def _insert(self, added: list[tuple[int, CallRow]], current: Callable[[int], int]) -> Callable[[int], int]:
        positions, tensors = [position for position, _ in added], self._registry.rows

        def moved(call: int) -> int:
            return call + bisect.bisect_right(positions, call)

        for tensor in tensors:
            tensor.call = moved(tensor.call)
        for row in self._calls:
            row.inputs, row.outputs = list(map(current, row.inputs)), list(map(current, row.outputs))
        for count, (position, row) in enumerate(added):
            self._calls.insert(position + count, row)
            tensors[row.outputs[0]].call = position + count
        for row in self._calls:
            row.parent, row.forward = moved(row.parent), moved(row.forward)
        return moved
