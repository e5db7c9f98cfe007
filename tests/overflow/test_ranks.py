"""Overflows planted on one of four real ranks."""

import math
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainprobe
from tests.layouts.cluster import dask_cluster
from tests.layouts.wrapped import wrap
from tests.overflow.test_pytorch import place, scaled
from tests.runs import Lambda, cli, data, fit, mlp
from tests.train.ranks import on_ranks

GUILTY = 2
FAULTS = {
    "forward": lambda x: x.relu().log(),
    "backward": lambda x: (x * (x > 0)).sqrt(),
    "none": torch.tanh,
}
QUICK = [("ddp", "backward", "api"), ("ddp", "none", "api"), ("ddp", "backward", "two ranks")]
CASES = [
    *QUICK,
    *(("ddp", fault, "api") for fault in ("forward", "weight", "scaler", "stuck")),
    ("ddp", "backward", "module"),
    *((f"fsdp{n}", fault, level) for n in (1, 2) for fault in ("backward", "weight") for level in ("api", "module")),
    *(("fsdp2", fault, "api") for fault in ("forward", "none")),
    *(("pipeline", fault, "api") for fault in FAULTS),
    ("pipeline", "forward", "module"),
    *(("tensor", fault, "api") for fault in FAULTS),
    ("sum", "none", "api"),
]


class Late(nn.Module):
    """Goes wrong on one rank, in step 1."""

    def __init__(self, fault, passes_per_step=1):
        super().__init__()
        self.fault, self.healthy_passes = FAULTS.get(fault, torch.tanh), passes_per_step

    def forward(self, x):
        self.healthy_passes -= 1
        return self.fault(x) if self.healthy_passes < 0 and dist.get_rank() == GUILTY else x.tanh()


def pipeline(fault):
    from torch.distributed import pipelining

    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(16, 16), Late(fault, 2), nn.Linear(16, 16))
    shape = torch.empty(6, 16, requires_grad=rank > 0), torch.empty(6, 16, requires_grad=True)
    stage = pipelining.PipelineStage(model, rank, 4, torch.device("cpu"), input_args=shape[0], output_args=shape[1])
    schedule, optimizer = pipelining.ScheduleGPipe(stage, 2, nn.MSELoss()), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        schedule.step(*[data(step)] * (rank == 0), **({"target": data(9)} if rank == 3 else {}))
        optimizer.step()
        optimizer.zero_grad()


def train(layout, fault):
    rank = dist.get_rank()
    if layout == "pipeline":
        return pipeline(fault)
    if layout == "sum":
        result = mlp()(data()).half().clamp(-1, 1) * 6e4
        dist.all_reduce(result := result.detach())
        return mlp()(torch.cat([result, result], 1).float()).sum().backward()
    model = mlp(Late(fault))
    if fault in ("scaler", "stuck"):
        odd = (lambda x: x * 30) if fault == "scaler" else FAULTS["backward"]
        return scaled(wrap(mlp(Lambda(odd if rank == GUILTY else torch.tanh)), "ddp"), 7, 2.0**14)
    if layout == "tensor":
        from torch.distributed.tensor import parallel

        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        return fit(parallel.parallelize_module(model, dist.init_device_mesh("cpu", (4,)), plan))
    wrapped = wrap(model, layout)
    if fault == "weight" and rank == GUILTY:
        weight = (wrapped._flat_param if layout == "fsdp1" else model[2].weight).data
        getattr(weight, "_local_tensor", weight).view(-1)[1] = math.nan
    return fit(wrapped, 3, lambda m, x: m(x + rank).square().mean())


def record_all(folder, cases):
    dist.init_process_group("gloo")
    for layout, fault, level in cases:
        options = {"ranks": "0,1"} if level == "two ranks" else {"level": level}
        with trainprobe.record(folder / f"{layout}-{fault}-{level}", steps="all", **options):
            train(layout, fault)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    """Starting ranks is what takes time, so they record many cases at once."""
    folder = tmp_path_factory.mktemp("ranks")

    def run_of(*case):
        if not (path := folder / "-".join(case)).exists():
            on_ranks(4, record_all, folder, QUICK if case in QUICK else CASES[len(QUICK) :])
        return path

    return run_of


