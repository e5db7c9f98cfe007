"""Token files, samples and batches, against megatron-core itself."""

import itertools
import multiprocessing
import pathlib
import tracemalloc
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.train.configs import EOD, SOURCE, parallel, sparse_corpus, write_corpus
from trainprobe import TrainprobeError
from trainprobe.train.config.dataset import Source
from trainprobe.train.config.loading import Settings
from trainprobe.train.data import datasets
from trainprobe.train.data.batches import Position, columns, permuted, prefetched
from trainprobe.train.data.cache import Cache
from trainprobe.train.data.indexed import TokenFile, write_token_file
from trainprobe.train.plan import make_plan, read_config
from trainprobe.train.pytorch.attention import visible

PAD = 7


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.datasets import (
            blended_megatron_dataset_builder,
            gpt_dataset,
            helpers,
            indexed_dataset,
            utils,
        )
    modules = (helpers, utils, indexed_dataset, gpt_dataset, blended_megatron_dataset_builder)
    return types.SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def random_documents(seed, count):
    random = np.random.default_rng(seed)
    return [
        np.append(random.integers(2, 100, n), EOD) if n else np.array([], int) for n in random.integers(0, 50, count)
    ]


def written_by(megatron, prefix, documents, dtype=np.uint16):
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


@pytest.fixture(scope="module")
def prefixes(megatron, tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("megatron"), [(200, np.uint16), (57, np.int32), (90, np.int64)]
    return [
        written_by(megatron, folder / f"set{n}", random_documents(n, count), dtype)
        for n, (count, dtype) in enumerate(kinds)
    ]


@pytest.mark.parametrize(("vocabulary", "dtype"), [(65499, np.uint16), (65500, np.int32)])
def test_our_files_are_megatrons_byte_for_byte(megatron, tmp_path, vocabulary, dtype):
    documents = random_documents(0, 30)
    theirs = written_by(megatron, tmp_path / "theirs", documents, dtype)
    write_token_file(str(tmp_path / "ours"), documents, vocabulary)
    for end in (".bin", ".idx"):
        assert (tmp_path / f"ours{end}").read_bytes() == pathlib.Path(theirs + end).read_bytes()
    assert [TokenFile(theirs).document(n).tolist() for n in range(30)] == [document.tolist() for document in documents]


@pytest.mark.parametrize(
    ("weights", "count", "sizes", "split", "seed", "options"),
    [
        (None, 1, [100, 5, 5], "8,1,1", 1234, ""),
        (None, 1, [700, 0, 0], "1,0,0", 0, "eod_mask_loss"),  # the last epoch is shuffled apart
        (None, 1, [900, 0, 0], "1,0,0", 1, "reset_position_ids"),  # and here it is not
        (["1"], 1, [1000, 0, 0], "1, 0, 0", 42, "reset_attention_mask"),
        (["0.3", "0.7"], 2, [500, 40, 0], "0.9,0.1", 7, "eod_mask_loss reset_position_ids reset_attention_mask"),
        (["5", "1", "2.5"], 3, [1203, 30, 20], "969,200,100", 2**32 - 1, "reset_attention_mask"),
        (["1", "1", "1"], 3, [300, 0, 0], "100", 3, ""),
        (None, 3, [400, 9, 0], "9,1,0", 5, ""),
    ],
)
def test_samples_and_blend_order_are_megatrons(
    megatron, prefixes, tmp_path, weights, count, sizes, split, seed, options
):
    paths = [word for pair in zip(weights, prefixes, strict=False) for word in pair] if weights else prefixes[:count]
    switches = {name: name in options for name in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")}
    tokenizer = types.SimpleNamespace(eod=EOD, pad=PAD, vocab_size=100, unique_identifiers={})
    their_config = megatron.GPTDatasetConfig(
        seed,
        16,
        megatron.get_blend_from_list(paths),
        split=split,
        tokenizer=tokenizer,
        **switches,
    )
    their_parts = megatron.BlendedMegatronDatasetBuilder(megatron.GPTDataset, sizes, lambda: True, their_config).build()
    source, cache = (
        Source(data_path=paths, seq_length=16, split=split, eod=EOD, pad=PAD, **switches),
        Cache(str(tmp_path)),
    )
    files = datasets.open_files(source, "", 100, cache, 0)
    for part, size in enumerate(sizes):
        if not size:
            continue
        ours, theirs = datasets.build_dataset(files, source, part, size, seed, cache), their_parts[part]
        assert len(ours) == len(theirs)
        for one in getattr(theirs, "datasets", [theirs]):  # its cache would mask the first sample's pads in all
            one.masks_and_position_ids_are_cacheable = False
        batch = columns(np.stack([ours[index] for index in range(len(ours))]), source)
        expected = torch.utils.data.default_collate([theirs[index] for index in range(len(theirs))])
        for name in ("input_ids", "labels", "loss_mask", "position_ids"):
            np.testing.assert_array_equal(batch[name], expected[name.replace("input_ids", "tokens")], name)
        documents = torch.from_numpy(batch.get("documents", np.zeros((len(ours), 16))))
        assert torch.equal(~visible(range(16), documents, documents.device), expected["attention_mask"])


@given(
    st.lists(st.sampled_from([1, 1, 2, 0.001]) | st.floats(0.01, 100), min_size=1, max_size=9),
    st.integers(1, 3000),
    st.integers(2, 40),
)
def test_stretches_side_by_side_give_the_serial_blend(megatron, weights, size, lane):
    shares = datasets.normalized(weights)
    ours, theirs = [(np.zeros(size, np.int16), np.zeros(size, np.int64)) for _ in range(2)]
    datasets.fill_turns(shares, *ours, lane=lane)
    megatron.build_blending_indices(*theirs, shares, len(shares), size, False)
    np.testing.assert_array_equal(ours, theirs)


@given(st.integers(1, 3000), st.text(max_size=4))
def test_the_shuffle_is_a_permutation(size, key):
    shuffled = permuted(np.arange(size), size, key)
    assert sorted(shuffled) == list(range(size))
    assert size < 500 or abs(np.corrcoef(shuffled, np.arange(size))[0, 1]) < 0.2


def test_the_compressed_mask_separates_documents_as_the_full_one_does():
    samples = np.array([[5, EOD, 6, 7, EOD, 8, 9]])
    masks = [{"create_compressed_eod_mask": True, "create_attention_mask": False}, {"reset_attention_mask": True}, {}]
    compressed, full, plain = (columns(samples, Source(data_path="x", seq_length=6, eod=EOD, **mask)) for mask in masks)
    assert compressed["documents"].tolist() == full["documents"].tolist() == [[0, 0, 1, 1, 1, 2]]
    assert list(plain) == ["input_ids", "labels", "loss_mask", "position_ids"]


def batches_of(config, overrides=None, rank=0, world=1):
    return make_plan(read_config(Settings(config, overrides or {})), "", rank, world).batches["training"]


def steps(batches, count):
    return [batches.read(position) for position in itertools.islice(batches.positions(Position()), count)]


def rows(batches):
    return sorted(tuple(row) for batch in batches for row in batch["input_ids"][batch["loss_mask"].any(1)])


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_has_each_sample_once(config, shuffle):
    overrides = {"train_dataset.dataloader": {"sizes": [20], "shuffle": shuffle}}
    kept = batches_of(config, overrides | {"train_dataset.drop_remainder": False})
    everything, read = sorted(tuple(kept.dataset[index][:-1]) for index in range(20)), steps(kept, 6)
    assert rows(read[:3]) == rows(read[3:]) == everything
    assert len(rows(read[2:3])) == 4
    assert (rows(read[:1]) != rows(read[3:4])) == shuffle
    dropped = steps(batches_of(config, overrides), 3)
    assert [rows([batch]) for batch in dropped] == [rows([read[step]]) for step in (0, 1, 3)]


def test_data_parallel_ranks_share_a_step_and_others_repeat_it(config):
    shares = [rows(steps(batches_of(config, parallel("tp=2 pp=2"), rank, 8), 1)) for rank in range(8)]
    assert sorted(shares[0] + shares[2]) == rows(steps(batches_of(config), 1))
    assert shares[0] == shares[1] == shares[4] == shares[5] != shares[2] == shares[3] == shares[6] == shares[7]


@pytest.mark.parametrize(("workers", "ahead"), [(0, 1), (1, 1), (3, 4)])
def test_workers_give_the_same_batches_and_end(config, workers, ahead):
    batches, before = batches_of(config), set(multiprocessing.active_children())
    with prefetched(batches, Position(0, 16), workers, ahead) as stream:
        got = [next(stream)["labels"] for _ in range(30)]
        assert len(set(multiprocessing.active_children()) - before) == workers
    np.testing.assert_array_equal(got, [batch["labels"] for batch in steps(batches, 32)[2:]])
    assert set(multiprocessing.active_children()) == before


def test_a_dead_worker_is_an_error_and_no_hang(config):
    with prefetched(batches_of(config), Position(), 2, 1) as stream, pytest.raises(RuntimeError, match="worker died"):
        multiprocessing.active_children()[0].kill()
        list(itertools.islice(stream, 50))


def test_opening_takes_no_memory_in_proportion_to_the_data(config, tmp_path):
    peaks = []
    for documents in (600_000, 3_000_000):
        prefix = sparse_corpus(str(tmp_path / f"zeros{documents}"), documents, 20)
        tracemalloc.start()
        steps(batches_of(config, {f"{SOURCE}.data_path": [prefix], "train_dataset.dataloader.sizes": [documents]}), 3)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0] < 16 << 20


def test_a_changed_file_is_not_read_through_the_old_cache(config, tmp_path):
    overrides = {f"{SOURCE}.data_path": [write_corpus(tmp_path / "data")]}
    before = rows(steps(batches_of(config, overrides), 1))
    write_corpus(tmp_path / "data", seed=1)
    assert rows(steps(batches_of(config, overrides), 1)) != before
    write_corpus(tmp_path / "data", vocabulary=102)
    with pytest.raises(TrainprobeError, match="holds token 101"):
        batches_of(config, overrides)


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_every_rank_finds_a_bad_token_in_any_part(tmp_path, monkeypatch, share):
    monkeypatch.setattr(datasets, "_SCAN_TOKENS", 10)
    write_token_file(
        str(tmp_path / "data"), [np.arange(30), np.array([-1, 3]), np.array([4, 50, 4]), np.arange(40)], 10**5
    )
    source = Source(data_path=str(tmp_path / "data"), seq_length=4)
    with pytest.raises(TrainprobeError, match="token 50 in document 2, outside the vocabulary of 50"):
        datasets.open_files(source, "", 50, Cache(str(tmp_path)), share)
    assert datasets.open_files(source, "", 51, Cache(str(tmp_path)), share)[0].token_count == 75


@given(st.data())
def test_a_damaged_index_is_refused_or_harmless(tmp_path_factory, data):
    prefix = write_corpus(tmp_path_factory.mktemp("damaged") / "data", count=4)
    expected = [TokenFile(prefix).document(number).tolist() for number in range(4)]
    content = bytearray(pathlib.Path(f"{prefix}.idx").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    pathlib.Path(f"{prefix}.idx").write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        file = TokenFile(prefix)
        file.check_index()
    except TrainprobeError as error:
        assert prefix in str(error)
    else:
        assert [file.document(number).tolist() for number in range(4)] == expected
