"""Ways to train that look like faults to a simple rule, each beside the fault that it looks like."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import trainprobe
from tests.health.jobs import Decoder, Job, findings
from tests.health.test_ranks import whole_job
from tests.runs import cli, data, mlp
from tests.train.ranks import on_ranks


class NarrowAdam(torch.optim.Optimizer):
    """Its moments are in float32, and its weights in bfloat16."""

    def __init__(self, weights, noise):
        super().__init__(weights, {"lr": 1e-5})
        self.noise = noise

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, gradient = self.state[weight], weight.grad.float()
            state["square"] = 0.9 * state.get("square", gradient**2) + 0.1 * gradient**2
            exact = weight.float() - 1e-5 * gradient / (state["square"].sqrt() + 1e-12)
            if self.noise is not None:
                exact = ((exact.view(torch.int32) + self.noise(exact.shape)) & -65536).view(torch.float32)
            weight.copy_(exact)


def hidden_noise(generator=np.random.default_rng(0)):  # noqa: B008
    return lambda shape: torch.from_numpy(generator.integers(0, 65536, tuple(shape), np.int32))


@pytest.mark.parametrize(
    ("noise", "expected"),
    [
        (lambda shape: torch.randint(65536, shape, dtype=torch.int32), []),
        (hidden_noise(), []),
        (None, ["update-rounds-away"]),
    ],
    ids=["stochastic", "stochastic, from a generator of its own", "to the nearest"],
)
def test_stochastic_rounding_loses_no_update(noise, expected, tmp_path):
    job = Job(lambda: Decoder().bfloat16(), lambda model: NarrowAdam(model.parameters(), noise), steps=9)
    assert [finding.code for finding in findings(job.monitored(tmp_path, interval=2))] == expected


LOCAL = {  # the period, and the findings
    "every 4": (4, ["replicas-averaged"]),
    "every 2": (2, []),
    "every 7, by hand": (7, ["replicas-averaged"]),
    "never": (1000, ["replicas-drift"]),
    "one weight is left out": (4, ["replicas-drift"]),
    "it stops": (2, ["replicas-drift"]),
}


def _local_sgd(kind):
    model, period = mlp(), LOCAL[kind][0]
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    averager = PeriodicModelAverager(period, warmup_steps=period - 1) if period > 1 else None
    for step in range(22):
        model(data(2 * step + dist.get_rank())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if "by hand" in kind:
            for weight in weights if step % period == period - 1 else ():
                dist.all_reduce(weight.data)
                weight.data /= 2
        elif kind != "it stops" or step < 6:
            for weight in weights:
                weight.grad = torch.zeros_like(weight)  # the averager passes over weights without one
            averager.average_parameters(weights[:-1] if "left out" in kind else weights)
            optimizer.zero_grad()


class Stage(nn.Module):
    def __init__(self, numbers):
        super().__init__()
        self.positions = nn.Softmax(-1)  # each stage has its own, as it has a rotary table
        self.layers = nn.ModuleList()
        for number in numbers:
            torch.manual_seed(number)
            self.layers.append(nn.Sequential(nn.Linear(16, 16), nn.Tanh()))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x + self.positions(torch.arange(16.0)))
        return x


def _pipeline(numbers, fault=False):
    model, is_last = Stage(numbers), numbers[-1] == 3
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(24):
        x = data(step)
        if numbers[0]:
            dist.recv(x, 0)
        if fault and is_last and step == 15:
            model.layers[1][0].weight.data *= 1.5
        result = model(x.requires_grad_())
        if is_last:
            result.square().mean().backward()
            _ = numbers[0] and dist.send(x.grad, 0)
        else:
            dist.send(result.detach(), 1)
            dist.recv(gradient := torch.empty_like(result), 1)
            result.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()


def _jobs(folder):
    dist.init_process_group("gloo")
    for kind in LOCAL:
        with trainprobe.monitor(folder / kind, interval=3, recordings=0):
            _local_sgd(kind)
    for name in ("pipeline", "faulty pipeline"):
        with trainprobe.monitor(folder / name, interval=3, recordings=0):
            _pipeline([2 * dist.get_rank(), 2 * dist.get_rank() + 1], "faulty" in name)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_ranks(2, _jobs, folder)
    return folder


@pytest.mark.parametrize("kind", LOCAL)
def test_local_sgd_is_judged_where_it_averages(kind, runs):
    assert [finding.code for finding in findings(runs / kind)] == LOCAL[kind][1]
    code, out, _ = cli("monitor", runs / kind)
    assert code == ("replicas-drift" in LOCAL[kind][1]) and out.startswith("UNHEALTHY" if code else "HEALTHY")


def test_a_wrong_gradient_that_reaches_no_weight_is_not_blamed_on_the_loss(tmp_path):
    for factor in (1, 3):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Tanh(), nn.Identity(), nn.Tanh(), nn.Linear(16, 16))
        model[2].register_forward_pre_hook(lambda _, given, by=factor: given[0] * by - given[0].detach() * (by - 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with trainprobe.monitor(tmp_path / str(factor), interval=3, recordings=0):
            for step in range(12):
                model(data(step).requires_grad_()).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    found = trainprobe.compare(tmp_path / "1", tmp_path / "3").findings[0]
    assert found.module == "1" and "the gradient that reaches module `1` is 3 times" in found.message


def test_stages_with_the_same_names_are_numbered_through(runs, tmp_path):
    with trainprobe.monitor(tmp_path, interval=3):
        _pipeline([0, 1, 2, 3])
    (found, two), (_, one) = whole_job(runs / "pipeline"), whole_job(tmp_path)
    assert found == []
    for metric in ("weight.norm", "gradient.norm", "update.ratio"):
        assert two[3].named(metric) == pytest.approx(one[3].named(metric), 1e-4)
    assert two[3].named("activation.rms")["layers.3"] == pytest.approx(one[3].named("activation.rms")["layers.3"])
    assert trainprobe.compare(tmp_path, runs / "pipeline").verdict == "match"
    assert trainprobe.compare(tmp_path, runs / "faulty pipeline").origin["module"] == "layers.3.0"
