"""A script as msprobe's users write one, for the real msprobe and for compat/: `dumped.py CONFIG FAULT...`.

With several faults it forks for each, and FAULT takes the place of {} in CONFIG's name.
"""

import os
import sys

import torch
import torch.nn.functional as F
from msprobe.pytorch import PrecisionDebugger, seed_all
from torch import nn


class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.norm = nn.LayerNorm(32, eps=1e-3 if fault == "epsilon" else 1e-5)
        self.up = nn.Linear(32, 48)
        self.act = nn.GELU("tanh" if fault == "gelu" else "none")
        self.down = nn.Linear(48, 32)

    def forward(self, x):
        hidden = self.norm(x)  # epsilon
        hidden = self.up(hidden)  # weight
        hidden = self.act(hidden)  # gelu
        if self.fault == "extra":
            hidden = hidden * 1.01  # extra
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.blocks = nn.ModuleList([Block(None), Block(fault), Block(None)])
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        x = self.embed(tokens)  # batch
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def log(module, inputs, output):
    module.logged = (output.detach() * 2 + 1).abs().mean().item()


def train(config, fault):
    seed_all(seed=7, mode=True)
    debugger = PrecisionDebugger(config_path=config)
    if "RANK" in os.environ:  # under torchrun, only the last rank has the fault
        torch.distributed.init_process_group("gloo")
        fault = fault if os.environ["RANK"] == "1" else None
    model = Model(fault)
    if fault == "weight":
        model.blocks[1].up.weight.data.mul_(1.001)
    for module in model.modules() if fault == "logging" else ():
        module.register_forward_hook(log)
    if "RANK" in os.environ:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(3):
        tokens = torch.randint(50, (4, 9)) // (2 if fault == "batch" and step == 1 else 1)
        debugger.start(model)
        with torch.autocast("cpu", torch.bfloat16, enabled=fault == "autocast"):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        debugger.stop()
        if fault == "evaluation":
            model(tokens[:1])
        debugger.step()
        print(f"step {step} loss {loss.item().hex()}", flush=True)


if __name__ == "__main__":
    for fault in sys.argv[2:]:
        if (child := os.fork()) == 0:
            train(sys.argv[1].format(fault), fault)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
