"""Copies to the host that land only when the job waits for the device."""

import types

import pytest
import torch

from tests.device.kernels import WIDTH, assert_outcome, compared, model_with, recorded, train
from tests.runs import calls, tensors
from tests.simulated import on_device

COPIES = {
    "to": lambda x: x.to("cpu", non_blocking=True),
    "positional": lambda x: x.to("cpu", torch.float64, True),
    "copy_": lambda x: torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True),
    "into a slice": lambda x: torch.empty(2 * WIDTH, pin_memory=True)[:WIDTH].copy_(x, True),
    "then a view": lambda x: x.to("cpu", non_blocking=True).view(2, -1).t()[:, 0].unsqueeze(0),
    "foreach": lambda x: (torch._foreach_copy_([y := torch.empty(WIDTH, pin_memory=True)], [x], non_blocking=True), y)[
        1
    ],
}


def job(form, device="npu", factor=1.0):
    def function(module, x):
        sums = COPIES[form](x.detach().square().sum(0) * factor)
        torch.npu.synchronize()
        return x @ module.weight / sums.mean().float().to(x.device)

    return lambda: train(model_with(function, device))


@on_device
@pytest.mark.parametrize("form", COPIES)
def test_a_copy_is_recorded_as_it_will_land(tmp_path, form):
    for device in ("npu", "cpu"):
        assert_outcome(compared(tmp_path, job(form, device), job(form)), "match")
    run = recorded(tmp_path, job(form), 255)
    assert not any(tensor["nans"] for tensor in tensors(run))
    (mean,) = calls(run, op="torch.Tensor.mean", phase="forward", module="middle")
    assert tensors(run)[mean["inputs"][0]]["norm"] > 0


@on_device
def test_a_job_that_does_not_wait_is_left_as_it_is(tmp_path):
    def hasty(module, x):
        sums = x.detach().square().sum(0).to("cpu", non_blocking=True)
        return x @ module.weight / sums.mean().to(x.device)

    comparison = compared(tmp_path, lambda: train(model_with(hasty, "cpu")), lambda: train(model_with(hasty)))
    assert_outcome(comparison, ("middle", "forward"))


class Router(torch.nn.Module):
    def forward(self, x):
        return (x > 0).sum(0).to("cpu", non_blocking=True)


@on_device
@pytest.mark.parametrize("level", ["api", "module"])
def test_a_copy_that_leaves_its_module_before_it_lands(tmp_path, level):
    def routed():
        def function(module, x):
            counts = module.router(x)
            torch.npu.synchronize()
            return x @ module.weight / counts.sum().item()

        model = model_with(function)
        model.middle.router = Router()
        train(model)

    assert_outcome(compared(tmp_path, routed, routed, level=level), "match")


@on_device
def test_the_flight_recorder_reads_a_loss_only_once_it_has_landed(tmp_path):
    from torch_npu import simulation

    from trainprobe.collect.backends.pytorch.flight_recorder.hooks import follow
    from trainprobe.collect.flight_recorder.recorder import FlightRecorder, entry_of

    recorder, written = FlightRecorder(types.SimpleNamespace(folder=str(tmp_path), types={"numerics"})), []
    recorder._write_loss = lambda step, entry: written.append(entry)
    follow(recorder)
    weight = torch.ones(4, device="npu", requires_grad=True)
    with simulation.configured(poison=255):
        for factor in (1, 2, 3):
            (weight * factor).sum().backward()
    assert not written
    torch.npu.synchronize()
    recorder.close()
    assert written == [entry_of(loss) for loss in (4.0, 8.0, 12.0)]
