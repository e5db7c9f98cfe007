"""Keeps freed memory in the process while it trains on a CPU, as an accelerator's caching allocator does."""

from __future__ import annotations

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # parameters of mallopt
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}  # where glibc's own adapt to


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands each large tensor back to the kernel, and the page faults of the next take a tenth of a step."""
    _set(_KEEPING)
    try:
        yield
    finally:
        _set(_USUAL)


def _set(values: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in values.items():
            ctypes.CDLL(None).mallopt(parameter, value)
