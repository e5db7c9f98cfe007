"""`make device` itself: what it reports when a check fails, crashes, hangs or cannot run."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

from benchmarks.device_check import report
from benchmarks.device_check.runner import OUT_OF_TIME, Runner
from tests.runs import ROOT

CHECKS = """
    import os, sys, torch, trainprobe
    from benchmarks.device_check.jobs import expect_unchanged, train
    from benchmarks.device_check.target import NotRun, expect

    def cannot(target):
        raise NotRun("it lacks something")

    def hides_an_error(target):
        with trainprobe.profile(target.path(), steps=1, options={"profiler_level": "given twice"}):
            train(target.device)

    def changes_training(target):
        expect_unchanged(target, lambda: train(target.device, 1), lambda run: torch.autocast(target.device))

    CHECKS = {
        "fails": lambda target: expect(False, "a wrong verdict"),
        "crashes": lambda target: os._exit(9),
        "cannot": cannot,
        "changes-training": changes_training,
        "hides-an-error": hides_an_error,
        "passes": lambda target: None,
    }
"""


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def run(source, seconds=900):
        (tmp_path / "some_checks.py").write_text(textwrap.dedent(source))
        runner = Runner(tmp_path, seconds, is_simulated=True)
        return runner.group("some_checks", "npu", "")

    return run


def test_each_check_gets_its_true_result_whatever_the_others_do(group):
    results = group(CHECKS)
    assert [result.status for result in results] == ["failed", "failed", "not run", "failed", "failed", "passed"]
    remarks = "a wrong verdict", "code 9", "it lacks something", "weights differ", "profiling stopped", ""
    assert all(remark in result.remark for remark, result in zip(remarks, results, strict=True)), results


def test_a_group_that_lacks_a_package_or_time_is_not_run(group):
    assert group("import no_such_package")[0][1:3] == ("not run", "the package `no_such_package` is not installed")
    assert group(CHECKS, seconds=0)[0][1:3] == ("not run", OUT_OF_TIME)


def test_a_process_that_hangs_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text("import threading; threading.Event().wait()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert Runner(tmp_path, 1, is_simulated=False).run("hangs")[0] is None


def test_the_report_names_no_host_user_or_secret(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.example.org")
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("SERVICE_TOKEN", "s3cr3t-Value-77")
    remark = f"node7:41:41 NCCL WARN 10.1.2.3<8118> node7.example.org /home/someone/a.py {ROOT}/b.py s3cr3t-Value-77"
    results = [report.Result("a", report.FAILED, remark), report.Result("b", report.NOT_RUN, remark)]
    text = report.render({"HCCL": "8.1.0.2"}, {"Title": results}, remark)
    assert not [word for word in ("node7", "example", "10.1.2.3", "someone", str(ROOT), "s3cr3t") if word in text]
    assert text.count("NCCL WARN") == 3 and "8.1.0.2" in text and "| Title | 0 | 1 | 1 |" in text


def test_without_a_device_it_says_so_and_writes_no_report(tmp_path):
    command = ["make", "device", f"PYTHON={sys.executable}", "DEVICE=cuda", f"OPTIONS=-o {tmp_path}/report.md"]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode and "finds no cuda device" in done.stderr and not os.listdir(tmp_path)
