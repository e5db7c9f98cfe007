"""stackoverflow.com/q/60335387. The training loop never clears the gradients. Each step applies the sum of all the
gradients so far, and at a small learning rate the loss still falls at first.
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


torch.manual_seed(0)
loader = DataLoader(images(16 * STEPS), batch_size=16)
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
for x, y in loader:
    if not BAD:
        optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print("last loss", loss.item(), "last gradient norm", model[0].weight.grad.norm().item())
