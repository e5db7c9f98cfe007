"""The leader's files, the pairing of weights, and the statistics of a follower's own values."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from trainprobe.analysis.compare.checks.calls.own_values import _is_related, _other_distribution
from trainprobe.collect.follow import host_generators, own_values
from trainprobe.collect.follow.pairing import Described, pair_modules, pair_weights
from trainprobe.errors import TrainprobeError
from trainprobe.store.folder import open_folder
from trainprobe.store.steps.lead import Item, Kept, LeadReader, LeadWriter, Own

SHAPES = arrays.array_shapes(min_dims=0, min_side=0)
NO_MARKS = (lambda name: None,) * 2


@given(st.lists(arrays.arrays(st.sampled_from(["bool", "uint8", "int32", "int64", "float16", "float32"]), SHAPES)))
def test_what_a_leader_stores_is_read_back(tmp_path_factory, values):
    step = open_folder(tmp_path_factory.mktemp("step"))
    writer = LeadWriter(lambda: step)
    values = [*values, np.array([np.iinfo(np.int64).min]), np.array([-128, 127]), np.array([128])]
    for each in values:
        writer.add(Item(Kept.BATCH, "", dtype=each.dtype.name), each)
    halves = np.array([1.5, -0.0, np.inf, 2.0**-130], np.float32)
    writer.add(Item(Kept.BATCH, "", dtype="bfloat16"), halves)
    writer.close()
    reader = LeadReader(step)
    for item, each in zip(reader.index.items, [*values, halves], strict=True):
        assert reader.read(item).shape == each.shape and np.array_equal(reader.read(item), each, equal_nan=True)


@given(st.lists(st.lists(st.integers(2, 9), min_size=1, max_size=4), min_size=1, max_size=4), st.booleans())
def test_fused_weights_get_their_parts_end_to_end(layers, leader_fuses):
    split = [
        Described(f"{n}.a.p{i}.weight", (rows, 5), "", True)
        for n, own in enumerate(layers)
        for i, rows in enumerate(own)
    ]
    fused = [Described(f"{n}.a.all.weight", (sum(own), 5), "", True) for n, own in enumerate(layers)]
    leaders, own = (fused, split) if leader_fuses else (split, fused)
    numbers = iter(range(10**6))
    values = {w: np.array([next(numbers) for _ in range(w.size)]).reshape(w.shape) for w in leaders}
    groups = pair_weights(leaders, own, str, NO_MARKS)
    taken = dict(found for group in groups for found in group.convert([values[w] for w in group.leaders]))
    assert np.concatenate([taken[w] for w in own]).reshape(-1).tolist() == list(range(sum(w.size for w in own)))
    blocks = [f"{n}.a" for n in range(len(layers))]
    assert pair_modules(blocks, [path for block in blocks for path in (block[:-2], block)], groups, str) == dict(
        zip(blocks, blocks, strict=True)
    )


def test_a_model_with_more_layers_is_another_model():
    def layers(count):
        return [Described(f"layers.{number}.weight", (4, 4), "Linear", True) for number in range(count)]

    with pytest.raises(TrainprobeError, match=r"only the job has `layers\.2\.weight`"):
        pair_weights(layers(2), layers(3), str, NO_MARKS)


def measured(first, second):
    return own_values.measure(Own(Kept.WEIGHT, "", first.size, ("float32", "float32")), first, second)


@given(st.integers(0, 2**32), st.integers(1, 5000), st.sampled_from(["normal", "uniform", "laplace", "exponential"]))
def test_two_draws_from_one_distribution_are_no_fault(seed, size, law):
    own = measured(*getattr(np.random.default_rng(seed), law)(size=(2, size)))
    assert not _other_distribution(own) and not _is_related(own)


@given(st.integers(0, 2**32), st.sampled_from([(0, 1.2), (0, 0.8), (0.3, 1)]))
def test_another_mean_or_scale_is_one(seed, law):
    generator = np.random.default_rng(seed)
    assert _other_distribution(measured(generator.normal(size=4096), generator.normal(*law, size=4096)))


def test_the_hosts_generators_go_on_from_the_stored_state():
    random.gauss(0, 1), np.random.randn()  # each now holds a spare number
    states = host_generators.read_states()
    first = random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand()
    host_generators.set_states(states)
    assert (random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand()) == first
