"""What is recorded of a MindSpore job, and that the job trains as it would unrecorded."""

import json
import sys

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import Tensor, mint, nn, ops
from mindspore.experimental import optim
from mindspore.ops import tanh

import trainprobe
from tests import runs
from tests.runs import calls, codes, marker, place, steps, tensors
from trainprobe.collect.backends.mindspore.hooks import cell_hooks, gradient_hooks
from trainprobe.collect.backends.mindspore.record import hooks as recording_hooks
from trainprobe.collect.backends.mindspore.record.tensor_registry import TensorRegistry
from trainprobe.store.folder import Folder
from trainprobe.store.steps.step import Step
from trainprobe.store.steps.whole import WholeTensors


class Network(nn.Cell):
    def __init__(self, middle=ops.relu):
        super().__init__()
        self.first, self.last, self.middle = nn.Dense(8, 16), nn.Dense(16, 4), middle

    def construct(self, x):
        return self.last(self.middle(self.first(x)))


def network(*args):
    ms.set_seed(1)
    return Network(*args).set_train()


def batch(step):
    generator = np.random.default_rng(step)
    return generator.normal(size=(6, 8)).astype(np.float32), generator.normal(size=(6, 4)).astype(np.float32)


def fit(model, optimizer=None, count=3, wrap=lambda step: step):
    optimizer, criterion = optimizer or nn.SGD(model.trainable_params(), 0.1), nn.MSELoss()

    def loss_of(x, y):
        return criterion(model(x), y)

    gradient_of = ms.value_and_grad(loss_of, None, optimizer.parameters)

    def step(x, y):
        loss, gradients = gradient_of(x, y)
        optimizer(gradients)
        return loss

    train = wrap(step)
    return [float(train(*map(Tensor, batch(number)))) for number in range(count)]


def fit_model(model):
    losses = []

    class Losses(ms.Callback):
        def on_train_step_end(self, context):
            losses.append(float(context.original_args().net_outputs))

    data = ms.dataset.NumpySlicesDataset(tuple(map(np.stack, zip(*map(batch, range(3)), strict=True))), shuffle=False)
    trainer = ms.Model(model, nn.MSELoss(), nn.SGD(model.trainable_params(), 0.1))
    trainer.train(1, data, callbacks=[Losses()], dataset_sink_mode=False)
    return losses


def test_a_call_has_its_place_arguments_dataflow_and_gradients(record):
    def middle(x):
        return mint.mul(ops.softmax(x, axis=-1), x).reshape(2, 3, 16).sum(0).tile((2, 1)) + tanh(x)

    run = record(fit, network(middle), steps="1")
    forward = calls(run, 1, kind="api", phase="forward", module="")
    assert [call["op"].removeprefix("mindspore.") for call in forward if call["source"].startswith("return mint")] == [
        *("ops.softmax", "mint.mul", "Tensor.reshape", "Tensor.sum", "Tensor.tile"),
        "ops.Tanh",  # bound before recording began, so seen through its primitive
        "Tensor.__add__",
    ]
    (softmax,), (dense,) = (
        calls(run, 1, kind="api", phase="forward", **w) for w in ({"op": "mindspore.ops.softmax"}, {"module": "first"})
    )
    assert (json.loads(softmax["args"]), softmax["file"]) == ({"axis": -1}, __file__)
    assert softmax["inputs"] == dense["outputs"]
    assert [tensors(run, 1)[number]["name"] for number in dense["inputs"]] == ["", "first.weight", "first.bias"]
    assert {call["forward"] for call in calls(run, 1, kind="api", phase="backward")} >= {softmax["call"], dense["call"]}
    (total,) = calls(run, 1, kind="sum", module="first")
    assert len(total["inputs"]) == 3
    names = ["first.weight", "first.bias", "last.weight", "last.bias"]
    assert [[call["output_names"] for call in calls(run, 1, kind=kind)] for kind in ("gradient", "update")] == [
        names
    ] * 2
    assert steps(run) == [1]


def test_whole_tensors_and_fingerprints_are_those_of_the_job(record):
    model, kept = network(), {}

    def job():
        x = Tensor(batch(0)[0])
        kept["output"], (kept["gradient"],) = ms.value_and_grad(model, None, [model.last.weight])(x)
        trainprobe.save("narrow", {"x": kept["output"].astype(ms.bfloat16)})

    run = record(job, tensors="last")
    whole, table = WholeTensors(Step(Folder(f"{run}/rank0/step0"))), tensors(run)
    (output,), (gradient,) = (calls(run, kind=kind, module="last")[0]["outputs"] for kind in ("api", "gradient"))
    for number, expected in ((output, kept["output"]), (gradient, kept["gradient"])):
        np.testing.assert_array_equal(whole.get(number), expected.asnumpy())
        assert table[number]["norm"] == pytest.approx(np.linalg.norm(expected.asnumpy()))
    (saved,) = calls(run, kind="saved")[0]["inputs"]
    assert table[saved]["dtype"] == "bfloat16"
    np.testing.assert_allclose(whole.get(saved), kept["output"].asnumpy(), rtol=2**-8)
    assert whole.get(calls(run, kind="api", module="first")[0]["outputs"][0]) is None


