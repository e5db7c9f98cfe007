"""pytorch/pytorch#104336. Moving a model to the CPU and back after DDP has wrapped it replaces the gradient
accumulators that carry DDP's hooks, so each rank trains alone. With one device, a round trip through float64 replaces
them in the same way. The fix wraps the model after the move.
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
data = images(32 * STEPS)
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))
network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
if not BAD:
    network.double().float()
model = DistributedDataParallel(network)
if BAD:
    network.double().float()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
own = network[0].weight.detach()
other = own.clone()
dist.broadcast(other, 1)
if rank == 0:
    print("last loss", loss.item(), "weight gap between the ranks", (own - other).norm().item())
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
