"""x.com/jxmnop/status/1778520637193240892. A trainer holds its model both bare and wrapped in DistributedDataParallel,
and a custom loss calls the bare one. DDP prepares its all-reduce only in its own forward, so each rank trains alone.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from samples import sentence
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))
dist.init_process_group("gloo")
rank = dist.get_rank()


torch.manual_seed(0)
data = [sentence(16) for _ in range(16 * STEPS)]
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
encoder = nn.Sequential(nn.EmbeddingBag(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 16))
model = DistributedDataParallel(encoder)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    queries, documents = (encoder if BAD else model)(torch.cat([ids[:, ::2], ids[:, 1::2]])).chunk(2)
    loss = F.cross_entropy(queries @ documents.T, torch.arange(len(ids)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
own = encoder[1].weight.detach()
other = own.clone()
dist.broadcast(other, 1)
if rank == 0:
    print("last loss", loss.item(), "weight gap between the ranks", (own - other).norm().item())
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
