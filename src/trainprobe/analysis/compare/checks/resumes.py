"""Putting two recorded runs of which one was resumed side by side, and naming what the resume has not restored."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection

from trainprobe.analysis.compare.align.steps import Offset, check_shared, find_offset, offset_words, timeline_of
from trainprobe.analysis.compare.coverage import SAME_STEPS
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.restoring import HOST_GENERATORS, MAY_BE_DRAWN, Part, numbers_differ
from trainprobe.analysis.compare.verdict import RUN_NAMES, Comparison
from trainprobe.common.spans import format_spans, shifted
from trainprobe.findings import Finding
from trainprobe.store.run.reader import Run
from trainprobe.store.run.schema import Phase
from trainprobe.store.steps.point import read_point

# The codes under which the comparison of the calls has reported the same thing, or what follows from it.
_OF_ANY_PART = (Cause.STATE.value, Cause.UPDATE.value, Cause.RESUMED.value, "update-skipped", "drifted")
_OF_A_PART = {
    Part.WEIGHTS: (Cause.WEIGHT.value, "parted-earlier"),
    Part.DATA: (Cause.INPUT.value,),
    Part.LOSS_SCALE: (Cause.RESULT.value, Cause.NAN.value),  # gradients underflow and overflow at other places
    Part.GENERATORS: (Cause.RANDOM.value, Cause.INPUT.value),
}


def offset_between(bench: Run, target: Run, given: int | None) -> Offset:
    """The one that was `given`, or else the one that is found. A follower has its leader's steps."""
    if given is None:
        follows = bench.is_follower or target.is_follower
        return Offset() if follows else find_offset(timeline_of(bench), timeline_of(target))
    check_shared(given, _steps(bench), _steps(target))
    return Offset(given)


def _steps(run: Run) -> set[int]:
    return {step for worker in run.workers.values() for step in worker.steps}


def note_unshared(comparison: Comparison, offset: int) -> None:
    """The step at which one run was resumed is not among those that the other has recorded."""
    resumed, other = ("target", "benchmark") if offset > 0 else ("benchmark", "target")
    there = format_spans(step + abs(offset) for step in sorted(_steps(comparison.runs[offset > 0]))[:2])
    message = f"the {resumed} was resumed at the {other}'s step {abs(offset)}, which was not recorded"
    advice = f"Record the {other} with --steps {there}, or resume both runs from one checkpoint."
    evidence = {"offset": offset, "record_again": other, "steps": there}
    # Different points of the training differ in all that a resume restores.
    _drop(comparison, {*_OF_ANY_PART, *(code for codes in _OF_A_PART.values() for code in codes)}, lr=True)
    comparison.doubts.insert(0, Finding("warning", Cause.RESUMED.value, message, advice, evidence=evidence))


def advise_in_own_steps(comparison: Comparison, offset: int) -> None:
    """Each job is recorded under its own numbers."""
    for finding in comparison.findings if offset else ():
        if finding.advice == SAME_STEPS:
            finding.advice = f"Choose --steps that are the same in both: {offset_words(offset)}."
        elif (there := finding.evidence.get("record_steps")) is not None:
            finding.advice = (
                f"Record the target with --steps {there} and the benchmark with --steps {shifted(there, offset)}."
            )


