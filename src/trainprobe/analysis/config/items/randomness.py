"""The `random` item: seeds, generator states and the lines that draw."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
from collections.abc import Iterator

from trainprobe.analysis.config.rows import Row, differs
from trainprobe.store.config import Config, Draw, Generator

COLUMNS = ("op", "rank", "bench_stack", "cmp_stack", "bench_count", "cmp_count", "check_result", "step")
_HOST = ("python", "numpy", "torch", "mindspore")
_DEVICE = re.compile(r"torch\.(npu|xpu)\.")
_SHIFTS = "Every later number from that generator shifts with it: initial weights, shuffles and dropout masks."
_ONLY_SEEDS = "This call sets a seed. That matters only if the other job does not set the same one in another way."
# msprobe counts only these, and only before the first forward pass.
_SEEN_BY_MSPROBE = {
    *(f"random.{name}" for name in ("random", "randint", "uniform", "choice")),
    *(f"numpy.random.{name}" for name in ("rand", "randint", "choice", "normal")),
    *(f"torch.{name}{like}" for name in ("rand", "randint", "randn") for like in ("", "_like")),
    *(f"torch.Tensor.{name}_" for name in ("exponential", "geometric", "log_normal", "cauchy")),
    "torch.manual_seed",
}


def compare_randomness(bench: Config, cmp: Config) -> list[Row]:
    rows: list[Row] = []
    reported: set[object] = set()
    is_explained = False  # by a call that sets another seed
    is_mixed = bench.is_from_msprobe != cmp.is_from_msprobe
    for step, (ours, theirs) in enumerate(zip(bench.micro_steps, cmp.micro_steps, strict=False)):
        found: list[Row] = []
        if ours.draws is not None and theirs.draws is not None:
            found += _draws(
                *([d for d in side if not is_mixed or d.op in _SEEN_BY_MSPROBE] for side in (ours.draws, theirs.draws))
            )
        if ours.generators is not None and theirs.generators is not None:
            is_explained = is_explained or any(row.code == "seed-differs" for row in found)
            found += () if is_explained else _generators(ours.generators, theirs.generators)
        for row in found:
            # A difference stays, so only its first micro-step is told.
            if (key := (row.level, row.code, row.cells["op"], row.file, row.line)) not in reported:
                reported.add(key)
                cells = row.cells | {"rank": bench.rank, "step": step, "check_result": row.level == "pass"}
                rows.append(dataclasses.replace(row, cells=cells, ranks=[bench.rank], step=step))
    return rows


def _draws(ours: list[Draw], theirs: list[Draw]) -> Iterator[Row]:
    """Paired by the line's text, since a port moves lines and renames files; what is left, by the function."""
    for by_text in (True, False):
        groups: dict[tuple[str, str], tuple[list[Draw], list[Draw]]] = collections.defaultdict(lambda: ([], []))
        for side, draws in enumerate((ours, theirs)):
            for draw in draws:
                groups[_DEVICE.sub("torch.cuda.", draw.op), draw.code if by_text else ""][side].append(draw)
        ours, theirs = [], []
        for left, right in groups.values():
            if by_text and not (left and right):
                ours, theirs = ours + left, theirs + right
            else:
                yield _draw_row(left, right)


def _draw_row(ours: list[Draw], theirs: list[Draw]) -> Row:
    draw = (theirs or ours)[0]
    counts = [sum(draw.count for draw in side) for side in (ours, theirs)]
    seeds = [", ".join(seed for draw in side for seed in draw.seeds) for side in (ours, theirs)]
    stacks = ["\n".join(f"{d.file}:{d.line}: {d.code}" for d in side) for side in (ours, theirs)]
    cells: dict[str, object] = {"op": draw.op, "bench_stack": stacks[0], "cmp_stack": stacks[1]}
    cells |= {"bench_count": counts[0], "cmp_count": counts[1]}
    row = Row("warning", "draws-differ", "", _SHIFTS, cells, file=draw.file, line=draw.line)
    if all(seeds) and seeds[0] != seeds[1]:
        return dataclasses.replace(row, code="seed-differs", message=differs(f"the seed of {draw.op}", *seeds))
    if counts[0] != counts[1]:
        message = differs(f"calls of {draw.op} in {os.path.basename(draw.file)}", counts[0], counts[1])
        return dataclasses.replace(row, message=message, why=_ONLY_SEEDS if any(seeds) else _SHIFTS)
    return dataclasses.replace(row, level="pass", why="")


def _generators(bench: dict[str, Generator], cmp: dict[str, Generator]) -> Iterator[Row]:
    devices = [[side[name] for name in side if name not in _HOST] for side in (bench, cmp)]
    if all(devices) and devices[0][0].seed != devices[1][0].seed:
        message = differs("the seed of the device's generator", devices[0][0].seed, devices[1][0].seed)
        yield Row("warning", "seed-differs", message, "Give both jobs the same seed.", {"op": "device generator"})
    for name in {**bench, **cmp}:
        ours, theirs = bench.get(name), cmp.get(name)
        cells = {"op": f"{name} generator"}
        if ours is None or theirs is None:
            if name in _HOST:  # two kinds of device never draw alike
                message = f"only {'bench' if ours else 'cmp'} seeds or draws from the {name} generator"
                yield Row("warning", "generator-differs", message, "Seed it in both jobs.", cells)
        elif ours.seed != theirs.seed and name in _HOST:
            why = "Give both jobs the same seed; a job that sets none gets a new one each time."
            message = differs(f"the seed of the {name} generator", ours.seed, theirs.seed)
            yield Row("warning", "seed-differs", message, why, cells)
        elif name == "mindspore" and ours.state.endswith("+0") and theirs.state.endswith("+0"):
            continue  # `set_seed` leaves `mint`'s generator a random seed, and neither job has drawn from it
        elif ours.state != theirs.state and ours.seed == theirs.seed:
            why = "It was seeded differently or not at all, or one job has drawn more from it."
            yield Row("warning", "generator-differs", f"the {name} generator is in another state", why, cells)
