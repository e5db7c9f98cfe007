"""`record --lead` and `record --follow` around real jobs, and leaders that do not fit."""

import json
import os
import pathlib
import shlex
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import trainprobe
from tests.following import jobs
from tests.following.jobs import train
from tests.launch.jobs import free_port
from tests.runs import cli, edit_json, run_command, steps

JOB = pathlib.Path(__file__).with_name("job.py")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ranks(count):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", count]
    return ["--", *launcher, "--master-addr", "127.0.0.1", "--master-port", free_port()]


def test_a_follower_ends_after_the_steps_and_saves_nothing():
    led = run_command("record", "-o", "bench", "--lead", JOB, 1)
    assert led.returncode == 0 and os.path.exists("checkpoint1") and "step 5" in led.stdout
    assert "will write" in led.stderr and "--follow bench" in led.stderr
    assert os.stat("bench").st_mode & 0o077 == 0
    done = run_command("record", "-o", "target", "--follow", "bench", JOB, 2)
    assert (done.returncode, done.stdout.split()) == (0, ["step", "0", "step", "1"]), done.stderr
    assert "no valid training" in done.stderr and "Traceback" not in done.stderr
    assert steps("target") == [0, 1, 2] and not os.path.exists("checkpoint2")
    assert cli("compare", "bench", "target")[0] == 0

    other = run_command("record", "-o", "other", "--follow", "bench", JOB, 3, "wide")
    assert (other.returncode, other.stdout) == (2, "") and not os.path.exists("checkpoint3")
    assert "the leader trained another model" in other.stderr and "Traceback" not in other.stderr


