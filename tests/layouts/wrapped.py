"""A plain model under PyTorch's own wrappers, with its own sampler."""

import contextlib
import math

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainprobe

BATCH = 8


def add_up(group, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def wrap(model, variant):
    if variant.startswith("fsdp1"):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    if variant == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    model = nn.parallel.DistributedDataParallel(model)
    if variant == "sum":
        model.register_comm_hook(None, add_up)
    return model


def train(variant):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(6) if "batch norm" in variant else nn.GroupNorm(2, 6)
    drop = nn.Dropout(0.5 * ("dropout" in variant))
    inner = nn.Sequential(nn.Conv2d(3, 6, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(216, 40), drop, nn.Linear(40, 5))
    data = TensorDataset(torch.randn(3 * BATCH, 3, 8, 8), torch.randint(5, (3 * BATCH,)))
    inner[0].requires_grad_(variant != "frozen")
    model, criterion = wrap(inner, variant) if world > 1 else inner, nn.CrossEntropyLoss()
    if variant == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-2)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    if variant == "frozen" and rank == 1:
        inner[0].weight.data[2] += 1e-3
    if variant == "corrupt" and rank == 1:
        inner[4].register_forward_hook(lambda module, inputs, output: output * 1.0001)
    for images, labels in DataLoader(data, BATCH // world, sampler=DistributedSampler(data, world, rank)):
        images *= math.nan if "nan" in variant else 1
        with model.no_sync() if variant == "never synchronised" else contextlib.nullcontext():
            criterion(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def repeat_on_each_rank(fault):
    """Every rank computes the same, and adds the results up."""
    torch.manual_seed(0)
    model, rank = nn.Sequential(nn.Linear(20, 30), nn.GELU(), nn.Linear(30, 20)), dist.get_rank()

    class Flipping(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            is_hit = rank == 1 and fault == "kernel" and operator is torch.ops.aten.gelu.default
            is_hit |= rank == 0 and fault == "link" and "allreduce" in str(operator)
            if is_hit and fault == "link":
                result[1].wait()
            if is_hit:
                (args[0][0] if fault == "link" else result).view(-1)[7] += 0.01
            return result

    with Flipping():
        result = model(torch.randn(10, 20))
        dist.all_reduce(result.detach() * (1 + rank))


def record_all(folder, variants):
    if not variants[0].startswith("one"):
        dist.init_process_group("gloo")
    for variant in variants:
        with trainprobe.record(folder / variant):
            repeat_on_each_rank(variant) if variant in ("kernel", "link", "sound") else train(variant)
