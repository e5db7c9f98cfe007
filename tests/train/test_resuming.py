"""A folder belongs to one experiment: what may change when it resumes, and which checkpoints stay."""

import itertools
import os
import random
import re
import shlex
import shutil

import numpy as np
import pytest
import yaml

from tests.runs import ROOT, cli
from tests.train.configs import SOURCE, tiny, write_corpus
from tests.train.ranks import figures, train
from trainprobe import Trainer, TrainprobeError
from trainprobe.store.checkpoint import Checkpoint, checkpoints_in, whole
from trainprobe.train.config.loading import Settings
from trainprobe.train.locks import locked
from trainprobe.train.plan import make_plan, read_config

LOADER = "train_dataset.dataloader"


def plan_of(config, overrides=None, world=1):
    return make_plan(read_config(Settings(config, overrides or {})), "", 0, world)


def saved_steps(config):
    return [int(path[-8:]) for path in checkpoints_in(f"{config['output_dir']}/checkpoints")]


def run(config, steps, **checkpoint):
    config["model"]["num_hidden_layers"] = 1
    Trainer(config, overrides={"training.steps": steps, "checkpoint": checkpoint}).train()
    return saved_steps(config)


@pytest.fixture(scope="module")
def begun(corpus, tmp_path_factory):
    config = tiny(corpus, tmp_path_factory.mktemp("begun"))
    Trainer(config, overrides={"training.steps": 2}).train()
    return config


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("lr_scheduler.learning_rate", 0.1, "lr_scheduler.learning_rate 0.003 -> 0.1"),
        ("lr_scheduler.type", "ConstantWarmUpLR", "lr_scheduler.type"),
        ("lr_scheduler.total_steps", 50, "total_steps 10 -> 50"),
        ("optimizer.betas", [0.8, 0.95], "optimizer.betas"),
        ("optimizer.weight_decay_exclude", ["mlp"], "weight_decay_exclude"),
        ("training.seed", 7, "training.seed 42 -> 7"),
        ("training.max_norm", 0, "max_norm"),
        ("training.global_batch_size", 4, "training.global_batch_size 8 -> 4"),
        ("model.rope_theta", 500, "model.rope_theta"),
        ("model.compute_dtype", "bfloat16", "model.compute_dtype"),
        ("train_dataset.drop_remainder", False, "drop_remainder"),
        (f"{LOADER}.shuffle", True, "shuffle"),
        (f"{LOADER}.sizes", [100], "sizes 200 -> 100"),
        (f"{SOURCE}.seq_length", 8, "seq_length 16 -> 8"),
        (f"{SOURCE}.split", "8,2,0", "split"),
        (f"{SOURCE}.eod_mask_loss", False, "eod_mask_loss"),
        (f"{SOURCE}.create_compressed_eod_mask", True, "attention inside documents"),
    ],
)
@pytest.mark.parametrize("steps", [2, 5])
def test_other_settings_are_refused_by_name(begun, key, value, named, steps):
    with pytest.raises(TrainprobeError, match=f"other settings .*{re.escape(named)}"):
        Trainer(begun, overrides={key: value, "training.steps": steps}).train()
    assert saved_steps(begun) == [2]


@pytest.mark.parametrize(
    "overrides",
    [
        {"training": {"local_batch_size": 4, "deterministic": True, "steps": 50}, "recompute.mode": "full"},
        {"framework": "mindspore", "optimizer.use_fused": False, "model.use_cache": False},
        {f"{SOURCE}.split": "90,10,0", f"{SOURCE}.seed": 42, f"{LOADER}.sizes": [400, 8]},
        {"checkpoint": {"save_max": 1, "save_interleaved_steps": 3}, "train_dataset.num_parallel_workers": 2},
    ],
)
def test_what_leaves_the_training_as_it_is_may_change(begun, overrides):
    plan = plan_of(begun, overrides)
    assert plan.start.step == 2 and not any("settings" in remark for remark in plan.remarks())


