"""What each mode sets and gathers, in both layouts, and that none of them changes training."""

import json
import os

import pytest

from tests.launch.jobs import FAULTY, FAULTY_MINDSPORE, PROGRAMS, diagnose, losses
from tests.runs import ROOT, calls

SENSITIVE = ROOT / "tests/jobs/sensitive.py"
SHOWS_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"


@pytest.mark.parametrize(
    ("engine", "mode", "expected"),
    [
        ("torchrun", "general", {"TORCH_CPP_LOG_LEVEL": "INFO", "ASCEND_GLOBAL_LOG_LEVEL": "1", "GLOG_v": None}),
        ("torchrun", "performance", {"TORCH_CPP_LOG_LEVEL": "ERROR", "TORCH_FR_BUFFER_SIZE": "0"}),
        ("msrun", "performance", {"GLOG_v": "3", "ASCEND_GLOBAL_LOG_LEVEL": "3", "MS_RDR_ENABLE": "0"}),
        ("msrun", "diagnosis", {"GLOG_v": "1", "MS_RDR_ENABLE": "1", "ASCEND_DUMP_SCENE": "aic_err_norm_dump"}),
    ],
)
@pytest.mark.sampled(2)
def test_the_variables_of_a_mode(cluster, engine, mode, expected):
    script = cluster.script(SHOWS_VARIABLES)
    job = cluster.launch(script, TRAINPROBE_ENGINE=engine, TRAINPROBE_MODE=mode, NCCL_DEBUG="TRACE").finish(0)
    seen = json.loads(job.out)
    assert {name: seen.get(name) for name in expected} == expected
    assert seen["NCCL_DEBUG"] == "TRACE" and "trainprobe-" not in seen["PATH"]
    assert seen["ASCEND_PROCESS_LOG_PATH"] == str(cluster.logs / "rank_0/plog")


def test_diagnosis_mode_changes_no_bit_and_no_graph(cluster):
    plain = cluster.run("python", SENSITIVE, OMP_NUM_THREADS=1)
    watched = cluster.launch("--mode", "diagnosis", SENSITIVE, OMP_NUM_THREADS=1)
    assert watched.finish(0).out == plain.finish(0).out and len(losses(plain.out)) == 4


@pytest.mark.acceptance
@pytest.mark.parametrize("script", [FAULTY, FAULTY_MINDSPORE])
def test_every_mode_gives_the_engines_own_losses(cluster, script):
    if script == FAULTY:
        plain = cluster.run("torchrun", "--nproc-per-node=2", f"--master-port={cluster.port}", script)
    else:
        options = ("--worker_num=2", "--local_worker_num=2", "--join=True", f"--master_port={cluster.port}")
        plain = cluster.run("msrun", *options, "--log_dir=plain", script, PYTHONUNBUFFERED=1)
    assert plain.process.wait(120) == 0
    expected = set(losses(plain.out if script == FAULTY else (cluster.folder / "plain/worker_0.log").read_text()))
    for mode in ("general", "performance", "diagnosis"):
        cluster.launch("--mode", mode, "--worker-num", 2, script).finish(0)
        own = losses(cluster.read("worker_0.log"))
        assert len(own) == 6 and all(any(each.startswith(loss) for each in expected) for loss in own)


@pytest.mark.acceptance
def test_a_launched_job_can_be_recorded(cluster):
    words = ("launch", "--mode", "diagnosis", "--master-port", cluster.port, "--worker-num", 2, FAULTY)
    cluster.run("trainprobe", "record", "-o", "run", "--", "trainprobe", *words).finish(0)
    linear = calls(cluster.folder / "run", rank=1, op="torch.nn.functional.linear")
    assert linear and {row["file"] for row in linear} == {str(FAULTY)}


