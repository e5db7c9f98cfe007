"""A follower lists each fault, and nothing else."""

import pytest
import torch
from torch import nn

from tests.following import jobs
from tests.following.jobs import follow
from tests.runs import codes
from tests.suite.faults import scaled
from tests.suite.kernels import Kernel

BF16 = {"dtype": torch.bfloat16}


def listed(comparison):
    return sorted((f.code, f.module) for f in comparison.findings if f.severity == "error")


class Unscaled(nn.Dropout):
    def forward(self, x):
        return super().forward(x) * (1 - self.p)


def detach_input(model):
    model.layers[1].mlp.register_forward_pre_hook(lambda _, args: (args[0].detach(),))


def same_data():
    return {"data": torch.Generator().manual_seed(5)}


# What both jobs have, what the follower has alone, and the findings.
FAULTS = {
    "another initialiser": ({}, {"change": lambda m: m.head.weight.normal_(0, 0.02)}, [("weight-differs", "head")]),
    "an initialiser of another shape": (
        {}, {"change": lambda m: m.words.weight.uniform_(-(3**0.5), 3**0.5).sign_()}, [("weight-differs", "words")],
    ),
    "another constant": ({}, {"change": lambda m: m.norm.weight.fill_(0.5)}, [("weight-differs", "norm")]),
    "another table": ({}, {"theta": 500.0}, [("weight-differs", "layers.0.attention")]),
    "labels that are not shifted": ({}, {"shift": 0}, [("input-differs", "")]),
    "images from 0 to 255": ({"job": jobs.convolutions}, {"range": 255}, [("input-differs", "")]),
    "another learning rate": ({}, {"lr": 2e-3}, [("argument-differs", "words")]),
    "dropout that does not rescale": ({}, {"dropout": Unscaled}, [("code-differs", "layers.0.mlp.drop")]),
    "a wrong dropout kernel": (
        {}, {"kernel": Kernel("div_", "layers.1.mlp.drop", lambda r, _: r.mul_(1.05))},
        [("wrong-result", "layers.1.mlp.drop")],
    ),
    "a wrong random kernel": (
        {}, {"kernel": Kernel("bernoulli_", "layers.1.mlp.drop", lambda r, _: r.bernoulli_(0.6))},
        [("distribution-differs", "layers.1.mlp.drop")],
    ),
    "wrong experts": (
        BF16 | {"experts": True},
        {"kernel": Kernel("topk", "layers.1.mlp", lambda r, _: torch.cat([r[:-3], (r[-3:] + 3) % 8]), output=1)},
        [("choice-differs", "layers.1.mlp")],
    ),
    "a kernel behind near ties": (
        BF16 | {"experts": True, "layers": 3}, {"kernel": Kernel("addmm", "layers.2.attention.out", scaled(0.03))},
        [("wrong-result", "layers.2.attention.out")],
    ),
    "a backward kernel": (
        BF16, {"kernel": Kernel("gelu_backward", "layers.0.mlp.act", scaled(0.04), backward=True)},
        [("wrong-result", "layers.0.mlp.act")],
    ),
    "a cut gradient": ({}, {"change": detach_input}, [("gradient-missing", "layers.1.mlp")]),
    "a weight changed between steps": (
        {}, {"each_step": lambda m: m.head.weight.data.numpy().__imul__(0.5)}, [("weight-differs", "head")],
    ),
}  # fmt: skip


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_listed_alone(name, tmp_path):
    both, follower, expected = FAULTS[name]
    assert listed(follow(tmp_path, both, {}, follower)) == expected


def test_one_weight_that_differs_alone_is_a_fault(tmp_path):
    comparison = follow(tmp_path, follower={"change": lambda m: m.head.reset_parameters()}, seeds=(1, 1))
    assert listed(comparison) == [("weight-differs", "head")]


def test_the_same_data_prepared_differently_is_a_fault(tmp_path):
    comparison = follow(tmp_path, {"job": jobs.convolutions}, same_data(), same_data() | {"range": 1.02})
    assert listed(comparison) == [("input-differs", "")]


