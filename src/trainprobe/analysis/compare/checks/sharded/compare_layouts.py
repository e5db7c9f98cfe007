"""Comparing two runs that spread the same training differently over ranks and micro-batches.

The run that holds its tensors whole is the reference. Each rank of the other is laid against it at the modules'
boundaries, and the differences are judged along the reference's calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.sharded.assembly import Wholes, assemble, read_shards
from trainprobe.analysis.compare.checks.sharded.blame import Gap
from trainprobe.analysis.compare.checks.sharded.boundaries import Side
from trainprobe.analysis.compare.checks.sharded.choice import target_is_reference
from trainprobe.analysis.compare.checks.sharded.judge import Judge, Terms
from trainprobe.analysis.compare.checks.sharded.ranks import Against, Reports, read_rank
from trainprobe.analysis.compare.checks.sharded.reference import Reference, forget_reference, load_reference
from trainprobe.analysis.compare.checks.sharded.tally import NAMES, Tally, inverse
from trainprobe.analysis.compare.origins import Origin
from trainprobe.analysis.compare.result import Comparison
from trainprobe.analysis.compare.table import COLUMNS, Row
from trainprobe.common.pools import OpenPool, Pool
from trainprobe.store.run.reader import Run
from trainprobe.store.steps.sharding import read_outline


def compare_layouts(
    bench: Run,
    target: Run,
    tolerance: float,
    mapping: Mapping,
    open_pool: OpenPool,
    on_row: Callable[[Row], None] | None,
) -> Comparison:
    is_swapped = target_is_reference(bench, target)
    whole, sharded = (target, bench) if is_swapped else (bench, target)
    if is_swapped:
        mapping = inverse(mapping)
    ranks, steps = sorted(sharded.workers), whole.workers[min(whole.workers)].steps
    shared = sorted(number for number in steps if all(number in worker.steps for worker in sharded.workers.values()))
    terms, tally = Terms(tolerance, NAMES[is_swapped]), Tally(is_swapped)
    try:
        with open_pool(len(ranks)) as pool:
            for number in shared:
                against = Against(steps[number], _wholes(whole, number, pool), mapping, whole.world_size == 1)
                reference = load_reference(against.folder, against.wholes)
                reports = Reports(reference, has_all_ranks=len(ranks) >= sharded.world_size)
                for report in pool.map(read_rank, ((n, sharded.workers[n].steps[number], against) for n in ranks)):
                    reports.add(report)
                judge = Judge(number, reference, reports, terms)
                tally.add(number, reference, reports, judge, is_alone=whole.world_size == 1)
                if on_row is not None:
                    for gap in judge.gaps:
                        on_row(_row(number, reference, gap, is_swapped, tally.origin))
                if tally.origin is not None:  # all that follows is inherited
                    break
    finally:
        forget_reference()
    tally.note_what_was_left_out(whole, sharded, shared)
    return tally.conclude(bench, target, ranks)


def _wholes(run: Run, number: int, pool: Pool) -> Wholes:
    folders = [worker.steps[number] for worker in run.workers.values() if number in worker.steps]
    outline = read_outline(folders[0])
    is_sharded = outline is not None and outline.whole > outline.weights
    return assemble(pool.map(read_shards, ((folder,) for folder in folders))) if is_sharded else {}


def _row(number: int, reference: Reference, gap: Gap, is_swapped: bool, origin: Origin | None) -> Row:
    tensors, key = reference.step.tensors, gap.key
    status = "differs" if gap.exceeds else "inherited" if gap.measure.error else "equal"
    cells: dict[str, Any] = {
        "rank": gap.measure.ranks[0],
        "step": number,
        "phase": "weight" if key.side is Side.WEIGHT else "backward" if "gradient" in key.side.value else "forward",
        "kind": "module",
        "module": key.module,
        "tensor": f"{key.side.value} {key.name}",
        "status": "origin" if origin is not None and gap.origin is origin else status,
        "error": gap.relative,
        "expected": gap.explained / gap.norm if gap.norm else None,
        "shape": str(list(tensors.shape[key.tensors[0]])),
        "target_norm" if is_swapped else "bench_norm": gap.norm,
        "where": None if gap.measure.is_exact else "only norms were compared",
    }
    return [cells.get(name) for name in COLUMNS]
