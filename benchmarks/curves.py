"""How often `compare` places a fault between two monitored runs, and how often it blames healthy ones.

Faults are drawn at random. With a folder as its argument it keeps the runs there, and reuses them.
"""

import collections
import functools
import math
import pathlib
import random
import sys
import tempfile

import torch

import trainprobe
from tests.health import jobs
from tests.health.jobs import Decoder, Job

STEPS, DRAWS = 120, 12
LINEAR = [f"blocks.{block}.{name}" for block in (0, 1) for name in ("query", "value", "mlp.0", "mlp.2")]
KINDS = {
    "forward": jobs.scale_result,
    "backward": jobs.scale_gradient,
    "weight": lambda path, factor: jobs.scale_weight(f"{path}.weight", factor),
    "optimizer": lambda path, factor: jobs.own_rate(f"{path}.weight", 3e-3 * factor**3),
}
DROPOUT, EXPERTS = functools.partial(Decoder, 0.1), functools.partial(Decoder, has_experts=True)
SETTINGS = {
    "Rounding": ({}, {}),
    "bfloat16 against float32": ({}, {"autocast": torch.bfloat16}),
    "Other dropout masks": ({"build": DROPOUT}, {"dropout_seed": 2}),
    "Experts, bfloat16 against float32": ({"build": EXPERTS}, {"autocast": torch.bfloat16}),
}


def monitored(folder: pathlib.Path, job: Job) -> pathlib.Path:
    return folder if folder.exists() else job.monitored(folder)


def measure(name: str, scratch: pathlib.Path, seed: int) -> str:
    (shared, own), counts, draw = SETTINGS[name], collections.Counter(), random.Random(f"{name}{seed}")
    for other in range(seed, seed + 4):
        bench = monitored(scratch / f"{name} {other}", Job(steps=STEPS, seed=other, **shared))
        job = Job(steps=STEPS, seed=other, at={0: jobs.nudge}, **shared, **own)
        comparison = trainprobe.compare(bench, monitored(scratch / f"{name} {other} honest", job))
        counts["honest"] += comparison.verdict == "match"
        print(name, "honest", comparison.findings[:1], file=sys.stderr) if comparison.origin else None
    for number, phase in enumerate([*KINDS] * (DRAWS // len(KINDS))):
        path = draw.choice([path for path in LINEAR if "Experts" not in name or "mlp" not in path])
        step, factor = draw.randrange(20, 80), math.exp(draw.choice((-1, 1)) * draw.uniform(0.2, 0.7))
        job = Job(steps=STEPS, seed=other, at={0: jobs.nudge, step: KINDS[phase](path, factor)}, **shared, **own)
        origin = trainprobe.compare(bench, monitored(scratch / f"{name} {seed} fault {number}", job)).origin or {}
        counts["found"] += bool(origin)
        counts["step"] += 0 <= origin.get("step", -1) - step <= 10
        counts["layer"] += origin.get("module") == path
        if (origin.get("phase"), origin.get("module")) != (phase, path) or not 0 <= origin["step"] - step <= 10:
            print(name, number, phase, path, step, f"{factor:.2f}", *list(origin.values())[:4], file=sys.stderr)
    return f"| {name} | {counts['honest']} | {counts['found']} | {counts['step']} | {counts['layer']} |"


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch, seed = pathlib.Path((*sys.argv[1:], temporary)[0]), int((*sys.argv[2:], 300)[0])
        rows = [measure(name, scratch, seed) for name in SETTINGS]
    print(f"| Harmless difference | Pairs passed, of 4 | Faults found, of {DRAWS} | Within 10 steps | Right layer |")
    print("|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
