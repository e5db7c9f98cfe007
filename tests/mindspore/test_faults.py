"""MindSpore against MindSpore: each planted fault is found where it lies, and healthy pairs match."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, mint, nn, ops
from mindspore.experimental import optim

import trainprobe
from tests.mindspore import ports
from tests.mindspore.pytorch_models import tokens
from tests.runs import codes, place


def decoder():
    return ports.seeded(ports.Decoder)


def after(function, change):
    """A kernel that is wrong: the change is made inside the operator's own call."""
    return lambda *args: change(function(*args))


def swap_rows(x):
    return ops.gather(x, Tensor([1, 0, *range(2, x.shape[0])]), 0)


def enlarged(x):
    return x * 1.001


def one_nan(x):
    return x * Tensor(np.where(np.arange(x.size).reshape(x.shape) == 5, np.nan, 1), ms.float32)


class Scaled(nn.Cell):
    """The identity, with a gradient of its own."""

    def __init__(self, factor):
        super().__init__()
        self.gain = factor

    def construct(self, x):
        return x * 1.0

    def bprop(self, x, out, dout):
        return (dout * self.gain,)


class Applying(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(ops.gelu(x))


def hooked(x):
    x.register_hook(lambda gradient: gradient * 1.01)
    return x


def written_in_place(x):
    x[0, 0] = 0.0
    return x


def kernel(cell, name, change):
    setattr(cell, name, after(getattr(cell, name), change))


def activation(model, cell):
    model.layers[1].ffn.activation = cell


def nudge(weight):
    weight.set_data(weight * 1.001)


FAULTS = {
    # What is done to the model, and the phase, module and code to expect.
    "inexact-product": (
        lambda m: kernel(m.layers[1].ffn.up, "matmul", lambda y: y * (1 + 1e-4)),
        ("forward", "layers.1.ffn.up", "wrong-result"),
    ),
    "swapped-rows": (
        lambda m: kernel(m.layers[0].attention.value, "matmul", swap_rows),
        ("forward", "layers.0.attention.value", "wrong-result"),
    ),
    "half-precision-kernel": (
        lambda m: kernel(m.output, "matmul", lambda y: y.astype(ms.float16).astype(ms.float32)),
        ("forward", "output", "wrong-result"),
    ),
    "nan": (
        lambda m: kernel(m.layers[1].ffn.down, "bias_add", one_nan),
        ("forward", "layers.1.ffn.down", "non-finite"),
    ),
    "scale": (
        lambda m: setattr(m.layers[1].attention, "scale", 0.35),
        ("forward", "layers.1.attention", "argument-differs"),
    ),
    "downcast": (
        lambda m: activation(m, Applying(lambda x: x.astype(ms.float16).astype(ms.float32))),
        ("forward", "layers.1.ffn.activation", "lower-precision"),
    ),
    "write-in-place": (
        lambda m: activation(m, Applying(written_in_place)),
        ("forward", "layers.1.ffn.activation", "code-differs"),
    ),
    "extra-call": (
        lambda m: activation(m, Applying(lambda x: mint.clamp(x, max=0.5))),
        ("forward", "layers.1.ffn.activation", "code-differs"),
    ),
    "weight": (lambda m: nudge(m.layers[1].norm1.gamma), ("weight", "layers.1.norm1", "weight-differs")),
    "inexact-gradient": (
        lambda m: kernel(m.layers[0].ffn.down, "matmul", ops.InsertGradientOf(enlarged)),
        ("backward", "layers.0.ffn.down", "wrong-result"),
    ),
    "gradient-in-swapped-rows": (
        lambda m: kernel(m.layers[1].attention.out, "matmul", ops.InsertGradientOf(swap_rows)),
        ("backward", "layers.1.attention.out", "wrong-result"),
    ),
    "nan-gradient": (
        lambda m: kernel(m.layers[0].attention.query, "matmul", ops.InsertGradientOf(one_nan)),
        ("backward", "layers.0.attention.query", "non-finite"),
    ),
    "custom-bprop": (
        lambda m: setattr(m.layers[0].ffn.activation.function, "gain", 0.999),
        ("backward", "layers.0.ffn.activation.function", "wrong-result"),
    ),
    "gradient-hook": (
        lambda m: activation(m, Applying(hooked)),
        ("backward", "layers.1.ffn.activation", "code-differs"),
    ),
    "stop-gradient": (
        lambda m: activation(m, Applying(ops.stop_gradient)),
        ("backward", "layers.1.ffn.activation", "gradient-missing"),
    ),
}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    for level in ("api", "module"):
        model = planted(None)
        with trainprobe.record(folder / level, steps="0-1", level=level):
            ports.fit(model, tokens, steps=2)
    return folder


def planted(name):
    model = decoder()
    activation(model, Applying(lambda x: x))
    model.layers[0].ffn.activation = Applying(Scaled(1.0))
    if name is not None:
        FAULTS[name][0](model)
    return model


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.sampled(3)
def test_a_planted_fault_is_found(name, bench, record):
    comparison = trainprobe.compare(bench / "api", record(ports.fit, planted(name), tokens, None, 1))
    found = (*place(comparison, "phase", "module"), comparison.findings[0].code)
    assert found == FAULTS[name][1], comparison.findings[0]


@pytest.mark.parametrize("name", ["swapped-rows", "inexact-gradient"])
def test_module_level_finds_the_module(name, bench, record):
    target = record(ports.fit, planted(name), tokens, None, 1, level="module")
    assert place(trainprobe.compare(bench / "module", target), "phase", "module") == FAULTS[name][1][:2]


def test_another_batch_is_found(bench, record):
    target = record(ports.fit, planted(None), lambda step: tokens(step * 2), None, 2)
    assert place(trainprobe.compare(bench / "api", target), "phase", "step") == ("input", 1)


def test_another_learning_rate_is_found(bench, record):
    model = planted(None)
    optimizer = optim.AdamW(model.trainable_params(), lr=1.1e-3, weight_decay=0.1)
    comparison = trainprobe.compare(bench / "api", record(ports.fit, model, tokens, optimizer, 1))
    assert place(comparison, "phase", "op") == ("optimizer", "mindspore.experimental.optim.AdamW")
    assert "`lr` is 0.0011 in the target and 0.001 in the benchmark" in comparison.findings[0].message


@ms.jit
def compiled_identity(x):
    return x * 1.0


def recomputed(model):
    model.layers[1].recompute()


HEALTHY = {
    "the-same": lambda m: None,
    "a-right-bprop": lambda m: activation(m, Applying(Scaled(1.0))),
    "another-rounding": lambda m: kernel(m.layers[0].ffn.up, "matmul", lambda y: y * 3 / 3),
    "recomputation": recomputed,
    "a-compiled-part": lambda m: activation(m, Applying(compiled_identity)),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.sampled(3)
def test_a_healthy_pair_matches(name, bench, record):
    model = planted(None)
    HEALTHY[name](model)
    comparison = trainprobe.compare(bench / "api", record(ports.fit, model, tokens, None, 2))
    assert (comparison.verdict, set(codes(comparison)) - {"unseen"}) == ("match", set()), comparison.findings