def test_an_error_that_an_extension_prints_and_survives_is_no_failure(cluster):
    """PyRun_SimpleString reports it through sys.excepthook, as NumPy does for an extension built on NumPy 1."""
    script = cluster.script("import ctypes, torch\nctypes.pythonapi.PyRun_SimpleStringFlags(b'1 / 0', None)")
    job = cluster.launch(script).finish(0)
    assert "ZeroDivisionError" in job.out and len(job.err.splitlines()) == 1
    assert not (cluster.logs / "rank_0/exception.json").exists()


def test_the_job_survives_a_broken_worker_agent(cluster):
    script = cluster.script(
        "import time, torch\nfrom trainprobe.collect.flight_recorder.recorder import FlightRecorder\n"
        "FlightRecorder.read_host_memory = FlightRecorder._read_losses = lambda self: 1 / 0\n"
        "torch.ones(1, requires_grad=True).sum().backward()\ntime.sleep(1.2)\nprint('trained')"
    )
    job = cluster.launch("--mode", "diagnosis", script)
    assert job.process.wait(60) == 0 and job.out.count("training goes on") == 2 and "trained" in job.out


# It writes plog where CANN's documented variable says, and so stands in for CANN.
WRITES_PLOG = """
import os, sys, time
folder = os.environ["ASCEND_PROCESS_LOG_PATH"] + "/debug/plog"
os.makedirs(folder, exist_ok=True)
if os.environ["RANK"] == "1":
    with open(f"{folder}/plog-{os.getpid()}_20260101000000000.log", "w") as plog:
        print("[ERROR] RUNTIME(7,python):2026-01-01-00:00:00.000.000 Aicore kernel execute failed", file=plog)
    while not os.path.exists("waiting"):
        time.sleep(0.05)
    sys.exit(1)
print("rank 0 waits")
open("waiting", "w").close()
time.sleep(60)
"""


@pytest.mark.parametrize("is_users_path", [False, True])
def test_the_modelarts_layout(cluster, is_users_path):
    variables = {"ASCEND_RT_VISIBLE_DEVICES": "4,6"}
    if is_users_path:
        tool = cluster.script("#!/bin/sh\nmkdir -p 2026/slog && echo driver > 2026/slog/host.log", "bin/msnpureport")
        tool.chmod(0o755)
        path = f"{tool.parent}:{PROGRAMS}:{os.environ['PATH']}"
        variables |= {"ASCEND_PROCESS_LOG_PATH": cluster.folder / "own", "PATH": path}
    job = cluster.launch("--job-id", "j7", cluster.script(WRITES_PLOG), **variables).finish(1)
    assert sorted(path.name for path in cluster.logs.iterdir()) == [
        "modelarts-job-j7",
        "modelarts-job-j7-proc-rank-0-device-4.txt",
        "modelarts-job-j7-proc-rank-1-device-6.txt",
        "modelarts-job-j7-worker-0.log",
    ]
    summary = cluster.read("modelarts-job-j7-worker-0.log")
    assert "rank 0 waits" in summary and "rank 1 had an operator fault on the NPU" in summary
    assert list(cluster.logs.glob("modelarts-job-j7/ascend/process_log/rank_1/debug/plog/plog-*.log"))
    assert (
        "nothing was written to modelarts-job-j7/ascend/process_log/rank_0: this node has no Ascend device" in job.err
    )
    assert bool(list(cluster.logs.glob("*/ascend/msnpureport/0/2026/slog/host.log"))) == is_users_path
    assert ("msnpureport/0: msnpureport is neither on PATH" in job.err) != is_users_path
    assert diagnose(cluster.logs)[0]["code"] == "npu-kernel-fault"


def test_secrets_stay_out_of_the_records(cluster):
    script = cluster.script("import os, torch\ntext = 'a private sample'\nraise OSError(os.environ['HF_TOKEN'])")
    job = cluster.launch(script, "--api-key", "k3y-of-mine-123", HF_TOKEN="t0ken-of-mine-456").finish(1)
    kept = job.err + "".join(path.read_text() for path in cluster.logs.rglob("*.json"))
    assert "OSError: <redacted>" in job.err and "of-mine" not in kept and "private sample" not in kept
