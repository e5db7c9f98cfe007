"""The noise model, the rounding and the generated inputs."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.analysis.precheck.cases import Recorded
from trainprobe.analysis.precheck.generation import rounded, values_like
from trainprobe.analysis.precheck.noise import Noise, unit
from trainprobe.replay.signatures import GROWTH, Signatures

FLOATS = st.sampled_from(["float32", "float16", "bfloat16"])
SHAPES = st.lists(st.integers(1, 30), max_size=3).map(tuple)
SEEDS = st.integers(0, 2**32)


@pytest.fixture(autouse=True, scope="module")
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@given(st.lists(st.floats(width=32), max_size=20), FLOATS)
def test_rounding_is_pytorchs(values, dtype):
    expected = torch.tensor(values).to(getattr(torch, dtype)).float().numpy()
    assert np.array_equal(rounded(np.array(values, np.float32), dtype), expected, equal_nan=True)


@given(SHAPES, FLOATS, st.integers(-45, 39), SEEDS, st.booleans())
def test_a_rounded_result_passes_at_any_magnitude(shape, dtype, exponent, seed, is_product):
    random = np.random.default_rng(seed)
    exact = np.asarray(random.standard_normal(shape) * np.exp(random.standard_normal(shape) * 3) * 10.0**exponent)
    noise = Noise(exact, dtype, dtype, 1, is_product=is_product)
    assert noise.errors(rounded(exact, dtype)).score() < 0.5


@given(st.integers(1000, 100_000), FLOATS, SEEDS)
def test_a_common_factor_and_one_wrong_element_are_seen(size, dtype, seed):
    random = np.random.default_rng(seed)
    exact, place = random.standard_normal(size), int(random.integers(size))
    noise = Noise(exact, dtype, dtype, 1, is_product=False)
    assert noise.errors(rounded(exact * (1 + 4 * unit(dtype)), dtype)).score() > 1
    for wrong in (exact[place] + 80 * unit(dtype), np.nan, np.inf):
        result = rounded(exact, dtype)
        result[place] = wrong
        errors = noise.errors(result)
        assert (errors.score() > 1, errors.worst) == (True, place)


@pytest.mark.parametrize("constant", [-1e4, -3e38, -np.inf])
def test_a_masks_constant_hides_no_error(constant):
    exact = np.random.default_rng(0).standard_normal((64, 64))
    hidden = np.triu(np.ones((64, 64), bool))
    noise = Noise(np.where(hidden, constant, exact), "float32", "float32", 1, is_product=False)
    assert noise.errors(np.where(hidden, constant, exact)).score() == 0
    assert noise.errors(np.where(hidden, constant, exact + 1e-3)).score() > 1
    assert noise.errors(exact).score() > 1


@given(SHAPES, FLOATS, st.floats(1e-3, 1e3), st.floats(0.01, 1), SEEDS, st.booleans())
def test_generated_floats_reach_the_recorded_range_and_stay_in_it(shape, dtype, largest, share, seed, positive):
    largest = float(rounded(np.array(largest), dtype))
    recorded = Recorded("input", dtype, shape, norm=largest * share * math.sqrt(math.prod(shape)), largest=largest)
    values = values_like(recorded, np.random.default_rng(seed), 1 if positive else None)
    assert (values.shape, np.abs(values).max()) == (shape, largest)
    assert np.array_equal(values, rounded(values, dtype))
    assert not positive or values.min() >= 0


@given(SHAPES, st.integers(0, 2**40), st.none() | st.integers(1, 50), SEEDS)
def test_generated_indices_are_in_range(shape, largest, bound, seed):
    recorded = Recorded("index", "int64", shape, largest=float(np.float32(largest)))
    values = values_like(recorded, np.random.default_rng(seed), bound)
    assert (values.shape, values.dtype) == (shape, np.int64)
    assert 0 <= values.min() <= values.max() <= (largest if bound is None else min(largest, bound - 1))


@given(st.integers(1, 5000), st.floats(0, 1), SEEDS)
def test_a_generated_mask_chooses_as_many_as_the_recorded_one(size, share, seed):
    count = int(size * share)
    recorded = Recorded("mask", "bool", (size,), norm=float(np.float32(math.sqrt(count))), largest=1)
    values = values_like(recorded, np.random.default_rng(seed))
    assert (values.dtype, values.sum()) == (np.bool_, count)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=40))
def test_no_call_far_above_the_checked_range_goes_unchecked(magnitudes):
    signatures, checked = Signatures(), []
    for magnitude in magnitudes:
        checked += [magnitude] * signatures.admit("call", [magnitude])
        assert magnitude <= GROWTH * max(checked)
    assert not any(signatures.admit("call", [magnitude]) for magnitude in magnitudes)