def test_a_corpus_is_known_by_its_content_and_not_by_its_place(begun, corpus, tmp_path):
    for end in (".bin", ".idx"):
        shutil.copy(corpus + end, tmp_path / f"moved{end}")
    moved = {f"{SOURCE}.data_path": ["1", str(tmp_path / "moved")]}
    assert plan_of(begun, moved).start.step == 2
    with open(tmp_path / "moved.bin", "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\5\0")
    with pytest.raises(TrainprobeError, match="the content of data_path"):
        plan_of(begun, moved)


@pytest.mark.parametrize("framework", ["pytorch", "mindspore"])
def test_the_refusal_has_exit_code_2_and_its_remedy_works(begun, tmp_path, framework):
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(begun))
    words = ["train", "--config", tmp_path / "train.yaml", "--lr_scheduler.learning_rate", 0.1, "--training.steps", 3]
    code, _, err = cli(*words, "--framework", framework)
    assert code == 2 and len(err.splitlines()) == 1
    remedy = shlex.split(err.split("`")[-2].replace("NEW", str(tmp_path / "new")))
    code, out, _ = cli(*words, *remedy)
    assert code == 0 and "step 3/3" in out and "step 2/3" not in out and "lr 1.000e-01" in out
    assert saved_steps(begun) == [2]


def test_a_default_batch_stays_under_another_layout(config):
    del config["training"]["global_batch_size"]
    run(config, 1)
    layout = plan_of(config, world=2).layout
    assert (layout.global_batch, layout.local_batch) == (2, 1)
    for overrides, world in (({"training.local_batch_size": 4}, 1), ({}, 4)):
        with pytest.raises(TrainprobeError, match="global_batch_size 2 -> "):
            plan_of(config, overrides, world)


def samples_of(plan, position, steps):
    batches = plan.batches["training"]
    places = itertools.islice(batches.positions(position), steps)
    return [tuple(row) for place in places for row in batches.read(place)["input_ids"].tolist()]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("weights", [["3", "1"], []])
@pytest.mark.parametrize("is_set", [False, True])
def test_a_longer_training_neither_repeats_nor_reorders_samples(config, corpus, tmp_path, shuffle, weights, is_set):
    paths = [corpus, write_corpus(tmp_path / "second", seed=1)]
    config["model"]["num_hidden_layers"] = 1
    config["train_dataset"]["dataloader"] |= {"sizes": None, "shuffle": shuffle}
    config["train_dataset"]["dataloader"]["config"] |= {
        "data_path": [*itertools.chain(*zip(weights, paths, strict=True))] if weights else paths,
        "seq_length": 48,  # long enough for every sample to be distinct
    }
    seen, first = [], plan_of(config).start.position
    for steps in (2, 5, 9):
        overrides = {"training.steps": steps, f"{LOADER}.sizes": [8 * steps] if is_set else None}
        plan = plan_of(config, overrides)
        assert samples_of(plan, first, plan.start.step) == seen
        seen += samples_of(plan, plan.start.position, steps - plan.start.step)
        Trainer(config, overrides=overrides).train()
    assert len(set(seen)) == len(seen) == 72
    if not shuffle:
        assert seen == samples_of(plan_of(config, overrides | {"output_dir": tmp_path / "unbroken"}), first, 9)


@pytest.mark.acceptance
def test_an_extended_training_on_more_workers_equals_the_unbroken_one(config, tmp_path):
    del config["train_dataset"]["dataloader"]["sizes"], config["training"]["global_batch_size"]
    parts = train(config, 1, {"training.steps": 4}) + train(config, 2)
    unbroken = train(config | {"output_dir": str(tmp_path / "unbroken")})
    assert figures(parts) == [pytest.approx(step, rel=1e-5) for step in figures(unbroken)]


