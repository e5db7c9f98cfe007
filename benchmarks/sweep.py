"""Healthy pairs and faults at random places, over many architectures.

Each architecture gives four pairs: float32 and bfloat16, each with the same code on both sides and with one part
rewritten as a custom autograd function on one side. The target always sums in another order.
"""

import argparse
import collections
import contextlib
import dataclasses
import gc
import pathlib
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator

import torch

import trainprobe
from benchmarks.architectures import SEEN, UNSEEN, Built, tf
from tests.suite import fused
from tests.suite.faults import scaled
from tests.suite.kernels import OtherKernels
from tests.suite.planting import Place, Planted, exact_noise, places

MULTIPLE = 10
HEALTHY_STEPS = 2
COLUMNS = (
    "Pairs", "`match`", "Near tie", "Other `inconclusive`", "Alarm", "Faults", "Placed", "Misplaced", "`inconclusive`",
    "Missed",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Job:
    build: Callable[[], Built]
    dtype: torch.dtype
    seed: int
    is_other_rounding: bool = False
    part: str | None = None  # that is rewritten
    hidden: bool = False

    def record(self, path: pathlib.Path, steps: int, fault: tuple[Place, Callable] | None = None) -> pathlib.Path:
        torch.manual_seed(self.seed)
        model, loss_of = self.build()
        torch.nn.Module.to(model.train(), self.dtype)  # diffusers' own `to` only adds a warning
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        generator = torch.Generator().manual_seed(self.seed)
        with contextlib.ExitStack() as stack:
            patches = fused.patches(model, self.part) if self.part else []
            stack.enter_context(fused.rewritten(patches, hidden=self.hidden))
            if fault:
                stack.enter_context(Planted(model, *fault))
            stack.enter_context(trainprobe.record(path, steps=range(steps), dropout=False, overwrite=True))
            if self.is_other_rounding:
                stack.enter_context(OtherKernels(model))
            for _ in range(steps):
                loss_of(model, generator, self.dtype).backward()
                optimizer.step()
                optimizer.zero_grad()
        return path


def pairs(name: str, build: Callable[[], Built], seed: int) -> Iterator[tuple[str, Job, Job]]:
    chance, model = random.Random(f"{name}{seed}"), build()[0]
    parts = [part for part in fused.PARTS if fused.patches(model, part)]
    if type(model).__name__.endswith(("ForCTC", "SiglipModel")):  # their losses are not among those rewritten
        parts.remove("loss")
    gc.collect()
    gc.freeze()
    for dtype in (torch.float32, torch.bfloat16):
        bench = Job(build, dtype, seed)
        target = dataclasses.replace(bench, is_other_rounding=True)
        label = f"{name} {str(dtype).removeprefix('torch.')}"
        yield label, bench, target
        change = {"part": chance.choice(parts), "hidden": chance.random() < 0.5}
        if chance.random() < 0.75:
            yield f"{label} {change['part']}-in-target", bench, dataclasses.replace(target, **change)
        else:
            yield f"{label} {change['part']}-in-benchmark", dataclasses.replace(bench, **change), target


def draw(every: list[Place], count: int, chance: random.Random) -> Iterator[Place]:
    """Forward and backward in turn. Where the target has fused functions, half of the faults lie in them."""
    has_fused = any(place.is_fused for place in every)
    for trial in range(count):
        wanted = ("forward", "backward")[trial % 2], has_fused and trial % 4 < 2
        if candidates := [place for place in every if (place.phase, place.is_fused) == wanted]:
            yield chance.choice(candidates)


def score(label: str, bench: Job, target: Job, faults: int, folder: pathlib.Path) -> collections.Counter:
    runs = bench.record(folder / "bench", HEALTHY_STEPS), target.record(folder / "healthy", HEALTHY_STEPS)
    healthy = trainprobe.compare(*runs)
    is_tie = any(finding.code == "near-tie" for finding in healthy.findings)
    outcomes = {
        "match": "`match`",
        "diverged": "Alarm",
        "inconclusive": "Near tie" if is_tie else "Other `inconclusive`",
    }
    counts = collections.Counter(["Pairs", outcomes[healthy.verdict]])
    if healthy.verdict != "match":
        print(f"  {label}, healthy: {healthy.verdict}, {healthy.findings[0].module}: {healthy.findings[0].message}")
    chance = random.Random(f"{label}{bench.seed}")
    for place in draw(list(places(*runs)), faults, chance):
        kind = chance.choice((exact_noise, scaled))
        faulty = target.record(folder / "faulty", 1, (place, kind(MULTIPLE * place.noise)))
        result = trainprobe.compare(runs[0], faulty)
        otherwise = {"match": "Missed", "diverged": "Misplaced", "inconclusive": "`inconclusive`"}[result.verdict]
        outcome = "Placed" if place.is_named_by(result.origin) else otherwise
        counts.update(["Faults", outcome])
        if outcome != "Placed":
            print(f"  {label}: {outcome}, {kind.__name__} {place}: {result.origin or ''}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["seen", "unseen"], help="architectures, or `seen` or `unseen`")
    parser.add_argument("--faults", type=int, default=4, help="for each pair")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    totals: dict[tuple[str, str], collections.Counter] = collections.defaultdict(collections.Counter)
    for group, builders in (("seen", SEEN), ("unseen", UNSEEN)):
        for name, build in builders.items():
            for label, bench, target in (
                pairs(name, build, arguments.seed) if {name, group} & {*arguments.names} else ()
            ):
                with tempfile.TemporaryDirectory() as scratch:
                    totals[group, label.split()[1]] += score(
                        label, bench, target, arguments.faults, pathlib.Path(scratch)
                    )
    print("| |", " | ".join(COLUMNS), "|\n|---|" + "---|" * len(COLUMNS))
    for key, counts in totals.items():
        print(f"| {', '.join(key)} |", " | ".join(str(counts[column]) for column in COLUMNS), "|")


if __name__ == "__main__":
    main()
