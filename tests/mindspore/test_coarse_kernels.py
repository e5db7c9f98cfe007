"""MindSpore's CPU kernels approximate the exponential. That is no fault, and must not hide one."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops

import trainprobe
from tests.mindspore import operator_ports
from tests.runs import codes, place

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


def compare_blocks(record, original, port):
    runs = (
        record(fit, lambda b=block: b, (24, 8))
        for fit, block in ((operator_ports.fit_original, original), (operator_ports.fit_port, port))
    )
    return trainprobe.compare(*runs)


@pytest.mark.parametrize(("gain", "shift", "factor"), [(3, 0, 1.0005), (0.2, 4.5, 1.003), (0.5, 0, 1.00002)])
def test_tanh_is_allowed_its_error_only_where_it_has_it(gain, shift, factor, record):
    def original(x):
        return torch.tanh(x * gain + shift)

    assert compare_blocks(record, original, lambda x: ops.tanh(x * gain + shift)).verdict == "match"
    assert compare_blocks(record, original, lambda x: ops.tanh(x * gain + shift) * factor).verdict == "diverged"


def masked_row(row):
    mask = np.zeros((24, 8), bool)
    mask[row], mask[:, 5:] = True, True
    return mask


def softmax_port(mask):
    return lambda x: ops.softmax(x.masked_fill(ms.Tensor(mask), -np.inf), -1)


def spoils_later_rows():
    return abs(softmax_port(masked_row(3))(ops.ones((24, 8))).asnumpy()[-1].sum() - 1) > 0.1


def test_zeros_for_a_fully_masked_row_are_no_fault(record):
    mask = masked_row(-1)
    if np.isnan(softmax_port(mask)(ops.ones((24, 8))).asnumpy()).any():
        pytest.skip("this machine's kernel gives NaN, as PyTorch's does")

    def original(x, fill):
        return x.masked_fill(torch.tensor(mask), fill).softmax(-1)

    comparison = compare_blocks(record, lambda x: original(x, -np.inf).nan_to_num(), softmax_port(mask))
    assert comparison.verdict == "match", comparison.findings
    comparison = compare_blocks(record, lambda x: original(x, torch.finfo().min), softmax_port(mask))
    assert (comparison.verdict, codes(comparison)[0]) == ("inconclusive", "masked-row"), comparison.findings


def test_wrong_rows_after_it_are_a_fault(record):
    if not spoils_later_rows():
        pytest.skip("this machine's kernel keeps the rows apart")
    mask = masked_row(3)
    comparison = compare_blocks(
        record, lambda x: x.masked_fill(torch.tensor(mask), -np.inf).softmax(-1).nan_to_num(), softmax_port(mask)
    )
    assert comparison.verdict == "diverged" and "use a finite mask" in comparison.findings[0].message
