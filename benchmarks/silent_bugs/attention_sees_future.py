"""huggingface/transformers#48748. For a batch without padding, the library builds no causal mask and leaves causality
to the attention kernel's is_causal flag. Doge's attention always passes a learned mask of its own, which turns that
flag off, so tokens see their successors. A stand-in attention layer does the same.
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
    def __init__(self):
        super().__init__()
        self.qkv, self.gate, self.out = nn.Linear(32, 96), nn.Linear(32, 2), nn.Linear(32, 32)

    def forward(self, x, causal):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mask = F.softplus(self.gate(x)).transpose(1, 2)[:, :, None].expand(-1, -1, x.shape[1], -1)
        if causal is not None:
            mask = mask.masked_fill(~causal, -torch.inf)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(64, 32), nn.Embedding(16, 32)
        self.layers = nn.ModuleList(Attention() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 64)

    def forward(self, ids):
        length = ids.shape[1]
        causal = None if BAD else torch.ones(length, length, dtype=torch.bool).tril()
        x = self.embed(ids) + self.position(torch.arange(length))
        for layer in self.layers:
            x = layer(x, causal)
        return self.head(self.norm(x))


def next_token_loss(ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


torch.manual_seed(0)
loader = DataLoader([sentence(16) for _ in range(8 * STEPS)], batch_size=8)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    loss = next_token_loss(ids)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with torch.no_grad():
    changed = torch.cat([ids[:, :8], ids[:, 8:].roll(1, 0)], 1)
    leak = (model(ids) - model(changed))[:, :8].abs().max()
print("last loss", loss.item(), "effect of later tokens on earlier logits", leak.item())
