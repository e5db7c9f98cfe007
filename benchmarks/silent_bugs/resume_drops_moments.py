"""KempnerInstitute/KempnerForge#115. A distributed checkpoint fills only the tensors that the template given to it
has, and a new optimizer's state_dict() has no moments yet. They are dropped at every resume while the weights come
back. The job saves halfway, rebuilds its model and optimizer, and resumes.
"""

import os
import sys

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from samples import sentence
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


def build():
    network = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 64))
    return network, torch.optim.AdamW(network.parameters(), lr=3e-3)


def state():
    moments = optimizer.state_dict() if BAD else get_optimizer_state_dict(model, optimizer)
    return {"model": model.state_dict(), "optimizer": moments}


def resume():
    loaded = state()
    dcp.load(loaded, checkpoint_id="checkpoint")
    model.load_state_dict(loaded["model"])
    if BAD:
        optimizer.load_state_dict(loaded["optimizer"])
    else:
        set_optimizer_state_dict(model, optimizer, loaded["optimizer"])


def next_token_loss(ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


torch.manual_seed(0)
loader = DataLoader([sentence(16) for _ in range(8 * STEPS)], batch_size=8)
model, optimizer = build()
for step, ids in enumerate(loader):
    if step == STEPS // 2:
        dcp.save(state(), checkpoint_id="checkpoint")
        model, optimizer = build()
        resume()
    loss = next_token_loss(ids)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("last loss", loss.item(), "steps that Adam remembers", optimizer.state[model[0].weight]["step"].item())
