"""Which of a data loader's batches it has given before in the same epoch."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trainprobe.collect.monitor.readings import Readings, stride_of
from trainprobe.store.run.metrics import Values

_TENSORS = 8  # of a batch
_BATCHES = 64  # of one loader in a step
_REMEMBERED = 4096
_OPENING = 3  # batches


@dataclasses.dataclass
class Order:
    """Of a loader, over its epochs."""

    opening: list[int] = dataclasses.field(default_factory=list)


class Epoch:
    def __init__(self, loader: int) -> None:
        self.loader = loader
        self.indices: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)  # of the batches on their way
        self.order: Order | None = None  # if its loader shuffles
        self._opening: list[int] = []  # the indices of its first batches
        self._first_step: int | None = None
        self._count = 0
        self._seen: collections.OrderedDict[int, tuple[int, int | None]] = collections.OrderedDict()

    def repeats_order(self, indices: int, step: int) -> bool:
        """It is told once the epoch has lasted over an update, as an evaluation's does not."""
        self._first_step = step if self._first_step is None else self._first_step
        self._opening += [indices][: _OPENING - len(self._opening)]
        if (order := self.order) is None or len(self._opening) < _OPENING or step == self._first_step:
            return False
        earlier, order.opening, self.order = order.opening, self._opening, None
        return earlier == self._opening and len(set(earlier)) > 1

    def lag(self, content: int, indices: int | None) -> int | None:
        """How many batches ago it came last: 0 if never, -1 for the epoch's first, None if the sampler asked for it."""
        self._count += 1
        earlier = self._seen.pop(content, None)
        self._seen[content] = self._count, indices
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        if earlier is None:
            return -1 if self._count == 1 else 0
        return None if indices is not None and indices == earlier[1] else self._count - earlier[0]


class Epochs:
    """An epoch is one pass of an iterator. The batches' checksums stay in the process."""

    def __init__(self) -> None:
        self._epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        self._counts: collections.Counter[int] = collections.Counter()  # in this step

    def of(self, iterator: Any) -> Epoch:
        if (epoch := self._epochs.get(iterator)) is None:
            taken = {other.loader for other in self._epochs.values()}
            epoch = self._epochs[iterator] = Epoch(next(n for n in itertools.count() if n not in taken))
        return epoch

    def end(self, iterator: Any) -> None:
        self._epochs.pop(iterator, None)

    def end_step(self) -> None:
        self._counts.clear()

    def read(
        self, readings: Readings, epoch: Epoch, parts: Sequence[Any], indices: int | None, *, may_echo: bool = False
    ) -> None:
        """`parts` are the batch's tensors and arrays. A stream that `may_echo` can repeat its batches on purpose."""
        place = self._counts[epoch.loader]
        if not parts or place >= _BATCHES:
            return
        self._counts[epoch.loader] += 1
        arrays = [part for part in parts[:_TENSORS] if isinstance(part, np.ndarray)]
        tensors = [part for part in parts[:_TENSORS] if not isinstance(part, np.ndarray)]
        start = zlib.crc32(b"".join(array.flat[:: stride_of(array.size)].tobytes() for array in arrays))

        def use(values: Values) -> None:
            if (lag := epoch.lag(zlib.crc32(values.tobytes(), start), indices)) is not None:
                readings.put("loader.lag", lag, f"{epoch.loader}.{place}")
                if lag > 0 and may_echo:
                    readings.put("loader.stream", 1, str(epoch.loader))

        if tensors:
            readings.later(readings.gauge.samples(tensors), use)
        else:
            use(np.zeros(0))


def leaves_of(batch: Any, part_of: Callable[[Any], Any], depth: int = 4) -> list[Any]:
    """The batch's first arrays, and its tensors as `part_of` gives them. That is None for anything else."""
    if isinstance(batch, np.ndarray):
        return [batch] if batch.size and not batch.dtype.hasobject else []
    if not isinstance(batch, Mapping | list | tuple):
        return [] if (part := part_of(batch)) is None else [part]
    items = itertools.islice(batch.values() if isinstance(batch, Mapping) else batch, _TENSORS if depth else 0)
    return [leaf for item in items for leaf in leaves_of(item, part_of, depth - 1)]
