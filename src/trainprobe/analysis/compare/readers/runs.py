"""Two recorded runs: whether they differ in layout, and which of them is the reference."""

from __future__ import annotations

from trainprobe.analysis.compare import thresholds as th
from trainprobe.store.run.reader import Run
from trainprobe.store.steps.sharding import Outline, read_outline


def _outlines(bench: Run, target: Run) -> list[Outline]:
    """Of the first rank and step that both have. Empty if either run does not tell."""
    for rank in sorted(bench.workers.keys() & target.workers.keys())[:1]:
        for step in sorted(bench.workers[rank].steps.keys() & target.workers[rank].steps.keys())[:1]:
            ours, theirs = (read_outline(run.workers[rank].steps[step]) for run in (bench, target))
            return [ours, theirs] if ours and theirs else []
    return []


def layouts_differ(bench: Run, target: Run) -> bool:
    if bench.world_size != target.world_size:
        return True
    if not (outlines := _outlines(bench, target)):
        return False
    ours, theirs = outlines
    is_batched_otherwise = ours.passes != theirs.passes and ours.batch == theirs.batch > 0
    # Fused weights have other sizes with the same total. On several ranks, each may have another share.
    is_cut_otherwise = ours.cuts != theirs.cuts and min(ours.weights, theirs.weights) > 0
    is_far_smaller = min(ours.whole, theirs.whole) < th.SMALLER_MODEL * max(ours.whole, theirs.whole)
    is_same_model = ours.whole == theirs.whole or (bench.world_size > 1 and is_far_smaller)
    # Sequence parallelism cuts the activations, and nothing else.
    is_sequence_cut = ours.batch == theirs.batch and ours.stream != theirs.stream and ours.whole > ours.weights
    is_cut_otherwise |= is_sequence_cut and ours.whole == theirs.whole
    # One process has no shards. Its weights may be fused, and then its calls tell more than its boundaries.
    return is_batched_otherwise or (is_cut_otherwise and is_same_model and bench.world_size > 1)


def target_is_reference(bench: Run, target: Run) -> bool:
    """One that has the whole model comes first, then one that cuts least, then fewer ranks."""
    if 1 in (bench.world_size, target.world_size) and bench.world_size != target.world_size:
        return target.world_size == 1
    if not (outlines := _outlines(bench, target)):
        return target.world_size < bench.world_size
    ours, theirs = (
        (
            outline.whole,
            not outline.is_model_cut,
            outline.whole == outline.weights,
            outline.stream,
            outline.weights,
            -run.world_size,
        )
        for outline, run in zip(outlines, (bench, target), strict=True)
    )
    return theirs > ours
