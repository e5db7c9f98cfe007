"""`match` needs jobs that trained, ended well, and stayed together after the recorded steps."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import trainprobe
from tests.runs import ROOT, calls, cli, codes, command, data, edit_json, fit, mlp, place, run_command, steps
from tests.suite.kernels import OtherKernels
from trainprobe.store.folder import Folder
from trainprobe.store.run.losses import read_losses
from trainprobe.store.run.metrics import MetricsReader

JOB = ROOT / "tests/jobs/ending.py"
VERSION_1 = ROOT / "tests/store/version1"


def train(count=30, at=None, change=None, *, rate=0.1, model=None, optimizer=None):
    """`change(optimizer)` is called in step `at`."""
    model = model or mlp()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(count):
        if step == at:
            change(optimizer)
        batch = data(step).to(model[0].weight.dtype)
        (model(batch).float() - data(step)[:, :8].sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def raising(kind):
    def change(optimizer):
        raise kind()

    return change


def stopped(path, kind, at, collector=trainprobe.record):
    with contextlib.suppress(kind), collector(path):
        train(at=at, change=raising(kind))
    return path


def losses(run):
    return read_losses(Folder(f"{run}/rank0")).by_step


@pytest.mark.parametrize("at", [1, 12])
def test_an_exception_forbids_a_match_whenever_it_comes(at, record, tmp_path):
    failed = stopped(tmp_path / "failed", KeyError, at)
    for runs in ((record(train), failed), (failed, failed)):
        comparison = trainprobe.compare(*runs)
        first = comparison.findings[0]
        assert (comparison.verdict, first.code, first.step, first.file) == ("inconclusive", "job-failed", at, __file__)
    assert ("step-missing" in codes(comparison)) == (at == 1)


def test_an_origin_comes_before_the_failure_that_it_led_to(record, tmp_path):
    comparison = trainprobe.compare(record(lambda: train(rate=0.2)), stopped(tmp_path / "failed", KeyError, 12))
    assert (comparison.verdict, codes(comparison)[0]) == ("diverged", "argument-differs")
    assert "job-failed" in codes(comparison)


@pytest.mark.parametrize(("at", "verdict"), [(1, "inconclusive"), (12, "match")])
def test_ctrl_c_is_harmless_after_the_recorded_steps(at, verdict, record, tmp_path):
    comparison = trainprobe.compare(record(train), stopped(tmp_path / "stopped", KeyboardInterrupt, at))
    assert (comparison.verdict, codes(comparison)[-1]) == (verdict, "job-interrupted")


def test_missing_steps_are_no_loss_if_both_jobs_were_that_short(record):
    short = record(train, 2)
    assert trainprobe.compare(short, record(train, 2)).findings == []
    assert trainprobe.compare(record(train, 4, steps="all"), record(train, 4, steps="all")).findings == []
    for runs in ((record(train, 9), short), (record(train, 5, steps="all"), record(train, 4, steps="all"))):
        comparison = trainprobe.compare(*runs)
        assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["step-missing"])
    assert trainprobe.compare(record(train, 9), record(train, 9, steps="0-1")).verdict == "match"


def test_a_job_that_is_still_running_can_match(record, tmp_path):
    bench, found = record(train), []
    with trainprobe.record(tmp_path / "running"):
        train(at=9, change=lambda _: found.append(trainprobe.compare(bench, tmp_path / "running")))
    assert (found[0].verdict, codes(found[0])) == ("match", ["job-running"])


def as_version_1(run):
    edit_json(run / "run.json", version=1)
    for name in ("end.json", "losses.csv"):
        (run / "rank0" / name).unlink(missing_ok=True)
    return run


def test_an_evaluation_that_version_1_took_for_the_steps_is_no_fault(record):
    comparison = trainprobe.compare(as_version_1(record(_evaluate, mlp())), record(train))
    assert (comparison.verdict, codes(comparison)[0], comparison.origin) == ("inconclusive", "nothing-comparable", None)


def test_a_run_of_format_version_1_keeps_its_verdict(record):
    old = as_version_1(record(train, 2))
    assert [trainprobe.compare(old, record(train, count)).verdict for count in (2, 9)] == ["match", "match"]
    assert trainprobe.compare(VERSION_1 / "bench", VERSION_1 / "bench").verdict == "match"


@pytest.mark.parametrize(
    ("how", "shell", "said"),
    [
        ("segfault", "", "was killed by SIGSEGV"),
        ("_exit0", "", None),
        ("segfault", "; true", "ended without a trace"),
        ("_exit3", " | cat", "exited with code 3"),
        ("raise", " | cat", "raised `KeyError` in step 6, at ending.py"),
        ("raise-in-a-child", "", "raised `KeyError` in step 6, at ending.py"),
    ],
)
@pytest.mark.sampled(6)
def test_how_a_process_ended(how, shell, said, tmp_path):
    job = shlex.join([sys.executable, str(JOB), how]) + shell
    recorded, monitored = tmp_path / "recorded", tmp_path / "monitored"
    run_command("monitor", "-o", monitored, "--", *command("record", "-o", recorded, "--", "sh", "-c", job))
    assert list(losses(recorded))[:6] == [0, 1, 2, 3, 4, 5]
    for words, healthy in ((["compare", recorded, recorded], "MATCH"), (["monitor", monitored], "HEALTHY")):
        code, out, _ = cli(*words)
        assert (code == 0, out.startswith(healthy)) == (said is None, said is None)
        assert (said or "") in " ".join(out.split())
    assert trainprobe.compare(monitored, monitored).verdict == ("match" if said is None else "inconclusive")


@pytest.mark.acceptance
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_that_the_user_stops_has_not_failed(number, tmp_path):
    with subprocess.Popen(command("record", "-o", tmp_path, JOB, "wait"), stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(number)
    comparison = trainprobe.compare(tmp_path, tmp_path)
    assert (comparison.verdict, set(codes(comparison))) == ("match", {"job-interrupted"})


@pytest.mark.acceptance
def test_each_node_stores_its_own_exit_code_and_overwriting_forgets_it(tmp_path):
    def node(rank, how, *options):
        run_command("record", "-o", tmp_path, *options, JOB, how, RANK=str(rank), WORLD_SIZE="2")

    node(1, "segfault")
    node(0, "finish")
    for runs in ([tmp_path], [tmp_path, tmp_path]):
        found = next(found for found in trainprobe.compare(*runs).findings if found.code == "job-failed")
        assert found.rank == 1 and "SIGSEGV" in found.message
    node(1, "finish", "--overwrite")
    assert trainprobe.compare(tmp_path, tmp_path).verdict == "match"


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("how", "said"), [("raise", "raised `KeyError` on rank 1"), ("kill", "lost rank 1"), ("exit", "lost rank 1")]
)
def test_the_rank_that_failed_is_named_before_those_that_lost_it(how, said, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run_command("record", "-o", tmp_path, "--", *launcher, JOB, how)
    comparison = trainprobe.compare(tmp_path)
    assert (comparison.verdict, codes(comparison)[0]) == ("inconclusive", "job-failed")
    # The launcher may stop the other rank before that has noticed.
    assert said in comparison.findings[0].message or (how != "raise" and "raised" not in comparison.findings[0].message)


def test_a_monitored_job_that_died_is_not_healthy(tmp_path):
    code, out, _ = cli("monitor", stopped(tmp_path / "died", KeyError, 12, trainprobe.monitor))
    assert code == 1 and out.startswith("UNHEALTHY") and "raised `KeyError` in step 12" in out
    code, out, _ = cli("monitor", stopped(tmp_path / "stopped", KeyboardInterrupt, 12, trainprobe.monitor))
    assert code == 0 and out.startswith("HEALTHY") and "interrupted by SIGINT" in out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("end.json", b'{"how": "finis'),
        ("end.json", b'{"how": "vanished", "time": 1}'),
        ("end.json", b"{}"),
        ("worker.json", b'{"command_id": "../x"}'),
        ("losses.csv", b"\xff\x00"),
        ("losses.csv", b"step,loss,update_skipped\n0,high,0\n"),
    ],
)
def test_a_damaged_file_gets_one_line(name, content, record, tmp_path):
    run = record(train, 5)
    damaged = shutil.copytree(run, tmp_path / "damaged")
    (damaged / "rank0" / name).write_bytes(content)
    code, _, error = cli("compare", run, damaged)
    assert (code, error.count("\n")) == (2, 1) and f"{name} is damaged" in error


def test_an_optimizer_that_never_steps_is_no_match(record):
    def job():
        model = mlp()
        torch.optim.SGD(model.parameters(), lr=0.1)
        model(data()).sum().backward()

    comparison = trainprobe.compare(record(job), record(job))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["nothing-trained"] * 2)


def _evaluate(model, passes=10):
    with torch.no_grad():
        for step in range(passes):
            model(data(step))


def _warm_up(model):
    for _ in range(5):
        model(data()).sum().backward()
    model.zero_grad()


BEFORE_TRAINING = {
    "evaluation": _evaluate,
    "one-pass": lambda model: _evaluate(model, 1),
    "a-part-of-the-model": lambda model: model[0](data()),
    "backward-passes": _warm_up,
}


@pytest.mark.parametrize("name", BEFORE_TRAINING)
def test_passes_before_the_optimizer_do_not_use_up_the_steps(name, record):
    def job(rate):
        model = mlp()
        BEFORE_TRAINING[name](model)
        train(5, rate=rate, model=model)

    bench, plain = record(job, 0.1), record(train, 5)
    assert codes(trainprobe.compare(plain, bench)) == [] and losses(bench) == losses(plain)
    assert place(trainprobe.compare(bench, record(job, 50.0)), "phase", "step") == ("optimizer", 0)


def by_hand(model, rate, count=5):
    for step in range(count):
        model(data(step)).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight.sub_(weight.grad, alpha=rate)
        model.zero_grad()


@pytest.mark.parametrize("passes", [1, 10])
def test_nor_do_passes_before_training_by_hand(passes, record):
    def job(rate):
        model = mlp()
        _evaluate(model, passes)
        by_hand(model, rate)

    bench, plain = record(job, 0.1), record(by_hand, mlp(), 0.1)
    assert steps(bench) == [0, 1, 2] and losses(bench) == losses(plain) and len(losses(plain)) == 5
    assert codes(trainprobe.compare(plain, bench)) == []
    assert place(trainprobe.compare(bench, record(job, 50.0)), "phase", "step") == ("optimizer", 0)


def test_training_by_hand_is_kept_when_an_optimizer_follows(record):
    def job(rate):
        model = mlp()
        by_hand(model, rate)
        train(3, model=model)

    assert place(trainprobe.compare(record(job, 0.1), record(job, 0.2)), "step", "op") == (0, "torch.Tensor.sub_")


def test_an_inference_that_builds_a_graph_later_keeps_its_steps(record):
    run = record(lambda model: (_evaluate(model, 5), model(data()), model(data())), mlp())
    assert steps(run) == [0, 1, 2] and sorted(os.listdir(run / "rank0"))[-2:] == ["step2", "worker.json"]


def test_an_optimizer_that_is_older_than_the_block_still_joins_micro_steps(record):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def job():
        for step in range(12):
            model(data(step)).sum().backward()
            if step % 4 == 3:
                optimizer.step()

    run = record(job)
    assert [len(calls(run, step, kind="loss")) for step in steps(run)] == [4, 4, 4]


@pytest.mark.parametrize("name", ["evaluation", "backward-passes"])
def test_the_other_collectors_count_from_the_training_too(name, tmp_path):
    def job(collector, **options):
        with collector(tmp_path / collector.__name__, **options):
            model = mlp()
            BEFORE_TRAINING[name](model)
            train(4, model=model)
        return tmp_path / collector.__name__

    frames = list(MetricsReader(Folder(f"{job(trainprobe.monitor)}/rank0")).frames())
    assert [(frame.step, "lr" in frame.metrics) for frame in frames] == [(step, True) for step in range(4)]
    assert frames[0].is_sample
    assert "Optimizer.step" in (job(trainprobe.profile, steps="1") / "rank0/profile1/trace.json").read_text()
    frames = MetricsReader(Folder(f"{job(trainprobe.memory)}/rank0/memory")).frames()
    assert [frame.step for frame in frames] == [0, 1, 2, 3]


def _rate(value):
    return lambda optimizer: optimizer.param_groups[0].update(lr=value)


@pytest.mark.parametrize(
    ("change", "count", "first", "last"),
    [(_rate(50.0), 30, 6, 6), (_rate(float("nan")), 7, 6, 6), (_rate(0.07), 200, 6, 60)],
    ids=["jump", "nan-in-the-last-step", "drift"],
)
def test_losses_that_diverge_later_say_where(change, count, first, last, record):
    comparison = trainprobe.compare(record(train, count), record(train, count, 5, change))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["losses-diverge"])
    assert first <= comparison.findings[0].step <= last
    there = comparison.findings[0].evidence["record_steps"]
    again = trainprobe.compare(record(train, count, steps=there), record(train, count, 5, change, steps=there))
    assert place(again, "phase") == ("optimizer",)


def test_the_commands_that_record_there_are_printed(record):
    runs = record(train, 9), record(train, 9, 5, _rate(50.0))
    for run in runs:
        edit_json(run / "run.json", command=["train.py"])
    code, out, _ = cli("compare", *runs)
    assert code == 2 and " ".join(out.split()).count("--steps 4-6 -- train.py") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_summation_order_stays_a_match(dtype, record):
    def job(rounds_differently):
        model = mlp(nn.LayerNorm(32), nn.GELU()).to(dtype)
        with OtherKernels(model, rounds_differently=rounds_differently):
            train(300, model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3))

    runs = record(job, False), record(job, True)
    assert losses(runs[0]) != losses(runs[1])
    assert trainprobe.compare(*runs).verdict == "match"


def test_a_loss_scale_that_the_script_applies_itself_may_change(record):
    def job(halved_at):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(20):
            scale = 1024.0 if step < halved_at else 512.0
            (model(data(step)).square().mean() * scale).backward()
            for weight in model.parameters():
                weight.grad /= scale
            optimizer.step()
            optimizer.zero_grad()

    assert trainprobe.compare(record(job, 99), record(job, 9)).verdict == "match"


def test_a_loss_that_is_only_rounding_noise_does_not_diverge(record):
    def job(rounds_differently):
        model = mlp()

        def surrogate(model, batch):
            scores, rewards = model(batch).log_softmax(-1)[:, 0], model(batch).detach()[:, 1]
            return ((scores - scores.detach()).exp() * (rewards - rewards.mean())).mean()

        with OtherKernels(model, rounds_differently=rounds_differently):
            fit(model, 60, surrogate, torch.optim.SGD(model.parameters(), lr=0.01))

    assert "losses-diverge" not in codes(trainprobe.compare(record(job, False), record(job, True)))


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales losses only on CUDA")
def test_a_steps_loss_is_the_sum_of_its_passes_without_the_loss_scale(record):
    def job():
        model, seen = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(8):
            parts = [model(data(step + part)).square().mean() / 2 for part in range(2)]
            for part in parts:
                scaler.scale(part).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            seen.append(sum(parts).item())
        return seen

    run = record(job)
    assert list(losses(run).values()) == pytest.approx(record.result)
