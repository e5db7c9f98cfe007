"""discuss.pytorch.org/t/84911. A fine-tuning script freezes everything but the batch norms, the head included, and
gives the optimizer only the head. Backward runs because the batch norms need gradients, but no parameter is ever
updated. The thread's oversized input images are not rebuilt.
"""

import os
import sys
from collections import OrderedDict

import torch
import torch.nn.functional as F
from samples import images
from torch import nn
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


torch.manual_seed(0)
loader = DataLoader(images(16 * STEPS), batch_size=16)
model = nn.Sequential(
    OrderedDict(conv=nn.Conv2d(1, 8, 3), bn=nn.BatchNorm2d(8), act=nn.SiLU(), flat=nn.Flatten(), fc=nn.Linear(288, 10))
)
for name, parameter in model.named_parameters():
    parameter.requires_grad = "bn" in name
model.fc.requires_grad_(not BAD)
optimizer = torch.optim.Adam(model.fc.parameters(), lr=1e-3)
start = model.fc.weight.detach().clone()
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("last loss", loss.item(), "head moved", (model.fc.weight - start).norm().item())
