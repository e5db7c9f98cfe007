"""A MindSpore port follows a PyTorch leader that had other weights, batches and masks."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import Tensor, nn, ops

import trainprobe
from tests.mindspore import ports
from tests.mindspore import pytorch_models as originals
from tests.mindspore.test_ports import MODELS, port_of, weights_of
from tests.runs import codes


def followed(folder, original, port, batches):
    with trainprobe.record(folder / "bench", lead=True, steps="0-1"):
        (originals if isinstance(original, torch.nn.Module) else ports).fit(original, batches, steps=2)
    with trainprobe.record(folder / "port", follow=folder / "bench"):
        ports.fit(port, lambda step: batches(step + 10))
    return trainprobe.compare(folder / "bench", folder / "port")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", MODELS)
def test_a_port_with_other_names_matches(name, tmp_path):
    comparison = followed(tmp_path, originals.build(MODELS[name][0]), port_of(name, seed=1), MODELS[name][2])
    assert comparison.verdict == "match", comparison.findings[:3]
    assert {"weights-replaced", "batches-replaced"} <= set(codes(comparison))


@pytest.mark.acceptance
def test_two_traps_are_both_listed(tmp_path):
    port = port_of("transformer", "gelu", seed=1)
    port.layers[0].attention.scale = 0.3
    comparison = followed(tmp_path, originals.build(originals.Transformer), port, originals.tokens)
    errors = [finding.module for finding in comparison.findings if finding.severity == "error"]
    assert errors == ["layers.0.attention", "layers.1.ffn.activation"]


class Original(torch.nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = torch.nn.Linear(16, 32), torch.nn.Linear(32, 5), middle

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Port(nn.Cell):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Dense(16, 32), nn.Dense(32, 5), middle

    def construct(self, x):
        return self.last(self.middle(self.first(x)))


def rows(step):
    generator = np.random.default_rng(step)
    return generator.normal(size=(24, 16)).astype(np.float32), generator.integers(0, 5, 24)


def port_with(middle, seed):
    return ports.load(Port(middle), weights_of(originals.build(Original, None, seed=seed)))


MIDDLES = {
    "a dropout layer": (torch.nn.Dropout(0.3), lambda: nn.Dropout(p=0.3)),
    "dropout of zeros": (lambda x: torch.dropout(x.relu(), 0.3, True), lambda: lambda x: ops.dropout(ops.relu(x), 0.3)),
    "noise": (lambda x: x + torch.randn(24, 32), lambda: lambda x: x + ops.standard_normal((24, 32))),
    "tied choices": (
        lambda x: x * x.gather(1, (x.detach() * 2).round().topk(8).indices).sum(1, keepdim=True),
        lambda: (
            lambda x: (
                x * ops.gather_elements(x, 1, ops.topk((ops.stop_gradient(x) * 2).round(), 8)[1]).sum(1, keepdims=True)
            )
        ),
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("leader", ["pytorch", "mindspore"])
@pytest.mark.parametrize("name", MIDDLES)
def test_draws_and_choices_are_taken(name, leader, tmp_path):
    plain, ported = MIDDLES[name]
    original = originals.build(Original, plain) if leader == "pytorch" else port_with(ported(), 0)
    comparison = followed(tmp_path, original, port_with(ported(), 1), rows)
    assert comparison.verdict == "match", comparison.findings[:3]


def test_a_graph_cannot_follow(tmp_path):
    with trainprobe.record(tmp_path / "bench", lead=True):
        originals.fit(originals.build(Original, torch.tanh), rows)
    port = port_with(ops.tanh, 1)
    with (
        pytest.raises(trainprobe.TrainprobeError, match="MS_JIT=0"),
        trainprobe.record(tmp_path / "port", follow=tmp_path / "bench"),
    ):
        ms.jit(lambda x: port(x))(Tensor(rows(0)[0]))
