"""pytorch/pytorch#51800. nn.utils.spectral_norm starts from random singular vectors and refines them only in training
mode. An evaluation before the first training step divides the weights by a meaningless estimate and gives huge
outputs. The fix runs one forward pass in training mode first.
"""

import os
import sys

import torch
import torch.nn.functional as F
from samples import images
from torch import nn
from torch.utils.data import DataLoader, random_split

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


def normalised(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight)
    return nn.utils.spectral_norm(layer)


torch.manual_seed(0)
training, validation = random_split(images(16 * STEPS + 64), [16 * STEPS, 64])
loader = DataLoader(training, batch_size=16)
held_out, _ = next(iter(DataLoader(validation, batch_size=64)))
model = nn.Sequential(
    nn.Flatten(), normalised(64, 128), nn.PReLU(), normalised(128, 128), nn.PReLU(), nn.Linear(128, 10)
)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
with torch.no_grad():
    if not BAD:
        model(held_out)
    model.eval()
    size = model(held_out).abs().mean().item()
model.train()
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("last loss", loss.item(), "mean output in the first evaluation", size)
