"""Lightning-AI/lightning-thunder#725. Thunder applied its autocast rules to PyTorch's operators but not to its own
primitives. A linear layer that calls the primitive runs in float32 inside a bfloat16 autocast region. A stand-in plays
the primitive.
"""

import os
import sys

import torch
import torch.nn.functional as F
from samples import images
from torch import nn
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


def primitive_linear(x, weight, bias):
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.is_autocast_enabled("cpu") and not BAD):
        return F.linear(x, weight, bias)


class PrimitiveLinear(nn.Linear):
    def forward(self, x):
        return primitive_linear(x, self.weight, self.bias)


torch.manual_seed(0)
loader = DataLoader(images(16 * STEPS), batch_size=16)
model = nn.Sequential(
    nn.Flatten(), PrimitiveLinear(64, 64), nn.GELU(), PrimitiveLinear(64, 32), nn.GELU(), nn.Linear(32, 10)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for x, y in loader:
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
    print("last loss", loss.item(), "hidden type under autocast", model[:2](x).dtype)
