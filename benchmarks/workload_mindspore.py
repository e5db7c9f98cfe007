"""The MindSpore job that is timed: a decoder of GPT-2 small's size, or a smaller one. Prints its times as JSON."""

import argparse
import json
import math
import pathlib
import time

import mindspore as ms
import numpy as np
from mindspore import nn, ops

# Width, layers, heads, vocabulary, and tokens in a step.
SIZES = {"gpt2": (768, 12, 12, 50257, 512), "medium": (256, 4, 4, 4096, 256), "tiny": (32, 4, 2, 256, 16)}

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=SIZES)
parser.add_argument("tool", choices=["trainprobe", "msprobe"])
parser.add_argument("folder", type=pathlib.Path)
parser.add_argument("--rounds", type=int, default=1)
arguments = parser.parse_args()
WIDTH, LAYERS, HEADS, VOCABULARY, LENGTH = SIZES[arguments.model]


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm((WIDTH,)), nn.LayerNorm((WIDTH,))
        self.qkv, self.out = nn.Dense(WIDTH, 3 * WIDTH), nn.Dense(WIDTH, WIDTH)
        self.up, self.activation, self.down = nn.Dense(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dense(4 * WIDTH, WIDTH)

    def construct(self, x, mask):
        parts = ops.split(self.qkv(self.norm1(x)), WIDTH, -1)
        q, k, v = (part.reshape(1, LENGTH, HEADS, -1).transpose(0, 2, 1, 3) for part in parts)
        weights = ops.softmax(ops.matmul(q, k.swapaxes(-1, -2)) / math.sqrt(WIDTH // HEADS) + mask)
        x = x + self.out(ops.matmul(weights, v).transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.down(self.activation(self.up(self.norm2(x))))


class Decoder(nn.Cell):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.norm = nn.CellList([Block() for _ in range(LAYERS)]), nn.LayerNorm((WIDTH,))
        self.head = ops.MatMul(transpose_b=True)
        self.mask = ms.Tensor(np.triu(np.full((LENGTH, LENGTH), -1e4), 1), ms.float32)

    def construct(self, ids):
        x = self.words(ids) + self.places(ops.arange(LENGTH))
        for block in self.blocks:
            x = block(x, self.mask)
        logits = self.head(self.norm(x).reshape(LENGTH, WIDTH), self.words.embedding_table)
        return ops.cross_entropy(logits, ids.reshape(-1))


def msprobe_debugger(steps):
    # msprobe fails on the CPU, which has no kernel for mint.norm. Without that name it uses ops.norm.
    del ms.mint.norm
    from msprobe.mindspore import PrecisionDebugger

    arguments.folder.mkdir(parents=True)
    options = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"}
    config = {"task": "statistics", "dump_path": str(arguments.folder), "rank": [], "step": steps, "level": "mix"}
    (arguments.folder / "config.json").write_text(json.dumps({**config, "statistics": options}))
    return PrecisionDebugger(config_path=str(arguments.folder / "config.json"))


def step(debugger=None) -> float:
    start = time.perf_counter()
    if debugger:
        debugger.start(model)
    loss, gradients = gradient_of(tokens)
    optimizer(gradients)
    float(loss), optimizer.global_step.asnumpy(), model.norm.beta.asnumpy()  # operators run on other threads
    if debugger:
        debugger.stop()
        debugger.step()
    return time.perf_counter() - start


ms.set_seed(0)
model = Decoder().set_train()
optimizer = nn.AdamWeightDecay(model.trainable_params(), 1e-4)
gradient_of = ms.value_and_grad(model, None, optimizer.parameters)
tokens = ms.Tensor(np.random.default_rng(0).integers(VOCABULARY, size=(1, LENGTH)), ms.int32)
seconds = {"plain": [], "first": [], "outside": [], "recorded": []}
step()
# The kinds of step take turns in one process, so that they share the machine's moods.
if arguments.tool == "trainprobe":
    import trainprobe

    for number in range(arguments.rounds):
        seconds["plain"].append(step())
        with trainprobe.record(arguments.folder / str(number), steps="3"):
            seconds["first"].append(step())
            seconds["outside"].append(step())
            # The hooks go on as this step ends, and that is part of recording the next.
            setting_up = step() - seconds["outside"][-1]
            seconds["recorded"].append(step() + max(0.0, setting_up))
else:
    # Its wrappers stay on for good, so plain steps are also timed before it is imported.
    seconds["bare"] = [step() for _ in range(arguments.rounds)]
    debugger = msprobe_debugger([2 * number + 1 for number in range(arguments.rounds)])
    for _ in range(arguments.rounds):
        seconds["plain"].append(step(debugger))
        seconds["recorded"].append(step(debugger))

print("\nRESULT", json.dumps(seconds))
