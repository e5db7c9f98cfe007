"""What `match` needs beyond the compared tensors: that no rank or step is missing, that enough was compared, and that
each job trained and ended well."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import msgspec

from trainprobe.analysis.compare.miscompilation import first_miscompilation
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.verdict import RUN_NAMES, Comparison
from trainprobe.common.spans import Spans, covers, format_spans
from trainprobe.findings import Finding
from trainprobe.store.run import schema
from trainprobe.store.run.ending import Ending
from trainprobe.store.run.manifest import damaged, read_json
from trainprobe.store.run.reader import REPLAYS_GRAPHS, WITHOUT_GRAPHS, Run
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.sharding import read_outline
from trainprobe.store.steps.step import Step

_LISTED_STEPS = 1000
_OF_MISSING_PASSES = (Cause.INPUT, Cause.MODE, Cause.CODE, Cause.MISSING, Cause.GRADIENT)
_NO_COMMON_STEP, SAME_STEPS = "the runs have no step in common", "Record both runs with the same --steps."
_CUT_IN_VERSION_1 = "only the first 4 passes of an evaluation are recorded"


def check_same_layout(comparison: Comparison) -> None:
    """Ranks and steps that only one of two recorded runs has."""
    bench, target = runs = comparison.runs
    shared = sorted(bench.workers.keys() & target.workers.keys())
    for name, run, other in zip(RUN_NAMES, runs, runs[::-1], strict=True):
        ranks = run.workers.keys() - other.workers.keys()
        advice = "Record the same ranks of both jobs, and copy every node's folder into the run."
        _only_in(comparison, name, "rank", ranks, advice, is_doubt=not (shared and _has_chosen_ranks(other)))
        steps = {s for rank in shared for s in run.workers[rank].steps.keys() - other.workers[rank].steps.keys()}
        _only_in(comparison, name, "step", steps, SAME_STEPS)
        if restarted := format_spans(rank for rank in shared if run.workers[rank].attempts > 1):
            message = f"rank {restarted} of the {name} ran more than once; its longest attempt was compared"
            comparison.warn("restarted", message, "Record a job that does not restart.")
    if shared and not comparison.compared["steps"]:
        comparison.warn("nothing-comparable", _NO_COMMON_STEP, SAME_STEPS, is_doubt=True)


def check_other_layout(comparison: Comparison, sharded: Run, name: str, shared_steps: Collection[int]) -> None:
    """Ranks that the sharded run lacks, and steps that not every rank of both runs has."""
    advice = "Record all ranks, and copy every node's folder into the run."
    _absent_ranks(comparison, sharded, f"the {name} lacks rank {{}}, so no sum was checked", advice)
    steps = {number for run in comparison.runs for worker in run.workers.values() for number in worker.steps}
    if not shared_steps:
        comparison.warn("nothing-comparable", _NO_COMMON_STEP, SAME_STEPS, is_doubt=True)
    elif lone := steps.difference(shared_steps):
        message = f"not all ranks of both runs have step {format_spans(lone)}, which was not compared"
        comparison.warn("step-missing", message, SAME_STEPS)


def check_one_run(comparison: Comparison, unfinished: list[int]) -> None:
    """Ranks that the run lacks, and the steps that some of its ranks left `unfinished`."""
    _absent_ranks(comparison, comparison.runs[0], "the run lacks rank {}", "Copy every node's folder into the run.")
    if unfinished:
        message = f"not all ranks finished step {format_spans(unfinished)}"
        is_all = unfinished == comparison.compared["steps"]
        comparison.warn("step-unfinished", message, "See the job's log.", is_doubt=is_all)


def check_dumps(comparison: Comparison, bench: set[tuple[int, int]], target: set[tuple[int, int]]) -> None:
    """Ranks and steps that only one dump has. Each is given as its pairs of a step and a rank."""
    for name, own, other in zip(RUN_NAMES, (bench, target), (target, bench), strict=True):
        steps = {step for step, _ in other}
        ranks = {rank for step, rank in own - other if step in steps}
        _only_in(comparison, name, "rank", ranks, "Dump the same ranks of both.", is_doubt=True)
        _only_in(comparison, name, "step", {step for step, _ in own} - steps, "Dump the same steps of both.")


def _only_in(
    comparison: Comparison, name: str, what: str, numbers: set[int], advice: str, *, is_doubt: bool = False
) -> None:
    if numbers:
        message = f"only the {name} has {what} {format_spans(numbers)}, which was not compared"
        comparison.warn(f"{what}-missing", message, advice, is_doubt=is_doubt)


def _absent_ranks(comparison: Comparison, run: Run, template: str, advice: str) -> None:
    if absent := format_spans(set(range(run.world_size)) - run.workers.keys()):
        comparison.warn("rank-missing", template.format(absent), advice, is_doubt=not _has_chosen_ranks(run))


def _has_chosen_ranks(run: Run) -> bool:
    """The others were left out on purpose."""
    return run.manifest.get("ranks") is not None


def judge_endings(endings: Iterable[tuple[str, Ending | None]], verb: str) -> tuple[list[Finding], list[Finding]]:
    """The doubts about jobs that failed, and the remarks on those that were stopped. `verb` is what to do again."""
    doubts, remarks = [], []
    for name, ending in endings:
        if ending is not None and ending.how == "failed":
            doubts.append(
                ending.finding("warning", f"the {name}", f"See the job's log. Fix that, and {verb} it again.")
            )
        elif ending is not None and ending.how != "finished":
            remarks.append(ending.finding("warning", f"the {name}", "Only the steps that it reached were compared."))
    return doubts, remarks


def judge_whole_job(comparison: Comparison, check_later_losses: Callable[..., Finding | None]) -> None:
    """Add what lies outside the compared steps to a comparison of two recorded runs, or of one run's ranks."""
    runs = comparison.runs
    names = RUN_NAMES if len(runs) == 2 else ("job",)
    jobs = [(name, run) for name, run in zip(names, runs, strict=True) if not run.manifest.get("monitor")]
    doubts, remarks = judge_endings(((name, run.ending) for name, run in jobs), "record")
    doubts += [found for name, run in zip(names, runs, strict=True) for found in run.unhooked(name)]
    doubts += [found for name, run in zip(names, runs, strict=True) for found in _replayed_graphs(name, run)]
    _add_miscompilation(comparison, names)
    is_explained, has_parted = bool(doubts), comparison.verdict != "match"
    for name, run in jobs:
        if (ending := run.ending) is not None:
            others = [other for other in runs if other is not run]
            doubts += [*_missing_steps(name, run, ending, others), *_nothing_trained(name, run, ending)]
    cut = list(_unrecorded_passes(names, runs, comparison.compared["steps"]))
    doubts += cut
    if (origin := comparison.first_origin) is not None and len(runs) == 2:
        recorded_otherwise = list(_recorded_otherwise(names, runs, origin))
        # Where a pass is missing, so is the account of what was computed from it.
        if recorded_otherwise or (cut and (cut[0].step or 0) <= origin.step and origin.cause in _OF_MISSING_PASSES):
            doubts, is_explained = [*recorded_otherwise, *doubts], True
            comparison.faults, comparison.first_origin, comparison.spread = [], None, []
    if len(runs) == 2 and comparison.first_origin is None and not comparison.is_followed:
        # After other random draws the losses differ anyway, and only NaN says more.
        later = check_later_losses(*runs, comparison.compared["steps"], only_non_finite=has_parted)
        doubts += [later] if later else []
    if any(finding.code == "step-missing" for finding in doubts):
        comparison.remarks = [finding for finding in comparison.remarks if finding.code != "step-missing"]
    # The first finding is the headline. A job's failure explains what else is missing.
    keeps_headline = (
        comparison.verdict == "inconclusive" and not is_explained and comparison.doubts[0].code != "drifted"
    )
    comparison.doubts[keeps_headline:keeps_headline] = doubts
    comparison.remarks += remarks


