"""The monitor on healthy training of every architecture of the sweep. Exits with 1 on a false alarm."""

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
Facts = set[tuple[str, str]]  # a code, and a weight


def train(build: Callable[[], Built], precision: str, steps: int, run: str | None) -> tuple[list[float], Facts]:
    """Returns the losses, and the faults that the whole weights show in the last step."""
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
            before = {name: (weight.detach().clone(), weight.grad) for name, weight in model.named_parameters()}
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    facts = {("no-gradient", name) for name, (_, gradient) in before.items() if gradient is None}
    for name, (weight, gradient) in before.items():
        if gradient is not None and (weight == model.get_parameter(name))[gradient != 0].float().mean() > 0.9:
            facts.add(("update-rounds-away", name))
    return losses, facts


def judge(name: str, build: Callable[[], Built], precision: str, steps: int) -> list[str]:
    """Returns the columns that the job counts in."""
    metrics: set[str] = set()
    with tempfile.TemporaryDirectory() as run:
        losses, facts = train(build, precision, steps, run)
        health = analyse(open_monitored(run), [lambda attempt, frames, whole: metrics.update(whole.metrics)])
    for finding in health.findings:
        print(f"  {name} {precision}: {finding.severity} {finding.code}: {finding.message}", flush=True)
    columns = {
        "jobs": True,
        "monitored to the end": health.steps == steps,
        "same losses": losses[:2] == train(build, precision, 2, None)[0],
        "attention curves": "attention.entropy" in metrics,
        "false alarm": any(
            (finding.code, weight) not in facts
            for finding in health.findings
            for weight in finding.evidence.get("weights", [""])
            if finding.severity == "error"
        ),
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
    return int(any(counts["false alarm"] for counts in totals.values()))


if __name__ == "__main__":
    raise SystemExit(main())
