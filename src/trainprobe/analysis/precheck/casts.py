"""Rounding to the float types that NumPy lacks."""

from __future__ import annotations

import numpy as np

from trainprobe.replay.calls import Array


def rounded(values: Array, dtype: str) -> Array:
    """To the nearest value of `dtype`, ties to even. Narrow types come back as float32."""
    if dtype == "float16":
        return values.astype(np.float16).astype(np.float32)
    if dtype != "bfloat16":
        return values.astype(np.float64 if dtype == "float64" else np.float32, copy=False)
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    bits = flat.view(np.uint32) >> 16
    bits &= 1
    bits += flat.view(np.uint32)
    bits += 0x7FFF
    bits &= 0xFFFF0000
    nearest: Array = bits.view(np.float32)
    nearest[np.isnan(flat)] = np.nan
    return nearest.reshape(values.shape)
