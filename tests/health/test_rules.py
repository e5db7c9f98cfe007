"""Each rule on its planted fault, and all of them on healthy training."""

import functools
import math

import pytest
import torch
from torch import nn

import trainprobe
from tests.health.jobs import Decoder, Job, findings, frames, scale_gradient, scale_result, scale_weight, set_rate, text
from tests.runs import steps
from tests.suite import models


def deep_sigmoids():
    layers = [module for _ in range(12) for module in (nn.Linear(32, 32), nn.Sigmoid())]
    return nn.Sequential(nn.Embedding(40, 32), *layers, nn.Linear(32, 40))


def detach(path):
    return lambda model, _: model.get_submodule(path).register_forward_hook(lambda *call: call[2].detach())


def collapse(model, _):
    model.blocks[1].mlp.gate.bias.data[:2] += 30


def bad_labels(step):
    return lambda seed: (text(seed)[0], text(seed + (seed == step))[1])


def without_last_block(model):
    return torch.optim.AdamW([w for name, w in model.named_parameters() if "blocks.1.mlp.2" not in name], lr=3e-3)


def slow_adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-6)


EXPERTS = functools.partial(Decoder, has_experts=True)
# The code, the step from which the fault is there, the module, and the job.
FAULTS = {
    "bad batch": ("loss-spike", 43, ..., Job(steps=46, batch=bad_labels(43))),
    "corrupt weight, between samples": (
        "loss-spike", 33, "blocks.1.mlp.0", Job(steps=36, at={33: scale_weight("blocks.1.mlp.0.weight", -50)}),
    ),
    "large result, in a sample": (
        "loss-spike", 30, "blocks.0.value", Job(steps=32, at={30: scale_result("blocks.0.value", -80)}),
    ),
    "learning rate": ("loss-spike", 33, ..., Job(steps=38, at={33: set_rate(1.0)})),
    "large gradient, clipped": (
        "gradient-spike", 23, "blocks.1.mlp.2",
        Job(steps=25, clip=0.1, at={23: scale_gradient("blocks.1.mlp", 300, 1)}),
    ),
    "large gradient, under a loss scale": (
        "gradient-spike", 27, "blocks.0.value",
        Job(steps=29, scale=64.0, micro_steps=2, at={27: scale_gradient("blocks.0.value", 500, 1)}),
    ),
    "sigmoids": ("vanishing-gradients", 0, ..., Job(deep_sigmoids, steps=21)),
    "gradient fades": (
        "vanishing-gradients", 15, "blocks.0.mlp.2", Job(steps=41, at={15: scale_gradient("blocks.0", 1e-8)}),
    ),
    "no loss scale": ("float16-underflow", 0, ..., Job(steps=21, autocast=torch.float16, loss_weight=1e-4)),
    "detached": ("no-gradient", 5, "blocks.1.key", Job(steps=31, at={5: detach("blocks.1.key")})),
    "left out": ("not-in-optimizer", 0, "blocks.1.mlp.2", Job(optimizer=without_last_block, steps=21)),
    "bfloat16 weights": ("update-rounds-away", 0, "embed", Job(lambda: Decoder().bfloat16(), slow_adam, steps=21)),
    "never zeroed": ("gradients-not-zeroed", 0, "embed", Job(steps=21, zeroes=False)),
    "collapsed": ("routing-collapsed", 5, "blocks.1.mlp.gate", Job(EXPERTS, steps=31, at={5: collapse})),
    "NaN result": ("not-finite", 10, "blocks.1.key", Job(steps=12, at={10: scale_result("blocks.1.key", math.nan)})),
    "NaN gradient": ("not-finite", 3, "blocks.0.mlp.2", Job(steps=5, at={3: scale_gradient("blocks.0", math.inf)})),
    "always overflows": (
        "steps-skipped", 2, None, Job(steps=28, scale=4.0, at={2: scale_gradient("blocks.0", math.inf)}),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fires_its_rule_within_three_samples(name, tmp_path, capsys):
    code, start, module, job = FAULTS[name]
    found = findings(job.monitored(tmp_path))
    assert found and found[0].code == code, found
    first = found[0]
    assert start <= first.step <= start // 10 * 10 + (30 if start % 10 else 20) and first.advice
    assert module in (..., first.module)
    assert f"step {first.step}, rank 0: " in (told := capsys.readouterr().err) and f"[{code}]" in told
    if name == "learning rate":
        assert "learning rate has just risen" in first.advice


def pictures(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (8,), generator=generator)
    shapes = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return shapes[labels] + 2 * torch.randn(8, 3, 6, 6, generator=generator), labels


def convnet():
    stages = [(nn.Conv2d(size, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for size in (3, 8)]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32, 4))


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


class Library(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = models.build(name, dropout=0.1, seed=torch.initial_seed())

    def forward(self, tokens):
        extra = {"decoder_input_ids": tokens} if self.model.config.is_encoder_decoder else {}
        return self.model(tokens, **extra).logits


HEALTHY = {
    "decoder with dropout": Job(functools.partial(Decoder, 0.1), clip=1.0),
    "convnet": Job(convnet, momentum, pictures),
    "experts in float16": Job(EXPERTS, autocast=torch.float16, scale=2.0**16),
}
MORE_HEALTHY = {
    **{name: Job(functools.partial(Library, name), clip=1.0) for name in ("gpt2", "llama", "bert", "t5")},
    "bfloat16, accumulated": Job(autocast=torch.bfloat16, micro_steps=3),
    "one batch, learnt by heart": Job(batch=lambda seed: text(0)),
    "one row a step": Job(batch=functools.partial(text, rows=1)),
}


@pytest.mark.parametrize(
    ("name", "seed"),
    [(name, 0) for name in HEALTHY]
    + [pytest.param(name, seed, marks=pytest.mark.acceptance) for name in HEALTHY | MORE_HEALTHY for seed in (1, 2)],
)
def test_no_rule_fires_in_300_healthy_steps(name, seed, tmp_path):
    job = (HEALTHY | MORE_HEALTHY)[name]
    job.steps, job.seed = 300, seed
    assert findings(job.monitored(tmp_path)) == []
    assert sum(job.losses[-20:]) < 0.6 * 20 * job.losses[0]
    assert len(frames(tmp_path)) == 300


def test_two_networks_that_take_turns_are_healthy(tmp_path):
    """Each one's gradients are stale while the other's pass runs."""
    with trainprobe.monitor(tmp_path):
        torch.manual_seed(0)
        maker, judge = (nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, size)) for size in (4, 1))
        optimizers = [torch.optim.Adam(network.parameters(), 1e-3) for network in (maker, judge)]
        for _ in range(60):
            fake = maker(torch.randn(32, 4))
            optimizers[0].zero_grad()
            nn.functional.softplus(-judge(fake)).mean().backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            scores = judge(fake.detach()), -judge(torch.randn(32, 4) + 1)
            sum(nn.functional.softplus(score).mean() for score in scores).backward()
            optimizers[1].step()
    assert findings(tmp_path) == []
    last = frames(tmp_path)[50]
    assert len(last.series("gradient.norm").names) == 8 == len(last.series("activation.rms").names)


def test_an_alarm_records_the_next_step_and_saves_a_batch_that_replays(tmp_path):
    weights = {}

    def keep(model, _):
        weights.update({name: weight.clone() for name, weight in model.state_dict().items()})

    job = Job(functools.partial(Decoder, 0.2), batch=bad_labels(43), steps=47, at={43: keep})
    job.monitored(tmp_path, recordings=1, save_batch=True)
    assert steps(tmp_path) == [44] and frames(tmp_path)[44].is_sample
    assert job.losses == Job(job.build, batch=job.batch, steps=47).train()

    job.model.load_state_dict(weights)
    ((args, kwargs, (labels,)),) = trainprobe.load_batch(tmp_path, 43)
    loss = nn.functional.cross_entropy(job.model(*args, **kwargs).flatten(0, 1), labels)
    assert loss.item() == job.losses[43]
    with pytest.raises(trainprobe.TrainprobeError, match=r"it has batch43\.safetensors"):
        trainprobe.load_batch(tmp_path, 42)
