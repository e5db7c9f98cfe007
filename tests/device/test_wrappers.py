"""Wrappers around PyTorch's functions, as `transfer_to_npu` and MindSpeed put there."""

import functools
import sys

import pytest
import torch

import trainprobe
from tests.device.kernels import WIDTH, assert_outcome, model_with, recorded, train
from tests.runs import calls
from tests.simulated import on_device

NAMES = {
    torch: ("full", "arange", "zeros_like", "matmul", "clamp"),
    torch.Tensor: ("to", "view", "new_full", "split"),
    torch.nn.functional: ("linear", "gelu", "layer_norm"),
    torch.special: ("erf",),
}


def with_wraps(function):
    return functools.wraps(function)(bare(function))


def bare(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def twice(function):
    return with_wraps(bare(function))


def function(module, x):
    y = torch.matmul(torch.nn.functional.layer_norm(x, (WIDTH,)), module.weight).view(-1, WIDTH)
    y = torch.special.erf(y) + torch.full((WIDTH,), 0.5).to(x.device) + torch.arange(WIDTH, device=x.device) / 64
    return torch.nn.functional.gelu(
        torch.clamp(y, -1.0, max=2.0) + torch.zeros_like(y) + y.new_full((2,), 0.25).split(1)[0]
    )


@on_device
@pytest.mark.parametrize("wrap", [with_wraps, bare, twice])
def test_a_wrapper_changes_nothing_that_is_recorded(tmp_path, wrap):
    from trainprobe.collect.backends.pytorch import operators

    plain = recorded(tmp_path, lambda: train(model_with(function)))
    for owner, names in NAMES.items():
        for name in names:
            setattr(owner, name, wrap(getattr(owner, name)))
    for cached in (operators.describe, operators.stand_ins, torch.overrides.get_testing_overrides):
        cached.cache_clear()  # as in a process that has had the wrappers from its start
    wrapped = recorded(tmp_path, lambda: train(model_with(function)))
    assert [pair for pair in zip(calls(wrapped), calls(plain), strict=True) if pair[0] != pair[1]] == []
    assert_outcome(trainprobe.compare(plain, wrapped), "match")


@on_device
@pytest.mark.parametrize("name", ["view", "split"])
def test_a_wrapper_of_a_method_runs_as_often_as_without_us(tmp_path, name):
    method, seen = getattr(torch.Tensor, name), []

    def counted(*args, **kwargs):
        seen.append(sys._getframe(1).f_code.co_name)
        return method(*args, **kwargs)

    setattr(torch.Tensor, name, counted)
    recorded(tmp_path, lambda: train(model_with(function)))
    assert seen.count("function") == 2
    assert not {"_operator_called", "run_once", "around_operator", "_record"}.intersection(seen)


@on_device
def test_wrappers_with_a_signature_of_their_own_or_without_a_name(tmp_path):
    from trainprobe.collect.backends.pytorch import operators

    plain, erf = recorded(tmp_path, lambda: train(model_with(function))), torch.special.erf
    torch.special.erf = lambda x: erf(x)
    torch.cumsum = functools.partial(torch.cumsum)  # PyTorch's table of signatures fails on this
    for cached in (operators.describe, operators.stand_ins, torch.overrides.get_testing_overrides):
        cached.cache_clear()
    wrapped = recorded(tmp_path, lambda: train(model_with(function)))
    assert [(call["op"], call["line"]) for call in calls(wrapped)] == [
        (call["op"], call["line"]) for call in calls(plain)
    ]


@on_device
def test_what_a_wrapper_computes_itself_is_placed_in_it(tmp_path):
    gelu = torch.nn.functional.gelu

    def wrong(*args, **kwargs):
        result = gelu(*args, **kwargs)
        return result * 1.01

    plain = recorded(tmp_path, lambda: train(model_with(function)))
    torch.nn.functional.gelu = wrong
    origin = trainprobe.compare(plain, recorded(tmp_path, lambda: train(model_with(function)))).origin
    assert origin["line"] == wrong.__code__.co_firstlineno + 2
