"""The monitor on healthy training of every architecture of the sweep. Exits with 1 if it reports an error."""

import argparse
import collections
import contextlib
import tempfile
import warnings
from collections.abc import Callable

import torch

import trainprobe
from benchmarks.architectures import SEEN, UNSEEN, Built, tf
from trainprobe.analysis.monitor.analysis import analyse, open_monitored

PRECISIONS = ("float32", "autocast", "bfloat16")


def train(build: Callable[[], Built], precision: str, steps: int, run: str | None) -> list[float]:
    torch.manual_seed(0)
    model, loss_of = build()
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    torch.nn.Module.to(model.train(), dtype)  # diffusers' own `to` only adds a warning
    optimizer, generator, losses = torch.optim.AdamW(model.parameters(), 1e-3), torch.Generator().manual_seed(0), []
    with trainprobe.monitor(run, recordings=0) if run else contextlib.nullcontext():
        for _ in range(steps):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
                loss = loss_of(model, generator, dtype)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


def judge(name: str, build: Callable[[], Built], precision: str, steps: int) -> list[str]:
    """Returns the columns that the job counts in."""
    metrics: set[str] = set()
    with tempfile.TemporaryDirectory() as run:
        losses = train(build, precision, steps, run)
        health = analyse(open_monitored(run), [lambda attempt, frames, whole: metrics.update(whole.metrics)])
    for finding in health.findings:
        print(f"  {name} {precision}: {finding.severity} {finding.code}: {finding.message}", flush=True)
    columns = {
        "jobs": True,
        "monitored to the end": health.steps == steps,
        "same losses": losses[:2] == train(build, precision, 2, None),
        "attention curves": "attention.entropy" in metrics,
        "router curves": "routing.entropy" in metrics,
    }
    return [*(column for column, holds in columns.items() if holds), *{finding.severity for finding in health.findings}]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*SEEN, *UNSEEN])
    parser.add_argument("--steps", type=int, default=31)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    totals = {precision: collections.Counter[str]() for precision in PRECISIONS}
    for name in arguments.names:
        for precision, counts in totals.items():
            counts.update(judge(name, (SEEN | UNSEEN)[name], precision, arguments.steps))
    for precision, counts in totals.items():
        print(precision, dict(counts))
    return int(any(counts["error"] for counts in totals.values()))


if __name__ == "__main__":
    raise SystemExit(main())
