"""pytorch/pytorch#115607. Dynamo had no guard on whether parameters have gradients. After one iteration without any,
it kept running the optimizer step compiled for that iteration, which updates nothing. A stand-in caches the list of
parameters to update in the same way.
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


class CompiledAdam(torch.optim.Adam):
    """Keeps the step that was specialised last for as long as its guard holds."""

    specialised_for_no_gradients = False

    def _init_group(self, group, *lists):
        guard_holds = BAD and self.specialised_for_no_gradients
        if not guard_holds:
            self.specialised_for_no_gradients = all(p.grad is None for p in group["params"])
        return False if self.specialised_for_no_gradients else super()._init_group(group, *lists)


torch.manual_seed(0)
loader = DataLoader(images(16 * STEPS), batch_size=16)
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
optimizer = CompiledAdam(model.parameters(), lr=3e-3)
for step, (x, y) in enumerate(loader):
    optimizer.zero_grad()
    if step != 3:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
    optimizer.step()
print("last loss", loss.item(), "updates made", optimizer.state[model[0].weight]["step"].item())
