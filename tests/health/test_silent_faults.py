"""The rules about faults that leave the curves smooth, and the curves of attention and routing."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainprobe
from tests.health.jobs import Decoder, Job, findings, frames, text
from tests.health.silent import FAULTS, HEALTHY

QUICK = {
    *("only the decay is applied", "clipped before unscaling", "schedule ends early", "workers share a seed"),
    *("autocast around two updates", "one weight is not copied", "a group with no learning rate", "scaler"),
    *("the sampler repeats each batch", "autocast around the loop, cache cleared", "frozen reference"),
    "bfloat16 scales at 1",
}


def chosen(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.acceptance) for name in names]


def errors_of(job, run, capsys):
    with trainprobe.monitor(run, recordings=0):
        job()
    assert " stopped at step" not in capsys.readouterr().err
    return [finding for finding in findings(run) if finding.severity == "error"]


@pytest.mark.parametrize("name", chosen(FAULTS))
def test_a_silent_fault_is_the_only_error(name, tmp_path, capsys):
    code, module, job = FAULTS[name]
    assert [(error.code, error.module) for error in errors_of(job, tmp_path, capsys)] == [(code, module)]


@pytest.mark.parametrize("name", chosen(HEALTHY))
def test_sound_training_that_looks_like_one_has_no_error(name, tmp_path, capsys):
    assert errors_of(HEALTHY[name], tmp_path, capsys) == []


class Attending(nn.Module):
    """Three spellings of one causal attention."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.attention = kind, nn.MultiheadAttention(16, 4, batch_first=True)

    def logits(self, x):
        parts = F.linear(x, self.attention.in_proj_weight, self.attention.in_proj_bias).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (4, 4)).transpose(1, 2) for part in parts)
        hidden = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        return (query @ key.mT / 2).masked_fill(hidden, -math.inf), hidden, (query, key, value)

    def forward(self, x):
        logits, hidden, parts = self.logits(x)
        if self.kind == "module":
            return self.attention(x, x, x, attn_mask=hidden)[0]
        if self.kind == "eager":
            return logits.softmax(-1) @ parts[2]
        return F.scaled_dot_product_attention(
            *parts, ~hidden if self.kind == "mask" else None, 0, self.kind == "causal"
        )


@pytest.mark.parametrize("kind", ["eager", "causal", "mask", "module"])
def test_attention_entropy_and_the_largest_logit_are_the_models_own(kind, tmp_path):
    torch.manual_seed(0)
    model, x = Attending(kind), 3 * torch.randn(2, 10, 16)
    logits = model.logits(x)[0][0].detach()
    with trainprobe.monitor(tmp_path):
        model(x).sum().backward()
    (frame,), name = frames(tmp_path), "attention" if kind == "module" else ""
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    assert frame.named("attention.entropy") == {name: pytest.approx(entropy, 1e-4)}
    assert frame.named("attention.max_logit") == {name: pytest.approx(logits.max().item(), 1e-4)}


def test_router_entropy_is_that_of_each_tokens_scores(tmp_path):
    torch.manual_seed(0)
    model, scores = Decoder(has_experts=True), []
    model.blocks[0].mlp.gate.register_forward_hook(lambda *call: scores.append(call[2].detach()))
    Job(lambda: model, batch=lambda seed: text(seed, rows=4), steps=1).monitored(tmp_path)
    entropy = torch.distributions.Categorical(logits=scores[0]).entropy().mean().item()
    assert frames(tmp_path)[0].named("routing.entropy")["blocks.0.mlp.gate"] == pytest.approx(entropy, 1e-4)
