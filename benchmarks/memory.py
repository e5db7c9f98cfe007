"""`trainprobe memory` on GPT-2 small and ResNet-50.

python -m benchmarks.memory accuracy    the peak against the allocator's own, and a recomputation's predicted saving
python -m benchmarks.memory cost        a tracked step against a plain one, and one under torch.profiler
"""

import contextlib
import functools
import gc
import statistics
import sys
import tempfile
import time

import torch

import trainprobe
from tests.memory import models

MODELS = {"GPT-2 small": functools.partial(models.gpt2, 1024), "ResNet-50": functools.partial(models.resnet, 16)}
ROUNDS, STEPS = 5, 4


def accuracy(folder: str) -> None:
    for name, build in MODELS.items():
        own = models.allocators_peak(functools.partial(models.train, build))
        gc.collect()
        with trainprobe.memory(folder, overwrite=True):
            models.train(build)
        report = trainprobe.explain_memory(folder)
        peak, attributed = report.peak["bytes"], report.peak["attributed_bytes"]
        print(f"{name}: {peak:,} against {own:,} bytes, {peak / own - 1:+.3%}; {attributed / peak:.2%} attributed")
        for row in report.tables["recomputation"][:3]:
            gc.collect()
            saving = own - models.allocators_peak(functools.partial(models.train, build, recomputed=row["module"]))
            predicted = row["saving_bytes"]
            print(f"  {row['module']}: {predicted:,} predicted, {saving:,} measured, {predicted / saving - 1:+.1%}")


def cost(folder: str) -> None:
    model, batch = models.gpt2(512)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(**batch()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def profiled_step() -> None:
        with torch.profiler.profile(profile_memory=True, with_stack=True) as profiler:
            step()
        profiler.export_chrome_trace(f"{folder}/trace.json")

    tracked = functools.partial(trainprobe.memory, f"{folder}/run", overwrite=True)
    ways = {
        "plain": (contextlib.nullcontext, step),
        "tracked": (tracked, step),
        "torch.profiler": (contextlib.nullcontext, profiled_step),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, (around, work) in ways.items():
            with around():
                work()
                began = time.perf_counter()
                for _ in range(STEPS):
                    work()
                times[name].append((time.perf_counter() - began) / STEPS)
    for name, own in times.items():
        ratios = [mine / plain for mine, plain in zip(own, times["plain"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:<16}{statistics.median(own):.2f} s, {statistics.median(ratios):.2f} times ({spread})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"accuracy": accuracy, "cost": cost}[sys.argv[1]](scratch)
