"""huggingface/transformers#29285. Llama's rotary embedding multiplied frequencies by positions with a matrix product,
which autocast runs in bfloat16. Positions above 256 are rounded onto each other and the angles lose their precision. A
stand-in replaces the real model's rotary module.
"""

import os
import sys

import torch
from samples import sentence
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


class Rotary(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("inv_freq", 10000 ** -(torch.arange(0, size, 2) / size), persistent=False)

    def forward(self, x, position_ids):
        with torch.autocast("cpu", torch.bfloat16, enabled=BAD):
            angles = (self.inv_freq[None, :, None] @ position_ids[:, None, :].float()).transpose(1, 2)
            angles = torch.cat([angles, angles], -1)
            return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


torch.manual_seed(0)
loader = DataLoader([sentence(512) for _ in range(STEPS)], batch_size=1)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
model.model.rotary_emb = Rotary(config.head_dim)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
cosines, _ = model.model.rotary_emb(loss, torch.arange(512)[None])
print("last loss", loss.item(), "distinct positions of 512:", len(cosines[0].unique(dim=0)))