def cases(*faults):
    chosen = [case for case in CASES if case[1] in faults and case[0] != "sum" and case[2] != "two ranks"]
    params = [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.acceptance) for case in chosen]
    return pytest.mark.parametrize(("layout", "fault", "level"), params)


@cases("forward", "backward")
def test_it_is_followed_to_its_rank(run_of, layout, fault, level):
    trace = trainprobe.overflow(run_of(layout, fault, level))
    op = "Late" if level == "module" else {"forward": "log", "backward": "sqrt"}[fault]
    assert place(trace)[1:] == (fault, "1", op)
    assert (trace.origin["rank"], trace.origin["step"], trace.findings[0].evidence["ranks"]) == (GUILTY, 1, [GUILTY])
    assert [finding.severity for finding in trace.findings].count("error") == 1


@cases("none")
def test_healthy_ranks(run_of, layout, fault, level):
    trace = trainprobe.overflow(run_of(layout, fault, level))
    assert trace.verdict == "finite" and {finding.severity for finding in trace.findings} <= {"info"}


@cases("weight")
def test_one_ranks_weight(run_of, layout, fault, level):
    trace = trainprobe.overflow(run_of(layout, fault, level))
    assert place(trace)[:2] == ("non-finite-weight", "weight") and trace.origin["rank"] == GUILTY
    assert trace.origin["module"] == "2" or layout == "fsdp1"  # its flat weight is the whole model's


@pytest.mark.acceptance
def test_a_sum_that_no_rank_is_guilty_of(run_of):
    trace = trainprobe.overflow(run_of("sum", "none", "api"))
    assert place(trace) == ("range-overflow", "communication", "", "all_reduce")


@pytest.mark.acceptance
def test_one_rank_makes_all_scalers_skip(run_of):
    trace = trainprobe.overflow(run_of("ddp", "scaler", "api"))
    assert trace.findings == [] and 0 < len(trace.read["skipped"]) < 7
    trace = trainprobe.overflow(run_of("ddp", "stuck", "api"))
    assert place(trace) == ("scaler-stuck", "backward", "1", "sqrt") and trace.origin["rank"] == GUILTY


def test_a_rank_that_was_not_recorded(run_of):
    trace = trainprobe.overflow(run_of("ddp", "backward", "two ranks"))
    assert (trace.verdict, trace.origin, trace.findings[0].code) == ("non-finite", None, "rank-not-recorded")
    assert 'steps="1", ranks="0,2-3"' in trace.findings[0].evidence["command"]


@cases("forward", "backward")
def test_the_guilty_ranks_folder_is_lost(run_of, tmp_path, layout, fault, level):
    shutil.copytree(run_of(layout, fault, level), tmp_path / "run", ignore=shutil.ignore_patterns(f"rank{GUILTY}"))
    finding = trainprobe.overflow(tmp_path / "run").findings[0]
    if (layout, fault) == ("tensor", "backward"):  # the other ranks' shards see it only in the next step
        assert finding.step == 2
    assert finding.code == "rank-not-recorded" and f"rank {GUILTY} was not" in finding.message


def test_a_lost_folder_is_no_all_clear(run_of, tmp_path):
    shutil.copytree(run_of("ddp", "none", "api"), tmp_path / "run", ignore=shutil.ignore_patterns("rank[23]"))
    code, out, _ = cli("overflow", tmp_path / "run")
    assert code == 2 and "no step of rank 2-3" in out


@pytest.mark.acceptance
def test_ranks_are_read_in_other_processes(run_of, tmp_path):
    run = run_of("fsdp2", "backward", "api")
    with dask_cluster(tmp_path) as address:
        assert cli("overflow", run, "--cluster", address) == (screen := cli("overflow", run))
    assert screen[0] == 1 and "step 1, rank 2" in screen[1]
