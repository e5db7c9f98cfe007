"""stackoverflow.com/q/67180955. Before PyTorch 1.9, forked DataLoader workers all inherited one NumPy random state.
Different workers then draw the same augmentations, here the same noise for different images. A worker_init_fn brings
the old behaviour back.
"""

import os
import sys

import numpy as np
import torch
import torch.nn.functional as F
from samples import images
from torch import nn
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


class Augmented(torch.utils.data.Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + torch.from_numpy(np.random.normal(0, 0.3, x.shape)).float(), y


def inherit_state(worker):
    np.random.set_state(parent_state)


torch.manual_seed(0)
np.random.seed(0)
parent_state = np.random.get_state()
data = images(16 * STEPS)
loader = DataLoader(Augmented(data), batch_size=16, num_workers=2, worker_init_fn=inherit_state if BAD else None)
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
firsts = []
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    firsts.append(x[0])
noise = torch.stack(firsts) - data.tensors[0][::16]
print("last loss", loss.item(), "noise gap between the workers' batches", (noise[0] - noise[1]).norm().item())
