"""Tensors of all kinds, and a check of their fingerprints against the definition."""

import math
import zlib

import numpy as np
import torch
from hypothesis import strategies as st

from trainprobe.analysis.compare.thresholds import MARGIN, SUM_ROUNDING
from trainprobe.collect.backends.pytorch.fingerprints.arrays import extreme_limit
from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.fingerprint import ABSMAX, COLUMNS, EXTREMES, NORM, PATTERN, ROWS, SKETCH

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool]
SHAPES = [(65,), (700,), (5000,), (3, 7, 9), (600, 3), (1030, 1), (4, 300, 5), (2, 1030), (70, 300), (3, 2, 5, 4, 6)]


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@st.composite
def tensors(draw, shapes=SHAPES, dtypes=DTYPES):
    """Of any layout and magnitude, some with special values."""
    shape, dtype = draw(st.sampled_from(shapes)), draw(st.sampled_from(dtypes))
    has_range = dtype in (torch.float32, torch.bfloat16)
    scale = draw(st.sampled_from([9, 9, 0, 1e-25, 1e25] if has_range else [9, 9, 0]))
    values = random(draw(st.integers(0, 999)), *shape) * scale
    tensor = (values.abs() if dtype == torch.uint8 else values).to(dtype)
    if dtype.is_floating_point:
        limit = extreme_limit(dtype)
        special = [math.nan, math.inf, -math.inf, torch.finfo(dtype).min, *[limit] * (dtype.itemsize == 2)]
        for value in draw(st.lists(st.sampled_from(special), max_size=3)):
            tensor.view(-1)[draw(st.integers(0, tensor.numel() - 1))] = value
    if draw(st.booleans()):
        tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    if shape and draw(st.booleans()):
        tensor = torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]
    return tensor


def check(table, index, tensor, *, has_bits=False):
    """`tensor` is in host memory."""
    width = tensor.shape[-1] if tensor.dim() else 1
    precision = 5e-7 + MARGIN * SUM_ROUNDING * math.sqrt(width + tensor.numel() / width)  # as `compare` allows
    values = (tensor.float() if tensor.is_floating_point() else tensor.clone()).numpy()
    expected = np.zeros(fingerprint.ROW, np.float32)
    digest = fingerprint.fingerprint_into(values, extreme_limit(tensor.dtype), expected)
    if tensor.is_floating_point() and tensor.numel() > SKETCH:  # NumPy's own float32 sums are no better than others
        matrix = np.where(abs(values) < extreme_limit(tensor.dtype), values, 0).reshape(-1, width).astype(float)
        left, right = fingerprint.weights(ROWS, 0, len(matrix)), fingerprint.weights(COLUMNS, 0, width)
        expected[:SKETCH] = (left.T @ matrix @ right).reshape(-1)
    (row,), (found_digest,), (bits,), _ = table.collect([index])
    assert found_digest == digest
    if has_bits and tensor.is_floating_point() and tensor.numel() > SKETCH:
        words = tensor.flatten().contiguous().view(torch.int16).view(tensor.numel() // width, -1)
        assert divmod(bits, fingerprint.BIT_DIGESTS) == (
            fingerprint.WEIGHTED_SUM,
            fingerprint.bit_digest(words.numpy()),
        )
    elif bits:
        data = tensor.flatten().contiguous().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        assert index in table.bits or divmod(bits, fingerprint.BIT_DIGESTS) == (fingerprint.CHECKSUM, zlib.crc32(data))
    assert list(row[ABSMAX : EXTREMES + 1]) == list(expected[ABSMAX : EXTREMES + 1])
    assert abs(row[PATTERN] - expected[PATTERN]) < 1e-5
    norm = float(expected[NORM])
    assert abs(row[NORM] - norm) <= 10 * precision * norm
    assert np.linalg.norm(row[:SKETCH].astype(float) - expected[:SKETCH]) <= 8 * precision * norm
    if tensor.numel() > SKETCH and not expected[ABSMAX + 1 : PATTERN].any() and 1e-10 < norm < 1e10:
        wanted = np.concatenate(marginals.marginals_of(values))
        assert np.linalg.norm(table.marginals[index] - wanted) <= 4 * precision * norm
