"""Two real ranks under torchrun."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import trainprobe
from tests.runs import ROOT, calls, cli, codes, place, run_command

LAUNCH = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", ROOT / "tests/jobs/ddp.py"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    words = [sys.executable, "-m", "torch.distributed.run", *LAUNCH, folder]
    done = subprocess.run(words, capture_output=True, text=True, env={**os.environ, **LOOPBACK}, timeout=300)
    assert done.returncode == 0 and "recording stopped" not in done.stderr, done.stderr
    return folder


def test_the_command_attaches_to_each_chosen_rank(runs, tmp_path):
    done = run_command("record", "-o", tmp_path, "--ranks", "1", "torchrun", *LAUNCH, **LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(tmp_path)) == ["exits", "rank1", "run.json"]
    comparison = trainprobe.compare(runs / "plain", tmp_path)
    assert (comparison.verdict, comparison.compared["ranks"], codes(comparison)) == ("match", [1], ["rank-missing"])


def test_collectives_are_recorded_with_their_group_and_sequence(runs):
    rows = calls(runs / "plain", 1, rank=1, kind="collective")
    assert [(row["op"], json.loads(row["args"])) for row in rows] == [
        ("torch.distributed.all_reduce", {"group": "0,1", "sequence": 0, "reduction": "sum"}),
        ("torch.distributed.all_gather", {"group": "0,1", "sequence": 1}),
    ]
    gradients = calls(runs / "plain", 1, kind="gradient", output_names="0.weight")
    assert [row["phase"] for row in gradients] == ["backward", "communication"]


def test_rounding_on_one_rank_is_no_fault_of_the_others(runs):
    assert trainprobe.compare(runs / "plain", runs / "rounding").verdict == "match"


def test_a_fault_on_one_rank_is_not_blamed_on_the_ranks_that_it_reaches(runs):
    comparison = trainprobe.compare(runs / "plain", runs / "fault")
    assert place(comparison, "rank", "step", "phase", "module") == (1, 0, "forward", "2")
    assert codes(comparison, "error") == ["argument-differs"]


@pytest.mark.parametrize(
    ("variant", "op"),
    [("compressed", "torch.nn.parallel.DistributedDataParallel"), ("reduction", "torch.distributed.all_reduce")],
)
def test_a_wrong_collective(variant, op, runs):
    comparison = trainprobe.compare(runs / "plain", runs / variant)
    assert place(comparison, "phase", "step", "op") == ("communication", 0, op)


def test_a_lost_rank_is_no_match(runs, tmp_path):
    run = shutil.copytree(runs / "plain", tmp_path / "run")
    shutil.rmtree(run / "rank1")
    comparison = trainprobe.compare(runs / "plain", run)
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["rank-missing"])


def test_many_ranks_are_compared_in_a_pool_with_the_same_result(runs, tmp_path):
    for name in ("plain", "fault"):
        shutil.copytree(runs / name, tmp_path / name)
        shutil.copytree(runs / name / "rank0", tmp_path / name / "rank2")
    code, output, _ = cli("compare", tmp_path / "plain", tmp_path / "fault", "--json")
    assert (code, json.loads(output)) == (1, trainprobe.compare(tmp_path / "plain", tmp_path / "fault").to_json())
