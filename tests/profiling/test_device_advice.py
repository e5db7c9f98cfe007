"""Slowdowns that need an accelerator, in simulated traces. The simulation of the fixed job gives the true saving."""

import pytest

import trainprobe
from tests.profiling.simulated import Rank, codes, healthy


def synchronization(job, fixed):
    for _ in range(10):
        job.op("aten::linear", 2000)
        if not fixed:
            job.sync()
        for _ in range(30):
            job.op("aten::add", 3, host=40)


def host_bound(job, fixed):
    job.layers(4)
    job.sync()
    with job.inside("module: head @ model.py:30", "op"):
        for _ in range(1 if fixed else 400):
            job.op("aten::add", 1200 if fixed else 3, host=20)


def unfused_optimizer(job, fixed):
    job.layers()
    job.sync()
    with job.inside("Optimizer.step#AdamW.step"):
        for name in ["_fused_adamw_"] if fixed else "mul_ lerp_ addcmul_ sqrt div add_ addcdiv_".split() * 60:
            job.op(f"aten::{name}", 900 if fixed else 6, host=15)


def poor_overlap(job, fixed):
    job.layers()
    job.backward(after_each=lambda layer: fixed and job.collective(500, waits=False))
    job.join() if fixed else job.collective(10_000)


def small_collectives(job, fixed):
    job.layers()
    for _ in range(1 if fixed else 200):
        job.collective(60 if fixed else 30, size=4096 * (200 if fixed else 1))


def pageable_copy(job, fixed):
    kernel = f"Memcpy HtoD ({'Pinned' if fixed else 'Pageable'} -> Device)"
    job.op("aten::to", 4000 if fixed else 8000, sort="copy", kernel=kernel)
    job.layers()


def starved_loader(job, fixed):
    with job.inside("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"):
        job.host += 20 if fixed else 5000
    job.layers()


def slow_host_call(job, fixed):
    job.op("aten::unique", 50, host=10 if fixed else 6000)
    job.layers()


def play(body, fixed):
    job = Rank()
    for _ in job.steps():
        body(job, fixed)
        job.sync()
    return job


@pytest.mark.parametrize(
    "body",
    [
        synchronization,
        host_bound,
        unfused_optimizer,
        poor_overlap,
        small_collectives,
        pageable_copy,
        starved_loader,
        slow_host_call,
    ],
)
def test_a_slowdown_comes_first_with_its_true_saving_and_its_fix_is_silent(tmp_path, body):
    slow, fast = play(body, False), play(body, True)
    first = trainprobe.analyze(slow.write_kineto(tmp_path / "slow")).findings[0]
    assert (first.code, first.severity) == (body.__name__.replace("_", "-"), "error")
    assert first.evidence["saving_ms"] == pytest.approx(slow.step_ms - fast.step_ms, rel=0.3)
    assert first.code not in codes(trainprobe.analyze(fast.write_kineto(tmp_path / "fast")), "error")


def test_a_healthy_job_gets_no_finding(tmp_path):
    for rank in range(4):
        healthy(rank, 4, time=500 + 5 * rank).write_kineto(tmp_path)
    assert trainprobe.analyze(tmp_path).findings == []


def test_a_slow_loader_that_the_device_does_not_notice_is_no_finding(tmp_path):
    job = Rank()
    for _ in job.steps(6):
        starved_loader(job, fixed=False)
    assert trainprobe.analyze(job.write_kineto(tmp_path), steps="4-").findings == []


def ranks_in_lockstep(folder, extra, loading=lambda rank, step: 0):
    for rank in range(4):
        job = Rank(rank, 4)
        for step in job.steps():
            with job.inside("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"):
                job.host += loading(rank, step)
            job.layers(time=500 + extra(rank, step) / 20)
            late = [extra(other, step) + loading(other, step) for other in range(4)]
            job.collective(50 + max(late) - late[rank])
            job.sync()
        job.write_kineto(folder)
    return trainprobe.analyze(folder)


def test_the_slow_rank_is_told_from_those_that_wait(tmp_path):
    analysis = ranks_in_lockstep(tmp_path, lambda rank, step: 5000 * (rank == 1))
    (finding,) = analysis.findings
    assert (finding.code, finding.rank, finding.module, finding.op) == ("straggler", 1, "layers.*", "aten::linear")
    assert finding.evidence["saving_ms"] == pytest.approx(5, rel=0.01) and "in the same operators" in finding.message
    assert [row["role"] for row in analysis.tables["ranks"]] == ["waits", "slow", "waits", "waits"]


def test_a_stragglers_cause_is_told_once(tmp_path):
    (finding,) = ranks_in_lockstep(tmp_path, lambda rank, step: 0, lambda rank, step: 5000 * (rank == 3)).findings
    assert (finding.code, finding.rank, finding.evidence["cause"]) == ("straggler", 3, "data")


def test_ranks_that_take_turns_at_being_late_are_no_straggler(tmp_path):
    assert codes(ranks_in_lockstep(tmp_path, lambda rank, step: 5000 * (rank == step % 4))) == ["uneven-ranks"]


def test_a_stall_in_one_step_is_no_error(tmp_path):
    job = Rank()
    for step in job.steps():
        job.host += 50_000 * (step == 5)
        job.layers()
        job.sync()
    (finding,) = trainprobe.analyze(job.write_kineto(tmp_path)).findings
    assert (finding.code, finding.severity, finding.step) == ("python-stall", "warning", 5)


def test_changing_shapes_are_pointed_out(tmp_path):
    job = Rank()
    for step in job.steps():
        job.op("aten::linear", 20_000, shapes=[[100 + step, 64]])
    (finding,) = trainprobe.analyze(job.write_kineto(tmp_path)).findings
    assert (finding.code, finding.severity) == ("dynamic-shapes", "info")
    assert "[103,64] then [104,64]" in finding.message


def test_an_npu_against_a_gpu(tmp_path):
    gpu, npu = healthy().write_kineto(tmp_path / "gpu"), healthy(time=900).write_ascend(tmp_path / "npu")
    analysis = trainprobe.analyze(npu, against=gpu)
    (finding,) = analysis.findings
    assert (finding.severity, finding.code, finding.module, finding.op) == (
        "error",
        "slower",
        "layers.*",
        "aten::linear",
    )
    assert (finding.file, finding.line, finding.evidence["change_ms"]) == ("model.py", 7, 8)
    firsts = [next(iter(analysis.tables[f"changed_{name}"][0].items()))[1] for name in ("parts", "families")]
    assert firsts == ["compute", "matmul"]
    assert [finding.code for finding in trainprobe.analyze(gpu, against=npu).findings] == ["faster"]
    assert [finding.code for finding in trainprobe.analyze(gpu, against=gpu).findings] == ["same-speed"]