def test_other_positions_are_a_fault_whatever_the_data(tmp_path):
    def job(o):
        return jobs.Denoiser(), lambda model, o: model(torch.randn(32, 24), torch.arange(32) + o.shift).square().mean()

    assert listed(follow(tmp_path, {"job": job}, {"shift": 0})) == [("input-differs", "")]


def test_a_lost_tie(tmp_path):
    assert "tying-differs" in codes(follow(tmp_path, leader={"tied": True}), "error")


def scale_result(module, factor):
    plain = module.forward
    module.forward = lambda x: plain(x) * factor


def test_every_fault_is_listed_worst_first_and_repeats_are_folded(tmp_path):
    def change(model):
        for layer in model.layers:
            layer.mlp.act.approximate = "tanh"
        model.layers[0].norm1.eps = 1e-3
        scale_result(model.layers[2].attention.out, 1.5)

    kernel = Kernel("native_layer_norm_backward", "layers.1.norm2", scaled(0.05), backward=True)
    errors = [
        f
        for f in follow(tmp_path, {"layers": 3}, {}, {"change": change, "kernel": kernel}).findings
        if f.severity == "error"
    ]
    assert [f.module for f in errors] == [
        "layers.2.attention.out",
        "layers.1.norm2",
        "layers.0.norm1",
        "layers.0.mlp.act",
    ]
    assert errors[-1].evidence["modules"] == [f"layers.{number}.mlp.act" for number in range(3)]
    assert "the same holds in the module `layers.1.mlp.act` and 1 more" in errors[-1].message


def test_chosen_modules_tell_two_faults_in_one_block_apart(tmp_path):
    changes = {
        "change": lambda m: scale_result(m.layers[0].mlp.up, 1.5),
        "kernel": Kernel("addmm", "layers.0.mlp.down", scaled(0.01)),
    }
    comparison = follow(tmp_path, follower=changes, lead="layers.0.*")
    assert listed(comparison) == [("code-differs", "layers.0.mlp.up"), ("wrong-result", "layers.0.mlp.down")]


@torch.library.custom_op("following::fused_dropout", mutates_args=())
def fused_dropout(x: torch.Tensor, dropout_p: float) -> torch.Tensor:
    return torch.dropout(x, dropout_p, True).clone()


fused_dropout.register_autograd(lambda _, gradient: (gradient, None))


def test_a_draw_that_only_the_follower_fuses_is_no_match_and_no_fault(tmp_path):
    leader, follower = {"draw": nn.Dropout(0.2)}, {"draw": lambda x: fused_dropout(x, 0.2)}
    comparison = follow(tmp_path, {"job": jobs.drawing}, leader, follower)
    assert comparison.verdict == "inconclusive" and "lead again with --no-dropout" in comparison.findings[0].message


def test_a_fused_attention_kernel_is_judged_though_it_takes_the_leaders_mask(tmp_path):
    kernel = Kernel("_scaled_dot_product_*", "layers.1.attention", scaled(0.01))
    assert listed(follow(tmp_path, follower={"sdpa": True, "kernel": kernel})) == [
        ("code-differs", "layers.1.attention")
    ]


@pytest.mark.acceptance
@pytest.mark.parametrize("side", ["leader", "follower"])
def test_draws_inside_compiled_code_are_no_match_and_no_fault(side, tmp_path):
    comparison = follow(tmp_path, **{side: {"compiled": "layers"}})
    assert comparison.verdict == "inconclusive" and "--no-dropout" in comparison.findings[0].advice


@pytest.mark.acceptance
def test_faults_in_two_compiled_layers_are_both_listed(tmp_path):
    def change(model):
        model.layers[0].mlp.act.approximate, model.layers[1].norm1.eps = "tanh", 1e-3

    comparison = follow(tmp_path, {"rate": 0.0}, {}, {"compiled": "layers", "change": change})
    assert listed(comparison) == [("argument-differs", "layers.0.mlp.act"), ("argument-differs", "layers.1.norm1")]