def test_a_tensor_is_read_before_a_write_and_again_after_it(record):
    def middle(x):
        doubled = x * 2
        view = doubled.reshape(12, 8)
        view[0] = 1e3
        return doubled

    run = record(network(middle), Tensor(batch(0)[0]))
    largest = {
        call["op"]: tensors(run)[call["outputs"][0]]["absmax"]
        for call in calls(run, phase="forward", module="")
        if call["outputs"]
    }
    assert largest["mindspore.Tensor.__mul__"] < 100
    assert largest["mindspore.Tensor.__setitem__"] == largest["memory written in place"] == 1e3


def mixed(model):
    return fit(ms.amp.auto_mixed_precision(model, "O2"))


def recomputed(model):
    model.first.recompute()
    return fit(model)


def scheduled(model):
    schedule = nn.ExponentialDecayLR(0.1, 0.5, 1)
    groups = [{"params": model.first.trainable_params(), "lr": schedule}, {"params": model.last.trainable_params()}]
    return fit(model, nn.Momentum(groups, 0.01, 0.9))


class ScaledStep(nn.TrainOneStepWithLossScaleCell):
    """The CPU lacks the kernels with which MindSpore looks for an overflow."""

    def start_overflow_check(self, pre_cond, compute_input):
        return None, compute_input

    def get_overflow_status(self, status, compute_output):
        return Tensor(not all(np.isfinite(gradient.asnumpy()).all() for gradient in compute_output))


def with_loss_scale(model, scale=2.0**10):
    optimizer, manager = nn.SGD(model.trainable_params(), 0.1), nn.DynamicLossScaleUpdateCell(scale, 2, 100)
    step = ScaledStep(nn.WithLossCell(model, nn.MSELoss()), optimizer, manager)
    return [float(step(*map(Tensor, batch(number)))[0]) for number in range(3)]


def with_dropout(model):
    model.middle = nn.Dropout(p=0.3).set_train()
    return fit(model)


def captured(model, mode):
    model.middle = ms.jit(capture_mode=mode)(squashed)
    return fit(model)


def squashed(x):
    return ops.tanh(x) * 2


def in_graph_mode(job):
    def run(model):
        ms.set_context(mode=ms.GRAPH_MODE)
        try:
            return job(model)
        finally:
            ms.set_context(mode=ms.PYNATIVE_MODE)

    return run


JOBS = {
    "value-and-grad": fit,
    "experimental-optimizer": lambda model: fit(model, optim.Adam(model.trainable_params(), 0.01)),
    "schedule-and-groups": scheduled,
    "dropout": with_dropout,
    "mixed-precision": mixed,
    "recomputation": recomputed,
    "model-train": fit_model,
    "loss-scale": with_loss_scale,
    "jit-step": lambda model: fit(model, wrap=ms.jit),
    "bytecode": lambda model: captured(model, "bytecode"),
    "trace": lambda model: captured(model, "trace"),
    "graph-mode": in_graph_mode(fit),
    "graph-mode-model-train": in_graph_mode(fit_model),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled(2)
def test_losses_stay_the_same_and_the_run_matches_itself(name, record):
    run = record(JOBS[name], network())
    assert record.result == JOBS[name](network())
    assert steps(run) == [0, 1, 2]
    assert {call["module"] for call in calls(run, 2, kind="update")} == {"first", "last"}
    comparison = trainprobe.compare(run, run)
    assert comparison.verdict == "match", comparison.findings
    assert [loss["target"] for loss in comparison.losses] == pytest.approx(record.result, rel=1e-3)


def test_a_schedule_is_recorded_as_it_stands_in_each_step(record):
    run = record(scheduled, network())
    rates = [[json.loads(call["args"])["lr"] for call in calls(run, step, kind="update")] for step in (0, 2)]
    np.testing.assert_allclose(rates, [[0.1, 0.1, 0.01, 0.01], [0.025, 0.025, 0.01, 0.01]], rtol=1e-5)


@pytest.mark.parametrize("job", [fit_model, JOBS["jit-step"], JOBS["graph-mode"]], ids=["model-train", "jit", "graph"])
def test_other_ways_to_run_the_same_training_match(job, record):
    comparison = trainprobe.compare(record(fit, network()), record(job, network()))
    assert comparison.verdict == "match", comparison.findings


def doubled_gradient(x):
    return ops.stop_gradient(-ops.relu(x)) + 2 * ops.relu(x)


def test_a_graph_is_judged_at_its_boundaries(record):
    job = JOBS["jit-step"]
    bench = record(job, network())
    assert "compiled code is seen only at its borders" in marker(bench)["notes"]
    assert place(trainprobe.compare(bench, record(job, network(ops.tanh))), "phase", "step") == ("forward", 0)
    # Its gradients show only in what they do to the weights.
    comparison = trainprobe.compare(bench, record(job, network(doubled_gradient)))
    assert place(comparison, "phase", "module") == ("optimizer", "first")


def test_a_compiled_gradient_function_names_the_cell_with_the_wrong_gradient(record):
    bench, target = (record(JOBS["graph-mode"], network(middle)) for middle in (ops.relu, doubled_gradient))
    assert place(trainprobe.compare(bench, target), "phase", "module") == ("backward", "first")


def test_with_jit_turned_off_a_graph_is_seen_inside(record, monkeypatch):
    monkeypatch.setenv("MS_JIT", "0")
    assert calls(record(JOBS["jit-step"], network()), kind="api", phase="backward", module="first")


def test_an_overflow_under_a_loss_scale_still_counts_as_a_step(record):
    run = record(with_loss_scale, network(lambda x: x * 1e5), 2.0**120)
    assert [marker(run, step)["update_skipped"] for step in steps(run)] == [True] * 3


def test_other_dropout_masks_are_no_fault(record):
    def job(seed):
        model = network()
        ms.set_seed(seed)
        return with_dropout(model)

    comparison = trainprobe.compare(record(job, 1), record(job, 2))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["random-draw-differs"])
    assert trainprobe.compare(record(job, 1, dropout=False), record(job, 2, dropout=False)).verdict == "match"


