"""Two ranks under each of PyTorch's wrappers in turn. Rank 1's tanh is wrong."""

import contextlib
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.precheck.kernels import Wrong, WrongKernels
from tests.suite.faults import scaled

dist.init_process_group("gloo")
mesh, rank = dist.init_device_mesh("cpu", (2,)), dist.get_rank()
wrappers = (
    nn.parallel.DistributedDataParallel,
    lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True),
    lambda model: fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    lambda model: parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}),
)
for number, wrap in enumerate(wrappers):
    torch.manual_seed(0)
    width = 32 + 8 * number  # so that no wrapper's calls stand for another's
    model = wrap(nn.Sequential(nn.Linear(24, width), nn.Tanh(), nn.Linear(width, 4)))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(2):
        is_wrong = (number, rank) == (0, 1)
        with WrongKernels(Wrong(None, "tanh", scaled(1e-3), "")) if is_wrong else contextlib.nullcontext():
            model(torch.randn(8, 24) * 4**step).float().square().mean().backward()
        if number < 3:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
