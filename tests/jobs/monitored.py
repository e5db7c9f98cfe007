"""A job for `trainprobe monitor` to wrap. Its argument says how it goes wrong."""

import os
import signal
import sys
import time

import torch

fault, rank = sys.argv[1], int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
model.add_module("=SUM(A1)", torch.nn.Identity())
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(25):
    if step == 22 and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    inputs = torch.randn(64, 8)
    loss = (model(inputs) - inputs[:, :1] - 9 * (step == 17)).square().mean()
    loss.backward()
    if step == 24 and fault == "raises":
        raise ValueError("the job's own")
    optimizer.step()
    optimizer.zero_grad()
print("loss", loss.item())
if "RANK" in os.environ:
    time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
