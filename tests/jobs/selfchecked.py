"""selfchecked.py LAYOUT OPTIONS [FILE]: the tests' decoder, alone or on ranks that have different batches."""

import os
import pathlib
import sys
import time

import torch
import torch.distributed.fsdp

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
from tests.selfcheck import decoder

layout, options, *saved = sys.argv[1:]
rank = int(os.environ.get("RANK", 0))


def wrap(model):
    if layout == "alone":
        return model
    torch.distributed.init_process_group("gloo")
    if layout == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    if layout == "fsdp":
        for module in (*model.blocks, model):
            torch.distributed.fsdp.fully_shard(module, mesh=mesh)
        return model
    from torch.distributed.tensor import Replicate, parallel

    plan = {"up": parallel.ColwiseParallel(output_layouts=Replicate())}
    plan["down"] = parallel.RowwiseParallel(input_layouts=Replicate())
    for block in model.blocks:
        parallel.parallelize_module(block.mlp, mesh, plan)
    return model


# Each rank may have options of its own.
own = options.split("|")[rank % len(options.split("|"))]
decoder.train(own, wrap=wrap, first_batch=0 if layout == "tensor" else 100 * rank, saves_to=next(iter(saved), None))
print("the script went on")
if layout != "alone":
    time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
