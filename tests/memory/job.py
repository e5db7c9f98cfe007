"""job.py CASE: a training that runs out of memory in one phase, or one on several ranks."""

import resource
import sys
import time

import psutil
import torch
import torch.distributed as dist

from tests.memory import leaky


class Greedy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient + torch.ones(2**45).sum()  # planted: backward


def until_full():
    """The address space is capped, so the allocator really fails."""
    job, kept = leaky.Job(8), []
    job.step()
    limit = psutil.Process().memory_info().vms + (400 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    while True:
        kept.append(torch.empty(8 << 20))  # planted: until_full
        job.step()


def backward():
    job = leaky.Job()
    job.update(Greedy.apply(job.loss()))


def recovered():
    job = leaky.Job()
    try:
        torch.ones(2**45)  # planted: recovered
    except RuntimeError:
        job.step(), job.step()


def ranks():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    job = leaky.Job(64 << 4 * dist.get_rank())
    if sys.argv[2] == "ddp":
        job.model = torch.nn.parallel.DistributedDataParallel(job.model)
    else:
        for module in (*job.model.layers, job.model):
            fully_shard(module)
        job.optimizer = torch.optim.AdamW(job.model.parameters())
    print([job.step() for _ in range(8)])
    dist.destroy_process_group()
    time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits


if __name__ == "__main__":
    globals()[sys.argv[1]]()