def _add_miscompilation(comparison: Comparison, names: Sequence[str]) -> None:
    """Only a comparison of calls comes upon one. Elsewhere it explains what differs from its step on."""
    if any(finding.code == Cause.COMPILED.value for finding in comparison.faults):
        return
    for origin in filter(None, map(first_miscompilation, comparison.runs, names)):
        is_first = comparison.first_origin is None or origin.step <= comparison.first_origin.step
        comparison.faults.insert(0 if is_first else len(comparison.faults), origin.finding("error"))
        comparison.first_origin = origin if is_first else comparison.first_origin


def _replayed_graphs(name: str, run: Run) -> Iterator[Finding]:
    """The steps that warm a graph up run other code, so they say little about those that replay it."""
    for rank, worker in run.workers.items():
        if worker.folder.child(schema.REPLAYS).exists():
            step = read_json(worker.folder, schema.REPLAYS).get("first_step")
            message = f"from step {step} on, the {name} {REPLAYS_GRAPHS}"
            yield Finding("warning", "graph-replayed", message, WITHOUT_GRAPHS, rank)
            return


def _asked_steps(run: Run) -> Spans:
    try:
        return [(int(first), int(last)) for first, last in run.manifest.get("steps") or ()]
    except (TypeError, ValueError, OverflowError) as error:
        raise damaged(run.folder, schema.MANIFEST, "`steps` is not a list of ranges") from error


