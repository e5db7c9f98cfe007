"""A training that is told to stop saves first, and goes on as if it had not been."""

import os
import re
import signal
import time

import psutil
import pytest
import yaml

from tests.launch.jobs import alive, eventually
from tests.train.ranks import figures, on_ranks, train
from tests.train.test_checkpoints import checksums
from tests.train.test_resuming import saved_steps
from trainprobe import Trainer
from trainprobe.train.progress import Progress
from trainprobe.train.pytorch.loop import _Learner


def _signalled(config, overrides, rank, number, presses=1):
    """The signal comes in the middle of step 3, to that rank and to its data workers."""
    real, calls = _Learner.step, []

    def step(*arguments):
        calls.append(None)
        for _ in range(presses if len(calls) == 3 and os.environ["RANK"] == str(rank) else 0):
            for process in (*psutil.Process().children(), psutil.Process()):
                process.send_signal(number)
            time.sleep(0.1)
        return real(*arguments)

    _Learner.step = step
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        Trainer(config, overrides=overrides).train()
    except (SystemExit, KeyboardInterrupt) as end:
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not psutil.Process().children()
        return getattr(end, "code", "interrupt")


@pytest.mark.parametrize(
    ("world", "rank", "number", "end"),
    [
        (2, 1, signal.SIGTERM, 143),
        (1, 0, signal.SIGINT, "interrupt"),
        pytest.param(4, 2, signal.SIGUSR1, 138, marks=pytest.mark.acceptance),
    ],
)
def test_one_ranks_signal_saves_on_all_and_resumes_exactly(config, tmp_path, world, rank, number, end):
    overrides = {"checkpoint": {"save_interleaved_steps": 2, "save_max": 1}, "train_dataset.num_parallel_workers": 1}
    overrides |= {"training.steps": 5, "parallelism.pipeline_parallel": 2 if world == 4 else 1}
    assert on_ranks(world, _signalled, config, overrides, rank, number) == [end] * world
    assert saved_steps(config) == [2, 3]
    unbroken = train(config | {"output_dir": str(tmp_path / "unbroken")}, world, overrides)
    assert figures(train(config, world, overrides)) == figures(unbroken[3:])
    assert checksums(tmp_path / "out") == checksums(tmp_path / "unbroken") and saved_steps(config) == [5]


def test_a_second_ctrl_c_quits_without_saving(config):
    assert on_ranks(1, _signalled, config, {}, 0, signal.SIGINT, 2) == ["interrupt"]
    assert saved_steps(config) == []


def test_it_saves_though_its_output_has_gone_and_then_calls_the_programs_handler(config, monkeypatch):
    def broken(*_):
        signal.raise_signal(signal.SIGTERM)
        raise BrokenPipeError

    monkeypatch.setattr(Progress, "step", broken)
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(saved_steps(config)))
    try:
        assert [step.step for step in Trainer(config).train()] == [1] and heard == [[1]]
    finally:
        signal.signal(signal.SIGTERM, before)


def logged(text):
    return re.findall(r"step +(\d+)/\d+  loss (\S+)  grad_norm (\S+)", text)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("starter", "framework", "number", "to_one_rank"),
    [
        ("alone", "mindspore", signal.SIGINT, False),
        ("alone", "mindspore", signal.SIGTERM, False),
        ("launch", "pytorch", signal.SIGINT, False),
        ("launch", "mindspore", signal.SIGTERM, False),
        ("launch", "mindspore", signal.SIGTERM, True),
        ("torchrun", "pytorch", signal.SIGTERM, False),
    ],
)
def test_under_each_launcher(cluster, config, starter, framework, number, to_one_rank):
    config["model"]["num_hidden_layers"] = 1
    job = [
        "trainprobe",
        "train",
        "--config",
        cluster.script(yaml.safe_dump(config | {"framework": framework}), "t.yaml"),
    ]

    def start(*words):
        if starter == "launch":
            return cluster.launch("--worker-num", 2, *job, *words)
        torchrun = ["torchrun", "--nproc-per-node", 2, "--master-port", cluster.port, "--no-python"]
        return cluster.run(*(torchrun if starter == "torchrun" else []), *job, *words)

    running = start("--training.steps", 100_000)
    eventually(lambda: len(logged(running.out)) > 2)
    processes = cluster.processes()
    ranks = [p for p in processes if os.readlink(f"/proc/{p.pid}/fd/1") == str(cluster.logs / "worker_1.log")]
    (ranks[0] if to_one_rank else running.process).send_signal(number)
    assert running.process.wait(25) != 0
    eventually(lambda: not alive(processes), 10)
    [saved] = saved_steps(config)
    assert saved == len(logged(running.out)) and f"stopped after step {saved}" in running.out + running.err
    resumed = start("--training.steps", saved + 3).finish(0)
    unbroken = start("--training.steps", saved + 3, "--output_dir", "unbroken").finish(0)
    assert logged(running.out + resumed.out) == logged(unbroken.out)


@pytest.mark.acceptance
def test_a_second_ctrl_c_quits_while_a_rank_waits_for_another(cluster, config):
    job = ["trainprobe", "train", "--config", cluster.script(yaml.safe_dump(config), "t.yaml"), "training.steps=9999"]
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": cluster.port}
    first, second = (cluster.run(*job, RANK=rank, **place) for rank in range(2))
    eventually(lambda: logged(first.out))
    second.process.send_signal(signal.SIGSTOP)
    for _ in range(2):
        time.sleep(0.5)
        first.process.send_signal(signal.SIGINT)
    assert first.process.wait(5) == 130
