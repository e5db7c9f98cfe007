"""Saving, resuming, and being killed."""

import json
import os
import re
import shutil

import psutil
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.launch.jobs import alive, eventually
from tests.runs import ROOT, cli
from tests.train.configs import parallel, tiny
from tests.train.ranks import figures, on_ranks, train
from trainprobe import Trainer, TrainprobeError
from trainprobe.store import checkpoint as stored
from trainprobe.store.checksums import check_json, sealed_json
from trainprobe.train.checkpoints import saving

# An epoch ends inside the run, with a remainder.
SHUFFLED = {"train_dataset.dataloader": {"sizes": [29], "shuffle": True}, "train_dataset.num_parallel_workers": 2}

KILLED_WHILE_SAVING = """
import os, runpy, signal, sys
from trainprobe.store import checkpoint

def die_at(name, module, place):
    real = getattr(module, name)
    def work(*arguments):
        if "checkpoint-00000006" in str(arguments[place]) and os.environ["TRAINPROBE_RESTART_COUNT"] == "0":
            if name == "save_file":
                real(*arguments)
                os.truncate(arguments[place], 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)
    setattr(module, name, work)

moment = sys.argv.pop(1)
if moment == "writing" and os.environ["RANK"] == "1":
    die_at("save_file", checkpoint, 1)
elif moment == "publishing":
    die_at("rename", os, 1)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def names_in(folder):
    return sorted(os.listdir(folder))


def checksums(folder):
    tensors = stored.Checkpoint(stored.newest_checkpoint(str(folder))).index.tensors
    return {name: [piece.crc32 for piece in pieces] for name, pieces in tensors.items()}


@pytest.mark.parametrize(
    ("world", "model", "layout"),
    [
        (1, "llama", "train_dataset.drop_remainder=false"),
        (2, "moe", "ep=2 model.compute_dtype=bfloat16 training.deterministic=true"),
        pytest.param(8, "tied", "tp=2 pp=2", marks=pytest.mark.acceptance),
    ],
)
@pytest.mark.sampled(2)
def test_resuming_is_exact(corpus, tmp_path, world, model, layout):
    overrides = SHUFFLED | parallel(layout)
    unbroken = train(tiny(corpus, tmp_path / "unbroken", model), world, overrides)
    config = tiny(corpus, tmp_path / "resumed", model)
    parts = [train(config, world, overrides | {"training.steps": steps}) for steps in (5, 10, 10)]
    assert figures(parts[0] + parts[1]) == figures(unbroken) and parts[2] == []
    assert checksums(tmp_path / "resumed") == checksums(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("tied", [(4, "tp=2"), (2, "pp=2"), (1, "")]),
        pytest.param("moe", [(1, ""), (8, "cp=2 pp=2 ep=2"), (4, "tp=2 ep=4")], marks=pytest.mark.acceptance),
    ],
)
def test_resuming_under_other_layouts(corpus, tmp_path, model, layouts):
    unbroken, config = (
        train(tiny(corpus, tmp_path / "unbroken", model), 1, SHUFFLED),
        tiny(corpus, tmp_path / "out", model),
    )
    history = []
    for steps, (world, layout) in zip((4, 7, 10), layouts, strict=True):
        history += train(config, world, SHUFFLED | parallel(f"{layout} training.steps={steps}"))
    assert figures(history) == [pytest.approx(step, rel=1e-5) for step in figures(unbroken)]


@pytest.mark.acceptance
@pytest.mark.parametrize("moment", ["writing", "publishing"])
def test_a_job_killed_in_a_checkpoint_restarts_and_ends_the_same(cluster, corpus, tmp_path, moment):
    config = tiny(corpus, "out") | {"checkpoint": {"save_interleaved_steps": 3}}
    config["train_dataset"]["num_parallel_workers"] = 2
    unbroken = train(config | {"output_dir": str(tmp_path / "unbroken")}, 2)
    job = [cluster.script(KILLED_WHILE_SAVING), moment, ROOT / "run_mindformer.py"]
    settings = cluster.script(yaml.safe_dump(config), "train.yaml")
    running = cluster.launch("--worker-num", 2, "--max-restarts", 1, *job, "--config", settings)
    eventually(lambda: "step  1/10" in running.out)
    processes = psutil.Process(running.process.pid).children(recursive=True)
    out = running.finish(0).out
    logged = re.findall(r"step +(\d+)/10  loss (\S+)  grad_norm (\S+)", out)
    expected = [(str(step.step), f"{step.loss:#.9g}", f"{step.grad_norm:#.9g}") for step in unbroken]
    assert logged == expected[:6] + expected[3:]
    assert checksums(tmp_path / "out") == checksums(tmp_path / "unbroken")
    assert names_in(tmp_path / "out/checkpoints") == [f"checkpoint-{step:08}" for step in (3, 6, 9, 10)]
    board = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in board] == [(step.step, step.loss) for step in unbroken]
    eventually(lambda: not alive(processes), 10)


def test_the_order_of_data_stays_when_the_default_size_would_change(config, tmp_path):
    del config["train_dataset"]["dataloader"]["sizes"]
    unbroken = Trainer(config, overrides={"checkpoint.save_interleaved_steps": 6}).train()
    shutil.rmtree(tmp_path / "out/checkpoints/checkpoint-00000010")
    halved = {"training": {"global_batch_size": 4, "steps": 8}, "lr_scheduler.learning_rate": 0}
    branch = {"checkpoint.load_path": tmp_path / "out", "output_dir": tmp_path / "halved"}
    first, second = Trainer(config, overrides=halved | branch).train()
    assert (first.loss + second.loss) / 2 == pytest.approx(unbroken[6].loss, rel=2e-3)
    index = stored.Checkpoint(stored.newest_checkpoint(str(tmp_path / "halved"))).index
    assert (index.epoch, index.sample, index.data["sizes"]) == (0, 56, 80)


def test_a_resumed_model_does_not_fall_back_to_defaults(config):
    Trainer(config, overrides={"training.steps": 1, "model.rope_theta": 50}).train()
    with pytest.raises(TrainprobeError, match="rope_theta` is not set, and is 50"):
        Trainer(config).train()


def test_only_a_jobs_own_unfinished_checkpoints_are_cleared(config, tmp_path):
    for name in (".checkpoint-00000007.partial", ".checkpoint-b-00000007.partial"):
        (tmp_path / "out/checkpoints" / name).mkdir(parents=True)
    Trainer(config, overrides={"training.steps": 1}).train()
    assert names_in(tmp_path / "out/checkpoints") == [".checkpoint-b-00000007.partial", "checkpoint-00000001"]


def test_old_checkpoints_go_but_never_the_one_that_was_loaded(config, tmp_path):
    overrides = {"checkpoint": {"save_interleaved_steps": 2, "save_max": 2, "prefix": "run"}}
    Trainer(config, overrides=overrides | {"training.steps": 5}).train()
    assert names_in(tmp_path / "out/checkpoints") == ["run-00000004", "run-00000005"]
    Trainer(config, overrides=overrides | {"checkpoint.load_path": tmp_path / "out/checkpoints/run-00000005"}).train()
    assert names_in(tmp_path / "out/checkpoints") == ["run-00000005", "run-00000008", "run-00000010"]


def test_load_path_resumes_or_gives_only_weights(config, tmp_path):
    unbroken = Trainer(config, overrides={"checkpoint.save_interleaved_steps": 4}).train()
    loaded = {"checkpoint.load_path": tmp_path / "out/checkpoints/checkpoint-00000004"}
    assert figures(Trainer(config, overrides=loaded | {"output_dir": tmp_path / "a"}).train()) == figures(unbroken[4:])
    anew = loaded | {"output_dir": tmp_path / "b", "checkpoint.no_load_optim": True}
    first = Trainer(config, overrides=anew | {"training.steps": 2}).train()
    assert first[0].step == 1 and first[0].loss < unbroken[0].loss
    assert Trainer(config, overrides=anew).train()[0].step == 3  # a restart does not load the weights again
    with pytest.raises(TrainprobeError, match=r"finished 4 steps already; .*no_load_optim"):
        Trainer(config, overrides=loaded | {"output_dir": tmp_path / "c", "training.steps": 3}).train()
    with pytest.raises(TrainprobeError, match="another `load_path`"):
        Trainer(config, overrides=loaded).train()


def test_what_cannot_be_resumed_is_refused_and_kept(config, tmp_path):
    Trainer(config, overrides={"training.steps": 2}).train()
    with pytest.raises(TrainprobeError, match=r"holds another model: .* choose another `output_dir`"):
        Trainer(config, overrides={"model.num_hidden_layers": 3}).train()
    Trainer(config, overrides={"training.steps": 3, "checkpoint.no_save_optim": True}).train()
    with pytest.raises(TrainprobeError, match="no optimizer state"):
        Trainer(config).train()
    assert names_in(tmp_path / "out/checkpoints/checkpoint-00000003") == [
        "checkpoint.json",
        "weights-00000.safetensors",
    ]


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def edit_index(change):
    def edit(path):
        content = json.loads(path.read_text())
        check_json(content)
        change(content)
        path.write_bytes(sealed_json(content))

    return edit


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights-00000.safetensors", os.unlink, "is missing"),
        ("optimizer-00000.safetensors", lambda path: os.truncate(path, 500), "is missing, or has not"),
        ("optimizer-00000.safetensors", flip_last_byte, "has changed since it was written"),
        ("checkpoint.json", lambda path: os.truncate(path, 500), "is damaged"),
        ("checkpoint.json", edit_index(lambda index: index.update(version=3)), "upgrade trainprobe"),
        ("checkpoint.json", edit_index(lambda index: index["tensors"].pop("lm_head.weight:exp_avg")), "do not cover"),
        ("checkpoint.json", edit_index(lambda index: index["files"].update({"../x": 1})), "is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused(config, tmp_path, name, damage, message):
    Trainer(config, overrides={"training.steps": 1}).train()
    damage(tmp_path / "out/checkpoints/checkpoint-00000001" / name)
    with pytest.raises(TrainprobeError, match=message):
        Trainer(config).train()


def _error_of(config, overrides, breaks):
    if os.environ["RANK"] == "1" and breaks == "disk":
        import resource
        import signal

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    if os.environ["RANK"] == "1" and breaks == "sharing":
        overrides, saving._NETWORK_DISK_SECONDS = (
            overrides | {"checkpoint.save_path": config["output_dir"] + "-local"},
            0,
        )
    with pytest.raises(TrainprobeError) as caught:
        Trainer(config, overrides=overrides).train()
    return str(caught.value)


@pytest.mark.acceptance
def test_a_rank_that_cannot_save_stops_all_and_loses_nothing(config, tmp_path):
    assert all(
        "rank 1 cannot save" in error and "does not see" in error
        for error in on_ranks(2, _error_of, config, {}, "sharing")
    )
    train(config, 2, {"training.steps": 2})
    assert all(
        "rank 1 cannot save" in error for error in on_ranks(2, _error_of, config, {"checkpoint.save_max": 1}, "disk")
    )
    assert train(config, 2)[0].step == 3


def test_a_checkpoint_of_format_version_2_resumes_and_exports(corpus, tmp_path):
    shutil.copytree(ROOT / "tests/store/version2/checkpoint-00000002", tmp_path / "out/checkpoints/checkpoint-00000002")
    assert cli("export", tmp_path / "out", "-o", tmp_path / "model")[0] == 0
    config = tiny(corpus, tmp_path / "out", "llama+muon")
    config["model"] |= {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "tie_word_embeddings": True}
    history = Trainer(config, overrides={"training.steps": 4}).train()
    assert [(step.step, step.loss) for step in history] == [(3, pytest.approx(4.700418)), (4, pytest.approx(4.624999))]


def test_a_checkpoint_of_format_version_1_resumes_and_exports(corpus, tmp_path):
    shutil.copytree(ROOT / "tests/store/version1/checkpoint-00000002", tmp_path / "out/checkpoints/checkpoint-00000002")
    assert cli("export", tmp_path / "out", "-o", tmp_path / "model")[0] == 0
    config = tiny(corpus, tmp_path / "out") | {"model": {}, "checkpoint": {"load_path": str(tmp_path / "out")}}
    history = Trainer(config, overrides={"training.steps": 4}).train()
    assert [(step.step, step.loss) for step in history] == [
        (3, pytest.approx(4.7045579)),
        (4, pytest.approx(4.6311550)),
    ]
