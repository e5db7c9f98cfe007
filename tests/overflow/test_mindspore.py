"""Planted overflows, masks and loss scaling on MindSpore."""

import math
import os
import pathlib
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, amp, nn, ops
from mindspore.experimental import optim

import trainprobe
from tests.mindspore.conftest import mindspore_is_ready  # noqa: F401
from tests.mindspore.test_commands import JOB, msrun
from tests.overflow.test_pytorch import place
from tests.runs import run_command

FUTURE = np.triu(np.ones((12, 12), bool), 1)
AND_PADDING = FUTURE | (np.arange(12) < 2)


class Net(nn.Cell):
    def __init__(self, function, dtype=ms.float32):
        super().__init__()
        ms.set_seed(0)
        self.first, self.middle = nn.Dense(16, 32, dtype=dtype), Lambda(function)
        self.last = nn.Dense(32, 8, dtype=dtype)

    def construct(self, x):
        y = self.last(self.middle(self.first(x.astype(self.first.weight.dtype)))).astype(ms.float32)
        return (y * y).mean()


class Lambda(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


def data(step):
    return Tensor(np.random.default_rng(step).standard_normal((12, 16)), ms.float32)


def fit(model, count=2, optimizer=None):
    optimizer = optimizer or nn.Adam(model.trainable_params(), 1e-3)
    gradient_of, losses = ms.value_and_grad(model, None, optimizer.parameters), []
    for step in range(count):
        loss, gradients = gradient_of(data(step))
        optimizer(gradients)
        losses.append(float(loss))
    return losses


def attend(x, hidden):
    return ops.softmax(ops.masked_fill(x @ x.T, Tensor(hidden), -math.inf)) @ x


def add_mask(x, hidden):
    return ops.softmax(x @ x.T + Tensor(np.where(hidden, -np.inf, 0), ms.float32)) @ x


def in_float16(function):
    return lambda x: function(x.astype(ms.float16)).astype(ms.float32)


def root_at_zero(x):
    return ops.sqrt(x * (x > 0).astype(x.dtype))


PLANTED = {
    "log of 0": (lambda x: ops.log(ops.relu(x)), "log-of-zero", "forward", "log"),
    "negative root": (lambda x: ops.sqrt(x), "outside-domain", "forward", "sqrt"),
    "division": (lambda x: x / ops.relu(x), "division-by-zero", "forward", "__truediv__"),
    "exp": (lambda x: ops.exp(x * 100), "exp-overflow", "forward", "exp"),
    "square in float16": (in_float16(lambda x: ops.square(x * 300)), "range-overflow", "forward", "square"),
    "cast": (lambda x: (x * 1e5).astype(ms.float16).astype(ms.float32), "range-overflow", "forward", "astype"),
    "masked row": (lambda x: attend(x, AND_PADDING), "masked-row", "forward", "softmax"),
    "added mask": (lambda x: add_mask(x, AND_PADDING), "masked-row", "forward", "softmax"),
    "masked too late": (lambda x: ops.where(x > 0, ops.sqrt(x), x), "outside-domain", "forward", "sqrt"),
    "root at 0": (root_at_zero, "infinite-derivative", "backward", "sqrt"),
    "power at 0": (lambda x: (x * (x > 0).astype(x.dtype)) ** 0.5, "infinite-derivative", "backward", "__pow__"),
    "gradient in float16": (lambda x: in_float16(ops.neg)(x * 1e-4) * 1e7, "range-overflow", "backward", "astype"),
}


QUICK = ("log of 0", "masked row", "root at 0")
slow = pytest.mark.acceptance


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in PLANTED])
def test_a_planted_overflow_is_traced_to_its_call(record, name):
    function, code, phase, op = PLANTED[name]
    trace = trainprobe.overflow(record(fit, Net(function), 1))
    if code == "masked-row" and math.isfinite(record.result[0]):  # on some machines its softmax gives zeros there
        assert trace.verdict == "finite"
        return
    assert place(trace) == (code, phase, "middle", op) and trace.origin["file"] == __file__


@slow
@pytest.mark.parametrize("name", ["log of 0", "root at 0"])
def test_at_module_level_the_cell_is_named(record, name):
    function, _, phase, _ = PLANTED[name]
    assert place(trainprobe.overflow(record(fit, Net(function), 1, level="module")))[1:3] == (phase, "middle")


@pytest.mark.parametrize("level", ["api", pytest.param("module", marks=slow)])
@pytest.mark.parametrize("masked", [attend, pytest.param(add_mask, marks=slow)])
def test_masked_attention_is_no_fault(record, masked, level):
    trace = trainprobe.overflow(record(fit, Net(lambda x: masked(x, FUTURE)), level=level))
    assert all(map(math.isfinite, record.result)) and trace.findings == []


