"""What outlives a step: the optimizer's state, a moving average of the weights, and tied weights."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import trainprobe
from tests.runs import codes, data, fit, mlp, place
from tests.suite.kernels import OtherKernels


def train(after_step=lambda model, optimizer, step: None, *, other=True, model=None, optimizer=None):
    model = model or mlp()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-3, foreach=False)
    with OtherKernels(model, rounds_differently=other):
        for step in range(3):
            model(data(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                after_step(model, optimizer, step)


def _changing_state(change):
    def after_step(model, optimizer, step):
        for state in optimizer.state.values() if step == 1 else ():
            state["exp_avg"] = change(state["exp_avg"])

    return after_step


STATE_FAULTS = {
    "rounded": (_changing_state(lambda moment: moment.bfloat16().float()), "`exp_avg` differs"),
    "zeroed": (_changing_state(torch.zeros_like), "`exp_avg` differs"),
    "lost": (lambda model, optimizer, step: step == 1 and optimizer.state.clear(), "only the benchmark has any"),
}


@pytest.mark.parametrize("name", STATE_FAULTS)
def test_optimizer_state_that_changes_between_steps(name, record):
    after_step, words = STATE_FAULTS[name]
    comparison = trainprobe.compare(record(lambda: train(other=False)), record(train, after_step))
    assert (place(comparison, "phase", "step"), codes(comparison, "error")) == (("optimizer", 2), ["state-differs"])
    assert words in comparison.findings[0].message


class Momentum(torch.optim.Optimizer):
    def __init__(self, weights, dtype):
        super().__init__(weights, {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["speed"] = (0.9 * self.state[weight].get("speed", 0) + weight.grad).to(self.dtype)
            weight -= 1e-6 * self.state[weight]["speed"]


def test_optimizer_state_in_a_lower_dtype(record):
    def job(dtype):
        train(model=(model := mlp()), optimizer=Momentum(model.parameters(), dtype))

    comparison = trainprobe.compare(record(job, torch.float32), record(job, torch.bfloat16))
    assert codes(comparison, "error") == ["state-differs"] and "bfloat16" in comparison.findings[0].message


def test_a_resumed_job_is_no_fault_but_lost_state_is(record):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    fit(model, 5, optimizer=optimizer)

    def resumed(with_state):
        again = copy.deepcopy(model)
        new = torch.optim.Adam(again.parameters(), lr=1e-2)
        if with_state:
            new.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return record(fit, again, 3, None, new)

    comparison = trainprobe.compare(record(fit, mlp()), resumed(True))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["resumed"])
    assert trainprobe.compare(resumed(True), resumed(True)).verdict == "match"
    assert codes(trainprobe.compare(resumed(True), resumed(False)), "error") == ["state-differs"]


def _averaging(update):
    def job():
        model = mlp()
        averages = [weight.detach().clone() for weight in model.parameters()]

        def after_step(model, optimizer, step):
            averages[:] = update(averages, list(model.parameters()))

        train(after_step, model=model)

    return job


def _each(update):
    return _averaging(lambda averages, weights: list(map(update, averages, weights)))


def _averaged_model(decay):
    def job():
        model = mlp()
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay))
        train(lambda *_: average.update_parameters(model), model=model)

    return job


AVERAGES = {
    "out-of-place": (_each(lambda a, w: 0.999 * a + 0.001 * w), True),
    "through-data": (_each(lambda a, w: a.mul_(0.999).add_(w.data, alpha=0.001)), True),
    "for-each": (
        _averaging(lambda averages, weights: torch._foreach_lerp_(averages, weights, 0.001) or averages),
        True,
    ),
    "pytorch's": (_averaged_model(0.999), True),
    "wrong-sign": (_each(lambda a, w: a.add_(0.001 * (a - w))), False),
    "shares-swapped": (_each(lambda a, w: a.lerp_(w, 0.999)), False),
    "other-decay": (_averaged_model(0.9999), False),
    "in-bfloat16": (_each(lambda a, w: (0.999 * a + 0.001 * w).bfloat16()), False),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_a_moving_average_is_compared_however_it_is_written(name, record):
    job, is_right = AVERAGES[name]
    comparison = trainprobe.compare(record(_each(lambda a, w: a.lerp_(w, 0.001))), record(job))
    assert codes(comparison, "error") == ([] if is_right else ["average-differs"]), comparison.findings
    assert comparison.verdict == ("match" if is_right else "diverged")


@pytest.mark.parametrize("is_loaded", [True, False])
def test_weights_that_are_tied_in_one_run_only(is_loaded, record):
    def job(ties):
        torch.manual_seed(2)
        model = mlp(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
        if ties or is_loaded:
            model[3].weight = model[1].weight if ties else nn.Parameter(model[1].weight.detach().clone())
        fit(model)

    runs = record(job, True), record(job, False)
    for comparison in (trainprobe.compare(*runs), trainprobe.compare(*runs[::-1])):
        assert (place(comparison, "phase", "module"), codes(comparison)[0]) == (("weight", "3"), "tying-differs")
    assert trainprobe.compare(runs[0], record(job, True)).verdict == "match"
