"""A hand-written parallel model against one process, healthy and with planted bugs."""

import json
import math
import shutil

import pytest
import torch

import trainprobe
from tests.layouts.megatron import Job, record_all
from tests.runs import cli, codes, marker, place
from tests.train.ranks import on_ranks

HINTS = ["*.query=0", "*.key=0", "*.value=0", "*.fc1=0", "head=0", "embedding=0", "*.dense=1/2", "*.fc2=1/2/1"]
UNCLIPPED = {"max_norm": math.inf}
SINGLE = {
    "one": Job(),
    "fused one": Job(fused=True),
    "unclipped": Job(**UNCLIPPED),
    "sgd": Job(),
    "bfloat16": Job(dtype=torch.bfloat16),
    "module level": Job(),
}
# Each with its reference.
HEALTHY = {
    "accumulated": (Job(micro_batches=4), "one"),
    "fused alone": (Job(fused=True), "one"),
    "tp": (Job(tp=2, skips_bias=True), "one"),
    "sp": (Job(tp=2, sequence_parallel=True), "one"),
    "unmarked": (Job(tp=2, marked=False), "one"),
    "hinted": (Job(tp=2, marked=False), "one"),
    "fused": (Job(tp=2, fused=True), "one"),
    "split": (Job(tp=2), "fused one"),
    "both fused": (Job(tp=2, fused=True), "fused one"),
    "sgd on main_grad": (Job(tp=2, micro_batches=2, main_grad=True), "sgd"),
    "tp in bfloat16": (Job(tp=2, dtype=torch.bfloat16), "bfloat16"),
    "tp at module level": (Job(tp=2), "module level"),
    "dp": (Job(dp=2, micro_batches=2), "one"),
    "strided": (Job(dp=2, strided=True), "one"),
    "pp": (Job(pp=2, micro_batches=2), "one"),
    "tp and dp": (Job(tp=2, dp=2, sequence_parallel=True), "one"),
    "tp and pp": (Job(tp=2, pp=2, fused=True), "one"),
}
FC1, FC2, DENSE, NORM = "layers.1.mlp.fc1", "layers.0.mlp.fc2", "layers.1.attention.dense", "layers.1.norm2"
QKV, FIRST = "layers.1.attention.qkv", "layers.0.norm1"
# The code, phase, module, and the rank if only one is at fault.
BUGS = [
    (Job(tp=2, bug="no all-reduce", where=FC2), "module-differs", "forward", FC2, None),
    (Job(tp=2, bug="no backward all-reduce", where=FC1), "sum-missing", "backward", FC1, None),
    (Job(tp=2, bug="mean for sum", where=DENSE), "module-differs", "forward", DENSE, None),
    (Job(tp=2, bug="bias on each rank", where=FC2), "module-differs", "forward", FC2, None),
    (Job(tp=2, bug="shard offset", where=FC1), "weight-differs", "weight", FC1, 1),
    (Job(tp=2, marked=False, bug="shard offset", where=DENSE), "weight-differs", "weight", DENSE, 1),
    (Job(tp=2, bug="vocabulary offset"), "module-differs", "forward", "embedding", None),
    (Job(tp=2, sequence_parallel=True, bug="unsynchronised", where=NORM),
     "gradient-differs", "communication", NORM, None),
    (Job(tp=2, bug="local norm"), "gradients-scaled", "optimizer", "", None),
    (Job(tp=2, bug="corrupt", where=FC1), "module-differs", "forward", FC1, 1),
    (Job(tp=2, bug="corrupt", where=NORM), "module-differs", "forward", NORM, 1),
    (Job(tp=2, fused=True, bug="shard offset", where=QKV), "weight-differs", "weight", QKV, 1),
    (Job(tp=2, dtype=torch.bfloat16, bug="no all-reduce", where=FC2), "module-differs", "forward", FC2, None),
    (Job(dp=2, bug="sum for mean", **UNCLIPPED), "gradients-scaled", "communication", "", None),
    (Job(dp=2, bug="unreduced", where=FC1), "gradient-differs", "communication", FC1, None),
    (Job(dp=2, bug="own start", where=FC1), "weight-differs", "weight", FC1, 1),
    (Job(dp=2, bug="corrupt", where=FC1), "module-differs", "forward", FC1, 1),
    (Job(dp=2, bug="same samples"), "input-differs", "input", "", 1),
    (Job(dp=2, bug="learning rate"), "argument-differs", "optimizer", "embedding", 1),
    (Job(dp=2, bug="drifting", where=FC1), "weight-differs", "weight", FC1, 1),
    (Job(micro_batches=2, bug="mean of means"), "loss-weight-differs", "backward", "", None),
    (Job(pp=2, bug="corrupt", where=FC1), "module-differs", "forward", "layers.0.mlp.fc1", 1),
    (Job(tp=2, dp=2, bug="corrupt", where=NORM), "module-differs", "forward", NORM, 1),
    (Job(dp=4, bug="drifting", where=FC1), "weight-differs", "weight", FC1, 3),
    (Job(tp=4, bug="corrupt", where=NORM), "module-differs", "forward", NORM, 1),
    # The later layers bury this one in bfloat16's noise.
    (Job(tp=2, dtype=torch.bfloat16, bug="epsilon", where=FIRST), "module-differs", "forward", FIRST, None),
    (Job(dp=2, bug="scaled start", where=FC1), "weight-differs", "weight", FC1, 1),
]  # fmt: skip


