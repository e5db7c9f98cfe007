"""Gradients are stored without the loss scale, and a skipped update is a step, however the script scales."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, amp, nn, ops

import trainprobe
from tests.health.jobs import findings, frames
from tests.mindspore.test_capture import ScaledStep, batch, fit, in_graph_mode, network
from tests.runs import marker, place, steps


def optimizer_of(model, **options):
    return nn.Momentum(model.trainable_params(), 0.1, 0.9, weight_decay=0.01, **options)


def run_steps(step, count):
    return [float(step(*map(Tensor, batch(number)))) for number in range(count)]


def unscaled(model, _, count=3):
    return fit(model, optimizer_of(model), count)


def with_scaler(model, scale, count=3, *, dynamic=True, wrap=lambda step: step):
    scaler = amp.DynamicLossScaler(scale, 2, 2) if dynamic else amp.StaticLossScaler(scale)
    optimizer, criterion = optimizer_of(model), nn.MSELoss()

    def loss_of(x, y):
        return scaler.scale(criterion(model(x), y))

    gradient_of = ms.value_and_grad(loss_of, None, optimizer.parameters)

    def step(x, y):
        loss, gradients = gradient_of(x, y)
        loss, gradients = scaler.unscale(loss), scaler.unscale(gradients)
        is_finite = ops.isfinite(ops.stack([gradient.sum() for gradient in gradients])).all()
        if is_finite:
            optimizer(gradients)
        if dynamic:
            scaler.adjust(is_finite)
        return loss

    return run_steps(wrap(step), count)


def with_cell(model, scale, count=3):
    manager = nn.DynamicLossScaleUpdateCell(scale, 2, 2)
    cell = ScaledStep(nn.WithLossCell(model, nn.MSELoss()), optimizer_of(model), manager)
    return run_steps(lambda *columns: cell(*columns)[0], count)


def with_manager(model, scale, count=3, divides=True):
    optimizer = optimizer_of(model, loss_scale=scale if divides else 1.0)
    manager = amp.FixedLossScaleManager(scale, drop_overflow_update=False)
    return run_steps(amp.build_train_network(model, optimizer, nn.MSELoss(), loss_scale_manager=manager), count)


def with_sens(model, scale, count=3):
    optimizer, with_loss = optimizer_of(model), nn.WithLossCell(model, nn.MSELoss())
    gradient_of = ops.GradOperation(get_by_list=True, sens_param=True)(with_loss, optimizer.parameters)

    def step(x, y):
        loss = with_loss(x, y)
        optimizer(tuple(gradient / scale for gradient in gradient_of(x, y, Tensor(scale, ms.float32))))
        return loss

    return run_steps(step, count)


def graph_mode(job):
    return lambda model, *args: in_graph_mode(lambda model: job(model, *args))(model)


SCALED = {
    "dynamic-scaler": with_scaler,
    "static-scaler": lambda *args: with_scaler(*args, dynamic=False),
    "cell": with_cell,
    "compiled-step": lambda *args: with_scaler(*args, wrap=ms.jit),
    "manager": with_manager,
    "sens": with_sens,
    "compiled-gradient-function": graph_mode(with_scaler),
}


def doubled_gradient(x):
    y = ops.relu(x)
    return ops.stop_gradient(-y) + 2 * y


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.sampled(4)
def test_unequal_scales_match_and_hide_no_fault(name, record):
    job = SCALED[name]
    small, large = record(job, network(), 64.0), record(job, network(), 4096.0)
    assert record.result == job(network(), 4096.0)
    for bench in [small] if name == "sens" else [small, record(unscaled, network(), None)]:
        comparison = trainprobe.compare(bench, large)
        assert comparison.verdict == "match", comparison.findings
    faulty = trainprobe.compare(small, record(job, network(doubled_gradient), 4096.0))
    assert place(faulty, "step") == (0,) and faulty.origin["phase"] in ("backward", "optimizer")


def test_at_module_level_a_loss_may_be_divided_after_it_is_scaled(record):
    def job(model, scale):
        scaler, optimizer = amp.StaticLossScaler(scale), optimizer_of(model)
        gradient_of = ms.grad(lambda x: scaler.scale(model(x).square().mean()) / 2, None, optimizer.parameters)
        first, second = (gradient_of(Tensor(batch(part)[0])) for part in range(2))
        optimizer(scaler.unscale(tuple(a + b for a, b in zip(first, second, strict=True))))

    comparison = trainprobe.compare(*(record(job, network(), scale, level="module") for scale in (8, 512)))
    assert comparison.verdict == "match", comparison.findings


def test_a_scale_that_is_not_divided_out_is_a_fault(record):
    runs = (record(with_manager, network(), 256.0, 1, divides) for divides in (True, False))
    comparison = trainprobe.compare(*runs)
    assert place(comparison, "phase") == ("optimizer",) and "256" in comparison.findings[0].message


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.sampled(4)
def test_the_monitor_reads_what_it_would_without_the_scale(name, tmp_path):
    for folder, job in (("plain", unscaled), ("scaled", SCALED[name])):
        with trainprobe.monitor(tmp_path / folder, interval=2):
            job(network(), 16.0)
    plain, scaled = frames(tmp_path / "plain"), frames(tmp_path / "scaled")
    assert scaled[0].number("loss_scale") == 16
    for metric in ["loss"] if name == "compiled-step" else ["loss", "grad_norm"]:
        assert [f.number(metric) for f in scaled] == pytest.approx([f.number(metric) for f in plain], 1e-5)
    assert not any("skipped" in frame.metrics for frame in scaled)


def overflowing(x):
    return (x.astype(ms.float16) * 1).astype(ms.float32)


@pytest.mark.parametrize("name", ["static-scaler", "dynamic-scaler", "compiled-step", "cell"])
@pytest.mark.sampled(4)
def test_skipped_updates_are_counted(name, record, tmp_path):
    run = record(SCALED[name], network(overflowing), 2.0**80, 4)
    assert [marker(run, step)["update_skipped"] for step in steps(run)] == [True] * 3
    with trainprobe.monitor(tmp_path / "monitored"):
        assert np.isfinite(SCALED[name](network(overflowing), 2.0**80, 27)).all()
    assert [finding.code for finding in findings(tmp_path / "monitored")] == ["steps-skipped"]
