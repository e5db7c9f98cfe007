"""A job for `trainprobe launch`, whose arguments are the device and a file for its losses."""

import json
import pathlib
import sys

import torch
import torch.distributed as dist

from trainprobe import devices

if __name__ == "__main__":
    device, path = sys.argv[1:]
    devices.by_type(device).import_plugin()
    dist.init_process_group({"cuda": "nccl", "npu": "hccl"}[device])
    model = torch.nn.Linear(8, 8).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for _ in range(3):
        loss = model(torch.ones(4, 8, device=device)).square().mean()
        loss.backward()
        losses.append(loss.detach())  # it is read at the end, so that no step waits for the device
        dist.all_reduce(model.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    pathlib.Path(path).write_text(json.dumps(torch.stack(losses).tolist()))
    dist.destroy_process_group()
    raise RuntimeError("the planted failure")  # only a job that fails keeps its records