def name_of(job):
    return f"{job.bug} {job.where} tp{job.tp} dp{job.dp} pp{job.pp} {job.marked} {job.dtype}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handwritten")
    jobs = SINGLE | {name: job for name, (job, _) in HEALTHY.items()} | {name_of(job): job for job, *_ in BUGS}
    for world in (1, 2, 4):
        chosen = {
            name: (job, {"shards": HINTS * (name == "hinted"), "level": "module" if "module level" in name else "api"})
            for name, job in jobs.items()
            if job.tp * job.dp * job.pp == world
        }
        assert all(on_ranks(world, record_all, folder, chosen))
    return folder


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_layout_matches(runs, name):
    comparison = trainprobe.compare(runs / HEALTHY[name][1], runs / name)
    assert (comparison.verdict, codes(comparison, "warning")) == ("match", []), comparison.findings
    if name == "fused alone":  # one process is compared call by call
        assert comparison.compared["target"]["not_compared"] < 0.05 * comparison.compared["target"]["calls"]
    else:
        counts = comparison.compared["layouts"]
        assert counts["activations"] > 80 and counts["gradients"] == counts["weights"] >= 2 * 29
    assert all(loss["target"] == pytest.approx(loss["bench"], rel=1e-2) for loss in comparison.losses)


@pytest.mark.parametrize(("job", "code", "phase", "module", "rank"), BUGS, ids=[name_of(job) for job, *_ in BUGS])
def test_a_planted_bug_is_placed(runs, job, code, phase, module, rank):
    reference = "bfloat16" if job.dtype == torch.bfloat16 else "unclipped" if job.max_norm == math.inf else "one"
    comparison = trainprobe.compare(runs / reference, runs / name_of(job))
    assert (*place(comparison, "phase", "module"), codes(comparison, "error")) == (phase, module, [code])
    assert rank is None or (comparison.origin["rank"], comparison.findings[0].evidence["ranks"]) == (rank, [rank])


def test_the_sharded_run_may_be_the_benchmark(runs):
    assert trainprobe.compare(runs / "sp", runs / "one").verdict == "match"
    assert place(trainprobe.compare(runs / name_of(BUGS[9][0]), runs / "one"), "module", "rank") == (FC1, 1)


def test_a_data_parallel_run_may_be_the_reference(runs):
    assert trainprobe.compare(runs / "dp", runs / "tp").verdict == "match"
    assert trainprobe.compare(runs / "dp", runs / name_of(BUGS[7][0])).origin["module"] == NORM


def test_hints_place_shards_as_megatron_s_attributes_do(runs):
    marked, hinted = (
        [(shard["whole"], shard["start"]) for shard in marker(runs / name, rank=1)["shards"]]
        for name in ("tp", "hinted")
    )
    assert marked == hinted and ([48, 32], [24, 0]) in marked
    assert marker(runs / "unmarked", rank=1)["shards"] == []


def test_a_lost_rank_is_no_match(runs, tmp_path):
    run = shutil.copytree(runs / "sp", tmp_path / "run")
    shutil.rmtree(run / "rank1")
    comparison = trainprobe.compare(runs / "one", run)
    assert (comparison.verdict, codes(comparison, "warning")) == ("inconclusive", ["rank-missing"])


def test_a_lost_rank_is_no_match_within_one_run(runs, tmp_path):
    run = shutil.copytree(runs / "tp and dp", tmp_path / "run")
    shutil.rmtree(run / "rank2")
    assert (trainprobe.compare(run).verdict, codes(trainprobe.compare(run))) == ("inconclusive", ["rank-missing"])


def test_the_command_shows_the_sign_and_writes_the_table(runs, tmp_path):
    code, output, screen = cli("compare", runs / "one", runs / name_of(BUGS[7][0]), "--json", "-o", tmp_path)
    assert (code, json.loads(output)["origin"]["module"]) == (1, NORM)
    assert "a sum over the ranks is missing" in " ".join(screen.split())
    origins = [line for line in (tmp_path / "calls.csv").read_text().splitlines() if ",origin," in line]
    assert len(origins) == 1 and NORM in origins[0]


@pytest.mark.parametrize("name", [name for name, (job, _) in HEALTHY.items() if job.tp * job.dp > 1])
def test_a_healthy_run_s_ranks_agree(runs, name):
    comparison = trainprobe.compare(runs / name)
    assert comparison.verdict == "match" and comparison.compared["replicas"]["weights"], comparison.findings


@pytest.mark.parametrize(
    ("job", "phase", "module", "rank"),
    [
        (BUGS[7][0], "communication", NORM, None),
        (BUGS[14][0], "communication", FC1, None),
        (BUGS[15][0], "weight", FC1, None),
        (BUGS[23][0], "weight", FC1, 3),
    ],
)
def test_replicas_that_differ_show_without_a_benchmark(runs, job, phase, module, rank):
    comparison = trainprobe.compare(runs / name_of(job))
    assert (*place(comparison, "phase", "module"), codes(comparison)) == (phase, module, ["replicas-differ"])
    assert rank in (None, comparison.origin["rank"])


def test_a_constant_factor_is_given_as_the_target_s_over_the_benchmark_s(runs):
    for bug, reference, factor in ((BUGS[13][0], "unclipped", 2), (BUGS[-1][0], "one", 0.5)):
        pair = runs / reference, runs / name_of(bug)
        factors = [trainprobe.compare(*order).findings[0].evidence["factor"] for order in (pair, pair[::-1])]
        assert factors == pytest.approx([factor, 1 / factor], 1e-4)
    between_replicas = trainprobe.compare(runs / name_of(BUGS[-1][0])).findings[0]
    assert between_replicas.evidence["factor"] == 0.5 and "rank 1 has 0.5 times" in between_replicas.message
    assert "factor" not in trainprobe.compare(runs / name_of(BUGS[15][0])).findings[0].evidence
