"""The cost of keeping every step's loss after the recorded steps: `python -m benchmarks.later_steps [tiny|small]`."""

import statistics
import sys
import tempfile
import time

import torch
import transformers
from torch.autograd import Variable
from torch.optim import optimizer as optimizers

import trainprobe

SIZES = {"tiny": (32, 16, 1000), "small": (256, 128, 400)}  # width, tokens, pairs of steps


def measure(name: str) -> str:
    width, length, pairs = SIZES[name]
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=width, n_layer=4, n_head=2, vocab_size=256, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(config.vocab_size, (1, length))
    tables = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks

    def hooks() -> tuple:
        return Variable._execution_engine, *map(dict, tables)

    def step(engine: object, *registered: dict) -> float:
        Variable._execution_engine = engine
        for table, own in zip(tables, registered, strict=True):
            table.clear()
            table.update(own)
        start = time.perf_counter()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    # The two kinds of step take turns, which a difference of one percent needs. So the hooks are swapped by hand.
    without, plain, kept = hooks(), [], []
    with tempfile.TemporaryDirectory() as folder, trainprobe.record(folder, steps="0"):
        for _ in range(5):
            step(*hooks())
        ours = hooks()
        for number in range(pairs):
            for seconds, chosen in [(plain, without), (kept, ours)][:: 1 if number % 2 else -1]:
                seconds.append(step(*chosen))
        step(*ours)
    ratio, added = (statistics.median(map(combine, kept, plain)) for combine in (float.__truediv__, float.__sub__))
    return f"| {name} | {statistics.median(plain) * 1e3:.3g} ms | {ratio:.3f} | {added * 1e3:.2f} ms |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Model | Plain step | Later step / plain step | Added time |\n|---|---|---|---|")
    for size in sys.argv[1:] or SIZES:
        print(measure(size), flush=True)
