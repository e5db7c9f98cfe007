"""huggingface/transformers#33844. M2M100's flash attention passed its dropout rate to the kernel without looking at
self.training. Dropout stays on in evaluation, so the same input gives different outputs. A stand-in attention layer
does the same with scaled_dot_product_attention.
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


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout, self.qkv, self.out = dropout, nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        rate = self.dropout if BAD or self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def next_token_loss(ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


@torch.no_grad()
def validate():
    model.eval()
    loss = next_token_loss(held_out).item()
    model.train()
    return loss


torch.manual_seed(0)
loader = DataLoader([sentence(16) for _ in range(8 * STEPS)], batch_size=8)
held_out = torch.stack([sentence(16) for _ in range(8)])
model = nn.Sequential(nn.Embedding(64, 32), Attention(0.1), nn.LayerNorm(32), nn.Linear(32, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step, ids in enumerate(loader):
    loss = next_token_loss(ids)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        validate()
print("last loss", loss.item(), "gap between two evaluations", abs(validate() - validate()))
