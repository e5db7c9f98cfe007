"""What is stored of integers, which may be tokens: one bit of each, and a digest that cannot be solved for them.

Everything here is part of the stored format.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MULTIPLIER = -0x61C8864680B583EB  # 2^64 over the golden ratio, as a signed number
FEW = 8  # the digest of fewer elements could be found by trying all their values, so it gets a salt


def code(values: NDArray[Any]) -> NDArray[np.int64]:
    """The sign bit of a product. -1, 0 and 1 stay, so a mask is the same in every dtype."""
    wide = values.astype(np.int64)
    with np.errstate(over="ignore"):
        return np.where(abs(wide) <= 1, wide, wide * np.int64(MULTIPLIER) < 0)


def coarse(largest: float, bits: int) -> float:
    """Rounded down to its leading bits, so an index up to it is still valid."""
    fraction, exponent = math.frexp(largest)
    return float(math.floor(math.ldexp(math.floor(fraction * 2**bits), exponent - bits)))


def hashed(*numbers: int) -> int:
    data = b"".join(int(number).to_bytes(8, "little", signed=True) for number in numbers)
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def hide_digests(
    digests: MutableSequence[int] | NDArray[np.int64],
    sizes: Mapping[int, int],
    largest: Sequence[float] | NDArray[np.float32],
    arguments: Iterable[Sequence[int]],
) -> int:
    """Hashes the digests of the tensors in `sizes`. Returns a name for the salt, which is equal where that is.

    The salt is the linear digest of the first batch among the `arguments`, which is not stored.
    """
    batches = ([n for n in own if sizes.get(n, 0) >= FEW and largest[n] > 1] for own in arguments)
    first = next(filter(None, batches), None)
    salt = int(digests[max(first, key=lambda n: largest[n])]) if first else 0
    for n, size in sizes.items():
        digests[n] = hashed(digests[n], salt) if size < FEW else hashed(digests[n])
    return hashed(salt, 0, 0)
