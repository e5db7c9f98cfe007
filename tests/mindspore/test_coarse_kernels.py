"""MindSpore's CPU kernels approximate the exponential. That is no fault, and must not hide one."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops

import trainprobe
from tests.runs import place

INPUTS = np.random.default_rng(0).normal(size=(80, 64)).astype(np.float32)
WEIGHT = np.linspace(0.5, 1.5, 64, dtype=np.float32)


def fit_original(name, axis):
    class Original(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(WEIGHT))

        def forward(self, x):
            return (getattr(torch.nn.functional, name, None) or getattr(torch, name))(x * self.weight, *axis)

    model = Original()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.tensor(INPUTS)).square().mean().backward()
    optimizer.step()


def fit_port(name, axis, factor=None):
    class Port(nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight = ms.Parameter(ms.Tensor(WEIGHT))

        def construct(self, x):
            result = getattr(ops, name)(x * self.weight, *axis)
            return result if factor is None else result * factor

    model = Port().set_train()
    optimizer = nn.SGD(model.trainable_params(), 0.1)
    optimizer(ms.value_and_grad(lambda x: model(x).square().mean(), None, optimizer.parameters)(ms.Tensor(INPUTS))[1])


@pytest.mark.parametrize("name", ["exp", "softmax", "log_softmax", "sigmoid", "silu", "softplus", "logsigmoid"])
def test_a_correct_port_matches_and_an_error_of_one_in_fifty_thousand_does_not(name, record):
    axis = [-1] * name.endswith("softmax")
    original, port = record(fit_original, name, axis), record(fit_port, name, axis)
    for comparison in (trainprobe.compare(original, port), trainprobe.compare(port, original)):
        assert comparison.verdict == "match", comparison.findings[0]
    assert place(trainprobe.compare(original, record(fit_port, name, axis, 1.00002)), "phase", "step") == ("forward", 0)
