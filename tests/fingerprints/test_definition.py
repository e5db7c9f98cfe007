import hashlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fingerprints.ways import random
from trainprobe.collect.backends.pytorch.fingerprints.arrays import reduced_precision
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints
from trainprobe.numerics import fingerprint
from trainprobe.numerics.fingerprint import ABSMAX, COLUMNS, EXTREMES, INFS, NANS, NORM, PATTERN, ROWS, SKETCH

seeds = st.integers(0, 2**31)


def of(tensor):
    store = Fingerprints()
    rows, digests, *_ = store.collect([store.add(tensor)])
    return rows[0], digests[0]


def estimate(first, second):
    return np.linalg.norm(of(first)[0][:SKETCH].astype(float) - of(second)[0][:SKETCH]) / 8


def test_the_weights_are_part_of_the_format():
    parts = [fingerprint.weights(stream, 0, 999) for stream in (ROWS, COLUMNS)]
    parts += [fingerprint.integer_weights(ROWS, 0, 999), fingerprint.sample_indices(10**6)]
    assert hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16] == "d9d5cbdb02283368"
    assert parts[0].var() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_path_for_large_host_tensors_agrees_with_the_definition(scale, transposed):
    tensor = random(0, 1100, 700) * scale
    tensor = tensor.t() if transposed else tensor
    exact = tensor.double().numpy()
    sketch = fingerprint.weights(ROWS, 0, len(exact)).T @ exact @ fingerprint.weights(COLUMNS, 0, exact.shape[1])
    row = of(tensor)[0]
    assert np.linalg.norm(row[:SKETCH] - sketch.reshape(-1)) < 1e-6 * np.linalg.norm(sketch)
    assert (row[NORM] / scale, row[ABSMAX]) == (
        pytest.approx(np.linalg.norm(exact) / scale, rel=1e-4),
        abs(exact).max(),
    )


def test_the_jobs_precision_settings_do_not_reach_the_fingerprint():
    tensor = random(0, 300, 300)
    expected = of(tensor)[0]
    torch.set_float32_matmul_precision("medium")
    try:
        assert reduced_precision("cpu") == "bf16"
        with torch.autocast("cpu"):
            row = of(tensor)[0]
    finally:
        torch.set_float32_matmul_precision("highest")
    np.testing.assert_allclose(row, expected, atol=1e-5 * expected[NORM])


def test_the_tf32_switches_of_cuda_are_read():
    assert [reduced_precision("cuda", family) for family in ("matmul", "conv")] == [None, "tf32"]
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert reduced_precision("cuda") == "tf32"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@given(seeds, st.integers(20, 90), st.integers(20, 90))
def test_the_distance_of_sketches_estimates_that_of_tensors(seed, rows, columns):
    tensor, noise = random(seed, rows, columns), random(seed + 1, rows, columns) * 1e-3
    assert 0.6 < estimate(tensor, tensor + noise) / noise.norm().item() < 1.5


@given(seeds, st.integers(0, 49), st.integers(1, 49))
def test_no_swap_of_two_rows_is_invisible(seed, row, offset):
    tensor = random(seed, 50, 20)
    swapped, pair = tensor.clone(), [row, (row + offset) % 50]
    swapped[pair] = tensor[pair[::-1]]
    assert estimate(tensor, swapped) > 0.15 * (tensor - swapped).norm().item()


@given(seeds, st.integers(1, 39))
def test_the_sketches_of_shards_add_up(seed, split):
    tensor = random(seed, 40, 30)
    first = tensor * (torch.arange(40) < split)[:, None]
    total = of(first)[0][:SKETCH] + of(tensor - first)[0][:SKETCH]
    np.testing.assert_allclose(total, of(tensor)[0][:SKETCH], atol=1e-3)


@given(st.integers(0, 299), st.integers(0, 62))
def test_one_bit_changes_an_integer_tensors_digest(index, bit):
    tensor = torch.arange(300) * 2**40
    changed = tensor.clone()
    changed[index] ^= 1 << bit
    assert of(tensor.view(20, 15))[1] != of(changed.view(20, 15))[1]


def test_special_values_are_counted_and_placed_but_not_summed():
    tensor = torch.ones(10, 10)
    tensor[0, 1], tensor[0, 2], tensor[0, 3] = math.nan, -math.inf, torch.finfo(torch.float32).min
    row = of(tensor)[0]
    assert list(row[[NANS, INFS, EXTREMES, ABSMAX, NORM]]) == [1, 1, 1, 1, pytest.approx(math.sqrt(97))]
    assert row[PATTERN] != of(tensor.t())[0][PATTERN]


@given(st.integers(1, 10**12))
def test_samples_are_distinct_and_in_range(size):
    indices = fingerprint.sample_indices(size)
    assert len(set(indices)) == min(size, 64) and 0 <= indices.min() <= indices.max() < size
