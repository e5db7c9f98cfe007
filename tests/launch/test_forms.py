"""The four forms of msrun_launcher.sh, with real gloo and MindSpore jobs."""

import re

import psutil
import pytest

from tests.launch.jobs import FAULTY, FAULTY_MINDSPORE, WRAPPER, alive, diagnose, eventually, losses

slow = pytest.mark.acceptance
TORCH = pytest.param(FAULTY, id="torch")


def check_trained(cluster, local_ranks):
    logs = [cluster.read(f"worker_{rank}.log") for rank in range(len(local_ranks))]
    for rank, (log, local) in enumerate(zip(logs, local_ranks, strict=True)):
        assert f"rank {rank} of {len(logs)}, local {local}" in log
        assert len(losses(log)) == 6 and losses(log) == losses(logs[0])
    assert (cluster.logs / "scheduler.log").exists()
    assert diagnose(cluster.logs, code=0) == []


@pytest.mark.parametrize(
    ("script", "words", "workers"),
    [
        (FAULTY, [2], 2),
        pytest.param(FAULTY, [], 8, marks=slow),
        pytest.param(FAULTY_MINDSPORE, [2], 2, marks=slow),
        pytest.param(FAULTY_MINDSPORE, [], 8, marks=slow),
    ],
)
def test_the_short_forms_detach_with_the_defaults(cluster, script, words, workers):
    started = cluster.run("bash", WRAPPER, f"{script} \\\n none", *words).finish(0)
    launcher = psutil.Process(int(re.search(r"stop: +kill (\d+)", started.err)[1]))
    assert "tail -F output/msrun_log/launcher_0.log output/msrun_log/worker_0.log" in started.err
    assert "--master-port=8118" in launcher.cmdline() and "--cluster-time-out=7200" in launcher.cmdline()
    eventually(lambda: not alive([launcher]), 300)
    cluster.logs = cluster.folder / "output/msrun_log"
    check_trained(cluster, range(workers))


@pytest.mark.parametrize("script", [TORCH, pytest.param(FAULTY_MINDSPORE, marks=slow)])
def test_six_arguments_join_and_show_the_output(cluster, script):
    job = cluster.run("bash", WRAPPER, script, 2, cluster.port, cluster.logs, "True", -1).finish(0)
    check_trained(cluster, [0, 1])
    assert len(losses(job.out)) == 12
    info = r"\[I\d{3,4} |\[INFO\] .*cluster_context"
    assert not re.search(info, job.out)
    kept = [cluster.logs / "worker_0.log", *cluster.logs.glob("rank_0/logs/*")]
    assert any(re.search(info, log.read_text()) for log in kept)


@pytest.mark.parametrize("script", [TORCH, pytest.param(FAULTY_MINDSPORE, marks=slow)])
def test_nine_arguments_with_unequal_nodes(cluster, script):
    def node(rank, local):
        words = (3, local, "127.0.0.1", cluster.port, rank, cluster.logs, "true", 120)
        return cluster.run("bash", WRAPPER, script, *words)

    second = node(1, 2)  # the ranks follow NODE_RANK, and not the order of arrival
    eventually(lambda: "node 0 does not answer" in second.err)
    node(0, 1).finish(0)
    second.finish(0)
    check_trained(cluster, [0, 0, 1])
    assert cluster.read("node_1.json")["engine"] == ("torchrun" if script == FAULTY else "msrun")


@pytest.mark.parametrize(("count", "hint"), [(0, "0 arguments"), (3, "quote the whole command"), (8, "NODE_RANK")])
def test_other_counts_are_refused(cluster, count, hint):
    assert hint in cluster.run("bash", WRAPPER, *["x"] * count).refusal()


def test_the_command_never_reaches_a_shell(cluster):
    script = cluster.script("import sys; print(sys.argv[1:])")
    command = f"{script} '$(touch pwned)' 'a b' ; touch pwned"
    job = cluster.run("bash", WRAPPER, command, 1, cluster.port, "my logs", "True", 60).finish(0)
    assert job.out == "['$(touch pwned)', 'a b', ';', 'touch', 'pwned']\n"
    assert not (cluster.folder / "pwned").exists()