@slow
def test_adams_epsilon_in_float16(record):
    model = Net(ops.relu, ms.float16)
    trace = trainprobe.overflow(record(fit, model, 1, optim.AdamW(model.trainable_params(), 1e-3)))
    assert place(trace)[:2] == ("epsilon-underflow", "optimizer")


def test_one_element_that_the_optimizer_spoils_in_the_last_step(record):
    def train(model):
        optimizer, keep = optim.AdamW(model.trainable_params(), 1e-3, eps=0.0), np.ones((8, 32), np.float32)
        keep[5, 17] = 0
        gradients = ms.grad(model, None, optimizer.parameters)(data(0))
        optimizer((*gradients[:2], gradients[2] * Tensor(keep), gradients[3]))

    trace = trainprobe.overflow(record(train, model := Net(ops.tanh)))
    assert np.isnan(model.last.weight.asnumpy()).sum() == 1
    assert place(trace) == ("epsilon-underflow", "optimizer", "last", "AdamW")


@slow
def test_a_loaded_weight(record):
    model = Net(ops.tanh)
    model.last.bias.set_data(Tensor([0, math.nan, 0, 0, 0, 0, 0, 0], ms.float32))
    assert place(trainprobe.overflow(record(fit, model, 1)))[:3] == ("non-finite-weight", "weight", "last")


class ScalingCell(nn.TrainOneStepWithLossScaleCell):
    def get_overflow_status(self, status, gradients):  # MindSpore's own has no kernel for the CPU
        return ~amp.all_finite(gradients)


def with_a_scaling_cell(model, count, scale):
    optimizer = nn.Momentum(model.trainable_params(), 1e-3, 0.9)
    step = ScalingCell(model, optimizer, nn.DynamicLossScaleUpdateCell(scale, 2, 1000))
    return sum(bool(step(data(number))[1]) for number in range(count))


def with_a_scaler(model, count, scale):
    optimizer, scaler = nn.Momentum(model.trainable_params(), 1e-3, 0.9), amp.DynamicLossScaler(scale, 2, 1000)
    gradient_of, skips = ms.grad(lambda x: scaler.scale(model(x)), None, optimizer.parameters), 0
    for number in range(count):
        gradients = scaler.unscale(gradient_of(data(number)))
        if is_finite := amp.all_finite(gradients):
            optimizer(gradients)
        scaler.adjust(is_finite)
        skips += not is_finite
    return skips


@pytest.mark.parametrize("level", ["api", pytest.param("module", marks=slow)])
@pytest.mark.parametrize("train", [pytest.param(with_a_scaling_cell, marks=slow), with_a_scaler])
def test_a_loss_scale_that_settles(record, train, level):
    trace = trainprobe.overflow(record(train, Net(in_float16(ops.tanh)), 7, 2**24, steps="all", level=level))
    assert [finding for finding in trace.findings if finding.code != "unseen"] == []
    assert 0 < len(trace.read["skipped"]) == record.result < 7


@pytest.mark.parametrize("train", [pytest.param(with_a_scaling_cell, marks=slow), with_a_scaler])
def test_a_loss_scale_that_cannot_help(record, train):
    assert place(trainprobe.overflow(record(train, Net(root_at_zero), 3, 1024))) == (
        "scaler-stuck", "backward", "middle", "sqrt",
    )  # fmt: skip
    trace = trainprobe.overflow(record(train, Net(PLANTED["exp"][0]), 2, 1024))
    assert place(trace) == ("exp-overflow", "forward", "middle", "exp")


PARALLEL_JOB = """
import mindspore as ms, numpy as np
from mindspore import communication, nn, ops
communication.init()
rank = communication.get_rank()
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
model = nn.SequentialCell(nn.Dense(16, 32), nn.Tanh(), nn.Dense(32, 8))
optimizer = nn.SGD(model.trainable_params(), 0.01)
reduce = nn.DistributedGradReducer(optimizer.parameters)
def loss(x, floor):
    return ops.sqrt(ops.square(model(x)) * floor).mean()
for step in range(3):
    x = ms.Tensor(np.random.default_rng([step, rank]).standard_normal((12, 16)), ms.float32)
    optimizer(reduce(ms.grad(loss, None, optimizer.parameters)(x, float((step, rank) != (1, 1)))))
"""


@slow
def test_it_is_followed_to_its_rank_under_msrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (script := tmp_path / "train.py").write_text(PARALLEL_JOB)
    done = run_command("record", "-o", "run", "--", *(script if word == JOB else word for word in msrun(tmp_path)))
    assert done.returncode == 0, done.stderr
    trace = trainprobe.overflow("run")
    assert place(trace) == ("infinite-derivative", "backward", "", "sqrt")
    assert (trace.origin["step"], trace.findings[0].evidence["ranks"]) == (1, [1])
    (tmp_path / "run/rank1").rename(tmp_path / "lost")
    assert trainprobe.overflow("run").findings[0].code == "rank-not-recorded"
