"""deepspeedai/DeepSpeed#1801. DeepSpeed's BF16 optimizer clipped the list of gradients that it had built for the norm,
and that list holds a replicated parameter only on tensor-parallel rank 0. The other ranks apply unclipped gradients to
their copies, which drift apart. A stand-in for the clipping runs on a tensor-parallel MLP.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from samples import sentence
from torch import nn
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))
dist.init_process_group("gloo")
rank = dist.get_rank()


class EnterShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


class SumShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(64, 32), nn.LayerNorm(32), nn.Linear(32, 64)
        torch.manual_seed(1 + rank)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32, bias=False)
        for name, parameter in self.named_parameters():
            parameter.tensor_model_parallel = name.startswith(("up", "down"))

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + SumShards.apply(self.down(F.gelu(self.up(EnterShards.apply(self.norm(x)))))))


def clip(parameters, limit):
    counted = [p for p in parameters if p.tensor_model_parallel or rank == 0]
    squares = sum(p.grad.square().sum() for p in counted)
    dist.all_reduce(squares)
    factor = (limit / (squares.sqrt() + 1e-6)).clamp(max=1)
    for parameter in counted if BAD else parameters:
        parameter.grad.mul_(factor)


torch.manual_seed(0)
loader = DataLoader([sentence(16) for _ in range(2 * STEPS)], batch_size=2)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    clip(list(model.parameters()), 1.0)
    optimizer.step()
own = model.norm.weight.detach()
other = own.clone()
dist.broadcast(other, 1)
if rank == 0:
    print("last loss", loss.item(), "weight gap between the ranks", (own - other).norm().item())
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
