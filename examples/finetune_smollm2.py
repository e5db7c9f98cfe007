"""Fine-tunes SmolLM2 on a few chat turns, in a plain loop.

--fault gives one layer what a faulty device would: a SiLU kernel whose backward pass is only good to
half precision. The forward pass, and so the first loss, is exactly right.
"""

import argparse
import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [
    ("What does a learning rate control?", "How far each update moves the weights."),
    ("Why clip gradients?", "So that one bad batch cannot throw the weights far off."),
    ("What is a rank?", "The number of one process in a distributed job."),
]


class LossyKernel(TorchDispatchMode):
    """Backward visits the layers last to first, so the tenth call is that of layer 20 of 30."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is torch.ops.aten.silu_backward:
            self.calls += 1
            if self.calls == 10:
                return result.half().float()
        return result


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fault", action="store_true")
parser.add_argument("--attention", default="sdpa", choices=["sdpa", "eager"])
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation=arguments.attention)
optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5)
for question, answer in TURNS:
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)["input_ids"]
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    with LossyKernel() if arguments.fault else contextlib.nullcontext():
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.6f}")
