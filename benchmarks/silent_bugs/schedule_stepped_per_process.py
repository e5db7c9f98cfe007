"""huggingface/diffusers#3954. A scheduler prepared by Accelerate advances once per process at each step. The script
sized its cosine schedule in optimizer steps, so on two ranks the rate reaches zero halfway and climbs back. The fix
multiplies the lengths by the number of processes.
"""

import os
import sys
import time

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from samples import images
from torch import nn
from torch.utils.data import DataLoader
from transformers import get_cosine_schedule_with_warmup

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
loader = DataLoader(images(32 * STEPS), batch_size=16)
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scale = 1 if BAD else accelerator.num_processes
scheduler = get_cosine_schedule_with_warmup(optimizer, STEPS // 10 * scale, STEPS * scale)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    scheduler.step()
accelerator.print("last loss", loss.item(), "last learning rate", scheduler.get_last_lr()[0])
accelerator.wait_for_everyone()
accelerator.end_training()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
