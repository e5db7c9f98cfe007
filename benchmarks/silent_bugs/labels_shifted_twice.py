"""huggingface/transformers#37830. JetMoe's forward shifted logits and labels and then called the shared loss function,
which shifts again. The model learns to predict the token after next. A subclass of Llama stands in for it.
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


class Model(LlamaForCausalLM):
    def forward(self, input_ids, labels):
        output = super().forward(input_ids)
        logits = output.logits
        if BAD:
            logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        output.loss = self.loss_function(logits, labels, vocab_size=self.config.vocab_size)
        return output


torch.manual_seed(0)
loader = DataLoader([sentence(24) for _ in range(8 * STEPS)], batch_size=8)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = Model(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for ids in loader:
    loss = model(ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with torch.no_grad():
    true_loss = F.cross_entropy(model(ids, ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
print("last loss", loss.item(), "next-token loss", true_loss.item())
