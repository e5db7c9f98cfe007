"""open-mmlab/mmpretrain#702. Most backbones applied frozen_stages in train() and not in their constructor. A new
module is in training mode already, so a loop that never calls train() updates the stages that were to stay frozen. A
small backbone stands in for VGG.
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


class Backbone(nn.Module):
    def __init__(self, frozen_stages):
        super().__init__()
        self.frozen_stages = frozen_stages
        self.stages = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for inputs in (1, 8))
        )
        self.head = nn.Linear(8 * 64, 10)
        if not BAD:
            self.freeze_stages()

    def freeze_stages(self):
        for stage in self.stages[: self.frozen_stages]:
            stage.eval().requires_grad_(False)

    def train(self, mode=True):
        super().train(mode)
        self.freeze_stages()
        return self

    def forward(self, x):
        return self.head(self.stages(x).flatten(1))


torch.manual_seed(0)
loader = DataLoader(images(16 * STEPS), batch_size=16)
model = Backbone(frozen_stages=1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
start = model.stages[0][0].weight.detach().clone()
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("last loss", loss.item(), "frozen stage moved", (model.stages[0][0].weight - start).norm().item())