@pytest.mark.acceptance
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_several_ranks_of_one_layout(layout):
    assert run_command("record", "-o", "bench", "--lead", *ranks(2), JOB, 1, layout).returncode == 0
    for name in ("right", "wrong"):
        done = run_command("record", "-o", name, "--follow", "bench", *ranks(2), JOB, 2, layout, name)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert (right := trainprobe.compare("bench", "right")).verdict == "match", right.findings[:2]
    errors = [f for f in trainprobe.compare("bench", "wrong").findings if f.severity == "error"]
    assert [(f.rank, f.module) for f in errors] == [(1, "2.2")]
    alone = run_command("record", "-o", "alone", "--follow", "bench", JOB, 2)
    assert alone.returncode == 2 and "had 2 ranks, and this job has 1" in alone.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--follow", "nowhere"], "does not exist"),
        (["--follow", "plain"], "record it again with --lead"),
        (["--follow", "bench", "--steps", "0-5"], "has led step 0-2"),
        (["--follow", "bench", "--steps", "1-2"], "has led step 0-2"),
        (["--follow", "bench", "--steps", "7-"], "has led step 0-2"),
        (["--follow", "bench", "--lead"], "both lead and follow"),
        (["--follow", "bench", "--level", "module"], "every call of every rank"),
        (["--follow", "bench", "-o", "bench/", "--overwrite"], "is the leader"),
        (["--lead", "--ranks", "0"], "every call of every rank"),
        (["--modules", "*"], "add --lead"),
        (["--mapping", "names.yaml"], "add --follow"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(words, said, leader):
    shutil.copytree(leader, ".", dirs_exist_ok=True)
    code, _, screen = cli("record", "-o", "target", *words, "touch", "started")
    assert code == 2 and said in screen and len(screen.splitlines()) == 1
    assert not os.path.exists("started") and steps("bench") == [0, 1, 2]


@pytest.fixture(scope="module")
def leader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leader")
    small = {"job": jobs.diffusion, "count": 3}
    train(folder / "bench", 1, recording={"lead": True}, **small)
    train(folder / "plain", 1, recording={}, **small)
    return folder


@pytest.mark.parametrize("name", ["whole0.safetensors", "index.json"])
@pytest.mark.parametrize("damage", ["changed", "cut", "gone"])
def test_a_damaged_last_step_is_found_before_any_training(name, damage, leader):
    shutil.copytree(leader, ".", dirs_exist_ok=True)
    file = pathlib.Path("bench/rank0/step2/lead", name)
    data = file.read_bytes()
    file.write_bytes(data[:-40] + (bytes(byte ^ 1 for byte in data[-40:]) if damage == "changed" else b""))
    if damage == "gone":
        file.unlink()
    updates = []
    with pytest.raises(trainprobe.TrainprobeError, match="is damaged"):
        train("target", 2, jobs.diffusion, recording={"follow": "bench"}, each_step=updates.append)
    assert not updates


def test_a_follower_is_compared_only_with_its_leader(leader):
    train("target", 2, jobs.diffusion, recording={"follow": leader / "bench"}, count=3)
    train("other", 3, jobs.diffusion, recording={"lead": True}, count=3)
    assert "has followed another run" in cli("compare", "other", "target")[2]
    assert "name its leader first" in cli("compare", "target", leader / "bench")[2]
    edit_json("target/rank0/step0/followed.json", replaced=[{"tensor": 10**6, "taken": 0, "leaders": 0, "position": 0}])
    code, _, screen = cli("compare", leader / "bench", "target")
    assert code == 2 and "is damaged" in screen


def test_a_follower_saves_no_weights_between_its_steps():
    def save(model):
        torch.save({"step": 1, "model": model.state_dict()}, f"{role}.pt")
        safetensors.torch.save_file(model.state_dict(), f"{role}.safetensors")
        torch.save({"loss": torch.ones(1)}, f"{role}.log")

    for role, recording in (("bench", {"lead": True}), ("target", {"follow": "bench"})):
        train(role, 1, jobs.diffusion, recording=recording, each_step=save, count=3)
    assert sorted(map(str, pathlib.Path().glob("*.*"))) == ["bench.log", "bench.pt", "bench.safetensors", "target.log"]
    assert trainprobe.compare("bench", "target").verdict == "match"
    save(jobs.Denoiser())
    assert os.path.exists("target.pt")


def test_the_data_sets_memory_is_not_written():
    def job(o):
        images = np.lib.format.open_memmap(f"images{o.lr}.npy", "w+", np.float32, (24, 16))
        images[:] = np.random.randn(24, 16)
        o.change = lambda _: kept.append((images, images.copy()))
        return jobs.Drawing(torch.tanh), lambda model, o: model(torch.from_numpy(images)).square().mean()

    kept = []
    assert jobs.follow(pathlib.Path(), {"job": job}).verdict == "match"
    assert np.array_equal(*kept[1])


def test_a_frozen_weight_is_stored_once_and_modules_narrow_the_rest():
    def stored(run, step, kind):
        index = json.loads(pathlib.Path(f"{run}/rank0/step{step}/lead/index.json").read_text())
        return [item for item in index["items"] if item["kind"] == kind]

    train("bench", 1, recording={"lead": "*.1.mlp"}, change=lambda model: model.words.requires_grad_(False))
    assert ["words.weight" in [item["name"] for item in stored("bench", n, "weight")] for n in (0, 1)] == [True, False]
    assert {item["module"] for item in stored("bench", 0, "input")} == {"layers.1.mlp"}


def test_a_mapping_pairs_weights_that_are_in_another_order():
    def job(o):
        names, model = o.names, torch.nn.Module()
        for name in sorted(names):
            model.add_module(name, torch.nn.Linear(16, 16))
        model.forward = lambda x: model.get_submodule(names[1])(model.get_submodule(names[0])(x).tanh())
        return model, lambda model, o: model(torch.randn(12, 16)).square().mean()

    pathlib.Path("names.yaml").write_text("version: 1\nmodules:\n  y: a\n  x: b\n")
    train("bench", 1, job, recording={"lead": True}, names="ab")
    train("target", 2, job, recording={"follow": "bench", "mapping": "names.yaml"}, names="yx")
    assert trainprobe.compare("bench", "target").verdict == "match"


def test_an_inconclusive_comparison_prints_the_two_commands():
    for name, seed in (("gpu", 1), ("npu", 2)):
        train(
            name,
            1,
            jobs.drawing,
            recording={},
            draw=lambda x, seed=seed: x * torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)),
        )
        edit_json(f"{name}/run.json", command=["python", f"{name}.py"])
    code, screen, _ = cli("compare", "gpu", "npu")
    assert code == 2 and [shlex.split(line) for line in screen.partition("next ")[2].splitlines()] == [
        ["trainprobe", "record", "-o", "gpu-follow", "--lead", "--steps", "0-1", "--", "python", "gpu.py"],
        [
            "trainprobe",
            "record",
            "-o",
            "npu-follow",
            "--follow",
            "gpu-follow",
            "--steps",
            "0-1",
            "--",
            "python",
            "npu.py",
        ],
        ["trainprobe", "compare", "gpu-follow", "npu-follow"],
    ]
