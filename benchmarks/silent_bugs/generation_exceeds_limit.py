"""huggingface/transformers#23723. Whisper's generate added the prompt's length to max_new_tokens before it trimmed the
prompt to fit the context. With a long prompt it returns more tokens than were asked for. A stand-in does the same in
the evaluation after training; the training itself is right.
"""

import os
import sys

import torch
from samples import sentence
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


def complete(prompt, max_new_tokens):
    kept = prompt[:, -16:]
    budget = max_new_tokens + (prompt if BAD else kept).shape[1]
    ids = model.generate(kept, attention_mask=torch.ones_like(kept), max_length=budget, do_sample=False)
    return ids[:, kept.shape[1] :]


torch.manual_seed(0)
loader = DataLoader([sentence(32) for _ in range(8 * STEPS)], batch_size=8)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    loss = model(ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
model.eval()
print("last loss", loss.item(), "tokens returned for a limit of 10:", complete(sentence(31)[None], 10).shape[1])
