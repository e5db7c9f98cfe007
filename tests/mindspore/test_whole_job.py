"""Every step's loss is kept, and passes before the training use up no recorded step."""

import mindspore as ms
import pytest
from mindspore import Tensor, nn

import trainprobe
from tests.mindspore import ports, test_capture
from tests.mindspore import pytorch_models as originals
from tests.mindspore.test_capture import JOBS, batch, fit, in_graph_mode, network
from tests.mindspore.test_loss_scales import SCALED, overflowing
from tests.mindspore.test_ports import port_of
from tests.runs import calls, place, steps
from trainprobe.collect.backends.mindspore.hooks import losses
from trainprobe.store.folder import open_folder
from trainprobe.store.run.losses import read_losses


def logged(run):
    return read_losses(open_folder(str(run)).child("rank0"))


def curve(run):
    by_step = logged(run).by_step
    assert list(by_step) == list(range(len(by_step)))
    return list(by_step.values())


@pytest.mark.parametrize("name", ["value-and-grad", "model-train", "jit-step", "graph-mode", "graph-mode-model-train"])
def test_losses_after_the_recorded_steps_are_kept_and_unchanged(name, record):
    run = record(JOBS[name], network(), steps="0")
    assert record.result == JOBS[name](network())
    assert curve(run) == pytest.approx(record.result, 1e-8) and not logged(run).skipped


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.sampled(4)
def test_losses_are_kept_without_the_scale(name, record):
    run = record(SCALED[name], network(), 64.0, 5, steps="0")
    assert curve(run) == pytest.approx(record.result, 1e-6) and not logged(run).skipped


@pytest.mark.parametrize("name", ["static-scaler", "dynamic-scaler", "compiled-step", "cell"])
def test_skipped_updates_are_marked(name, record):
    # Without `adjust`, a skip shows only when the next pass begins, so the last one is not seen.
    assert logged(record(SCALED[name], network(overflowing), 2.0**80, 4, steps="0")).skipped >= {0, 1, 2}


def test_a_target_that_goes_to_nan_later_is_no_match(record, monkeypatch):
    bench = record(fit, network(), None, 8)
    monkeypatch.setattr(test_capture, "batch", lambda n: [a * (float("nan") if n == 5 else 1) for a in batch(n)])
    comparison = trainprobe.compare(bench, record(fit, network(), None, 8))
    assert comparison.verdict != "match" and comparison.findings[0].step == 5


def test_a_correct_port_matches_over_30_steps(record):
    bench = record(lambda: originals.fit(originals.build(originals.ConvNet), originals.images, steps=30))
    port = record(ports.fit, port_of("convnet"), originals.images, None, 30)
    comparison = trainprobe.compare(bench, port)
    assert comparison.verdict == "match", comparison.findings
    assert len(curve(bench)) == len(curve(port)) == 30


@pytest.mark.parametrize(("passes", "mode"), [(1, lambda job: job), (5, lambda job: job), (5, in_graph_mode)])
def test_an_evaluation_before_the_optimizer_uses_up_no_step(passes, mode, record):
    def job(rate, passes):
        def run(model):
            for number in range(passes):
                model(Tensor(batch(number)[0]))
            fit(model, nn.SGD(model.trainable_params(), rate))

        return record(mode(run), network())

    bench = job(0.1, passes)
    assert steps(bench) == [0, 1, 2] and len(curve(bench)) == 3
    assert place(trainprobe.compare(bench, job(0.5, passes)), "phase", "step") == ("optimizer", 0)
    assert trainprobe.compare(bench, job(0.1, 0)).verdict == "match"


def test_without_an_optimizer_the_first_gradient_is_step_0(record):
    def job(model):
        for number in range(5):
            model(Tensor(batch(number)[0]))
        gradient_of = ms.value_and_grad(lambda x: model(x).square().mean(), None, model.trainable_params())
        return [float(gradient_of(Tensor(batch(number)[0]))[0]) for number in range(5)]

    run = record(job, network())
    assert calls(run, 0, kind="gradient") and curve(run) == pytest.approx(record.result)


def test_a_later_step_reads_no_loss_until_a_reading_is_due(record, monkeypatch):
    reads, real = [], losses.to_numpy
    monkeypatch.setattr(losses, "to_numpy", lambda tensor: reads.append(0) or real(tensor))
    for seconds, expected in ((1e9, 3), (0, 9)):
        monkeypatch.setattr(losses, "_HOST_SECONDS", seconds)
        reads.clear()
        assert len(curve(record(lambda: fit(network(), count=10) and len(reads)))) == 10
        assert record.result == expected


def test_a_job_that_fails_keeps_its_losses(tmp_path):
    with pytest.raises(KeyError), trainprobe.record(tmp_path):
        raise KeyError(fit(network(), count=6))
    assert len(curve(tmp_path)) == 6
