"""Shards' sketches add up to the whole's, and their marginals are found in the whole's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainprobe import TrainprobeError
from trainprobe.analysis.compare.checks.sharded.readings import Way, fused_windows, in_window, segment_windows, windows
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints
from trainprobe.collect.backends.pytorch.record.samples import Samples
from trainprobe.numerics import fingerprint, marginals
from trainprobe.numerics.placement import Placement
from trainprobe.numerics.shard_hints import parse_hint

shapes = st.lists(st.integers(1, 30), min_size=1, max_size=3).map(tuple)


def drawn(shape):
    return np.random.default_rng(list(shape)).standard_normal(shape, np.float32)


@given(shapes, st.data())
def test_the_sketches_and_samples_of_any_shards_add_up(shape, data):
    whole, row = drawn(shape), np.zeros(fingerprint.ROW, np.float32)
    fingerprint.fingerprint_into(whole, np.inf, row)
    edges = [sorted({0, length, *data.draw(st.lists(st.integers(0, length), max_size=2))}) for length in shape]
    sketch, samples, taker = 0, 0, Samples(Fingerprints())
    for corner in np.ndindex(*(len(axis) - 1 for axis in edges)):
        start = tuple(axis[n] for axis, n in zip(edges, corner, strict=True))
        shard = torch.from_numpy(whole[tuple(slice(*axis[n : n + 2]) for axis, n in zip(edges, corner, strict=True))])
        placement = Placement(shape, start, tuple(shard.shape))
        sketch, samples = sketch + taker.placed_sketch(shard, placement), samples + taker.placed(shard, placement)
    np.testing.assert_allclose(sketch, row[: len(sketch)], atol=1e-5 * np.linalg.norm(whole))
    assert samples.tolist() == whole.reshape(-1)[fingerprint.sample_indices(whole.size)].tolist()


def rows_of(values, by):
    found = marginals.marginals_of(values).rows.astype(np.float64)
    return marginals.added_up(found, by // marginals.stretch(values.size // values.shape[-1]))


def located(found, shard, whole):
    return in_window(Way.ROWS, found, rows_of(shard, found.by), rows_of(whole, found.by), {}, is_gradient=False)


CUTS = {
    "batch": lambda x, n, k: np.split(x, n)[k],
    "strided": lambda x, n, k: x[k::n],
    "sequence": lambda x, n, k: np.split(x, n, 1)[k],
    "both": lambda x, n, k: np.split(np.split(x, 2)[1], n, 1)[k],
    "zigzag": lambda x, n, k: np.concatenate([np.split(x, 2 * n, 1)[part] for part in (k, 2 * n - 1 - k)], 1),
    "flattened": lambda x, n, k: np.split(x, n, 1)[k].reshape(-1, x.shape[-1]),
}


@given(st.sampled_from(sorted(CUTS)), st.sampled_from([2, 4]), st.sampled_from([8, 24, 1024]), st.data())
def test_a_shard_is_found_where_it_was_cut(cut, count, length, data):
    whole = drawn((8, length, 6))
    shard = CUTS[cut](whole, count, data.draw(st.integers(0, count - 1)))
    reading = located(windows(whole.shape[:-1], shard.shape[:-1]), shard, whole)
    assert (
        reading.is_sure and reading.relative < 1e-5 and len(reading.covers) * whole.size == reading.cells * shard.size
    )


def test_uneven_shards_are_found_unless_they_split_a_cell():
    whole = drawn((101, 6))
    assert all(located(windows((101,), (len(s),)), s, whole).relative < 1e-5 for s in np.array_split(whole, 3))
    assert windows((50257,), (25129,)) is None


@given(st.sampled_from([1, 2, 4]), st.sampled_from([8, 128]), st.data())
def test_megatron_s_grouped_qkv_pairs_with_three_matrices(count, size, data):
    groups, rank = 4, data.draw(st.integers(0, count - 1))
    parts = [drawn((groups * heads * size, 5)) + n for n, heads in enumerate((3, 1, 1))]
    fused = np.concatenate([part.reshape(groups, -1, 5) for part in parts], 1).reshape(-1, 5)
    shard = np.split(fused, count)[rank]
    assert located(fused_windows(tuple(map(len, parts)), len(shard)), shard, np.concatenate(parts)).relative < 1e-5
    own = [np.split(part, count)[rank] for part in parts]
    for which, shard in enumerate(own):
        assert located(segment_windows(tuple(map(len, own)), which, len(fused)), shard, fused).relative < 1e-5


@given(st.text(alphabet="*.ab=/-012 ", max_size=10))
def test_a_hint_is_read_or_refused_in_one_line(text):
    try:
        hint = parse_hint(text)
    except TrainprobeError as error:
        assert "GLOB=AXIS" in str(error) and "\n" not in str(error)
    else:
        assert text.strip().startswith(hint.glob) and hint.stride > 0


def test_a_hint_counts_ranks_by_its_stride():
    assert [parse_hint("*.fc=1/2/2").cut(2, rank, 8)[1] for rank in range(8)] == [0, 0, 1, 1, 0, 0, 1, 1]
    assert parse_hint("fc=0").cut(2, 3, 4) == (0, 3, 4)
    assert parse_hint("fc=1").cut(1, 0, 2) is None
    with pytest.raises(TrainprobeError):
        parse_hint("fc=0/0")
