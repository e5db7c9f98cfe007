"""Data-parallel training, several ways in one launch. Each variant is recorded from Python into its own run."""

import contextlib
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce  # bound before recording begins
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return torch.tanh(x) * self.factor


class Reversed(nn.Linear):
    """The same product, summed in another order."""

    def forward(self, x):
        return nn.functional.linear(x.flip(-1), self.weight.flip(-1), self.bias)


def train(variant):
    rank = dist.get_rank()
    torch.manual_seed(0)
    first = (Reversed if variant == "rounding" and rank == 1 else nn.Linear)(48, 64)
    factor = 1.001 if variant == "fault" and rank == 1 else 1.0
    model = nn.Sequential(first, nn.BatchNorm1d(64), Scale(factor), nn.Linear(64, 4))
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=variant == "rounding")
    if variant == "compressed":
        wrapped.register_comm_hook(None, fp16_compress_hook)
    optimizer = torch.optim.AdamW(wrapped.parameters())
    losses = []
    for _ in range(3):
        for last in (False, True):
            batch = torch.randn(2, 8, 48)[rank]
            with contextlib.nullcontext() if last else wrapped.no_sync():
                loss = wrapped(batch).square().mean()
                loss.backward()
        total = loss.detach().clone()
        all_reduce(total, dist.ReduceOp.MAX if variant == "reduction" else dist.ReduceOp.SUM, async_op=True).wait()
        gathered = [torch.empty_like(total) for _ in range(2)]
        dist.all_gather(gathered, total)
        nn.utils.clip_grad_norm_(wrapped.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=variant != "rounding")
        losses.append(gathered[1].item())
    return losses


def train_sharded():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 64), Scale(1.0), nn.Linear(64, 4))
    for module in (model[0], model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        loss = model(torch.randn(8, 48)).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


dist.init_process_group("gloo")
plain = train("plain")
if len(sys.argv) > 1:
    import trainprobe

    for variant in ("plain", "rounding", "fault", "compressed", "reduction"):
        with trainprobe.record(f"{sys.argv[1]}/{variant}"):
            losses = train(variant)
        assert variant != "plain" or losses == plain
    if hasattr(dist, "init_device_mesh"):
        with trainprobe.record(f"{sys.argv[1]}/sharded"):
            loss = train_sharded()
        assert loss == train_sharded()
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
