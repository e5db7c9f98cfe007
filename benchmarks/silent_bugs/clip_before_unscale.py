"""Lightning-AI/pytorch-lightning#9599. With native mixed precision, Lightning clipped the gradients straight after
backward and unscaled them later. The optimizer gets gradients whose norm is the limit divided by the loss scale, and
the loss falls slowly. A plain loop stands in for Lightning's.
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
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu")
for x, y in loader:
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if not BAD:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
print("last loss", loss.item(), "norm of the head's applied gradient", model[3].weight.grad.norm().item())
