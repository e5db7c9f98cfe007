"""Functions that saturate, on arguments so large that only a few elements lie on their steep part."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe
from tests.runs import Lambda, place

FUNCTIONS = {
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "softmax": lambda x: x.softmax(-1),
}


class Reversed(nn.Linear):
    """Adds in the other order, and so rounds in another way."""

    def forward(self, x):
        return F.linear(x.flip(-1), self.weight.flip(-1), self.bias)


def job(first, function, scale, rows, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(first(64, 32), Lambda(function), nn.Linear(32, 8))
    model[0].weight.data *= scale
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    model(torch.randn(rows, 64)).square().mean().backward()
    optimizer.step()


@pytest.mark.acceptance
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("case", [(1e3, 12, 1), (1e3, 12, 2), (1e4, 300, 0)])
def test_rounded_arguments_explain_the_result_and_the_gradient(record, name, case):
    runs = (record(job, first, FUNCTIONS[name], *case, steps="0") for first in (nn.Linear, Reversed))
    comparison = trainprobe.compare(*runs)
    assert comparison.verdict == "match", comparison.findings


@pytest.mark.acceptance
@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_an_error_in_the_steep_part_is_still_found(record, name):
    bench = record(job, nn.Linear, FUNCTIONS[name], 1e3, 300, 0, steps="0")
    target = record(job, Reversed, lambda x: FUNCTIONS[name](x * 1.02), 1e3, 300, 0, steps="0")
    assert place(trainprobe.compare(bench, target), "phase", "module") == ("forward", "1")
