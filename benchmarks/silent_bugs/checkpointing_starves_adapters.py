"""huggingface/transformers#26221. Reentrant gradient checkpointing passes no gradient into a block whose inputs need
none, as behind frozen embeddings. The LoRA adapters never train, and backward still runs because the classifier does.
The library now makes the embeddings' output need a gradient; the job turns that off, and the fix is non-reentrant
checkpointing.
"""

import os
import sys

import torch
from peft import LoraConfig, get_peft_model
from samples import sentence
from torch.utils.data import DataLoader
from transformers import RobertaConfig, RobertaForSequenceClassification

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


torch.manual_seed(0)
texts = [sentence(16) for _ in range(8 * STEPS)]
loader = DataLoader([(ids, int(ids.float().mean() > 33)) for ids in texts], batch_size=8)
config = RobertaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
base = RobertaForSequenceClassification(config)
model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]))
base.gradient_checkpointing_enable({"use_reentrant": BAD})
base.disable_input_require_grads()
model.train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
for ids, labels in loader:
    loss = model(input_ids=ids, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(
    "last loss",
    loss.item(),
    "size of lora_B",
    sum(p.norm().item() for name, p in model.named_parameters() if "lora_B" in name),
)
