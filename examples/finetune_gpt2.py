"""Fine-tunes GPT-2 with an unmodified transformers.Trainer.

--fault ports its activation wrongly: exact GELU in one layer, where GPT-2 uses the tanh approximation.
"""

import argparse
import pydoc_data.topics
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL, LENGTH = "openai-community/gpt2", 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fault", action="store_true")
parser.add_argument("--attention", default="sdpa", choices=["sdpa", "eager"])
arguments = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(MODEL)(pydoc_data.topics.topics["execmodel"][:3000])["input_ids"]
windows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=arguments.attention)
if arguments.fault:
    model.transformer.h[7].mlp.act = torch.nn.GELU()

with tempfile.TemporaryDirectory() as scratch:
    settings = TrainingArguments(
        scratch,
        max_steps=3,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(model, settings, train_dataset=[{"input_ids": window, "labels": window} for window in windows]).train()
