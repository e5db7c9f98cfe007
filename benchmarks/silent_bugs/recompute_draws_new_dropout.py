"""allenai/OLMo-core#828. Activation checkpointing was set not to preserve the random state, which did no harm until a
model used dropout. The recomputation draws new masks, so the gradient belongs to another sample than the loss.
"""

import os
import sys

import torch
import torch.nn.functional as F
from samples import sentence
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 32), nn.Linear(32, 64)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, batch_first=True, norm_first=True) for _ in range(2)
        )

    def forward(self, ids, recompute=True):
        x, mask = self.embed(ids), nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for block in self.blocks:
            x = (
                checkpoint(block, x, mask, use_reentrant=False, preserve_rng_state=not BAD)
                if recompute
                else block(x, mask)
            )
        return self.head(x)


def next_token_loss(ids, recompute=True):
    return F.cross_entropy(model(ids[:, :-1], recompute).flatten(0, 1), ids[:, 1:].flatten())


def gradient(ids, recompute):
    torch.manual_seed(1)
    return torch.autograd.grad(next_token_loss(ids, recompute), model.blocks[0].linear1.weight)[0]


torch.manual_seed(0)
loader = DataLoader([sentence(16) for _ in range(8 * STEPS)], batch_size=8)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    loss = next_token_loss(ids)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
plain = gradient(ids, False)
print(
    "last loss",
    loss.item(),
    "relative error of a gradient",
    ((gradient(ids, True) - plain).norm() / plain.norm()).item(),
)
