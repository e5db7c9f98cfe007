"""PyTorch against MindSpore: correct ports match, and each trap is found in the port's own module."""

import itertools

import pytest
import torch
from mindspore import nn

import trainprobe
from tests.mindspore import ports
from tests.mindspore import pytorch_models as originals
from tests.runs import codes, place

MODELS = {
    "transformer": (originals.Transformer, ports.Decoder, originals.tokens),
    "convnet": (originals.ConvNet, ports.Classifier, originals.images),
}


def quick(names, *always):
    return [name if name in always else pytest.param(name, marks=pytest.mark.acceptance) for name in names]


def weights_of(model):
    return [parameter.detach().numpy().copy() for parameter in model.parameters()]


def port_of(name, trap=None, seed=0):
    original, port, _ = MODELS[name]
    arrays = weights_of(originals.build(original, seed=seed))
    return ports.load(port(trap), arrays[:4] + arrays[5:] if trap == "bias" else arrays)


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    for name, (original, _, batches) in MODELS.items():
        with trainprobe.record(folder / name):
            originals.fit(originals.build(original), batches)
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_a_correct_port_matches_in_both_directions(name, benchmarks, record):
    port = record(ports.fit, port_of(name), MODELS[name][2])
    for comparison in (trainprobe.compare(benchmarks / name, port), trainprobe.compare(port, benchmarks / name)):
        assert (comparison.verdict, codes(comparison)) == ("match", []), comparison.findings
        assert [loss["step"] for loss in comparison.losses] == [0, 1, 2]


TRAPS = {
    "gelu": ("transformer", "forward", "layers.1.ffn.activation", "`approximate` is tanh in the target and none"),
    "epsilon": ("transformer", "forward", "layers.1.norm2", "`eps` is 1e-07 in the target and 1e-05"),
    "attention-scale": ("transformer", "forward", "layers.1.attention", "different code"),
    "mask": ("transformer", "forward", "layers.1.attention", "different code"),
    "softmax-axis": ("transformer", "forward", "layers.1.attention.softmax", "`dim` is 1 in the target and -1"),
    "momentum": ("convnet", "forward", "stem.1", "is 0.9 in the target and 0.1"),
    "padding": ("convnet", "forward", "stem.0", "`padding` is same in the target and 1"),
    "slope": ("convnet", "forward", "stem.2", "`negative_slope` is 0.2 in the target and 0.01"),
    "bias": ("convnet", "forward", "mix", "`bias` is (not given) in the target"),
}


@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.sampled(2)
def test_a_trap_is_found_in_the_ports_module(trap, benchmarks, record):
    name, phase, module, words = TRAPS[trap]
    comparison = trainprobe.compare(benchmarks / name, record(ports.fit, port_of(name, trap), MODELS[name][2], None, 1))
    assert place(comparison, "phase", "step", "module") == (phase, 0, module), comparison.findings[0]
    assert words in comparison.findings[0].message


def test_a_port_left_in_eval_mode_is_found(benchmarks, record):
    """A cell starts in eval mode, and a module in train mode."""
    port = record(ports.fit, port_of("convnet").set_train(False), originals.images, None, 1)
    comparison = trainprobe.compare(benchmarks / "convnet", port)
    assert (place(comparison, "module"), comparison.findings[0].code) == (("stem.1",), "mode-differs")


def test_a_weight_that_was_not_loaded_is_found(benchmarks, record):
    model = port_of("transformer")
    model.layers[1].attention.key.weight.set_data(ports.seeded(nn.Dense, 32, 32).weight)
    comparison = trainprobe.compare(benchmarks / "transformer", record(ports.fit, model, originals.tokens, None, 1))
    assert place(comparison, "phase", "module") == ("weight", "layers.1.attention.key")


def grouped(model):
    return [{"params": model.trainable_params(), "weight_decay": 0.1}]


OPTIMIZERS = {
    # PyTorch's, MindSpore's, and the module whose update first differs.
    "adam": (lambda w: torch.optim.Adam(w, 1e-3), lambda m: nn.Adam(m.trainable_params(), 1e-3), None),
    "adam-l2": (lambda w: torch.optim.Adam(w, 1e-3, weight_decay=0.1), lambda m: nn.Adam(grouped(m), 1e-3), None),
    "sgd": (lambda w: torch.optim.SGD(w, 0.1, 0.9), lambda m: nn.SGD(m.trainable_params(), 0.1, 0.9), None),
    "momentum": (lambda w: torch.optim.SGD(w, 0.1, 0.9), lambda m: nn.Momentum(m.trainable_params(), 0.1, 0.9), None),
    "decay-in-the-gradient": (
        lambda w: torch.optim.AdamW(w, 1e-3, weight_decay=0.1),
        lambda m: nn.Adam(grouped(m), 1e-3),
        "words",
    ),
    "no-bias-correction": (
        lambda w: torch.optim.AdamW(w, 1e-3, eps=1e-6, weight_decay=0.1),
        lambda m: nn.AdamWeightDecay(grouped(m), 1e-3),
        "words",
    ),
    "norms-spared-from-decay": (
        lambda w: torch.optim.Adam(w, 1e-3, weight_decay=0.1),
        lambda m: nn.Adam(m.trainable_params(), 1e-3, weight_decay=0.1),
        "layers.0.norm1",
    ),
}


@pytest.mark.parametrize("name", quick(OPTIMIZERS, "adam", "decay-in-the-gradient"))
def test_optimizers_are_judged_by_their_updates(name, record):
    theirs, ours, module = OPTIMIZERS[name]
    original, port = originals.build(originals.Transformer), port_of("transformer")
    comparison = trainprobe.compare(
        record(originals.fit, original, originals.tokens, theirs(original.parameters()), 2),
        record(ports.fit, port, originals.tokens, ours(port), 2),
    )
    if module is None:
        assert comparison.verdict == "match", comparison.findings
    else:
        assert place(comparison, "phase", "step", "module") == ("optimizer", 0, module)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("fused", "level", "options"),
    [(True, "api", {}), (False, "module", {}), (False, "api", {"clip": 0.1}), (False, "api", {"parts": 2})],
    ids=["fused-attention", "module-level", "clipping", "accumulation"],
)
def test_other_ways_to_write_the_same_training_match(fused, level, options, record):
    original = originals.build(originals.Transformer, fused)
    comparison = trainprobe.compare(
        record(lambda: originals.fit(original, originals.tokens, **options), level=level),
        record(lambda: ports.fit(port_of("transformer"), originals.tokens, **options), level=level),
    )
    assert comparison.verdict == "match", comparison.findings


@pytest.mark.acceptance
@pytest.mark.parametrize(("name", "seed"), list(itertools.product(MODELS, range(1, 11))))
def test_correct_ports_match_from_other_weights_over_ten_steps(name, seed, record):
    original, _, batches = MODELS[name]
    comparison = trainprobe.compare(
        record(originals.fit, originals.build(original, seed=seed), batches, None, 10, steps="all"),
        record(ports.fit, port_of(name, seed=seed), batches, None, 10, steps="all"),
    )
    assert comparison.verdict == "match", comparison.findings
