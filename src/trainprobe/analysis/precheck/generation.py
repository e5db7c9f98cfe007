"""Valid inputs for a call whose tensors were not stored, from their shapes and ranges."""

from __future__ import annotations

import math

import numpy as np

from trainprobe.analysis.precheck.cases import Case, Recorded
from trainprobe.numerics import dtypes
from trainprobe.numerics.dtypes import is_float
from trainprobe.replay.calls import Array, Unchecked

_PERIOD = 1_048_573  # a prime: a larger tensor repeats, and no two of its rows line up
_INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()


def generate(case: Case, *, tame: bool) -> tuple[list[Array], dict[int, Array]]:
    """Inputs, and the gradients of the outputs.

    A run holds magnitudes, not signs. `tame` is the second try: floats are positive, as a root or a logarithm needs,
    and integers index any axis of the first input, which those beside an ignored label of -100 may not.
    """
    random = np.random.default_rng(case.signature)
    inputs = []
    for tensor in case.inputs:
        if tensor.name in ("attn_mask", "atten_mask") and not is_float(tensor.dtype) and len(tensor.shape) > 1:
            inputs.append(_attention_mask(tensor, case))
        elif tensor.values is None and _is_list_of_groups(tensor, case):
            inputs.append(_groups(tensor, case, random))
        else:
            inputs.append(values_like(tensor, random, _index_bound(tensor, case.inputs[0]) if tame else None))
    gradients = {place: values_like(tensor, random, scale=case.loss_scale) for place, tensor in case.arriving.items()}
    return inputs, gradients


def _is_list_of_groups(tensor: Recorded, case: Case) -> bool:
    return "group" in case.call.op.lower() and case.is_product and not is_float(tensor.dtype) and len(tensor.shape) == 1


def _groups(tensor: Recorded, case: Case, random: np.random.Generator) -> Array:
    """The ends or the sizes of a grouped product's groups. They are uneven, one is empty, and they cover the matrix."""
    first, second = (operand.shape for operand in (case.inputs[0], case.inputs[1]))
    is_ascends = case.call.op.endswith("grouped_matmul")
    is_inner = case.arguments.get("group_type") == 2 if is_ascends else len(first) == len(second)
    length = first[-1] if is_inner else first[0] if len(first) == 2 else second[-1]
    # Kernels want the groups of an axis that lies dense in memory to be aligned.
    step = 16 if (is_inner or len(first) == 3) and not length % 16 else 1
    ends = np.sort(random.integers(length // step, size=tensor.shape[0], endpoint=True)) * step
    ends[-1] = length
    if len(ends) > 2:
        ends[1] = ends[0]
    are_sizes = case.arguments.get("group_list_type") == 1 or case.call.op.endswith("GroupedGemm")
    return (np.diff(ends, prepend=0) if are_sizes else ends).astype(tensor.dtype)


def _index_bound(tensor: Recorded, indexed: Recorded) -> int:
    if tensor.name == "target" and indexed.shape:
        return indexed.shape[min(1, len(indexed.shape) - 1)]
    return min(indexed.shape, default=1)


def values_like(tensor: Recorded, random: np.random.Generator, bound: int | None = None, scale: float = 1.0) -> Array:
    """With a `bound`, floats are positive and integers below it."""
    size = math.prod(tensor.shape)
    if not (tensor.dtype in ("bool", *_INTEGERS) or tensor.dtype in ("float16", "bfloat16", "float32", "float64")):
        raise Unchecked(f"inputs of type {tensor.dtype[:20]} cannot be generated; check the job online")
    if is_float(tensor.dtype):
        return _floats(tensor, size, random, bound is not None, scale).reshape(tensor.shape)
    if tensor.values is not None:
        return np.array(tensor.values).astype(tensor.dtype).reshape(tensor.shape)
    if tensor.dtype == "bool":  # as many as there were, since the count may be a shape
        chosen = np.arange(size) < round(tensor.norm**2)
        random.shuffle(chosen)
        return chosen.reshape(tensor.shape)
    # Above 2^24 the recorded magnitude is rounded, perhaps upward.
    top = min(int(tensor.largest * (1 if tensor.largest < 2**24 else 1 - 2**-23)), np.iinfo(tensor.dtype).max)
    top = top if bound is None else max(0, min(top, bound - 1))
    integers = random.integers(int(bound is not None and top > 0), top, size, tensor.dtype, endpoint=True)
    integers[random.integers(size)] = top
    return np.asarray(integers).reshape(tensor.shape)


def _floats(tensor: Recorded, size: int, random: np.random.Generator, positive: bool, scale: float) -> Array:
    limit = dtypes.largest(tensor.dtype)
    specials = min(tensor.infinities + tensor.extremes, size)
    if tensor.values is not None:
        values = rounded(np.clip(np.array(tensor.values) * scale, -limit, limit), tensor.dtype)
    else:
        largest = min(tensor.largest * scale, limit)
        spread = min(tensor.norm * scale / math.sqrt(max(size - specials, 1)), largest)
        block = np.clip(random.standard_normal(min(size, _PERIOD)) * spread, -largest, largest)
        block[random.integers(len(block), size=4)] = [-largest, largest] * 2
        values = np.resize(rounded(np.abs(block) if positive else block, tensor.dtype), size)
    if specials:  # as a mask has them; each row keeps its first element, so that a softmax has something left
        places = random.random(size, np.float32) < specials / size
        places[:: tensor.shape[-1] if tensor.shape else 1] &= specials == size
        values[places] = -np.inf if tensor.infinities else -limit
    return values


def _attention_mask(tensor: Recorded, case: Case) -> Array:
    """Causal, because fused kernels rely on the pattern that their other arguments announce."""
    rows, columns = tensor.shape[-2:]
    ahead = np.arange(columns) - np.arange(rows)[:, None] - max(0, columns - rows)
    visible = ahead <= 0
    if not case.arguments.get("sparse_mode"):
        visible &= -ahead <= case.arguments.get("pre_tockens", case.arguments.get("pre_tokens", rows + columns))
    is_ascends = tensor.name == "atten_mask" or case.call.op.startswith("mindspore.")
    marked = ~visible if is_ascends else visible  # Ascend's masks mark what is hidden
    return np.broadcast_to(marked, tensor.shape).astype("bool" if tensor.dtype == "bool" else np.uint8)


def rounded(values: Array, dtype: str) -> Array:
    """To the nearest value of `dtype`, ties to even. Narrow types come back as float32, since NumPy lacks bfloat16."""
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
