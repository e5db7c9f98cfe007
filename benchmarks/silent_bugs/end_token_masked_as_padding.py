"""huggingface/trl#976. The tokenizer has no padding token, so the script pads with the end token. The
language-modelling collator masks labels by token id, which removes every real end token too, and the model never
learns to stop. The fix pads with a token of its own.
"""

import os
import sys

import torch
from samples import sentence
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", ".", *map(str, range(4, 64))])}
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel(vocabulary, "<pad>")), eos_token="</s>")
tokenizer.pad_token = tokenizer.eos_token if BAD else "<pad>"
torch.manual_seed(0)
data = [{"input_ids": [1, *sentence(n).tolist(), 3, 2]} for n in torch.randint(6, 22, (8 * STEPS,)).tolist()]
loader = DataLoader(data, batch_size=8, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for batch in loader:
    output = model(**batch)
    loss = output.loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
stopping = output.logits.softmax(-1)[batch["input_ids"] == 3][:, 2].mean()
print("last loss", loss.item(), "probability of the end token where it is due", stopping.item())
