"""A device that saturates makes no infinity. A kernel that clamps stands in for it."""

import pytest
import torch

import trainprobe
from tests.runs import Lambda, edit_json, fit, mlp
from tests.suite.kernels import Kernel, OtherKernels

LIMIT = torch.finfo(torch.float16).max
MASK = torch.arange(32) % 2 == 0


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (lambda x: (x * 300).square().tanh(), "inconclusive"),
        (lambda x: (x * 10).square().tanh(), "finite"),
        (lambda x: x.masked_fill(MASK, -LIMIT).softmax(-1).square(), "finite"),
        (lambda x: (x + MASK.half() * -LIMIT).softmax(-1).square(), "finite"),
    ],
)
def test_a_result_at_the_limit_is_not_called_finite(function, verdict, record):
    model = mlp(Lambda(function)).half()
    with OtherKernels(model, Kernel("pow", "1", lambda result, _: result.clamp(-LIMIT, LIMIT))):
        run = record(
            fit, model, 1, lambda model, x: model(x.half()).float().mean(), torch.optim.SGD(model.parameters())
        )
    edit_json(run / "rank0/step0/step.json", device="npu")
    trace = trainprobe.overflow(run)
    assert trace.verdict == verdict
    assert [(f.code, f.module, f.op) for f in trace.findings] == [("saturated", "1", "torch.Tensor.square")] * (
        verdict != "finite"
    )
