"""Small trainings that really learn, with places at which to plant a fault."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

import trainprobe
from trainprobe.analysis.monitor.analysis import analyse, open_monitored
from trainprobe.store.folder import open_folder
from trainprobe.store.run.metrics import MetricsReader

VOCABULARY, WIDTH, LENGTH = 40, 32, 12


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.top_k, self.gate = 2, nn.Linear(WIDTH, 6)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x):
        probabilities = self.gate(x).softmax(-1)
        weights, chosen = probabilities.topk(self.top_k)
        dense = torch.zeros_like(probabilities).scatter(-1, chosen, weights)
        self.balance = 0.1 * ((dense > 0).float().mean((0, 1)) * probabilities.mean((0, 1))).sum()
        return sum(expert(x) * dense[..., number, None] for number, expert in enumerate(self.experts))


class Block(nn.Module):
    def __init__(self, dropout, has_experts):
        super().__init__()
        self.norm1, self.norm2, self.drop = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.mlp = Experts() if has_experts else nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        h = self.norm1(x)
        x = x + nn.functional.scaled_dot_product_attention(self.query(h), self.key(h), self.value(h), is_causal=True)
        return x + self.drop(self.mlp(self.norm2(x)))


class Decoder(nn.Module):
    def __init__(self, dropout=0.0, has_experts=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block(dropout, has_experts) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def text(seed, rows=8, vocabulary=VOCABULARY):
    """Walks with steps of 1 or 2, so the loss falls to a floor."""
    generator = torch.Generator().manual_seed(seed)
    moves = torch.randint(1, 3, (rows, LENGTH + 1), generator=generator).cumsum(1)
    tokens = (torch.randint(vocabulary, (rows, 1), generator=generator) + moves) % vocabulary
    return tokens[:, :-1], tokens[:, 1:]


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


@dataclasses.dataclass
class Job:
    build: Callable = Decoder
    optimizer: Callable = adam
    batch: Callable = text
    steps: int = 40
    at: dict = dataclasses.field(default_factory=dict)  # by step, a function of the model and the optimizer
    autocast: torch.dtype | None = None
    scale: float | None = None
    loss_weight: float = 1.0
    clip: float | None = None
    zeroes: bool = True
    micro_steps: int = 1
    seed: int = 0
    dropout_seed: int = 1

    def train(self):
        torch.set_num_threads(1)
        torch.manual_seed(self.seed)
        self.model = model = self.build()
        optimizer, self.losses, self.norms = self.optimizer(model), [], []
        scaler = torch.amp.GradScaler("cpu", self.scale or 1.0, growth_interval=15, enabled=self.scale is not None)
        torch.manual_seed(self.dropout_seed)
        for step in range(self.steps):
            self.at.get(step, lambda *_: None)(model, optimizer)
            total = 0.0
            for part in range(self.micro_steps):
                inputs, labels = self.batch(1000 * self.seed + step * self.micro_steps + part)
                with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                    logits = model(inputs)
                loss = nn.functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten())
                loss = loss + sum(module.balance for module in model.modules() if isinstance(module, Experts))
                loss = loss * self.loss_weight / self.micro_steps
                scaler.scale(loss).backward()
                total += loss.item()
            if self.clip:
                scaler.unscale_(optimizer)
                self.norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), self.clip)))
            scaler.step(optimizer)
            scaler.update()
            if self.zeroes:
                optimizer.zero_grad()
            self.losses.append(total)
        return self.losses

    def monitored(self, run, **options):
        with trainprobe.monitor(run, **{"recordings": 0, **options}):
            self.train()
        return run


def frames(run, rank=0):
    return list(MetricsReader(open_folder(run).child(f"rank{rank}")).frames())


def findings(run):
    return analyse(open_monitored(run)).findings


class ScalesGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def scale_result(path, factor):
    return lambda model, _: model.get_submodule(path).register_forward_hook(lambda *call: call[2] * factor)


def scale_gradient(path, factor, steps=None):
    """Of what the module returns, for so many calls."""

    def plant(model, _):
        left = [steps or -1]

        def hook(module, args, result):
            left[0] -= 1
            return None if left[0] == -1 or (steps and left[0] < 0) else ScalesGradient.apply(result, factor)

        model.get_submodule(path).register_forward_hook(hook)

    return plant


def scale_weight(name, factor):
    return lambda model, _: model.get_parameter(name).data.mul_(factor)


def set_rate(rate):
    return lambda _, optimizer: optimizer.param_groups[0].update(lr=rate)


def nudge(model, _):
    """As another device's rounding would."""
    for weight in model.parameters():
        weight.data.mul_(1 + 2e-7 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(5)))


def own_rate(name, rate):
    def plant(model, optimizer):
        weight, group = model.get_parameter(name), optimizer.param_groups[0]
        group["params"] = [other for other in group["params"] if other is not weight]
        optimizer.add_param_group({"params": [weight], "lr": rate})

    return plant
