"""resumed_ranks.py FOLDER: a data-parallel job, recorded and monitored, resumed well and badly, and with a bad bit."""

import copy
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import trainprobe

dist.init_process_group("gloo")
RANK, FOLDER, SAVED = dist.get_rank(), sys.argv[1], {}


def flip(module, inputs, result):
    result.data.view(torch.int32)[3, 5] ^= 1


def train(variant):
    torch.manual_seed(RANK)
    model = nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.2), nn.GELU(), nn.Linear(32, 4))
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    if variant != "bench":
        model.load_state_dict(SAVED["model"])
        optimizer.load_state_dict(copy.deepcopy(SAVED["optimizer"]))
        states = [SAVED["generator"]]
        if variant == "one-generator":  # only rank 0's was saved
            dist.broadcast_object_list(states)
        torch.set_rng_state(states[0])
    if variant == "flipped" and RANK == 1:
        model[2].register_forward_hook(flip)
    for step in range(0 if variant == "bench" else 10, 13):
        if step == 10 and variant == "bench":
            SAVED.update(copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
            SAVED["generator"] = torch.get_rng_state()
        wrapped(torch.randn(8, 16, generator=torch.Generator().manual_seed(2 * step + RANK))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


for name in ("bench", "healthy", "one-generator", "flipped"):
    with trainprobe.record(f"{FOLDER}/record-{name}", steps="10-11" if name == "bench" else "0-1"):
        train(name)
    with trainprobe.monitor(f"{FOLDER}/monitor-{name}"):
        train(name)
dist.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
