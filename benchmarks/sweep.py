"""Healthy pairs and faults at random places, over many architectures.

Each architecture gives four pairs: float32 and bfloat16, each with the same code on both sides and with one part
rewritten as a custom autograd function on one side. The target always sums in another order.

With --follow, the target has another seed and follows the benchmark, and dropout is on.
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
from trainprobe.findings import Finding
from trainprobe.store.folder import open_folder
from trainprobe.store.steps.lead import LeadReader

MULTIPLE, FOLLOWED_MULTIPLE = 10, 4
AT_ONCE = 5
HEALTHY_STEPS = 2
COLUMNS = (
    "Pairs", "`match`", "Near tie", "Other `inconclusive`", "Alarm", "Faults", "Placed", "Misplaced", "`inconclusive`",
    "Missed",
)  # fmt: skip
SPREADS = ("apart", "anywhere")  # in five blocks that are followed separately, or in any five calls
TRIALS = tuple(f"{words}, {spread}" for spread in SPREADS for words in ("Trials", "All listed", "And nothing else"))


@dataclasses.dataclass(frozen=True)
class Job:
    build: Callable[[], Built]
    dtype: torch.dtype
    seed: int
    is_other_rounding: bool = False
    part: str | None = None  # that is rewritten
    hidden: bool = False
    role: str | None = None  # "lead" or "follow"

    def record(self, path: pathlib.Path, steps: int, *faults: tuple[Place, Callable]) -> pathlib.Path:
        torch.manual_seed(self.seed)
        model, loss_of = self.build()
        torch.nn.Module.to(model.train(), self.dtype)  # diffusers' own `to` only adds a warning
        if self.role:
            turn_dropout_on(model)
        options = {None: {"dropout": False}, "lead": {"lead": True}, "follow": {"follow": path.parent / "bench"}}
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        generator = torch.Generator().manual_seed(self.seed)
        with contextlib.ExitStack() as stack:
            patches = fused.patches(model, self.part) if self.part else []
            stack.enter_context(fused.rewritten(patches, hidden=self.hidden))
            if faults:
                stack.enter_context(Planted(model, *faults))
            stack.enter_context(trainprobe.record(path, steps=range(steps), overwrite=True, **options[self.role]))
            if self.is_other_rounding:
                stack.enter_context(OtherKernels(model))
            for _ in range(steps):
                loss_of(model, generator, self.dtype).backward()
                optimizer.step()
                optimizer.zero_grad()
        return path


def turn_dropout_on(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.1
        for name, value in vars(module).items():
            if name.endswith(("dropout", "drop_rate")) and isinstance(value, float):
                setattr(module, name, 0.1)


def pairs(name: str, build: Callable[[], Built], seed: int, follows: bool) -> Iterator[tuple[str, Job, Job]]:
    chance, model = random.Random(f"{name}{seed}"), build()[0]
    parts = [part for part in fused.PARTS if fused.patches(model, part)]
    if type(model).__name__.endswith(("ForCTC", "SiglipModel")):  # their losses are not among those rewritten
        parts.remove("loss")
    gc.collect()
    gc.freeze()
    for dtype in (torch.float32, torch.bfloat16):
        bench = Job(build, dtype, seed)
        target = dataclasses.replace(bench, is_other_rounding=True)
        if follows:
            bench = dataclasses.replace(bench, role="lead")
            target = dataclasses.replace(target, role="follow", seed=seed + 1000)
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


def score(label: str, bench: Job, target: Job, faults: int, trials: int, folder: pathlib.Path) -> collections.Counter:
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
    every = list(places(*runs))

    def fault_at(place: Place, multiple: int) -> tuple[Place, Callable]:
        size = multiple * (place.module_noise if target.role else place.noise)
        return place, chance.choice((exact_noise, scaled))(size)

    for place in draw(every, faults, chance):
        faulty = target.record(
            folder / "faulty", 1, fault := fault_at(place, FOLLOWED_MULTIPLE if target.role else MULTIPLE)
        )
        result = trainprobe.compare(runs[0], faulty)
        otherwise = {"match": "Missed", "diverged": "Misplaced", "inconclusive": "`inconclusive`"}[result.verdict]
        outcome = "Placed" if place.is_named_by(result.origin) else otherwise
        counts.update(["Faults", outcome])
        if outcome != "Placed":
            print(f"  {label}: {outcome}, {fault[1].__qualname__} {place}: {result.origin or ''}", flush=True)
    for spread in SPREADS * trials if target.role else ():
        blocks = LeadReader(open_folder(runs[0] / "rank0/step0")).index.boundaries["trained1"]
        chosen = {}
        for place in draw(every, 20 * AT_ONCE, chance):
            block = max((path for path in blocks if f"{place.module}.".startswith(f"{path}.")), key=len, default="")
            chosen.setdefault(block if spread == "apart" else (place.module, place.op, place.occurrence), place)
        several = list(chosen.values())[:AT_ONCE]
        faulty = target.record(folder / "faulty", 1, *(fault_at(place, MULTIPLE) for place in several))
        counts += score_several(label, spread, several, trainprobe.compare(runs[0], faulty).findings)
    return counts


def score_several(label: str, spread: str, chosen: list[Place], findings: list[Finding]) -> collections.Counter:
    errors = [finding for finding in findings if finding.severity == "error"]
    missed = [place for place in chosen if not any(map(place.is_listed_by, errors))]
    others = [
        (finding.evidence.get("phase"), module, finding.op)
        for finding in errors
        for module in finding.evidence.get("modules", [finding.module])
        if not any(place.module == module and place.is_listed_by(finding) for place in chosen)
    ]
    if missed or others:
        left_out, planted = ([(place.phase, place.module, place.op) for place in each] for each in (missed, chosen))
        print(f"  {label}, {spread}: missed {left_out}; also listed {others}; planted {planted}", flush=True)
    columns = [column for column in TRIALS if column.endswith(spread)]
    return collections.Counter(dict(zip(columns, (1, not missed, not (missed or others)), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["seen", "unseen"], help="architectures, or `seen` or `unseen`")
    parser.add_argument("--faults", type=int, default=4, help="for each pair")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--follow", action="store_true")
    parser.add_argument(
        "--trials", type=int, default=1, help=f"with --follow: of {AT_ONCE} faults at once, for each pair"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    totals: dict[tuple[str, str], collections.Counter] = collections.defaultdict(collections.Counter)
    for group, builders in (("seen", SEEN), ("unseen", UNSEEN)):
        for name, build in builders.items():
            for label, bench, target in (
                pairs(name, build, arguments.seed, arguments.follow) if {name, group} & {*arguments.names} else ()
            ):
                with tempfile.TemporaryDirectory() as scratch:
                    totals[group, label.split()[1]] += score(
                        label, bench, target, arguments.faults, arguments.trials, pathlib.Path(scratch)
                    )
    columns = COLUMNS + TRIALS * arguments.follow
    print("| |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for key, counts in totals.items():
        print(f"| {', '.join(key)} |", " | ".join(str(counts[column]) for column in columns), "|")


if __name__ == "__main__":
    main()
