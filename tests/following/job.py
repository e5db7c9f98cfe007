"""job.py SEED [ddp | fsdp] [wide] [wrong]: trains with a data loader, and saves a checkpoint however it ends."""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

seed, *words = sys.argv[1:]
if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(int(seed))
width = 48 if "wide" in words else 32
layers = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(2)]
model = nn.Sequential(nn.Linear(16, width), *layers, nn.Linear(width, 4))
if "wrong" in words and os.environ.get("RANK", "1") == "1":
    layers[1][2].approximate = "tanh"
if "ddp" in words:
    model = nn.parallel.DistributedDataParallel(model)
elif "fsdp" in words:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for module in (*layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
torch.manual_seed(10 * int(seed) + int(os.environ.get("RANK", 0)))
rows = torch.utils.data.TensorDataset(torch.randn(96, 16), torch.randint(4, (96,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
try:
    for step, (x, y) in enumerate(torch.utils.data.DataLoader(rows, 16, shuffle=True, num_workers=1)):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}")
finally:
    with open(f"checkpoint{seed}", "w"):
        pass
if "RANK" in os.environ:
    time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
