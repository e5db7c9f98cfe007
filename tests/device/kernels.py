"""A small job whose middle module can be exchanged, and stand-ins for kernels that PyTorch does not see."""

import contextlib
import itertools

import torch
from torch import nn

# The server imports these once, where each test would do so again.
import trainprobe.api.collecting
import trainprobe.api.compare
import trainprobe.collect.backends.pytorch.record.hooks

WIDTH, ROWS = 48, 40
_runs = itertools.count()


@contextlib.contextmanager
def unseen():
    """As in a Triton kernel: no function mode sees the calls, and a write through `.data` raises no version."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def write(tensor, compute):
    with unseen():
        tensor.data.copy_(compute())
    return tensor


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return self.function(self, x)


def plain(module, x):
    return (x @ module.weight).tanh()


def model_with(function=plain, device="npu"):
    torch.manual_seed(0)
    layers = {"first": nn.Linear(WIDTH, WIDTH), "middle": Middle(function), "last": nn.Linear(WIDTH, WIDTH)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.to(device)


def batch(number, device="npu"):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(number)).to(device)


def loss_of(model, number):
    return model(batch(number, model.last.weight.device)).square().mean()


def train(model, before_update=lambda model: None, passes=1, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        for number in range(passes):
            loss_of(model, step * passes + number).backward()
        before_update(model)
        optimizer.step()
        optimizer.zero_grad()


@contextlib.contextmanager
def other_rounding():
    """`linear` adds in another order, as it would on another device."""
    library = torch.library.Library("aten", "IMPL")

    def linear(x, weight, bias=None):
        product = x.flip(-1) @ weight.flip(-1).t()
        return product if bias is None else product + bias

    library.impl("linear", linear, "AutogradPrivateUse1")
    try:
        yield
    finally:
        library._destroy()


def recorded(folder, job, poison=None, **options):
    """Each `poison` is other garbage in new memory. With one above 1, the run also rounds in another way."""
    from torch_npu import simulation

    path = folder / f"run{next(_runs)}"
    rounding = other_rounding() if poison and poison > 1 else contextlib.nullcontext()
    with simulation.configured(poison=poison), rounding, trainprobe.record(path, **{"steps": "0-1", **options}):
        job()
    return path


def compared(folder, bench, target, poison=66, **options):
    return trainprobe.compare(recorded(folder, bench, 1, **options), recorded(folder, target, poison, **options))


def outcome(comparison):
    """`match`, or the verdict with the first finding's place."""
    if comparison.verdict != "diverged":
        return (
            comparison.verdict if comparison.verdict == "match" else (comparison.verdict, comparison.findings[0].code)
        )
    return comparison.origin["module"], comparison.origin["phase"]


def assert_outcome(comparison, expected):
    assert outcome(comparison) == expected, [finding.message for finding in comparison.findings]
