"""The monitor on MindSpore."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, amp, nn, ops

import trainprobe
from tests.health.jobs import findings, frames
from tests.mindspore import ports
from tests.mindspore.conftest import mindspore_is_ready  # noqa: F401
from tests.mindspore.test_capture import ScaledStep
from tests.runs import steps


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.second, self.last = nn.Dense(8, 16), nn.Tanh(), nn.Dense(16, 16), nn.Dense(16, 4)
        self.after_second = lambda x: x

    def construct(self, x):
        return self.last(self.act(self.after_second(self.second(self.act(self.first(x))))))


def batch(step):
    inputs = np.random.default_rng(step).normal(size=(32, 8)).astype(np.float32)
    return inputs, inputs[:, :4].argmax(1)


def train(count, at=None, weights=None, clears=True, scaler=None, build=Network):
    model = ports.seeded(build)
    optimizer = nn.Adam(weights(model) if weights else model.trainable_params(), 1e-2)
    loss_of = ports.loss_function(model)
    scaled = (lambda *columns: scaler.scale(loss_of(*columns))) if scaler else loss_of
    gradient_of, total, losses, norms = ms.value_and_grad(scaled, None, optimizer.parameters), None, [], []
    for step in range(count):
        (at or {}).get(step, id)(model)
        loss, gradients = gradient_of(*ports.as_tensors(batch(step)))
        if scaler:
            loss, gradients = scaler.unscale(loss), scaler.unscale(gradients)
        total = gradients if clears or total is None else tuple(a + b for a, b in zip(total, gradients, strict=True))
        optimizer(ops.clip_by_global_norm(total, 0.1) if clears else total)
        losses.append(float(loss))
        norms.append(np.sqrt(sum(np.square(gradient.asnumpy()).sum() for gradient in gradients)))
    return losses, norms


@pytest.mark.parametrize("scale", [None, 1024])
def test_the_metrics_are_the_jobs_own_and_its_losses_unchanged(scale, tmp_path):
    with trainprobe.monitor(tmp_path, interval=2):
        losses, norms = train(5, scaler=scale and amp.StaticLossScaler(scale))
    assert losses == train(5, scaler=scale and amp.StaticLossScaler(scale))[0]
    found = frames(tmp_path)
    assert [frame.number("loss") for frame in found] == losses
    assert [frame.number("grad_norm") for frame in found] == pytest.approx(norms, 1e-5)
    model, first = ports.seeded(Network), found[0]
    hidden = model.first(Tensor(batch(0)[0])).asnumpy()
    assert first.named("activation.absmax")["first"] == np.abs(hidden).max()
    assert first.named("activation.rms")["first"] == pytest.approx(np.sqrt(np.square(hidden).mean()))
    assert {"first", "second", "last"} <= first.named("activation_gradient.rms").keys()
    assert first.named("activation_gradient.absmax")["last"] < 1 / 32
    size = np.sqrt(np.square(model.last.weight.asnumpy()).mean())
    assert first.named("update.ratio")["last.weight"] == pytest.approx(1e-2 / size, 0.01)
    assert first.number("lr") == 1e-2 and "last.bias" in found[4].named("moment2.rms")
    assert [frame.is_sample for frame in found] == [True, False, True, False, True]


class Mixture(nn.Cell):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Dense(8, 4), nn.CellList([nn.Dense(8, 4) for _ in range(4)])

    def construct(self, x):
        weights = ops.softmax(self.gate(x))
        return sum(expert(x) * weights[:, number : number + 1] for number, expert in enumerate(self.experts))


def collapse(model):
    model.gate.bias.set_data(Tensor([9, 0, 0, 0], ms.float32))


def fade(factor, dtype=ms.float32):
    def plant(model):
        model.second.to_float(dtype)
        model.after_second = lambda x: (x := x.float()) * factor + ops.stop_gradient(x) * (1 - factor)

    return plant


def enlarge(model):
    model.last.weight.set_data(model.last.weight * -30)


def stop_gradient(model):
    model.after_second = ops.stop_gradient


FAULTS = {
    "loss-spike": ("last", 16, {"at": {13: enlarge}}),
    "no-gradient": ("second", 23, {"at": {2: stop_gradient}}),
    "not-in-optimizer": ("first", 11, {"weights": lambda model: model.trainable_params()[2:]}),
    "gradients-not-zeroed": ("second", 21, {"clears": False}),
    "routing-collapsed": ("gate", 11, {"at": {0: collapse}, "build": Mixture}),
    "vanishing-gradients": ("second", 11, {"at": {0: fade(1e-7)}}),
    "float16-underflow": ("second", 11, {"at": {0: fade(3e-5, ms.float16)}}),
}


@pytest.mark.parametrize("code", [*FAULTS][:2] + [pytest.param(c, marks=pytest.mark.acceptance) for c in [*FAULTS][2:]])
def test_a_planted_fault_fires_its_rule(code, tmp_path):
    module, count, options = FAULTS[code]
    with trainprobe.monitor(tmp_path, recordings=int(code == "loss-spike"), save_batch=True):
        train(count, **options)
    first = findings(tmp_path)[0]
    assert (first.code, first.module) == (code, module)
    if code == "loss-spike":
        assert steps(tmp_path) == [14]
        ((args, _, _),) = trainprobe.load_batch(tmp_path, 13)
        assert all((tensor.asnumpy() == array).all() for tensor, array in zip(args, batch(13), strict=True))


class Attends(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8, embedding_table="xavier_uniform"), nn.Dense(8, 20)

    def logits(self, tokens):
        heads = self.embed(tokens).reshape(tokens.shape[0], -1, 2, 4).transpose(0, 2, 1, 3) * 4
        return ops.matmul(heads, heads.transpose(0, 1, 3, 2)), heads

    def construct(self, tokens):
        logits, heads = self.logits(tokens)
        mixed = ops.matmul(ops.softmax(logits, -1), heads)
        return self.head(mixed.transpose(0, 2, 1, 3).reshape(tokens.shape[0], -1, 8))[:, -1]


def train_silently(fault):
    """With a schedule, a loss scale, a data set and a copy that generates. Returns step 0's attention logits."""
    model, copy, scaler = ports.seeded(Attends), ports.seeded(Attends), amp.StaticLossScaler(1024)
    rates = [1e-2 * max(0, 1 - step / (10 if fault == "learning-rate-zero" else 22)) for step in range(23)]
    optimizer, loss_of = nn.Adam(model.trainable_params(), rates), nn.CrossEntropyLoss()
    gradient_of = ms.value_and_grad(lambda x: scaler.scale(loss_of(model(x), x[:, 0])), None, optimizer.parameters)
    seeds = [step // (2 if fault == "repeated-batches" else 1) for step in range(23)]
    rows = np.stack([np.random.default_rng(seed).integers(20, size=(16, 6), dtype=np.int32) for seed in seeds])
    first, kept = model.logits(Tensor(rows[0]))[0].asnumpy(), model.head.weight.asnumpy().copy()
    for (tokens,) in ms.dataset.NumpySlicesDataset({"tokens": rows}, shuffle=False).create_tuple_iterator():
        for own, trained in zip(copy.get_parameters(), model.get_parameters(), strict=True):
            if fault != "rollout-not-updated":
                own.set_data(Tensor(trained.asnumpy().copy()))
        for length in range(2, 6):
            copy(tokens[:, :length])
        gradients = gradient_of(tokens)[1]
        optimizer(gradients if fault == "gradient-scale" else scaler.unscale(gradients))
        if fault == "weight-never-moves":
            model.head.weight.set_data(Tensor(kept.copy()))
    return first


SILENT = ["learning-rate-zero", "gradient-scale", "repeated-batches", "rollout-not-updated", "weight-never-moves"]


@pytest.mark.acceptance
@pytest.mark.parametrize("fault", [None, *SILENT])
def test_faults_that_leave_the_curves_smooth(fault, tmp_path):
    with trainprobe.monitor(tmp_path, recordings=0):
        logits = train_silently(fault)[0]
    assert [finding.code for finding in findings(tmp_path)] == [fault] * bool(fault)
    first, shares = frames(tmp_path)[0], np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    assert first.number("attention.max_logit") == pytest.approx(logits.max(), 1e-4)
    assert first.number("attention.entropy") == pytest.approx(-(shares * np.log(shares)).sum(-1).mean(), 1e-4)


@pytest.mark.acceptance
def test_no_rule_fires_in_300_healthy_steps(tmp_path):
    with trainprobe.monitor(tmp_path):
        losses = train(300)[0]
    assert findings(tmp_path) == [] and losses[-1] < losses[0] / 2


@pytest.mark.parametrize("kind", ["cell", "loss scale", pytest.param("jit", marks=pytest.mark.acceptance)])
def test_the_frameworks_own_loops(kind, tmp_path):
    def run():
        model = ports.seeded(Network)
        optimizer, with_loss = nn.SGD(model.trainable_params(), 0.1), nn.WithLossCell(model, nn.CrossEntropyLoss())
        gradient_of = ms.value_and_grad(with_loss, None, optimizer.parameters)

        @ms.jit
        def compiled(inputs, labels):
            loss, gradients = gradient_of(inputs, labels)
            return ops.depend(loss, optimizer(gradients))

        if kind == "loss scale":
            cell = ScaledStep(with_loss, optimizer, nn.FixedLossScaleUpdateCell(256))
            return [float(cell(*ports.as_tensors(batch(step)))[0]) for step in range(3)]
        step_of = compiled if kind == "jit" else nn.TrainOneStepCell(with_loss, optimizer)
        return [float(step_of(*ports.as_tensors(batch(step)))) for step in range(3)]

    with trainprobe.monitor(tmp_path, interval=2):
        losses = run()
    found = frames(tmp_path)
    assert losses == run() == [frame.number("loss") for frame in found]
    last = found[2]
    moved = last.named("update.ratio")["last.weight"] * last.named("weight.norm")["last.weight"]
    assert (
        moved > 0 if kind == "jit" else moved == pytest.approx(0.1 * last.named("gradient.norm")["last.weight"], 1e-3)
    )