def _missing_steps(name: str, run: Run, ending: Ending, others: Sequence[Run]) -> Iterator[Finding]:
    """They are no loss only if both jobs were that short."""
    asked = _asked_steps(run)
    last = max(step for each in (run, *others) for worker in each.workers.values() for step in worker.steps)
    # `all` and `5-` ask for as many steps as there are.
    ends = [(first, min(end, last if end >= 2**53 else first + _LISTED_STEPS)) for first, end in asked]
    wanted = {step for first, end in ends for step in range(first, min(end, first + _LISTED_STEPS) + 1)}
    wanted |= {step for other in others for w in other.workers.values() for step in w.steps if covers(asked, step)}
    missing = {rank: wanted - worker.steps.keys() for rank, worker in run.workers.items()}
    for rank, worker in run.workers.items() if ending.how != "finished" else ():
        final = max(worker.steps)
        if not read_json(worker.steps[final], schema.MARKER).get("complete") and any(
            end < 2**53 and first <= final <= end for first, end in asked
        ):
            missing[rank].add(final)
    steps = set().union(*missing.values())
    if not steps or (ending.how == "finished" and all(_is_as_short(other, ending, steps) for other in others)):
        return
    length = "" if ending.steps is None else f" after {ending.steps} step{'s' * (ending.steps != 1)}"
    reason = f"it {ending.text}{length}"
    if ending.how == "finished" and not length:
        reason = "the recording stopped early"
    if any(_replayed_graphs(name, run)):
        reason = f"it {REPLAYS_GRAPHS}"
    ranks = [rank for rank, own in missing.items() if own]
    where = f" of rank {format_spans(ranks)}" if len(ranks) < len(missing) else ""
    message = f"the {name} lacks step {format_spans(steps)}{where}, which `--steps` asked for: {reason}"
    advice = "Let both jobs run through those steps, or choose --steps that both reach."
    yield Finding("warning", "step-missing", message, advice, ranks[0], min(steps))


def _is_as_short(other: Run, ending: Ending, missing: set[int]) -> bool:
    theirs = other.ending
    if theirs is not None and theirs.how != "finished":
        return False
    if theirs is not None and theirs.steps is not None:
        return theirs.steps == ending.steps
    # Its length is not known: it is of format version 1, or its count stopped after the chosen steps.
    return ending.steps is not None and all(missing.isdisjoint(worker.steps) for worker in other.workers.values())


