"""Finding the tokens in a tensor, and the sketches that stand for them."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.collect.backends.pytorch.selfcheck.framework import PyTorch
from trainprobe.collect.selfcheck.judging import Pairing
from trainprobe.collect.selfcheck.layout import Layout, sketch

HEADS = 7
FORMS = {
    "by row": lambda x: x.flatten(2),
    "by time": lambda x: x.flatten(2).transpose(0, 1),
    "flat": lambda x: x.flatten(2).flatten(0, 1),
    "heads first": lambda x: x.transpose(1, 2),
    "heads in the batch": lambda x: x.transpose(1, 2).flatten(0, 1),
    "heads among the tokens": lambda x: x.flatten(0, 2),
}


@given(st.integers(2, 5), st.integers(11, 13), st.sampled_from(sorted(FORMS)), st.integers(0, 2**16))
def test_a_change_of_one_token_shows_there_and_nowhere_else(rows, length, form, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, length, HEADS, 16, generator=generator)
    changed, row, position = values.clone(), seed % rows, seed % length
    changed[row, position] += 0.1 * torch.randn(HEADS, 16, generator=generator)
    sketches = (sketch(PyTorch(), FORMS[form](own), Layout(rows, length)) for own in (values, changed))
    errors = Pairing.at(np.ones((rows, length), bool)).errors(*sketches).reshape(rows, length)
    assert np.argwhere(errors).tolist() == [[row, position]] and 0.02 < errors[row, position] < 0.25


@given(st.integers(0, 2**16))
def test_a_swap_between_far_features_does_not_cancel(seed):
    values = torch.randn(1, 2, 2 * 8192, generator=torch.Generator().manual_seed(seed))
    sketches = (sketch(PyTorch(), own, Layout(1, 2)) for own in (values, values.roll(8192, -1)))
    assert Pairing.at(np.ones((1, 2), bool)).errors(*sketches).max() > 0.1
