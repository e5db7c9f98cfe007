"""Each way of taking a fingerprint gives the definition's."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fingerprints.ways import DTYPES, SHAPES, check, random, tensors
from trainprobe.collect.backends.pytorch.fingerprints import host
from trainprobe.collect.backends.pytorch.fingerprints.arrays import TorchArrays, extreme_limit
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints
from trainprobe.collect.fingerprints import arrays, tiles, weights
from trainprobe.collect.fingerprints.stream import Stream
from trainprobe.collect.fingerprints.table import FingerprintTable
from trainprobe.numerics import fingerprint

CPU = torch.device("cpu")
budgets = st.sampled_from([30_000, 200_000, tiles.BUDGET])


def portably(*given):
    table = FingerprintTable()
    stream = Stream(TorchArrays(CPU), table)
    for tensor in given:
        stream.add(table.new(), tensor, extreme_limit(tensor.dtype))
    stream.settle()
    return table


@given(st.lists(tensors([(), (3,), (8, 8), *SHAPES]), min_size=1, max_size=3), budgets, st.sampled_from([0, 11, 24]))
def test_the_portable_path(given, budget, kept_bits):
    given = [*given, *(tensor.flip(-1) if tensor.dim() else tensor for tensor in given)]
    with (
        mock.patch.object(tiles, "BUDGET", budget),
        mock.patch.object(weights, "_KEPT", 256),
        mock.patch.object(TorchArrays, "kept_bits", lambda _: kept_bits),
    ):
        table = portably(*given)
    for index, tensor in enumerate(given):
        check(table, index, tensor, has_bits=True)


@given(st.lists(st.integers(-(2**63) + 1, 2**63 - 1) | st.integers(-3, 300), min_size=65, max_size=90))
def test_the_portable_path_takes_the_same_bit_of_any_integer(values):
    check(portably(torch.tensor(values)), 0, torch.tensor(values))


@given(tensors())
def test_a_device_whose_integers_pass_through_floats(tensor):
    def through_floats(method):
        return lambda *args: (result := method(*args)).float().to(result.dtype)

    with (
        mock.patch.dict(arrays._TRIED, clear=True),
        mock.patch.object(weights, "_KEPT", 256),
        mock.patch.object(TorchArrays, "weighted_sums", through_floats(TorchArrays.weighted_sums)),
        mock.patch.object(TorchArrays, "shift_right", through_floats(TorchArrays.shift_right)),
    ):
        table = portably(tensor)
    check(table, 0, tensor)
    assert not table.bits


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("size", [40, 400])
def test_the_portable_path_reads_8_bit_floats(dtype, size):
    tensor = (random(0, 3, size // 3) * 99).to(dtype)
    check(portably(tensor), 0, tensor)


@given(
    st.lists(tensors([(), (3,), *SHAPES, (3, 70, 300), (40_000,), (9, 5000), (5, 999, 7)]), min_size=1, max_size=3),
    st.booleans(),
)
def test_tensors_in_host_memory(given, is_in_blocks):
    table = Fingerprints()
    with mock.patch.multiple(host, TILE=12_000, BLOCK=1000, LONGEST=2000 if is_in_blocks else host.LONGEST):
        indices = [table.add(tensor) for tensor in given]
        table.add_marginals(indices[0], given[0])
        table.settle()
        for index, tensor in zip(indices, given, strict=True):
            table.add_marginals(index, tensor)
            check(table, index, tensor)


@pytest.mark.parametrize("shape", [(3, 70, 300), (40_000,), (5000, 9)])
@pytest.mark.parametrize("value", [0.0, math.nan, None])
def test_one_changed_element_of_a_host_tensor_is_noticed(shape, value):
    table, tensor = Fingerprints(), random(0, *shape)
    index = table.add(tensor)
    assert table.is_unchanged(index, tensor)
    tensor.view(-1)[12_345] = -tensor.view(-1)[12_345] if value is None else value
    assert not table.is_unchanged(index, tensor)


@given(tensors([(3, 70, 300), (40_000,), (5, 9)], DTYPES[:3]), budgets)
def test_the_digest_of_signs(tensor, budget):
    table = Fingerprints()
    with mock.patch.object(tiles, "BUDGET", budget):
        index = table.add(tensor)
        for _ in range(2):  # as for a view of it
            table.add_signs(index, tensor)
    assert table.collect([index]).digests[0] == fingerprint.digest_of_signs(tensor.float().numpy())


def test_a_tensor_is_read_as_it_was_when_it_was_added():
    tensor, table = random(0, 20, 20), Fingerprints()
    largest = tensor.abs().max().item()
    on_host, on_device = table.add(tensor), table.new()
    table.stream_of(tensor).add(on_device, tensor, np.inf)
    tensor.zero_()
    assert table.largest(on_host) == table.largest(on_device) == largest


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=3).filter(lambda shape: np.prod(shape) < 1e9), st.booleans())
def test_tiles_cover_a_tensor_once_and_stay_within_the_budget(shape, is_transposed):
    tensor, cost, size = torch.empty(shape, device="meta"), tiles.Cost(9), 0
    tensor = tensor.transpose(0, -1) if is_transposed else tensor
    if tensor.numel() > 3e7:
        tensor = tensor[: 1 + int(3e7) * len(tensor) // tensor.numel()]
    for _, width, own in tiles.stripes(tensor, cost):
        next_row = 0
        for row, tile in own:
            assert (row, tile.shape[1]) == (next_row, width) and cost.of(*tile.shape) <= tiles.BUDGET
            next_row, size = row + len(tile), size + tile.numel()
    assert size == tensor.numel()
