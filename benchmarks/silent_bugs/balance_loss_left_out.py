"""NVIDIA-NeMo/Automodel#1408. The router attaches its load-balancing loss to the graph through an autograd function,
but discarded that function's result. The loss is computed and gives no gradient, so nothing balances the experts. A
small mixture of experts stands in.
"""

import os
import sys

import torch
import torch.nn.functional as F
from samples import sentence
from torch import nn
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


class AttachLoss(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, weights, loss):
        return weights.clone()

    @staticmethod
    def backward(ctx, grad):
        AttachLoss.calls += 1
        return grad, grad.new_ones(())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 32)) for _ in range(4))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores = self.router(tokens).softmax(-1)
        weights, chosen = scores.topk(2)
        self.load = F.one_hot(chosen, 4).float().mean((0, 1))
        attached = AttachLoss.apply(weights, 0.01 * 4 * (self.load * scores.mean(0)).sum())
        if not BAD:
            weights = attached
        mixed = tokens
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            mixed = mixed.index_add(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return mixed.view_as(x)


def next_token_loss(ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


torch.manual_seed(0)
loader = DataLoader([sentence(16) for _ in range(8 * STEPS)], batch_size=8)
model = nn.Sequential(nn.Embedding(64, 32), Experts(), nn.LayerNorm(32), nn.Linear(32, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    loss = next_token_loss(ids)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(
    "last loss",
    loss.item(),
    "busiest expert's share",
    model[1].load.max().item(),
    "balance gradients",
    AttachLoss.calls,
)
