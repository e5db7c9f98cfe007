"""Planted failures in real jobs: each must name its rank, cause and line, at the launcher and from the folder."""

import json
import re
import signal

import psutil
import pytest
import torch

from tests.launch.jobs import FAULTY, FAULTY_MINDSPORE, alive, diagnose, eventually, losses, marked_line

slow = pytest.mark.acceptance
# The fault, the finding's code, and the launcher's exit code.
FAULTS = {
    "exception": ("exception", 1),
    "sigkill": ("killed", 137),
    "segfault": ("native-crash", 139),
    "skips": ("collective-skipped", None),
    "shapes": ("collective-mismatch", None),
    "stuck-loader": ("hang-in-data-loader", 1),
    "stopped": ("process-stopped", 1),
    "graph-build": ("graph-build", 1),
    "other-collective": ("collective-mismatch", None),
    "leaves-early": ("exited-early", 1),
    "host-memory": ("host-out-of-memory", 1),
    "holds-gil": ("hang", 1),
    "sleeps": ("hang", 1),
    "exit-code": ("exit-code", 7),
    "loader-exception": ("exception", 1),
    "fewer-batches": ("collective-mismatch", None),
    "pipeline": ("deadlock", 1),
    "finally": ("exception", None),
    "exit-message": ("exit-code", 1),
}
QUICK = list(FAULTS)[:6]


def first_finding(cluster, job, code):
    job.finish(job.process.wait(150) if code is None else code)
    finding = diagnose(cluster.logs)[0]
    assert job.process.returncode != 0 and f"FAILED  {finding['message']}" in job.err
    return finding


@pytest.mark.parametrize("fault", [fault if fault in QUICK else pytest.param(fault, marks=slow) for fault in FAULTS])
@pytest.mark.sampled(2)
def test_diagnosis_mode(cluster, fault):
    culprit = 0 if fault == "pipeline" else list(FAULTS).index(fault) % 2
    job = cluster.launch("--mode", "diagnosis", "--worker-num", 2, "--hang-timeout", 3, FAULTY, fault, culprit)
    finding = first_finding(cluster, job, FAULTS[fault][1])
    assert (finding["code"], finding["rank"], finding["step"]) == (FAULTS[fault][0], culprit, 3), finding
    if line := marked_line(FAULTY, fault):
        assert (finding["file"], finding["line"]) == (str(FAULTY), line)
    record = cluster.read(f"rank_{culprit}/record.json")
    assert any(entry["op"] == "torch.nn.functional.linear" for entry in record["operators"])
    assert record["collectives"][-1]["step"] in (2, 3) and record["memory"][-1]["host"] > 10**7
    if hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):  # early releases have none for gloo
        assert cluster.read(f"rank_{1 - culprit}/flight_recorder.json")["records"]
    if fault == "sigkill":
        assert (record["operators"][-1]["op"], record["operators"][-1]["inputs"]) == ("torch.Tensor.cos", "[[7, 5]]")
    if fault == "exit-message":
        assert finding["evidence"]["said"].startswith("shard 3 is empty")
    if fault == "graph-build":
        assert "graph_break" in cluster.read(f"rank_{culprit}/compile_failure.txt")
    if fault == "stuck-loader":
        assert "never reached all_reduce" in finding["message"]
        assert sorted(group["ranks"] for group in finding["evidence"]["stacks"]) == ["0", "1"]


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault not in ("skips", "shapes", "pipeline")])
@pytest.mark.acceptance
def test_general_mode_with_four_ranks(cluster, fault):
    job = cluster.launch("--worker-num", 4, "--hang-timeout", 3, FAULTY, fault, 2)
    finding = first_finding(cluster, job, FAULTS[fault][1])
    assert (finding["code"], finding["rank"]) == (FAULTS[fault][0], 2), finding
    assert not list(cluster.logs.glob("rank_*/record.json"))
    if fault == "sleeps":
        assert [group["ranks"] for group in finding["evidence"]["stacks"]] == ["2", "0-1,3"]


