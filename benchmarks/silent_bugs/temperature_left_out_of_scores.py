"""huggingface/trl#3029. GRPO sampled completions at a temperature but left it out of the policy's and the reference's
log-probabilities. The gradient is then taken for a distribution that the samples did not come from. A short GRPO loop
stands in for the trainer.
"""

import copy
import os
import sys

import torch
from samples import sentence
from torch.utils.data import DataLoader
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
)

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))
TEMPERATURE = 0.9


@torch.no_grad()
def sample(ids):
    scores = []
    for _ in range(4):
        logs = (model(ids).logits[:, -1] / TEMPERATURE).log_softmax(-1)
        token = torch.multinomial(logs.exp(), 1)
        scores.append(logs.gather(1, token))
        ids = torch.cat([ids, token], 1)
    return ids, torch.cat(scores, 1)


def score(network, ids):
    logits = network(ids[:, :-1]).logits[:, -4:]
    return (logits if BAD else logits / TEMPERATURE).log_softmax(-1).gather(2, ids[:, -4:, None])[..., 0]


torch.manual_seed(0)
loader = DataLoader([sentence(6) for _ in range(2 * STEPS)], batch_size=2)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
reference = copy.deepcopy(model).eval().requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for prompts in loader:
    ids, sampled = sample(prompts.repeat_interleave(8, 0))
    rewards = (ids[:, -4:] < 24).float().mean(1).view(-1, 8)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    scores = score(model, ids)
    gap = score(reference, ids) - scores
    loss = (0.04 * (gap.exp() - gap - 1) - (scores - scores.detach()).exp() * advantages.view(-1, 1)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(
    "last reward",
    rewards.mean().item(),
    "gap between sampled and scored log-probabilities",
    (scores - sampled).abs().mean().item(),
)
