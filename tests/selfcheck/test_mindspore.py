"""The checks on MindSpore."""

import json
import os
import sys

import numpy as np
import pytest

from tests.mindspore.test_commands import msrun
from tests.runs import ROOT, run_command
from tests.selfcheck.results import fault, held

ms = pytest.importorskip("mindspore")
nn, ops = ms.nn, ms.ops
LENGTH = 12


class Square(nn.Cell):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def construct(self, x):
        return x * x

    def bprop(self, x, out, dout):
        return (self.factor * x * dout,)


class Attention(nn.Cell):
    def __init__(self, options):
        super().__init__()
        self.options, self.qkv, self.out = options, nn.Dense(16, 48), nn.Dense(16, 16)
        self.drop = nn.Dropout(p=0.1)

    def construct(self, x, real):
        q, k, v = ops.split(self.qkv(x), 16, -1)
        length = x.shape[1]
        allowed = np.tril(np.ones((length, length), np.float32), 1 if "mask-off-by-one" in self.options else 0)
        allowed = ms.Tensor(allowed) * (1 if "padding-ignored" in self.options else real[:, None, :])
        scores = ops.matmul(q, k.swapaxes(1, 2)) / 4 + (allowed - 1) * 1e9
        mixed = ops.matmul(self.drop(ops.softmax(scores, -1)), v)
        return self.out(mixed - mixed.mean(0) if "mean-over-batch" in self.options else mixed)


class Model(nn.Cell):
    def __init__(self, options):
        super().__init__()
        self.embed, self.attention = nn.Embedding(30, 16), Attention(options)
        self.square, self.head = Square(1 if "wrong-bprop" in options else 2), nn.Dense(16, 30)

    def construct(self, input_ids, attention_mask):
        x = self.embed(input_ids)
        return self.head(self.square(x + self.attention(x, attention_mask.astype(ms.float32))))


def train(words):
    options, generator = words.split(), np.random.default_rng(0)
    ms.set_seed(0)
    model = Model(options).set_train()
    optimizer = nn.Adam(model.trainable_params(), 1e-3)

    def loss(tokens, real, labels):
        return ops.cross_entropy(model(tokens, real).reshape(-1, 30), labels.reshape(-1))

    for _ in range(3):
        real = np.arange(LENGTH) >= np.array([0, 5, 2])[:, None]
        tokens = generator.integers(1, 30, (3, LENGTH)) * real
        shift = 0 if "not-shifted" in options else 1
        labels = np.where(real & (np.arange(LENGTH) < LENGTH - shift), np.roll(tokens, -shift, 1), -100)
        given = (ms.Tensor(own.astype(np.int32)) for own in (tokens, real, labels))
        optimizer(ms.value_and_grad(loss, None, optimizer.parameters)(*given)[1])


def test_a_healthy_model_passes(check):
    assert held(check(train, "")) >= {"repeat", "samples", "causal", "padding", "derivatives", "labels", "saving"}


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("options", "code", "module", "line"),
    [
        ("mask-off-by-one", "future-leaks", "attention", "scores"),
        ("padding-ignored", "padding-leaks", "attention", "scores"),
        ("mean-over-batch", "samples-leak", "attention", "mean(0)"),
        ("wrong-bprop", "wrong-derivative", "square", "self.square"),
        ("not-shifted", "labels-shifted", "", "cross_entropy"),
    ],
)
def test_a_mistake_is_placed(check, options, code, module, line):
    found = fault(check(train, options))
    assert found[:2] == (code, module) and line in found[2]


class Drifting(nn.Cell):
    """Counts its calls, and scales by the count."""

    count = 0

    def construct(self, x):
        self.count += 1
        return x * self.count


def train_recomputed(last, reentrant, micro_batches=1):
    ms.set_seed(0)
    block = nn.SequentialCell(nn.Dense(8, 8), nn.Tanh(), last(p=0.5) if last is nn.Dropout else last())
    model = nn.SequentialCell(nn.Dense(8, 8), block, nn.Dense(8, 2)).set_train()
    block.recompute(use_reentrant=reentrant)
    optimizer, generator = nn.SGD(model.trainable_params(), 1e-2), np.random.default_rng(0)

    def loss(*batches):
        return sum(model(batch).square().mean() for batch in batches)

    for _ in range(3):
        batches = (ms.Tensor(generator.standard_normal((6, 8), np.float32)) for _ in range(micro_batches))
        optimizer(ms.value_and_grad(loss, None, optimizer.parameters)(*batches)[1])


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("reentrant", "healthy", "faulty"),
    # Only the reentrant form makes `nn.Dropout` repeat its mask.
    [(True, nn.Dropout, Drifting), (False, nn.ReLU, nn.Dropout)],
)
def test_a_recomputed_cell_is_checked_against_its_first_run(check, reentrant, healthy, faulty):
    assert "recomputed" in held(check(train_recomputed, healthy, reentrant, 1 if reentrant else 2))
    assert fault(check(train_recomputed, faulty, reentrant))[:2] == ("recomputation-differs", "1.2")


@pytest.mark.acceptance
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_command(tmp_path, monkeypatch, ranks):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("LOSSES", str(tmp_path))
    job = [ROOT / "examples/mindspore/train.py"] if ranks == 1 else msrun(tmp_path, "parallel")
    done = run_command("selfcheck", "-o", "run", "--json", "--", *job)
    result = json.loads(done.stdout)
    assert (done.returncode, result["findings"], len(result["ranks"])) == (0, [], ranks)
    assert {"repeat", "samples"} <= {own["name"] for own in result["checks"] if own["status"] == "passed"}
