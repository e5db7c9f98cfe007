"""The cost of keeping every step's loss after the recorded steps: `python -m benchmarks.later_steps [tiny|small]`."""

import statistics
import sys
import tempfile
import time
import timeit

import torch
import transformers

import trainprobe

SIZES = {"tiny": (32, 16, 40), "small": (256, 128, 10)}  # width, tokens, rounds
STEPS = 10


def _added_seconds(folder: str) -> float:
    """On a model so small that the difference stands out of the noise."""
    model, batch = torch.nn.Linear(2, 2), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def fastest() -> float:
        return min(timeit.repeat(lambda: (model(batch).sum().backward(), optimizer.step()), number=100, repeat=30))

    plain = fastest()
    with trainprobe.record(f"{folder}/smallest", steps="0"):
        return (fastest() - plain) / 100


def measure(name: str) -> str:
    width, length, rounds = SIZES[name]
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=width, n_layer=4, n_head=2, vocab_size=256, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(config.vocab_size, (1, length))

    def steps(count: int) -> float:
        """In the thread's own time, which other processes disturb less."""
        seconds = []
        for _ in range(count):
            start = time.thread_time()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.thread_time() - start)
        return statistics.median(seconds)

    plain, ratios = [], []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(rounds):
            steps(3)
            before = steps(STEPS)
            with trainprobe.record(f"{folder}/{number}", steps="0", level="module"):
                steps(4)
                kept = steps(STEPS)
            steps(3)
            plain.append((before + steps(STEPS)) / 2)
            ratios.append(kept / plain[-1])
        added = _added_seconds(folder)
    low, middle, high = statistics.quantiles(ratios, n=4)
    ratio = f"{middle:.3f} ({low:.3f}–{high:.3f})"
    return f"| {name} | {statistics.median(plain) * 1e3:.3g} ms | {ratio} | {added * 1e6:.0f} µs |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Model | Plain step | Later step / plain step, with quartiles | Added time |\n|---|---|---|---|")
    for size in sys.argv[1:] or SIZES:
        print(measure(size), flush=True)
