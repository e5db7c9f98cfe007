"""A fault in a cast or a sum is placed even if it is no larger than the error that came in."""

import contextlib

import pytest
import torch
from torch import nn

import trainprobe
from tests.runs import Lambda, fit
from tests.suite.faults import scaled
from tests.suite.kernels import OtherKernels
from tests.suite.planting import Planted, exact_noise, places

CALLS = {
    "add": lambda x: x + x.flip(0),
    "sub": lambda x: x - 0.5 * x.flip(0),
    "double": lambda x: x.double().float(),
    "div": lambda x: x / 3,
}


def job(run, function, *, other=False, fault=None):
    """The sines make the rounding of the products a hundred times as large, in both passes."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 16), Lambda(lambda x: (x * 100).sin()), Lambda(function), nn.Linear(16, 16), nn.Tanh()
    )
    planted = Planted(model, fault) if fault else contextlib.nullcontext()
    with planted, trainprobe.record(run, steps=[0], overwrite=True), OtherKernels(model, rounds_differently=other):
        fit(model, 1, lambda model, x: (model(x) * 30).sin().sum())
    return run


@pytest.mark.parametrize("kind", [exact_noise, scaled])
@pytest.mark.parametrize("name", CALLS)
def test_a_fault_as_large_as_the_inherited_error(name, kind, tmp_path):
    bench, healthy = job(tmp_path / "bench", CALLS[name]), job(tmp_path / "healthy", CALLS[name], other=True)
    assert trainprobe.compare(bench, healthy).verdict == "match"
    chosen = [place for place in places(bench, healthy) if place.module == "2" and name in place.op]
    assert chosen and all(place.noise > 2e-6 for place in chosen)
    for place in chosen:
        faulty = job(tmp_path / "faulty", CALLS[name], other=True, fault=(place, kind(place.noise)))
        assert place.is_named_by(trainprobe.compare(bench, faulty).origin)


def test_a_constant_factor_is_placed_nearer_to_the_noise_than_other_errors(tmp_path):
    def faulty(kind, size):
        return trainprobe.compare(
            bench, job(tmp_path / "faulty", torch.nn.functional.gelu, other=True, fault=(place, kind(size)))
        )

    bench, healthy = (
        job(tmp_path / "bench", torch.nn.functional.gelu),
        job(tmp_path / "healthy", torch.nn.functional.gelu, other=True),
    )
    place = next(place for place in places(bench, healthy) if (place.module, place.phase) == ("2", "forward"))
    explained = faulty(scaled, 1e-3).first_origin.expected
    assert place.is_named_by(faulty(scaled, 1.9 * explained).origin)
    assert not place.is_named_by(faulty(exact_noise, 1.9 * explained).origin)


@pytest.mark.parametrize("function", [lambda x: x + 1e-3, lambda x: (x[:6].mul_(3), x)[1], lambda x: x + x[0]])
def test_a_call_that_is_no_sum_of_its_whole_inputs_raises_no_alarm(function, tmp_path):
    runs = [job(tmp_path / str(other), lambda x: function(x.clone()), other=other) for other in (False, True)]
    assert trainprobe.compare(*runs).verdict == "match"
