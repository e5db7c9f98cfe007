"""How much each dtype rounds."""

# The relative error between two honest results in a type: both are rounded, and float32 kernels and the
# fingerprints themselves are good to a couple of units in the last place.
FLOAT32 = 1.3e-7
_UNITS = {"bfloat16": 2.4e-3, "bf16": 2.4e-3, "float16": 3e-4, "tf32": 3e-4}


def unit(dtype: str) -> float:
    return _UNITS.get(dtype) or (6e-2 if dtype.startswith("float8") else FLOAT32)


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype
