"""huggingface/transformers#17877. GPT-2's initialiser is applied to every module and matched c_proj anywhere in a
parameter's name, so each enclosing module drew those weights again. The distribution is right, and the cost is time. A
stand-in initialiser runs on the real model.
"""

import math
import os
import sys

import torch
from samples import sentence
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


def initialise(module):
    for name, parameter in module.named_parameters():
        if ("c_proj" in name and "weight" in name) if BAD else name == "c_proj.weight":
            parameter.data.normal_(0, 0.02 / math.sqrt(2 * config.n_layer))
            draws.append(name)


torch.manual_seed(0)
loader = DataLoader([sentence(16) for _ in range(8 * STEPS)], batch_size=8)
config = GPT2Config(vocab_size=64, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
model = GPT2LMHeadModel(config)
draws = []
model.apply(initialise)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    loss = model(ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("last loss", loss.item(), "draws for 4 weights", len(draws))