def _nothing_trained(name: str, run: Run, ending: Ending) -> Iterator[Finding]:
    if ending.own is None or not ending.own.has_optimizer:
        return
    steps = [step for worker in run.workers.values() for step in worker.steps.values()]
    if any((outline := read_outline(step)) is None or outline.weights for step in steps):
        return
    numbers = {number for worker in run.workers.values() for number in worker.steps}
    message = f"the {name} has an optimizer, but no weight was updated in step {format_spans(numbers)}"
    advice, evidence = "Check that the job calls `backward()` and then `optimizer.step()`.", {}
    if any(read_json(step, schema.MARKER).get("update_skipped") for step in steps):
        first = min(_first_update(run, max(numbers) + 1), ending.steps or 2**53)
        message += ": its loss scaler skipped the update"
        advice, evidence = f"Record both jobs with --steps 0-{first + 1}.", {"record_steps": f"0-{first + 1}"}
    yield Finding("warning", "nothing-trained", message, advice, evidence=evidence)


@dataclasses.dataclass
class _Unrecorded:
    """The key `unrecorded` of `step.json`."""

    passes: int
    is_trained_on: bool
    budget: int | None  # if it was used up
    calls: int  # an estimate, had all passes been recorded


def _unrecorded_passes(names: Sequence[str], runs: Sequence[Run], steps: Sequence[int]) -> Iterator[Finding]:
    found = []
    for name, run in zip(names, runs, strict=True):
        for rank, worker in run.workers.items():
            for number in sorted(worker.steps.keys() & set(steps)):
                marker = read_json(worker.steps[number], schema.MARKER)
                if marker.get("unrecorded") is None:
                    continue
                try:
                    unrecorded = msgspec.convert(marker["unrecorded"], _Unrecorded)
                except (TypeError, ValueError) as error:
                    raise damaged(worker.steps[number], schema.MARKER, error) from error
                found.append((name, rank, number, marker.get("level"), unrecorded))
    if not found:
        return
    name, rank, number, level, first = found[0]
    message = f"{first.passes:,} forward passes without gradients were not recorded in step {number} of the {name}"
    if not first.passes:
        message = f"step {number} of the {name} takes results of earlier forward passes that were not recorded"
    elif first.budget is not None:
        message += f", since they exceed the budget of {first.budget:,} calls"
    message += ", and the training uses their results" if first.is_trained_on and first.passes else ""
    # With room to spare, since the estimate is an average. Modules are a small part of the calls.
    needed = max(1000, 2 * max(own.calls for *_, own in found))
    budget = min(schema.MAX_BUDGET, round(needed, 2 - len(str(needed))))
    level = "module" if level == "module" or needed > 1.8 * schema.MAX_BUDGET else "api"
    advice = f"Record both jobs with --budget {budget}{' --level module' * (level == 'module')}."
    evidence = {"record_budget": budget, "record_level": level}
    yield Finding("warning", "passes-unrecorded", message, advice, rank, number, evidence=evidence)


def _recorded_otherwise(names: Sequence[str], runs: Sequence[Run], origin: Origin) -> Iterator[Finding]:
    """Format version 1 cut decoding and second models short, and counted passes before the training as steps."""
    for name, old, new in zip(names, runs, runs[::-1], strict=True):
        if old.ending is not None or new.ending is None or not all(origin.rank in run.workers for run in runs):
            continue
        steps = [run.workers[origin.rank].steps for run in (old, new)]
        pairs = [(steps[0][n], steps[1][n]) for n in sorted(steps[0].keys() & steps[1].keys()) if n <= origin.step]
        for ours, theirs in pairs:
            is_cut = [_CUT_IN_VERSION_1 in str(read_json(step, schema.MARKER).get("notes")) for step in (ours, theirs)]
            before, now = read_outline(ours), read_outline(theirs)
            is_early = bool(
                before and now and now.weights and not before.weights and Kind.LOSS not in Step(ours).calls.kind
            )
            if is_early or (is_cut == [True, False] and origin.cause in _OF_MISSING_PASSES):
                message = f"an earlier trainprobe recorded the {name}, and kept different forward passes of its steps"
                yield Finding("warning", "nothing-comparable", message, f"Record the {name} again.")
                return


def _first_update(run: Run, step: int) -> int:
    skipped = run.losses.skipped
    while step in skipped:
        step += 1
    return step
