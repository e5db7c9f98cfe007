"""Where a rank's shard lies in a whole weight."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics import fingerprint


@dataclasses.dataclass(frozen=True)
class Placement:
    whole: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def even(cls, shape: tuple[int, ...], axis: int, index: int, count: int) -> Placement:
        """Shard `index` of `count` equal ones."""
        whole, start = list(shape), [0] * len(shape)
        whole[axis], start[axis] = shape[axis] * count, shape[axis] * index
        return cls(tuple(whole), tuple(start), shape)

    def rows(self) -> NDArray[np.int64]:
        """The shard's rows among the whole's, both seen as matrices."""
        rows = np.zeros(1, np.int64)
        for length, start, own in zip(self.whole[:-1], self.start, self.shape, strict=False):
            rows = (rows[:, None] * length + np.arange(start, start + own)).reshape(-1)
        return rows

    def samples(self) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The whole's sampled elements, as flat positions in the shard, and which of them it holds."""
        places = np.stack(np.unravel_index(fingerprint.sample_indices(math.prod(self.whole)), self.whole), 1)
        places = places - self.start
        held = np.all((places >= 0) & (places < self.shape), 1)
        return np.ravel_multi_index(tuple((places * held[:, None]).T), self.shape), held
