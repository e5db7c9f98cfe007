"""pytorch/pytorch#84803. A faulty peer-to-peer link between GPUs loses the data of a transfer and reports no error. As
in TrainCheck's reproduction, the fault is injected: 1% of the tensors that a rank receives are zeros.
"""

import os
import random
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from samples import images
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))
dist.init_process_group("gloo")
rank = dist.get_rank()
link = random.Random(rank)


def all_reduce(tensor):
    dist.all_reduce(tensor)
    if BAD and link.random() < 0.01:
        tensor.zero_()


torch.manual_seed(0)
data = images(32 * STEPS)
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    for parameter in model.parameters():
        all_reduce(parameter.grad.div_(2))
    optimizer.step()
weights = nn.utils.parameters_to_vector(model.parameters())
own = weights.detach()
other = own.clone()
dist.broadcast(other, 1)
if rank == 0:
    print("last loss", loss.item(), "weight gap between the ranks", (own - other).norm().item())
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
