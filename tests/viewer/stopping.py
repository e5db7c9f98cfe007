"""stopping.py HOW: a DDP training whose rank 1 raises, exits, is killed or stalls in step 5."""

import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

HOW = {
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "kill early": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stall": lambda: time.sleep(600),
}

dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=12))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(9):
    time.sleep(0.3)
    if (step, dist.get_rank()) == (5, 1):
        HOW[sys.argv[1]]()
    time.sleep(3 * (sys.argv[1] == "kill early" and step == 5))  # the launcher stops the others before they notice
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
