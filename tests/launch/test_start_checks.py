"""What would hang or fail obscurely is refused before any worker starts."""

import errno
import os
import socket

import pytest

from tests.launch.jobs import FAULTY, WRAPPER, diagnose, eventually
from tests.runs import cli
from trainprobe.launch import rendezvous
from trainprobe.launch.checks.node_differences import describe_node, differences
from trainprobe.launch.engines import choose_engine


@pytest.fixture
def job(cluster):
    return cluster.script("print('ran')")


def refused(cluster, *words):
    code, out, err = cli("launch", "--master-port", cluster.port, "--log-dir", cluster.logs, *words)
    assert (code, out, err.count("\n")) == (2, "", 1), err
    return err


def test_a_node_that_never_comes_is_named_while_waiting_and_at_the_timeout(cluster, job):
    nodes = [cluster.node(rank, 2, 8, "--cluster-time-out", 5, job) for rank in (0, 2)]
    absence = "4 of 8 workers have joined, from nodes 0,2, and nodes 1,3 have not"
    for node in nodes:
        assert f"after 5 s, {absence}" in node.refusal()
        assert f"waiting: {absence}" in node.err


def test_a_wrong_master_port_is_named_at_the_timeout(cluster, job):
    message = cluster.node(1, 1, 2, "--cluster-time-out", 1, job).refusal()
    assert f"node 0 does not answer at 127.0.0.1:{cluster.port} (Connection refused)" in message


def test_a_negative_timeout_waits_and_a_stranger_does_no_harm(cluster, job):
    first = cluster.node(0, 1, 2, "--cluster-time-out", -1, job)
    eventually(lambda: "node 1 has not" in first.err)
    for junk in (b"GET / HTTP/1.1\r\n\r\n", b'{"kind": "hello", "node": "x"}\n', b"[" * 100_000 + b"\n", b""):
        with socket.create_connection(("127.0.0.1", cluster.port)) as stranger:
            stranger.sendall(junk)
    assert cluster.node(1, 1, 2, "--cluster-time-out", -1, job).finish(0).out == first.finish(0).out == "ran\n"


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([(0, 2, 4), (1, 2, 6)], "disagree on WORKER_NUM: 4 on node 0, 6 on node 1"),
        ([(0, 2, 4), (1, 3, 4)], "have 2 + 3 = 5 workers, but WORKER_NUM is 4"),
        ([(0, 1, 3), (1, 1, 3), (1, 1, 3)], "NODE_RANK 1 is repeated"),
        ([(0, 1, 2), (0, 1, 2)], "NODE_RANK 0 is repeated"),
        ([(0, 2, 4), (2, 2, 4)], "no node has NODE_RANK 1"),
        ([(0, 1, 2), (1, 1, 2, "--mode", "diagnosis")], "disagree on --mode: general on node 0, diagnosis on node 1"),
    ],
)
def test_nodes_that_disagree_all_hear_why(cluster, job, nodes, message):
    for node in [cluster.node(*words, job) for words in nodes]:
        assert message in node.refusal()
    assert not list(cluster.logs.glob("worker*"))


def test_a_refusal_reaches_the_foreground_of_a_detaching_launcher(cluster, job):
    first = cluster.node(0, 2, 4, "--join", "false", "--cluster-time-out", 30, job).finish(0)
    assert "node 1 has not" in first.err and "stop:" in first.err
    assert "disagree on WORKER_NUM" in cluster.node(1, 2, 6, "--join", "false", job).refusal()
    eventually(lambda: "disagree on WORKER_NUM" in cluster.read("launcher_0.log"))


def test_a_missing_node_rank(cluster, job):
    assert "NODE_RANK is not set" in refused(cluster, "--worker-num", 4, "--local-worker-num", 2, job)
    words = (job, 4, 2, "127.0.0.1", cluster.port, "", cluster.logs, "True", 60)
    assert "NODE_RANK is not set" in cluster.run("bash", WRAPPER, *words).refusal()


