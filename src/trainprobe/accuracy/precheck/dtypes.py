"""The float types, in NumPy."""

from __future__ import annotations

import numpy as np

from trainprobe.replay.calls import Array

# The largest value, and the least that must not be lost. Accelerators may flush float32's subnormals, not float16's.
_LIMITS = {
    "float16": (65504.0, 2.0**-24),
    "bfloat16": (3.3895313892515355e38, 2.0**-126),
    "float8_e4m3fn": (448.0, 2.0**-9),
    "float8_e5m2": (57344.0, 2.0**-16),
}
_FLOAT32 = (3.4028234663852886e38, 2.0**-126)


def largest(dtype: str) -> float:
    return _LIMITS.get(dtype, _FLOAT32)[0]


def least(dtype: str) -> float:
    return _LIMITS.get(dtype, _FLOAT32)[1]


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
