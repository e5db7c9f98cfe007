"""Records several jobs on each of two ranks, into the folder that is its argument."""

import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import trainprobe
from tests.compiled.jobs import VOCABULARY, Decoder, loss_of, swapping

HEALTHY = "aot_eager_decomp_partition"


def replicated(model, backend):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 4096  # so that the compiler splits the graph
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    return torch.compile(model, backend=backend) if backend else model


def sharded(model, backend):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.layers:
        if backend:
            layer.compile(backend=backend)
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(wrap, backend):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = wrap(Decoder(), backend)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        tokens = torch.randint(VOCABULARY, (4, 8))
        (loss := loss_of(model(tokens), tokens, 0.0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for wrap in (replicated, sharded):
        for name, backend in {"eager": None, "healthy": HEALTHY, "faulty": swapping(F.silu, F.gelu)}.items():
            with trainprobe.record(f"{sys.argv[1]}/{wrap.__name__}-{name}"):
                losses = train(wrap, backend)
            assert name != "healthy" or losses == train(wrap, backend)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