@slow
@pytest.mark.parametrize("fault", ["graph-build", "exception", "sigkill", "sleeps"])
def test_mindspore(cluster, fault):
    job = cluster.launch("--mode", "diagnosis", "--worker-num", 2, FAULTY_MINDSPORE, fault, 1)
    finding = first_finding(cluster, job, FAULTS[fault][1])
    assert (finding["code"], finding["rank"], finding["step"]) == (FAULTS[fault][0], 1, 3), finding
    assert finding["line"] == marked_line(FAULTY_MINDSPORE, fault) or fault == "sigkill"
    record = cluster.read("rank_1/record.json")
    assert record["collectives"][-1]["op"] == "all_reduce" and "Dense" in [each["op"] for each in record["operators"]]
    assert (cluster.logs / "rank_1/om/analyze_fail.ir").exists() == (fault == "graph-build")


@pytest.mark.parametrize("script", [pytest.param(FAULTY, marks=slow), pytest.param(FAULTY_MINDSPORE, marks=slow)])
def test_a_nan_is_reported_and_the_exit_code_stays_the_jobs(cluster, script):
    job = cluster.launch("--diagnosis-types", "numerics", "--worker-num", 2, script, "nan", 1).finish(0)
    assert "since step 3, first on rank 1" in job.err
    assert [(f["code"], f["rank"], f["step"]) for f in diagnose(cluster.logs)] == [("loss-not-finite", 1, 3)]


@pytest.mark.acceptance
def test_a_slow_job_is_left_alone(cluster):
    """One rank computes for over twice the timeout, while the other waits in a collective."""
    job = cluster.launch("--mode", "diagnosis", "--worker-num", 2, "--hang-timeout", 3, FAULTY, "slow", 1).finish(0)
    assert len(losses(job.out)) == 12 and len(job.err.splitlines()) == 1
    assert diagnose(cluster.logs, code=0) == []


@pytest.mark.acceptance
def test_by_default_a_stall_is_reported_and_the_job_goes_on(cluster):
    driver = cluster.script(
        "import sys\nfrom trainprobe.launch import coordinator\nfrom trainprobe.cli.main import main\n"
        "coordinator.REPORT_STALL_SECONDS = 2\nsys.exit(main())",
        "driver.py",
    )
    script = cluster.script("import time\nwhile not __import__('os').path.exists('go'): time.sleep(1)\nprint('on')")
    job = cluster.run("python", driver, "launch", "--master-port", cluster.port, "--log-dir", "logs", script)
    eventually(lambda: "the job is left running" in job.err)
    assert "STALLED" in job.err and diagnose(cluster.logs)[0]["code"] == "hang"
    (cluster.folder / "go").touch()
    assert job.finish(0).out == "on\n" and diagnose(cluster.logs, code=0) == []


@pytest.mark.acceptance
def test_every_node_gives_the_same_verdict_without_a_shared_folder(cluster):
    nodes = [
        cluster.node(rank, local, 3, "--log-dir", f"logs{rank}", FAULTY, "exception", 2)
        for rank, local in ((0, 1), (1, 2))
    ]
    for rank, node in enumerate(nodes):
        assert "FAILED  rank 2 raised ValueError: a bad batch" in node.finish(1).err
        assert diagnose(cluster.folder / f"logs{rank}")[0]["line"] == marked_line(FAULTY, "exception")
    frames = json.loads((cluster.folder / "logs1/rank_2/exception.json").read_text())["frames"]
    assert frames[0]["variables"]["batch"] == "Tensor [4, 8] torch.float32 on cpu"


def family(job):
    """The launcher's descendants, once every rank has a child of its own."""
    eventually(lambda: re.search(r"child \d+", job.out))
    return psutil.Process(job.process.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("lost", "how"),
    [(1, signal.SIGKILL), pytest.param(0, signal.SIGKILL, marks=slow), pytest.param(1, signal.SIGSTOP, marks=slow)],
)
def test_a_lost_node(cluster, lost, how):
    nodes = [cluster.node(rank, 1, 2, "--hang-timeout", 3, FAULTY, "waits") for rank in (0, 1)]
    processes = [family(node) for node in nodes]
    for process in (psutil.Process(nodes[lost].process.pid), *processes[lost]):
        process.send_signal(how)
    finding = first_finding(cluster, nodes[1 - lost], 1)
    assert (finding["code"], finding["rank"], finding["evidence"]["nodes"]) == ("node-lost", lost, [lost])
    assert not alive(processes[1 - lost])
    for process in alive(processes[lost]):
        process.kill()
