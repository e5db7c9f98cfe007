"""A small job for the tests that need a real process. Its arguments say how it should behave."""

import os
import signal
import sys
import time

import torch
from torch import nn

action = sys.argv[1] if len(sys.argv) > 1 else ""


class Jitter(nn.Module):
    """Data transforms are modules too, and loader workers call them."""

    def forward(self, x):
        return x * 1.5


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return Jitter()(torch.randn(16, generator=torch.Generator().manual_seed(index)))


def main():
    if action != "unseeded":
        torch.manual_seed(0)
    activation = nn.SiLU() if action == "fault" else nn.GELU()
    model = nn.Sequential(nn.Linear(16, 64), activation, nn.Dropout(0.1), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    workers = {"fork": 2, "spawn": 1}.get(action, 0)
    loader = torch.utils.data.DataLoader(
        Rows(), 8, num_workers=workers, multiprocessing_context=action if workers else None
    )
    os.chdir("/")
    for step, batch in enumerate(loader):
        loss = model(batch).square().mean()
        print(loss.item().hex(), flush=True)
        if step == 1 and action == "wait":
            time.sleep(120)
        if step == 1 and action == "raise":
            raise ValueError("the job's own error")
        loss.backward()
        optimizer.step()
        if step == 1 and action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
    sys.exit(7 if action == "exit" else 0)


if __name__ == "__main__":
    main()