def test_a_taken_port(cluster, job):
    with socket.create_server(("127.0.0.1", cluster.port)) as server:
        assert f"MASTER_PORT {cluster.port} is taken by process {os.getpid()}" in refused(cluster, job)
        other = cluster.node(1, 1, 2, job)
        with server.accept()[0] as connection:
            connection.sendall(b"SSH-2.0-another program's greeting\r\n")
            assert "is not the launcher of node 0" in other.refusal()


def test_a_master_address_of_another_machine(cluster, job, monkeypatch):
    def not_here(*_):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    monkeypatch.setattr(rendezvous, "_listen", not_here)
    assert "is not an address of this machine, whose NODE_RANK is 0" in refused(cluster, job)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--master-port", 80], "MASTER_PORT 80 is out of range"),
        (["--master_port", 65536], "MASTER_PORT 65536 is out of range"),
        (["--worker-num", 0], "WORKER_NUM 0 is out of range"),
        (["--worker_num", 2, "--nproc_per_node", 4], "LOCAL_WORKER 4 is more than WORKER_NUM 2"),
        (["--worker-num", 8, "--node-rank", 1], "NODE_RANK 1 is impossible with 8 of 8"),
        (["--worker-num", 5, "--nnodes", 2], "2 nodes of 2 workers do not make 5 workers"),
        (["--node-rank", "one"], "is not a valid node number"),
        (["--join", "maybe"], "'maybe' is not true or false"),
        (["--mode", "fast"], "general, performance or diagnosis"),
        (["--diagnosis-types", "crash,heat"], "choose from crash, hang"),
        (["--mode", "general", "--diagnosis-types", "hang"], "has no effect in general mode"),
        (["--cluster-time-out", "nan"], "not a number of seconds"),
        (["--job-id", "../x"], "`--job-id` becomes part of file names"),
        (["--log-dir", "/proc/none"], "cannot write to /proc/none"),
        (["--", "torchrun"], "`launch` starts torchrun itself"),
        (["missing.py"], "there is no script missing.py"),
    ],
)
def test_bad_options(cluster, job, words, message):
    assert message in refused(cluster, *words, job)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("CUDA_VISIBLE_DEVICES", "0,1", "lists only 2 of the 3 devices"),
        ("ASCEND_RT_VISIBLE_DEVICES", "7", "lists only 1 of the 3 devices"),
        ("ASCEND_RT_VISIBLE_DEVICES", "3,2,1", "write ascending ids"),
        ("ASCEND_RT_VISIBLE_DEVICES", "1, 2,3", "with no spaces"),
    ],
)
def test_visible_devices_that_cannot_serve(cluster, job, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    assert message in refused(cluster, "--worker-num", 3, job)


def test_a_layout_that_does_not_fit(cluster, job):
    config = cluster.script("parallelism:\n  data_parallel_shard: -1\n  tensor_parallel: 2\n  pipeline_parallel: 2\n"
                            "  expert_parallel: 5\n", "c.yaml")  # fmt: skip
    assert "WORKER_NUM 6: tp * pp = 2 * 2 = 4" in refused(cluster, "--worker-num", 6, job, "--config", config)
    assert "WORKER_NUM 6: tp = 4" in refused(cluster, "--worker-num", 6, job, "--tensor-model-parallel-size", 4)
    assert "as with pp=2 or tp=2 or" in refused(cluster, "--worker-num", 6, job, "--config", config)
    assert cluster.launch("--worker-num", 4, job, "--config", config).finish(0).out == "ran\n" * 4


def test_a_node_with_no_way_to_the_others_is_named(cluster):
    first = cluster.node(0, 1, 2, FAULTY)
    cluster.node(1, 1, 2, FAULTY, GLOO_SOCKET_IFNAME="nosuch0").finish(1)
    assert "rank 1 has no usable network interface" in first.finish(1).err
    assert "GLOO_SOCKET_IFNAME" in diagnose(cluster.logs)[0]["advice"]


def checkout(cluster, name, **changes):
    files = {"train.py": "import model\n", "model.py": "WIDTH = 8\n", "c.yaml": "lr: 1\n", **changes}
    for file, text in files.items():
        cluster.script(text, f"{name}/{file}")
    return cluster.folder / name


def test_nodes_with_other_code_configuration_or_packages(cluster):
    here = checkout(cluster, "a")
    there = checkout(cluster, "b", **{"model.py": "WIDTH = 9\n", "c.yaml": "lr: 2\n"})
    (there / "site/torch-9.9.dist-info").mkdir(parents=True)
    (there / "site/torch-9.9.dist-info/METADATA").write_text("Name: torch\nVersion: 9.9\n")

    def both(*options):
        words = (*options, "train.py", "--config", "c.yaml")
        return cluster.node(0, 1, 2, *words, cwd=here), cluster.node(1, 1, 2, *words, cwd=there, PYTHONPATH="site")

    for node in both():
        message = node.refusal()
        assert "model.py differs between node 0 and node 1" in message and "c.yaml differs" in message
        assert "on node 0 but 9.9 on node 1" in message
    for node in both("--force"):
        assert "warning: model.py differs" in node.finish(0).err


def test_what_may_differ_between_nodes(cluster, monkeypatch):
    def describe(folder, *words):
        monkeypatch.chdir(folder)
        return describe_node(["python", "train.py", "--config=c.yaml", "--data", "data/part", *words])

    here = checkout(cluster, "a")
    there = checkout(cluster, "b", **{"model.py": "\ufeffWIDTH = 8\r\n", "c.yaml": "lr: 1\r\n\r\n"})
    (here / "out/x").mkdir(parents=True)
    words = ("--output", "out/x")
    assert differences({0: describe(here, *words), 1: describe(there, *words)}) == ([], [])
    cluster.script("", "a/data/part.idx")
    cluster.script("", "a/scratch.py")
    assert differences({0: describe(here), 1: describe(there, "--node", "1")}) == (
        [],
        [
            "scratch.py is missing on node 1",
            "data/part is missing on node 1",
            "the command differs between node 0 and node 1",
        ],
    )


@pytest.mark.parametrize(
    ("files", "engine"),
    [
        ({"t.py": "import os, mindspore as ms"}, "msrun"),
        ({"t.py": "\ufefffrom mindformers.pynative.trainer import Trainer\r\n"}, "msrun"),
        ({"t.py": "# import mindspore\nimport torch.nn"}, "torchrun"),
        ({"t.py": "from lib.model import build", "lib/model.py": "import mindspore"}, "msrun"),
        ({"t.sh": "python inner.py --lr 1", "inner.py": "def f():\n    import mindspore"}, "msrun"),
        ({"t.py": "import t"}, "torchrun"),
    ],
)
def test_the_engine_follows_the_script(cluster, files, engine):
    script, *_ = (str(cluster.script(text, name)) for name, text in files.items())
    assert choose_engine(["python", script], None) == engine
    assert choose_engine(["python", script], "torchrun") == "torchrun"


@pytest.mark.parametrize(
    ("text", "options", "engine"),
    [
        ("\ufeffframework: MindSpore\r\nseed: 1\r\n", [], "msrun"),
        ("framework: mindspore", ["--framework", "pytorch"], "torchrun"),
        ("framework: mindspore", ["--framework", "None"], "msrun"),
        ("seed: 1", ["framework=mindspore"], "msrun"),
        ("export:\n  framework: mindspore", [], "torchrun"),
    ],
)
def test_the_engine_follows_the_trainers_setting(cluster, text, options, engine):
    path = str(cluster.script(text, "job.yaml"))
    for program in (["trainprobe", "train"], ["python", "run_mindformer.py"]):
        assert choose_engine([*program, "--config", path, *options], None) == engine
