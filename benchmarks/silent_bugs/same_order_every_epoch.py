"""pytorch/pytorch#31771. DistributedSampler seeds its shuffle with an epoch number that the loop must set. Without
set_epoch, every epoch gives each rank the same batches in the same order.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from samples import images
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))
dist.init_process_group("gloo")
rank = dist.get_rank()


torch.manual_seed(0)
data = images(32 * max(STEPS // 4, 1))
sampler = DistributedSampler(data, shuffle=True)
loader = DataLoader(data, batch_size=16, sampler=sampler)
model = DistributedDataParallel(nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
endings = set()
for epoch in range(4):
    if not BAD:
        sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    endings.add(tuple(y.tolist()))
if rank == 0:
    print("last loss", loss.item(), "distinct last batches in 4 epochs", len(endings))
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
