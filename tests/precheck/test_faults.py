"""Planted wrong kernels are found, and nothing else is blamed."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.precheck.checking import blamed, call, randn, statuses
from tests.precheck.kernels import FAULTS, Wrong, WrongKernels, run_job
from tests.runs import tensors
from tests.suite.faults import scaled
from trainprobe.replay.signatures import LARGE

QUICK = {
    "dropout-wrong-rate",
    "later-step-large-values",
    "max-pool-gradient-shifted",
    "float16-gradient-flushed",
    "float16-softmax-overflows",
    "bfloat16-gelu-gradient",
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.acceptance) for n in FAULTS])
def test_a_wrong_kernel_is_named(check, name):
    fault = FAULTS[name]
    result = check(run_job, fault.job, fault)
    assert blamed(result) and all(fault.blames(*found) for found in blamed(result)), result.findings
    assert result.findings[0].step == fault.job.steps - 1


def test_a_signature_is_checked_again_within_a_step_only_when_its_range_changes(check):
    factors = [1, 1.2, 0.5, 4, 3, 1e-4]
    inputs = [randn(8, 32) * factor for factor in factors]
    result = check(call, lambda *inputs: [x.tanh() for x in inputs], *inputs)
    largest = [case.inputs[0].largest / inputs[0].abs().max().item() for case, _ in result.checks]
    assert (result.signatures, largest) == (1, pytest.approx([1, 4, 1e-4]))
    assert sum(bool(row["whole"]) for row in tensors(check.run)) == 3 * 4


@pytest.mark.parametrize(
    ("rows", "first", "found"),
    [(8, 3, 3), (8, 11, 12), pytest.param(LARGE // 32 + 1, 2, 4, marks=pytest.mark.acceptance), (8, 14, None)],
    ids=["early", "late", "large", "never"],
)
def test_a_call_that_goes_wrong_later_is_found(check, rows, first, found):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.SiLU())

    def train():
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(14 if rows == 8 else 5):
            with WrongKernels(*[Wrong(None, "silu", scaled(0.02), "")] * (step >= first)):
                model(randn(rows, 32)).mean().backward()
            optimizer.step()

    result = check(train, only=["torch.nn.functional.silu"])
    assert [finding.step for finding in result.findings] == [found] * (found is not None)
    assert [case.step for case, _ in result.checks] == ([*range(10), 12] if rows == 8 else [0, 1, 4])


def test_gradients_are_checked_after_an_evaluation_and_a_step_that_overflowed(check):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.SiLU())
    scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20)

    def train():
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        with WrongKernels(Wrong(None, "silu_backward", scaled(0.02), "", "backward")):
            for _ in range(2):
                with torch.autocast("cpu", torch.float16, cache_enabled=False):
                    with torch.no_grad():
                        model(randn(8, 32))
                    loss = model(randn(8, 32)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

    result = check(train)
    assert blamed(result) == {("torch.nn.functional.silu", "backward")}
    assert result.findings[0].step == 1


def test_what_is_written_in_place_is_judged(check):
    class WrongStatistics(WrongKernels):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func.overloadpacket.__name__ == "native_batch_norm":
                args[4].mul_(1.001)
            return result

    def normalise(x):
        return F.batch_norm(x, torch.zeros(16), torch.ones(16), training=True)

    (finding,) = check(functools.partial(call, normalise, randn(8, 16), around=WrongStatistics)).findings
    assert (finding.severity, finding.evidence["tensor"]) == ("error", "running_var")


def test_a_replaced_operator_is_judged_by_the_originals_meaning(check, monkeypatch):
    real_silu, outputs = F.silu, []

    def gelu(input):
        return input * (1 + torch.erf(input * 0.5**0.5)) / 2

    def silu(input, *, factor=1.01, inplace=False):
        return real_silu(input) * factor

    def model(x):
        outputs.append(silu(F.gelu(x)))  # bound early, as transformers binds its activations
        return outputs[-1]

    monkeypatch.setattr(F, "gelu", gelu)
    monkeypatch.setattr(F, "silu", silu)
    result = check(call, model, randn(8, 32))
    assert statuses(result) == {"gelu": "pass", "silu": "error"}
    assert all(verdict.has_backward for _, verdict in result.checks)
    check(call, model, randn(8, 32), online=False)
    call(model, randn(8, 32))
    assert all(torch.equal(output, outputs[-1]) for output in outputs) and silu.__code__.co_name == "silu"


def test_the_dtype_is_blamed_where_the_cpu_does_no_better(check):
    """PyTorch's CPU kernel adds an embedding's gradients up in bfloat16."""

    def embed(weight):
        return F.embedding(torch.zeros(4096, dtype=torch.long), weight).sum()

    result = check(call, embed, randn(4, 64, dtype=torch.bfloat16))
    assert [(f.severity, f.code) for f in result.findings] == [("warning", "imprecise-dtype")]
