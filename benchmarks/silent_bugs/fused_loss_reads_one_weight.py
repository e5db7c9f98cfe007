"""linkedin/Liger-Kernel#968. With reduction="none", the fused linear cross-entropy multiplied all its gradients by the
first element of the upstream gradient. The weighted loss is right, but the gradients ignore the per-token weights. A
stand-in plays the kernel.
"""

import os
import sys

import torch
import torch.nn.functional as F
from samples import sentence
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


class FusedLinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        logits = hidden @ weight.T
        ctx.save_for_backward(hidden, weight, logits.softmax(-1) - F.one_hot(labels, len(weight)))
        return F.cross_entropy(logits, labels, reduction="none")

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, slopes = ctx.saved_tensors
        slopes = slopes * (grad[0] if BAD else grad[:, None])
        return slopes @ weight, slopes.T @ hidden, None


torch.manual_seed(0)
loader = DataLoader([(sentence(16), 0.5 + torch.rand(15)) for _ in range(8 * STEPS)], batch_size=8)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids, weights in loader:
    hidden, labels = model.model(ids[:, :-1]).last_hidden_state.flatten(0, 1), ids[:, 1:].flatten()
    shares = weights.flatten() / weights.sum()
    loss = (FusedLinearCrossEntropy.apply(hidden, model.lm_head.weight, labels) * shares).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
hidden, head = hidden.detach(), model.lm_head.weight
(fused,) = torch.autograd.grad(FusedLinearCrossEntropy.apply(hidden, head, labels), head, shares)
(plain,) = torch.autograd.grad(F.cross_entropy(hidden @ head.T, labels, reduction="none"), head, shares)
print("last loss", loss.item(), "relative error of the head's gradient", ((fused - plain).norm() / plain.norm()).item())
