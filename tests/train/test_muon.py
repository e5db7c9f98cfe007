"""Muon, against PyTorch's. `test_layouts` holds every layout to one process."""

import pytest
import torch

from tests.train.configs import parallel, tiny
from tests.train.ranks import figures, train
from tests.train.test_settings import read
from trainprobe import Trainer, TrainprobeError
from trainprobe.store.checkpoint import whole
from trainprobe.train.pytorch.optimizers import make_optimizer
from trainprobe.train.pytorch.shards import WeightShard

SHAPES = {"wide": (24, 40), "tall": (50, 16), "experts": (3, 12, 20), "lm_head.weight": (30, 8), "norm": (8,)}


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance"),
    [
        ({"ns_dtype": "bfloat16"}, {}, 0),
        ({"ns_dtype": "bfloat16", "nesterov": False, "momentum": 0.8}, {"nesterov": False, "momentum": 0.8}, 0),
        ({"ns_dtype": "bfloat16", "adjust_lr_fn": "original", "ns_steps": 3}, {"adjust_lr_fn": None, "ns_steps": 3}, 0),
        (
            {"ns_dtype": "bfloat16", "ns_coefficients": [[[2, -1.5, 0.5], 2], [[2, -1.5, 0.5], 4]]},
            {"ns_coefficients": (2, -1.5, 0.5), "ns_steps": 6},
            0,
        ),
        ({}, {}, 0.03),  # PyTorch's always rounds to bfloat16
    ],
)
def test_updates_are_pytorchs(ours, theirs, tolerance):
    torch.manual_seed(0)
    first = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    weights, copies = ({name: values.clone() for name, values in first.items()} for _ in range(2))
    shards = [WeightShard(name, weight, whole(weight.shape), True, ()) for name, weight in weights.items()]
    optimizer = make_optimizer(shards, read(tiny("corpus", "out", "llama+muon"), {"optimizer": ours}))
    for group in optimizer.param_groups:
        group["lr"] = 0.02
    matrices, rest = [copies["wide"], copies["tall"], *copies["experts"]], [copies["lm_head.weight"], copies["norm"]]
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim > 1)} for weight in rest]
    references = (
        torch.optim.Muon(matrices, 0.02, 0.1, **{"adjust_lr_fn": "match_rms_adamw"} | theirs),
        torch.optim.AdamW(groups, 0.02, (0.95, 0.95), fused=True),
    )
    for _ in range(4):
        gradients = [torch.randn(shape) for shape in SHAPES.values()]
        for weight, gradient in zip(weights.values(), gradients, strict=True):
            weight.grad = gradient
        for copy, gradient in zip([*matrices, *rest], [*gradients[:2], *gradients[2], *gradients[3:]], strict=True):
            copy.grad = gradient.clone()
        for each in (optimizer, *references):
            each.step()
    for name in SHAPES:
        assert (weights[name] - copies[name]).norm() <= tolerance * (copies[name] - first[name]).norm(), name


def test_it_resumes_bit_for_bit_and_in_another_layout(corpus, tmp_path):
    short = {"training.steps": 5, "model.num_hidden_layers": 2}
    expected = Trainer(tiny(corpus, tmp_path / "whole", "deepseek+muon"), overrides=short).train()
    config = tiny(corpus, tmp_path / "parts", "deepseek+muon")
    parts = [Trainer(config, overrides=short | {"training.steps": steps}).train() for steps in (2, 3)]
    assert figures(parts[0] + parts[1]) == figures(expected[:3])
    later = train(config, 2, short | parallel("ep=2"))
    assert [step.loss for step in later] == pytest.approx([step.loss for step in expected[3:]], rel=1e-5)

    other = short | {"training.steps": 6, "checkpoint.load_path": str(tmp_path / "parts")}
    with pytest.raises(TrainprobeError, match=r"another optimizer's state .* set `no_load_optim`"):
        Trainer(tiny(corpus, tmp_path / "other", "deepseek"), overrides=other).train()
