"""Bounds that no measured boundary corrects must neither hide a fault nor raise an alarm."""

import dataclasses
import functools
import itertools

import pytest
import torch

import trainprobe
from tests.layouts.long_batches import Job, record_all
from tests.runs import codes, place
from tests.train.ranks import on_ranks

HALF = torch.bfloat16
# Only norms can be compared, but for the lengths that are powers of two.
SHALLOW, DEEP_RELU = Job("llama", 601, HALF), Job("opt", 601, layers=12)
CONVOLUTIONS, ALIGNED = Job("convolutions", 75), Job("llama", 1024, HALF, 6)
MORE = [
    ALIGNED,
    Job("llama", 601, layers=12),
    Job("llama", 601, HALF, 12),
    Job("opt", 601, HALF, 6),
    Job("mixtral", 601, layers=4),
    Job("qwen3", 415, torch.float16, 3),
    Job("gpt_neox", 333, HALF, 3),
    Job("gpt2", 301, HALF, 3),
]


def cases(always, more):
    every = [(job, []) for job in always] + [(job, pytest.mark.acceptance) for job in more]
    return [pytest.param(job, marks=marks, id="-".join(map(str, dataclasses.astuple(job)))) for job, marks in every]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("long"), itertools.count()

    @functools.cache
    def record(job, world):
        run = folder / f"run{next(numbers)}"
        on_ranks(world, record_all, {job: run}, world > 1)
        return run

    return lambda job, fault: trainprobe.compare(record(job, 1), record(dataclasses.replace(job, fault=fault), 2))


@pytest.mark.parametrize("job", cases([CONVOLUTIONS], [SHALLOW, DEEP_RELU, *MORE]))
def test_other_rounding_is_a_match(compared, job):
    comparison = compared(job, "other kernels")
    assert (comparison.verdict, codes(comparison, "warning")) == ("match", []), comparison.findings


@pytest.mark.parametrize("job", cases([CONVOLUTIONS], [SHALLOW, DEEP_RELU, *MORE]))
def test_an_unreduced_gradient_is_placed(compared, job):
    assert place(compared(job, "unreduced"), "phase", "module") == ("communication", job.where)


@pytest.mark.parametrize("job", cases([SHALLOW], [CONVOLUTIONS, DEEP_RELU, *MORE]))
def test_a_wrong_backward_pass_is_found_by_the_gradients(compared, job):
    comparison = compared(job, "scaled backward")
    assert (comparison.verdict, comparison.origin["step"]) == ("diverged", 0)


@pytest.mark.parametrize("job", cases([], [SHALLOW, Job("convolutions", 75, HALF, 6)]))
def test_a_fault_that_keeps_the_norm_is_found(compared, job):
    assert compared(job, "shifted").verdict == "diverged"


@pytest.mark.parametrize("job", cases([], [ALIGNED, Job("qwen3", 2048, HALF)]))
def test_a_fault_that_the_residual_sums_dilute_is_placed(compared, job):
    assert place(compared(job, "other base"), "phase", "module") == ("forward", "model.rotary_emb")


@pytest.mark.parametrize("job", cases([], [Job("gpt_neox", 333, HALF, 3), Job("gpt_neox", 512, HALF, 8)]))
def test_a_difference_that_nothing_clears_or_convicts_is_no_match(compared, job):
    comparison = compared(job, "other base")
    assert (comparison.verdict, codes(comparison, "warning")) == ("inconclusive", ["drifted"])
    assert any("gpt_neox.rotary_emb" in finding.message for finding in comparison.findings)