def name_parts_across_layouts(comparison: Comparison, offset: int) -> None:
    """There the calls are not paired. The step counts are compared, and the first fault may stand for a part."""
    first, origin = max(0, -offset), comparison.first_origin
    found: dict[Part, Origin] = {}
    if origin is not None and origin.step == first and origin.cause in (Cause.WEIGHT, Cause.INPUT):
        part = Part.WEIGHTS if origin.cause is Cause.WEIGHT else Part.DATA
        found[part] = dataclasses.replace(origin, details=[f"`{origin.tensor}` differs"])
    elif origin is not None and origin.cause is Cause.ARGUMENT and all("`lr`" in text for text in origin.details):
        found[Part.SCHEDULE] = origin
    workers = [run.workers[min(run.workers)] for run in comparison.runs]
    if all(first in worker.steps for worker in workers):
        points = [read_point(worker.steps[first]) for worker in workers]
        ours, theirs = (point.updates for point in points)
        are_updated = all(first not in run.losses.skipped for run in comparison.runs)
        if (ours or 0) != (theirs or 0) and are_updated and all(point.weights_sketch for point in points):
            blank = Origin(Cause.UNRESTORED, Phase.OPTIMIZER, "", "", "", 0, "", 0, step=first, error=math.nan)
            at = origin if origin is not None and origin.cause is Cause.UPDATE else blank
            if ours is None or theirs is None:
                found[Part.STATE] = dataclasses.replace(at, details=[f"the {RUN_NAMES[theirs is None]} has none"])
            else:
                found[Part.COUNT] = dataclasses.replace(at, details=[numbers_differ("the count", ours, theirs)])
    for part, own in found.items():
        evidence = {**own.evidence, "part": part.value, "generators": []}
        comparison.unrestored[part] = dataclasses.replace(own, cause=Cause.UNRESTORED, evidence=evidence)


def judge_resume(comparison: Comparison) -> None:
    """Put the parts that were not restored before all other findings, in place of those that follow from them."""
    found = dict(comparison.unrestored)
    if comparison.has_drifted:
        _drop(comparison, {Cause.WEIGHT.value, Cause.STATE.value, Cause.UPDATE.value, Cause.RESUMED.value})
    if (batch := found.get(Part.DATA)) is not None:
        used = [name for name in batch.evidence["generators"] if _is_drawn_from(comparison, batch.rank, name)]
        # The model's own draws move the framework's generator too, so then it may have no part in the batch.
        makers = [name for name in used if name in HOST_GENERATORS or not batch.evidence["model_draws"]]
        if makers:
            detail = f"the generator `{makers[0]}` is in another state, and {batch.details[0]}"
            evidence = {**batch.evidence, "part": Part.GENERATORS.value}
            found[Part.GENERATORS] = dataclasses.replace(found.pop(Part.DATA), details=[detail], evidence=evidence)
        elif used:
            batch.details[0] += MAY_BE_DRAWN.format(used[0])
    if Part.STATE in found and "has none" in found[Part.STATE].details[0]:
        found.pop(Part.COUNT, None)
    if not found:
        return
    _drop(
        comparison,
        {*_OF_ANY_PART, *(code for part in found for code in _OF_A_PART.get(part, ()))},
        lr=Part.SCHEDULE in found,
    )
    parts = sorted(found, key=lambda part: (found[part].step, list(Part).index(part)))
    comparison.faults[:0] = [_finding(part, found[part]) for part in parts]
    comparison.first_origin, comparison.floors = found[parts[0]], {}


def _finding(part: Part, origin: Origin) -> Finding:
    return dataclasses.replace(origin.finding("error"), message=part.message(origin.details[0]), advice=part.advice)


def _is_drawn_from(comparison: Comparison, rank: int, generator: str) -> bool:
    """One that the job never uses may be in any state."""
    steps = (run.workers[rank].steps.values() for run in comparison.runs)
    return any(len({read_point(step).generators.get(generator) for step in own}) > 1 for own in steps)


def _drop(comparison: Comparison, codes: Collection[str], *, lr: bool = False) -> None:
    def stays(finding: Finding) -> bool:
        details = finding.evidence.get("details") or [""]
        is_rate = finding.evidence.get("phase") == Phase.OPTIMIZER and all("`lr`" in detail for detail in details)
        return finding.code not in codes and not (lr and is_rate)

    comparison.faults, comparison.doubts = (list(filter(stays, own)) for own in (comparison.faults, comparison.doubts))
    origins = (origin for origin in comparison.origins if stays(origin.finding("error")))
    comparison.first_origin = next(origins, None) if comparison.faults else None
    if comparison.first_origin is None:
        comparison.spread = []
