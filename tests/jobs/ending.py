"""A job of eight steps that ends as its argument says, after the steps that are recorded by default."""

import ctypes
import os
import sys
import time

import torch

how = sys.argv[1]


def go_wrong():
    if how == "segfault":
        ctypes.string_at(0)
    if how == "kill":
        os.kill(os.getpid(), 9)
    if how == "exit":
        sys.exit(3)
    if how in ("raise", "raise-in-a-child"):
        raise KeyError("a sample's text")
    if how == "wait":
        print("waiting", flush=True)
        time.sleep(120)


def train(rank=0):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    if "LOCAL_RANK" in os.environ:  # under a launcher, only rank 1 goes wrong
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        if step == 6 and os.environ.get("LOCAL_RANK") != "0":
            go_wrong()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if how.startswith("_exit"):
        os._exit(int(how[-1]))


if how == "raise-in-a-child":
    torch.multiprocessing.start_processes(train, start_method="fork")
else:
    train()
