"""What looking inside compiled code adds to a recorded step.

    python -m benchmarks.compiled

A Llama's layers are compiled with Inductor. Each time is the median of steps 2 to 6, in seconds.
"""

import contextlib
import statistics
import tempfile
import time
from unittest import mock

import torch
import transformers

import trainprobe
from trainprobe.collect.backends.pytorch.record.compiled import inside

STEPS = 7


def step_time(dtype: torch.dtype, *, compiles: bool) -> float:
    torch.compiler.reset()
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, use_cache=False, **sizes)).to(dtype)
    for layer in model.model.layers if compiles else ():
        layer.compile()
    optimizer, times = torch.optim.AdamW(model.parameters()), []
    for _ in range(STEPS):
        tokens, start = torch.randint(512, (4, 128)), time.process_time()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.process_time() - start)
    return statistics.median(times[2:])


def recorded(dtype: torch.dtype, *, compiles: bool, looks_inside: bool = True) -> float:
    outside = contextlib.nullcontext() if looks_inside else mock.patch.object(inside, "keep_graphs")
    with tempfile.TemporaryDirectory() as folder, outside, trainprobe.record(f"{folder}/run", steps="all"):
        return step_time(dtype, compiles=compiles)


if __name__ == "__main__":
    print("dtype, compiled, recorded as one call, recorded inside, eager and recorded")
    for dtype in (torch.float32, torch.bfloat16):
        times = (
            step_time(dtype, compiles=True),
            recorded(dtype, compiles=True, looks_inside=False),
            recorded(dtype, compiles=True),
            recorded(dtype, compiles=False),
        )
        print(dtype, *(f"{seconds:.2f}" for seconds in times), sep=", ", flush=True)
