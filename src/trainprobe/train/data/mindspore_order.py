"""The order in which MindSpore's data sets shuffle their samples, computed without MindSpore.

Both kinds call `std::shuffle`. What that does depends on the C++ library: this is GCC 9's, as in MindSpore 2.10.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
Kind = Literal["records", "generator"]
SHUFFLED_WHOLE = 100_000_000  # above so many rows, MindDataset shuffles in parts; this does not
_BLOCK = 1 << 11  # numbers drawn at once; few, because one that is rejected makes the rest start over
_PRIME = (1 << 31) - 1
_POWERS = np.array(list(itertools.accumulate([16807] * _BLOCK, lambda power, base: power * base % _PRIME)), np.int64)


@functools.lru_cache(maxsize=2)
def shuffled_order(kind: Kind, size: int, seed: int, shards: int) -> Numbers:
    """What a new iterator of `MindDataset` or `GeneratorDataset` gives with `shuffle=True`.

    Place `p` goes to shard `p % shards`. If the shards do not divide the size, the first places come again at the
    end, until all shards have as many samples.
    """
    # The sampler that deals out a generator takes the largest seed to mean "none", and then uses the global one.
    if kind == "records" or (shards > 1 and seed != (1 << 32) - 2):
        seed = (seed + 1) % (1 << 32)
    order = np.arange(size, dtype=np.int64)
    items = order.data  # much faster to index than the array
    partners = _partners(size, *(_minstd(seed) if kind == "records" else _mt19937(seed)))
    for place, partner in enumerate(itertools.chain.from_iterable(part.tolist() for part in partners), 1):
        items[place], items[partner] = items[partner], items[place]
    return order


def _partners(size: int, blocks: Iterator[Numbers], largest: int) -> Iterator[Numbers]:
    """For each place from the second on, the place with which it swaps: itself or an earlier one."""
    draw = _uniform(blocks, largest)
    if size * size > largest:
        for first in range(1, size, _BLOCK):
            yield draw(np.arange(first, min(first + _BLOCK, size)) + 1)
        return
    # One number is large enough to choose for two places.
    if size and size % 2 == 0:
        yield draw(np.array([2]))
    choices = np.arange(3 - size % 2, size, 2)
    yield np.column_stack(np.divmod(draw(choices * (choices + 1)), choices + 1)).ravel()


def _uniform(blocks: Iterator[Numbers], largest: int) -> Callable[[Numbers], Numbers]:
    """`std::uniform_int_distribution`: it scales a number down, and takes the next if that is not below the bound."""
    waiting = np.empty(0, np.int64)

    def draw(bounds: Numbers) -> Numbers:
        nonlocal waiting
        scales, values, done = largest // bounds, np.empty_like(bounds), 0
        while done < len(bounds):
            if not len(waiting):
                waiting = next(blocks)
            count = min(len(waiting), len(bounds) - done)
            part = slice(done, done + count)
            values[part] = waiting[:count] // scales[part]
            rejected = np.flatnonzero(values[part] >= bounds[part])[:1]
            accepted = int(rejected[0]) if len(rejected) else count
            waiting, done = waiting[accepted + len(rejected) :], done + accepted
        return values

    return draw


def _minstd(seed: int) -> tuple[Iterator[Numbers], int]:
    """`std::minstd_rand0`, moved to start at 0, and its largest number."""

    def blocks(state: int) -> Iterator[Numbers]:
        while True:
            states = _POWERS * state % _PRIME
            state = int(states[-1])
            yield states - 1

    return blocks(seed % _PRIME or 1), _PRIME - 2


def _mt19937(seed: int) -> tuple[Iterator[Numbers], int]:
    source = np.random.RandomState(seed)  # seeded as in C++, which numpy's newer generators are not
    blocks = (source.randint(0, 1 << 32, _BLOCK, np.uint32).astype(np.int64) for _ in itertools.count())
    return blocks, (1 << 32) - 1