def test_without_an_optimizer_each_pass_is_a_step(record):
    model = network()
    run = record(lambda: [model(Tensor(batch(step)[0])) for step in range(4)])
    assert steps(run) == [0, 1, 2]


def test_a_model_of_bare_parameters_is_recorded(record):
    def job():
        weight = ms.Parameter(ops.ones((8, 4)), name="weight")
        return fit(lambda x: ops.matmul(x, weight), nn.SGD([weight], 0.1))

    run = record(job)
    assert steps(run) == [0, 1, 2] and len(calls(run, 0, kind="gradient")) == 1


def test_the_framework_whose_model_runs_gets_the_rank(record):
    def both():
        torch.nn.Linear(2, 2)
        fit(network())
        runs.fit(runs.mlp())

    for job, framework in ((both, "mindspore"), (lambda: (network(), runs.fit(runs.mlp()), fit(network())), "pytorch")):
        run = record(job, steps="all")
        (worker,) = run.glob("rank*/worker.json")
        assert (json.loads(worker.read_text())["framework"], steps(run)) == (framework, [0, 1, 2])


def test_nothing_stays_patched(record):
    owners = [ops, mint, Tensor, nn.Cell, nn.Dense, nn.Dropout, nn.Optimizer, ops.Primitive, ops.MatMul, ops.Dropout]
    owners += [ops.StandardNormal, np.random, sys.modules["random"], ms]
    fit(network())
    before = [dict(vars(owner)) for owner in owners]
    record(fit, network(), steps="0,2-", dropout=False)
    changed = [
        (owner, name)
        for owner, earlier in zip(owners, before, strict=True)
        for name, value in vars(owner).items()
        if callable(value) and earlier.get(name) is not value
    ]
    assert not changed


@pytest.mark.parametrize("calls_that_work", [0, 9, 22])
def test_a_failure_inside_the_recorder_leaves_the_job_alone(
    calls_that_work, record, monkeypatch, capsys, recorder_may_fail
):
    real, budget = TensorRegistry.add, iter(range(calls_that_work))
    monkeypatch.setattr(
        TensorRegistry, "add", lambda *args, **more: real(*args, **more) if next(budget, None) is not None else 1 / 0
    )
    record(fit, network())
    assert capsys.readouterr().err.count("recording stopped at step 0") == 1
    assert record.result == fit(network())


@pytest.mark.parametrize(
    ("hooks", "broken"),
    [(cell_hooks, "is_wrapper"), *((hooks, "tensors_in") for hooks in (gradient_hooks, recording_hooks))],
)
def test_a_failure_inside_a_hook_leaves_the_job_alone(hooks, broken, record, monkeypatch, capsys, recorder_may_fail):
    monkeypatch.setattr(hooks, broken, lambda *args: 1 / 0)
    record(fit, network())
    assert capsys.readouterr().err.count("recording stopped") == 1
    assert record.result == fit(network())


def test_an_error_of_the_jobs_own_reaches_the_job(record):
    """A kernel fails on another thread, and its error is raised by whoever waits next."""
    with pytest.raises(RuntimeError, match=r"(?i)gather"):
        record(fit, network(lambda x: ops.gather(x, Tensor([99] * 6), 0)))
