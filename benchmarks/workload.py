"""The job that is timed: GPT-2 small or a small Llama at 512 tokens, or a tiny one. Prints its measurements as JSON."""

import argparse
import json
import pathlib
import resource
import time

import torch
import transformers

from benchmarks import peer

SIZES = {"gpt2": ({}, 512), "tiny": ({"n_embd": 32, "n_layer": 4, "n_head": 2, "vocab_size": 256}, 16)}
LLAMA = {"hidden_size": 640, "intermediate_size": 1728, "num_hidden_layers": 8, "num_attention_heads": 8}

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=[*SIZES, "llama"])
parser.add_argument("tool", choices=["none", "trainprobe", "statistics", "tensor"])
parser.add_argument("folder", type=pathlib.Path)
parser.add_argument("--rounds", type=int, default=1)
parser.add_argument("--epsilon", type=float, default=1e-5)
arguments = parser.parse_args()

torch.manual_seed(0)
if arguments.model == "llama":
    config, length = transformers.LlamaConfig(**LLAMA, use_cache=False), 512
else:
    sizes, length = SIZES[arguments.model]
    config = transformers.GPT2Config(**sizes, use_cache=False, layer_norm_epsilon=arguments.epsilon)
model = transformers.AutoModelForCausalLM.from_config(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
tokens = torch.randint(config.vocab_size, (1, length))
seconds = {"plain": [], "first": [], "outside": [], "recorded": [], "second": []}


def step(debugger=None) -> float:
    start = time.perf_counter()
    if debugger:
        debugger.start(model)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if debugger:
        debugger.stop()
        debugger.step()
    return time.perf_counter() - start


# The kinds of step take turns in one process, so that they share the machine's moods.
if arguments.tool == "none":
    seconds["plain"] = [step() for _ in range(2)]
elif arguments.tool == "trainprobe":
    import trainprobe

    step()
    for number in range(arguments.rounds):
        seconds["plain"].append(step())
        with trainprobe.record(arguments.folder / str(number), steps="2-3"):
            seconds["first"].append(step())
            seconds["outside"].append(step())
            seconds["recorded"].append(step())
            seconds["second"].append(step())
else:
    debugger = peer.debugger(arguments.folder, arguments.tool, [2 * number + 1 for number in range(arguments.rounds)])
    for _ in range(arguments.rounds):
        seconds["plain"].append(step(debugger))
        seconds["recorded"].append(step(debugger))

print("\nRESULT", json.dumps({**seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))
