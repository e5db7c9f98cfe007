"""meta-pytorch/torchtune#1875. With gradient accumulation, each micro-batch's mean loss was divided by the number of
micro-batches. When their token counts differ, tokens in short ones weigh more than they would in one large batch. The
fix divides by the tokens of the whole step.
"""

import os
import sys

import torch
from samples import sentence
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


def collate(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


torch.manual_seed(0)
loader = DataLoader(
    [sentence(n) for n in torch.randint(4, 33, (8 * STEPS,)).tolist()], batch_size=2, collate_fn=collate
)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
batches = iter(loader)
for _ in range(STEPS):
    window = [next(batches) for _ in range(4)]
    counts = [(batch["labels"][:, 1:] != -100).sum().item() for batch in window]
    shares = [1 / 4 if BAD else count / sum(counts) for count in counts]
    optimizer.zero_grad()
    for batch, share in zip(window, shares, strict=True):
        loss = model(**batch).loss
        (loss * share).backward()
    optimizer.step()
weights = [share / count for share, count in zip(shares, counts, strict=True)]
print("last loss", loss.item(), "heaviest token over lightest", max(weights) / min(weights))
