"""Subclasses of GradScaler that override the methods which the collectors hook."""

import inspect

import pytest
import torch
from torch.amp import GradScaler

import trainprobe
from tests.device.kernels import assert_outcome, compared, loss_of, model_with, recorded, unseen
from tests.runs import marker
from tests.simulated import on_device
from trainprobe.store.run.reader import open_run

METHODS = ("scale", "unscale_", "step")


def without_super():
    """As torch_npu's."""
    return type("Scaler", (GradScaler,), {name: inspect.unwrap(getattr(GradScaler, name)) for name in METHODS})


def with_super():
    class Scaler(GradScaler):
        def scale(self, outputs, *, note=None):
            return super().scale(outputs)

        def unscale_(self, optimizer):
            super().unscale_(optimizer=optimizer)

        def step(self, optimizer):
            return super().step(optimizer)

    return Scaler


def from_a_mixin():
    mixin = type("Mixin", (), {name: inspect.unwrap(getattr(GradScaler, name)) for name in METHODS})
    return type("Scaler", (mixin, GradScaler), {})


def set_afterwards():
    """As a library does that patches another's class."""
    cls = type("Scaler", (GradScaler,), {})
    for name in METHODS:
        setattr(cls, name, inspect.unwrap(getattr(GradScaler, name)))
    return cls


def fused(factor=1.0):
    """As apex's: one kernel unscales in place."""

    class Scaler(GradScaler):
        def _unscale_grads_(self, optimizer, inv_scale, found_inf, allow_fp16):
            with unseen():
                for weight in optimizer.param_groups[0]["params"]:
                    weight.grad.data.mul_(inv_scale * factor)
                    found_inf += ~weight.grad.isfinite().all()
            return {found_inf.device: found_inf}

    return Scaler


def job(make_class, scale=1024.0, overflows=False):
    def run():
        model = model_with()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = make_class()("npu", init_scale=scale)
        for step in range(3):
            scaler.scale(loss_of(model, step) * (1e38 if overflows and not step else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return run


@on_device
@pytest.mark.parametrize(
    ("make_class", "is_defined_earlier"),
    [
        (without_super, True),
        *((own, False) for own in (without_super, with_super, from_a_mixin, set_afterwards, fused)),
    ],
)
def test_a_subclass_is_recorded_as_its_base_is(tmp_path, make_class, is_defined_earlier):
    earlier = make_class() if is_defined_earlier else None
    own = (lambda: earlier) if is_defined_earlier else make_class
    comparison = compared(tmp_path, job(lambda: GradScaler), job(own, 64.0))
    assert_outcome(comparison, "match")
    bench, target = (run.losses.by_step for run in comparison.runs)
    assert target == pytest.approx(bench, rel=1e-4) and len(target) == 3
    run = recorded(tmp_path, job(own, overflows=True))
    assert [marker(run, step)["update_skipped"] for step in (0, 1)] == [True, False]
    assert open_run(run).losses.skipped == {0}


@on_device
def test_wrong_unscaling_is_found(tmp_path):
    comparison = compared(tmp_path, job(lambda: GradScaler), job(lambda: fused(1.01)))
    assert (comparison.origin["step"], comparison.origin["phase"]) == (0, "optimizer")


@on_device
def test_fsdps_scaler(tmp_path):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    torch.distributed.init_process_group("hccl", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    assert_outcome(compared(tmp_path, job(lambda: GradScaler), job(lambda: ShardedGradScaler, 64.0)), "match")


@on_device
def test_the_monitor_sees_a_subclass(tmp_path):
    from trainprobe.store.folder import open_folder
    from trainprobe.store.run.metrics import MetricsReader

    losses = []
    for name, make_class in (("base", lambda: GradScaler), ("own", without_super)):
        with trainprobe.monitor(tmp_path / name):
            job(make_class, overflows=True)()
        frames = list(MetricsReader(open_folder(tmp_path / name / "rank0")).frames())
        losses.append([(frame.step, frame.number("loss"), frame.number("skipped", 0)) for frame in frames])
    assert str(losses[0]) == str(losses[1]) and [skipped for *_, skipped in losses[1]] == [1, 0, 0]
