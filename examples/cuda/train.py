"""A small model that trains only on CUDA, for `trainprobe migrate` to port. It runs alone or under torchrun."""

import argparse
import gc
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.cuda.amp import GradScaler, autocast

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--amp", action="store_true")
parser.add_argument("--device", default="cuda")
args = parser.parse_args()

assert torch.cuda.is_available(), "this script needs CUDA"
rank = int(os.environ.get("LOCAL_RANK", 0))
torch.cuda.set_device(rank)
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)

model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8)).cuda()
if "RANK" in os.environ:
    dist.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = GradScaler(enabled=args.amp)
teacher = torch.randn(32, 8, device=f"cuda:{rank}")
batches = torch.Generator().manual_seed(rank)

for step in range(args.steps):
    inputs = torch.randn(64, 32, generator=batches).to(args.device, non_blocking=True)
    with autocast(enabled=args.amp):
        loss = nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(1))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    torch.cuda.synchronize()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.6f} on {loss.device.type}")

if dist.is_initialized():
    del model  # it holds the group, whose threads must end before Python does
    gc.collect()
    dist.destroy_process_group()
