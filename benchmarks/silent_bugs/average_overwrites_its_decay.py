"""huggingface/diffusers#1864. The moving average of the weights wrote each step's mixing factor over its configured
decay. The decay then sticks at 0.5 and never rises towards 0.9999, so the saved average covers about two steps. A
stand-in averages a small denoiser.
"""

import copy
import os
import sys

import torch
import torch.nn.functional as F
from samples import images
from torch import nn
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


class Average:
    def __init__(self, network, decay):
        self.network, self.decay, self.updates = copy.deepcopy(network).requires_grad_(False), decay, 0

    @torch.no_grad()
    def update(self, network):
        self.updates += 1
        self.mix = 1 - min(self.decay, (1 + self.updates) / (10 + self.updates))
        if BAD:
            self.decay = self.mix
        for kept, current in zip(self.network.parameters(), network.parameters(), strict=True):
            kept.lerp_(current, self.mix)


torch.manual_seed(0)
loader = DataLoader(images(16 * STEPS), batch_size=16)
model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 1, 3, padding=1))
average = Average(model, 0.9999)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for x, _ in loader:
    noise, level = torch.randn_like(x), torch.rand(len(x), 1, 1, 1)
    loss = F.mse_loss(model((1 - level).sqrt() * x + level.sqrt() * noise), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    average.update(model)
torch.save(average.network.state_dict(), "average.pt")
print("last loss", loss.item(), "last decay", 1 - average.mix)