@pytest.mark.parametrize(
    ("first", "then", "kept"),
    [
        ({"save_interleaved_steps": 1, "save_max": 20}, {"save_interleaved_steps": 1}, [*range(1, 13)]),
        ({"save_interleaved_steps": 1, "save_max": 7}, {"save_interleaved_steps": 1, "save_max": 1}, [6, 7, 8, 12]),
        ({"save_interleaved_steps": 4, "save_max": 2}, {"save_interleaved_steps": 1}, [8, 11, 12]),
        ({"save_interleaved_steps": 4, "save_max": 1}, {"save_interleaved_steps": 2, "save_max": 3}, [8, 10, 12]),
        ({"save_interleaved_steps": 4, "save_max": 1}, {"save_interleaved_steps": 2, "no_save_optim": True}, [8, 12]),
    ],
)
def test_no_checkpoint_goes_that_the_earlier_settings_would_have_kept(config, first, then, kept):
    run(config, 8, **first)
    assert run(config, 12, **then) == kept


def test_checkpoints_of_version_1_and_of_other_experiments_stay(config, corpus, tmp_path):
    folder = tmp_path / "out/checkpoints"
    Trainer(tiny(corpus, tmp_path / "other"), overrides={"training": {"steps": 1, "seed": 1}}).train()
    shutil.copytree(tmp_path / "other/checkpoints", folder)
    shutil.copytree(ROOT / "tests/store/version1/checkpoint-00000002", folder / "checkpoint-00000002")
    config |= {"model": {}, "checkpoint": {"load_path": str(folder), "save_max": 1, "save_interleaved_steps": 1}}
    with pytest.raises(TrainprobeError, match="seed 42 -> 7"):
        Trainer(config, overrides={"training.seed": 7}).train()
    Trainer(config, overrides={"training.steps": 5}).train()
    assert saved_steps(config) == [1, 2, 5]


def test_two_jobs_do_not_train_in_one_folder(config, tmp_path):
    (tmp_path / "out/checkpoints").mkdir(parents=True)
    with (
        locked(str(tmp_path / "out/checkpoints/.checkpoint.lock")),
        pytest.raises(TrainprobeError, match="another job"),
    ):
        run(config, 1)
    assert run(config, 1) == [1]


def damaged_in_turn(paths, count, within=None):
    """Each file has single bits flipped, and is cut short, and is whole again afterwards."""
    chance = random.Random(0)
    for path in paths:
        content = path.read_bytes()
        for place in (chance.randrange(min(len(content), within or len(content))) for _ in range(count)):
            path.write_bytes(
                content[:place] + bytes([content[place] ^ 1 << chance.randrange(8)]) + content[place + 1 :]
            )
            yield
        path.write_bytes(content[: len(content) // 2])
        yield
        path.write_bytes(content)


def test_no_flipped_bit_of_a_checkpoint_is_read(config, tmp_path):
    run(config, 1)
    folder = tmp_path / "out/checkpoints/checkpoint-00000001"

    def content():
        checkpoint = Checkpoint(str(folder))
        tensors = checkpoint.index.tensors
        return checkpoint.index, [checkpoint.read(name, whole(tensors[name][0].stop)).tobytes() for name in tensors]

    expected = content()
    for _ in itertools.chain(*(damaged_in_turn(sorted(folder.iterdir()), 40, within) for within in (1000, None))):
        try:
            assert content() == expected
        except TrainprobeError as error:
            assert "damaged" in str(error) or "upgrade" in str(error)


def test_a_damaged_data_cache_is_built_again(config, tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join(map(str, np.arange(300) ** 3)))
    config["model"]["vocab_size"] = 257
    overrides = {SOURCE: {"data_path": ["1", str(tmp_path / "text.txt")], "tokenizer": "bytes"}}

    def content():
        plan = plan_of(config, overrides)
        return plan.experiment, samples_of(plan, plan.start.position, 25)

    expected = content()
    files = sorted((tmp_path / "out/data_cache").glob("*/*"), key=lambda path: path.parent.name.startswith("tokens"))
    assert {path.parent.name.partition("-")[0] for path in files} == {"tokens", "checked", "samples", "blend"}
    for _ in damaged_in_turn(files, 1):
        assert content() == expected
