"""`trainprobe record` around real MindSpore processes."""

import json
import os
import pathlib
import socket
import subprocess
import sys

import pytest

import trainprobe
from tests.runs import ROOT, calls, marker, place, run_command, steps
from tests.test_stacks import COLLECTORS

JOB = ROOT / "tests/jobs/recorded_mindspore.py"


def record(folder, name, *words):
    losses = folder / f"{name}-losses"
    losses.mkdir()
    done = run_command("record", "-o", folder / name, *words, LOSSES=str(losses))
    assert "recording stopped" not in done.stderr and "cannot attach" not in done.stderr, done.stderr
    return done, {path.name: path.read_text().split() for path in losses.iterdir()}


def test_an_unedited_job_is_seeded_and_loses_its_dropout(tmp_path):
    options = "--deterministic", "--no-dropout", JOB, "single"
    done, losses = record(tmp_path, "whole", *options)
    failed, first_losses = record(tmp_path, "failed", *options, "exception")
    assert (done.returncode, failed.returncode) == (0, 1)
    assert first_losses["0"] == losses["0"][:1]
    assert trainprobe.compare(tmp_path / "whole", tmp_path / "whole").verdict == "match"
    assert "Traceback" not in done.stderr and "deprecated" not in done.stderr
    assert json.loads((tmp_path / "whole/rank0/worker.json").read_text())["framework"] == "mindspore"
    assert not [call for call in calls(tmp_path / "whole") if call["random_state"]]
    # The step in which the job died is there, up to its end.
    assert steps(tmp_path / "failed") == [0, 1] and not marker(tmp_path / "failed", 1)["complete"]
    assert calls(tmp_path / "failed", 1, kind="gradient")
    assert trainprobe.compare(tmp_path / "whole", tmp_path / "failed").verdict == "inconclusive"


def msrun(folder, *words):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    options = ["--worker_num=2", "--local_worker_num=2", f"--master_port={port}", "--join=True"]
    return [str(pathlib.Path(sys.executable).with_name("msrun")), *options, f"--log_dir={folder}/logs", JOB, *words]


@pytest.mark.acceptance
def test_a_job_under_msrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (plain := tmp_path / "plain").mkdir()
    subprocess.run(msrun(tmp_path, "parallel"), env={**os.environ, "LOSSES": str(plain)}, timeout=300, check=False)
    done, losses = record(tmp_path, "bench", "--", *msrun(tmp_path, "parallel"))
    assert done.returncode == 0, done.stderr
    assert losses == {rank: (plain / rank).read_text().split() for rank in "01"} and len(losses["1"]) == 3
    assert sorted(path.name for path in (tmp_path / "bench").glob("rank*")) == ["rank0", "rank1"]
    collectives = [json.loads(call["args"]) for call in calls(tmp_path / "bench", 1, 1, kind="collective")]
    # In the model and in its backward pass, one for each of four gradients, and the loss.
    assert [(call["group"], call["sequence"]) for call in collectives] == [("0,1", number) for number in range(7)]

    for name in ("same", "kernel", "sum"):
        record(tmp_path, name, "--", *msrun(tmp_path, "parallel", name))
    assert trainprobe.compare(tmp_path / "bench", tmp_path / "same").verdict == "match"
    kernel, summed = (trainprobe.compare(tmp_path / "bench", tmp_path / name) for name in ("kernel", "sum"))
    assert place(kernel, "phase", "rank", "module") == ("forward", 1, "first")
    assert place(summed, "phase", "module") == ("communication", "first")


@pytest.mark.acceptance
def test_four_collectors_share_a_job_and_change_no_loss(tmp_path):
    words = job = [sys.executable, ROOT / "examples/mindspore/train.py", "--steps=12"]
    for name, options in COLLECTORS.items():
        words = [sys.executable, "-m", "trainprobe", name, "-o", tmp_path / name, *options, "--", *words]
    plain, collected = (subprocess.run(own, capture_output=True, text=True, check=True) for own in (job, words))
    losses = [line for line in collected.stdout.splitlines() if line.startswith("step")]  # the profiler prints too
    assert len(losses) == 12 and losses == plain.stdout.splitlines()
    assert " stopped at step" not in collected.stderr
    assert steps(tmp_path / "record") == [0, 1] and calls(tmp_path / "record", 1, kind="gradient")
    assert [row["step"] for row in trainprobe.analyze(tmp_path / "profile").tables["steps"]] == [4, 5]
    assert trainprobe.explain_memory(tmp_path / "memory").peak["bytes"] > 0
    assert "12 steps" in run_command("monitor", tmp_path / "monitor").stdout
