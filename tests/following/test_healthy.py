"""Followers with other seeds and other rounding, which must match."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainprobe
from tests.following import jobs
from tests.following.jobs import follow, train
from tests.runs import codes

BF16 = {"dtype": torch.bfloat16}
# What both jobs have, then the leader alone, then the follower alone.
PAIRS = {
    "float32": ({}, {}, {}),
    "bfloat16": (BF16, {}, {}),
    "experts in bfloat16": (BF16 | {"experts": True, "layers": 3}, {}, {}),
    "a narrower follower": ({"experts": True}, {}, BF16),
    "a wider follower": ({"experts": True}, BF16, {}),
    "another loss scale": ({}, {"scale": 1024.0}, {"scale": 128.0}),
    "the follower recomputes": (BF16 | {"experts": True}, {}, {"recompute": "layers"}),
    "the leader recomputes": ({}, {"recompute": "layers"}, {}),
    "both recompute, reentrant": (BF16 | {"experts": True, "recompute": "reentrant"}, {}, {}),
    "the follower recomputes, reentrant": ({}, {}, {"recompute": "reentrant"}),
    "attention is recomputed": ({}, {}, {"recompute": "core"}),
    "the follower fuses weights": ({}, {}, {"fused": True}),
    "the leader fuses weights": (BF16, {"fused": True}, {}),
    "stacked experts": ({"experts": True}, {}, {"stacked": True}),
    "other names": ({}, {}, {"renamed": True}),
    "other names and fused weights": ({}, {}, {"renamed": True, "fused": True}),
    "transposed weights": ({}, {}, {"linear": jobs.Transposed}),
    "fused attention in both": ({"sdpa": True}, {}, {}),
    "fused attention in the leader": ({}, {"sdpa": True}, {}),
    "fused attention in the follower": ({}, {}, {"sdpa": True}),
    "fused attention in a follower that recomputes": (BF16, {}, {"sdpa": True, "recompute": "layers"}),
    "a compiled follower": ({"rate": 0.0}, {}, {"compiled": "model"}),
    "compiled layers in the follower": (BF16 | {"rate": 0.0}, {}, {"compiled": "layers"}),
    "compiled layers in both": ({"rate": 0.0, "compiled": "layers"}, {}, {}),
    "a compiled leader": ({"rate": 0.0}, {"compiled": "model"}, {}),
    "tied weights": ({"tied": True}, {}, {}),
    "accumulation and clipping": ({"parts": 2, "clip": 0.1}, {}, {}),
    "batches of other lengths": ({"ragged": True}, {}, {}),
    "micro-batches that the model edits": ({"job": jobs.sliced, "parts": 2}, {}, {}),
    "a batch inside an object": ({"boxed": True}, {}, {}),
    "a moving average": ({"average": True, "count": 3}, {}, {}),
    "a teacher": ({"teacher": True}, {}, {}),
    "an evaluation first": ({}, {}, {"evaluates": True}),
    "sampled tokens": (BF16 | {"job": jobs.policy}, {}, {}),
    "convolutions": ({"job": jobs.convolutions}, {}, {}),
    "diffusion": ({"job": jobs.diffusion}, {}, {}),
    "a recurrent state": ({"job": jobs.recurrent}, {}, {}),
    "PyTorch's encoder": ({"job": jobs.encoder}, {}, {}),
    **{
        name: ({"job": jobs.drawing, "draw": draw}, {}, {})
        for name, draw in {
            "reparameterised noise": lambda x: x + torch.randn_like(x) * x.sigmoid(),
            "stochastic depth": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.8).div_(0.8),
            "a skipped layer": lambda x: x.tanh() if torch.rand([]) < 0.5 else x,
            "Gumbel noise": lambda x: F.gumbel_softmax(x, tau=0.7),
            "alpha dropout": nn.AlphaDropout(0.2),
            "dropout of zeros": lambda x: F.dropout(x.relu(), 0.4),
            "a random slope": nn.RReLU(),
            "shuffled rows": lambda x: x[torch.rand(len(x)).argsort()] + x[torch.randperm(len(x))],
            "a distribution": lambda x: torch.distributions.Normal(x, 0.5).rsample() * torch.bernoulli(x.sigmoid()),
            "a mask from NumPy": jobs.numpy_mask,
        }.items()
    },
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", PAIRS)
def test_a_healthy_follower_matches(name, tmp_path):
    comparison = follow(tmp_path, *PAIRS[name])
    assert comparison.verdict == "match", comparison.findings[:3]
    assert "weights-replaced" in codes(comparison, "warning")
    assert not any("set_state" in finding.message for finding in comparison.findings)
    for loss in comparison.losses:
        assert loss["target"] == pytest.approx(loss["bench"], rel=0.02, abs=0.02)


def test_it_follows_later_steps_with_the_leaders_optimizer_state(tmp_path):
    comparison = follow(tmp_path, {"count": 7, "average": True}, steps="4-5")
    assert (comparison.verdict, comparison.compared["steps"]) == ("match", [4, 5]), comparison.findings[:3]


def test_with_one_seed_nothing_of_its_own_differs(tmp_path):
    comparison = follow(tmp_path, seeds=(1, 1))
    assert comparison.verdict == "match" and not codes(comparison, "warning")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["experts in bfloat16", "convolutions", "dropout of zeros", "Gumbel noise"])
def test_leading_changes_no_bit_of_the_training(name, tmp_path):
    both = PAIRS[name][0] | {"count": 3}
    assert train(tmp_path / "run", 1, recording={"lead": True}, **both) == train(None, 1, **both)


def test_the_same_experts_are_a_near_tie_without_following(tmp_path):
    both = PAIRS["experts in bfloat16"][0] | {"rate": 0.0}
    assert "choice-forced" in codes(follow(tmp_path, both))
    train(tmp_path / "plain", 1, recording={"steps": "0-1"}, **both | {"sdpa": True})
    assert "near-tie" in codes(trainprobe.compare(tmp_path / "bench", tmp_path / "plain"))


@pytest.mark.acceptance
def test_a_float32_scan_inside_a_bfloat16_model_matches(tmp_path):
    """With this seed, a state's error comes from a single rounding that went the other way."""
    from benchmarks.sweep import SEEN, pairs

    bench, target = next(jobs for label, *jobs in pairs("mamba", SEEN["mamba"], 4, True) if label == "mamba bfloat16")
    comparison = trainprobe.compare(bench.record(tmp_path / "bench", 2), target.record(tmp_path / "target", 2))
    assert comparison.verdict == "match", comparison.findings[:3]
