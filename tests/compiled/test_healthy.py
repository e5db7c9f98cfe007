"""Healthy compiled jobs match eager ones, and looking inside them changes nothing."""

import gc

import pytest
import torch
import torch._dynamo
from torch import nn

import trainprobe
from tests.compiled.jobs import Job
from tests.runs import Lambda, calls, codes, data, fit, marker, mlp
from tests.suite import training
from trainprobe.collect.backends.pytorch.compiled.evaluation import Evaluation, Pass

JOBS = {
    **{part: Job(part) for part in ("model", "layers", "loss", "function", "step")},
    "bfloat16": Job("model", precision="bfloat16"),
    "autocast": Job("layers", precision="autocast"),
    "sizes": Job("model", lengths=(8, 6, 10)),
    "graph-break": Job("model", settings=(("layers.1.mlp", "breaks", True),)),
    "checkpoint-inside": Job("model", settings=(("", "reentrant", False),)),
    "checkpoint-outside": Job("layers", settings=(("", "reentrant", False),)),
    "reentrant-outside": Job("layers", settings=(("", "reentrant", True),)),
}
_DROPOUT = (("layers.0", "drop", nn.Dropout(0.2)),)


def _assert_healthy(job, record):
    run = record(job)
    assert record.result == job()
    comparison = trainprobe.compare(record(job.but(compiles="")), run)
    assert (comparison.verdict, codes(comparison)) == ("match", [])
    assert not calls(run, kind="opaque")
    assert calls(run, phase="backward", module="layers.1.mlp.act", op="torch.nn.functional.silu")


@pytest.mark.parametrize(
    "name, backend",
    [
        pytest.param(name, backend, marks=[] if (name, backend) == ("layers", "aot_eager") else pytest.mark.acceptance)
        for name in JOBS
        for backend in ("aot_eager", "eager", "inductor")
    ],
)
def test_a_compiled_job_matches_and_keeps_every_bit(name, backend, record):
    _assert_healthy(JOBS[name].but(backend=backend), record)


@pytest.mark.acceptance
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_a_library_model_matches_under_inductor(name, precision, record):
    job = training.Job(name, precision, steps=2)

    def compiled():
        torch._dynamo.reset()
        return training.train(job, torch.compile(training.prepare(job)))

    run = record(compiled)
    assert record.result == compiled()
    comparison = trainprobe.compare(record(training.train, job, training.prepare(job)), run)
    assert (comparison.verdict, codes(comparison)) == ("match", [])


@pytest.mark.acceptance
def test_inductors_own_dropout_matches_only_itself(record):
    job = Job("model", "inductor", settings=_DROPOUT)
    run = record(job)
    assert record.result == job()
    assert trainprobe.compare(run, record(job)).verdict == "match"
    comparison = trainprobe.compare(record(job.but(compiles="")), run)
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["random-draw-differs"])
    assert trainprobe.compare(*(record(own, dropout=False) for own in (job.but(compiles=""), job))).verdict == "match"


def _compiled(model, backend="aot_eager"):
    torch._dynamo.reset()
    return torch.compile(model, backend=backend)


def test_buffers_draws_hooks_and_compilations_are_as_without_recording(record):
    def job():
        graphs, seen = [], []
        model = mlp(nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Dropout(0.3))
        model[1].register_forward_hook(lambda module, inputs, output: seen.append(output.detach().sum()))
        losses = fit(_compiled(model, lambda graph, _: graphs.append(graph) or graph), 2)
        return losses, len(graphs), list(map(float, seen)), [own.tolist() for own in model.buffers()], torch.rand(1)

    run = record(job)
    assert record.result == job()
    assert calls(run, op="torch.nn.functional.batch_norm", phase="backward")


@pytest.mark.acceptance
def test_an_operator_with_effects_is_not_run_again(record):
    count = []

    @torch.library.custom_op("trainprobe_tests::count_all_reduce", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        count.append(1)
        return x.clone()

    counted.register_fake(torch.empty_like)
    counted.register_autograd(lambda ctx, gradient: gradient)
    run = record(fit, _compiled(mlp(Lambda(lambda x: counted(x)))), 2)
    assert len(count) == 2 and calls(run, kind="opaque")
    assert any("must not run twice" in note for note in marker(run)["notes"])


@pytest.mark.parametrize("owner, method, verdict", [(Evaluation, "run", "match"), (Pass, "gradients", "inconclusive")])
def test_a_failure_beside_the_job_costs_only_the_inside(owner, method, verdict, record, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    eager = record(fit, mlp())
    plain = record.result
    monkeypatch.setattr(owner, method, fail)
    comparison = trainprobe.compare(eager, record(lambda: fit(_compiled(mlp(), "eager"))))
    assert record.result == plain
    assert comparison.verdict == verdict
    assert codes(comparison, "warning") == ["compiled-unchecked"] * (verdict != "match")


@pytest.mark.acceptance
def test_nothing_is_kept_of_a_pass_that_the_job_has_dropped(record):
    def job():
        model, alive = _compiled(mlp()), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        gc.disable()
        for _ in range(3):
            model(data())
            model(data()).sum().backward()
            alive.append(sum(type(found) is Evaluation for found in gc.get_objects()))
        optimizer.step()
        return alive

    gc.collect()
    try:
        record(job)
    finally:
        gc.enable()
    assert record.result == [0, 0, 0]
