"""Buffers that are made once and used in part hold garbage, which must not count as a difference."""

import pytest
import torch
from torch import nn

import trainprobe
from tests.runs import place


class Reusing(nn.Module):
    def __init__(self, garbage, factor):
        super().__init__()
        self.linear, self.factor = nn.Linear(8, 8), factor
        self.scratch = [torch.full((999,), garbage), torch.full((999,), garbage)]

    def forward(self, x):
        x = self.linear(x)
        scores = torch.addmm(self.scratch[0][:16].view(4, 4), x, x.T, beta=0)
        self.scratch[1].narrow(0, 0, 32).copy_(x.detach().flatten() * self.factor)
        return scores * self.scratch[1].narrow(0, 0, 32).mean()


def train(garbage, factor=1.0):
    torch.manual_seed(0)
    model = Reusing(garbage, factor)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("garbage", [7.0, float("nan")])
def test_garbage_is_not_compared_and_what_is_written_is(record, garbage):
    bench = record(train, 1.0)
    assert trainprobe.compare(bench, record(train, garbage)).verdict == "match"
    assert place(trainprobe.compare(bench, record(train, garbage, 2.0)), "op") == ("torch.Tensor.mul",)
