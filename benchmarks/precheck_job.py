"""One forward and backward pass of GPT-2, for `benchmarks.precheck`. With a folder, msprobe records it."""

import pathlib
import sys

import torch
import transformers

from benchmarks import peer

SIZES = {"gpt2": ({}, 128), "tiny": ({"n_embd": 64, "n_layer": 4, "n_head": 4, "vocab_size": 256}, 32)}

debugger = peer.debugger(pathlib.Path(sys.argv[3]), sys.argv[2], [0]) if len(sys.argv) > 2 else None
torch.manual_seed(0)
sizes, length = SIZES[sys.argv[1]]
config = transformers.GPT2Config(**sizes, use_cache=False, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
model = transformers.GPT2LMHeadModel(config).train()
tokens = torch.randint(config.vocab_size, (1, length))
if debugger:
    debugger.start(model)
model(tokens, labels=tokens).loss.backward()
if debugger:
    debugger.stop()
    debugger.step()
