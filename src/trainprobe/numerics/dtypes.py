"""What is known of each float dtype: its range, and how much it rounds. Other dtypes count as float32."""

from typing import NamedTuple

# The relative error between two correct results in float32: both are rounded, and kernels and the fingerprints
# themselves are good to a couple of units in the last place.
FLOAT32 = 1.3e-7


class Facts(NamedTuple):
    unit: float  # the relative error between two correct results
    spacing: float  # between neighbouring values, relative to them
    largest: float
    least: float  # above zero


_FACTS = {
    "float32": Facts(FLOAT32, 2.0**-23, (2 - 2.0**-23) * 2.0**127, 2.0**-149),
    "tf32": Facts(3e-4, 2.0**-10, (2 - 2.0**-10) * 2.0**127, 2.0**-136),
    "bfloat16": Facts(2.4e-3, 2.0**-7, (2 - 2.0**-7) * 2.0**127, 2.0**-133),
    "float16": Facts(3e-4, 2.0**-10, 65504.0, 2.0**-24),
    "float8_e4m3fn": Facts(6e-2, 2.0**-3, 448.0, 2.0**-9),
    "float8_e5m2": Facts(6e-2, 2.0**-2, 57344.0, 2.0**-16),
}
_FACTS["bf16"] = _FACTS["bfloat16"]  # as PyTorch's precision settings name it
_UNITS = {dtype: known.unit for dtype, known in _FACTS.items()}
_LEAST_NORMAL = 2.0**-126


def facts(dtype: str) -> Facts:
    return _FACTS.get(dtype, _FACTS["float32"])


def unit(dtype: str) -> float:
    return _UNITS.get(dtype) or (_UNITS["float8_e5m2"] if dtype.startswith("float8") else FLOAT32)


def largest(dtype: str) -> float:
    """Fingerprints are float32, so a float64 tensor has float32's limit."""
    return facts(dtype).largest


def least_kept(dtype: str) -> float:
    """The least value that must not be lost. Accelerators may flush float32's subnormals, and not float16's."""
    return max(facts(dtype).least, _LEAST_NORMAL)


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype
