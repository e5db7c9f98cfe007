"""What `match` needs beyond the compared calls: that each job trained, has the steps that were asked for, and ended
well, and that the losses stayed together afterwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import msgspec

from trainprobe.analysis.compare.later_losses import later_divergence
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.analysis.compare.result import Comparison
from trainprobe.common.spans import Spans, covers, format_spans
from trainprobe.findings import Finding, worst_first
from trainprobe.store.run import schema
from trainprobe.store.run.ending import Ending
from trainprobe.store.run.manifest import damaged, read_json
from trainprobe.store.run.reader import Run
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.sharding import read_outline
from trainprobe.store.steps.step import Step

_LISTED_STEPS = 1000
_OF_MISSING_PASSES = (Cause.INPUT, Cause.MODE, Cause.CODE, Cause.MISSING, Cause.GRADIENT)
_CUT_IN_VERSION_1 = "only the first 4 passes of an evaluation are recorded"


def judge_whole_job(comparison: Comparison) -> Comparison:
    """Adds its findings to a comparison of two recorded runs, or of one run's ranks."""
    runs = comparison.runs
    names = ("benchmark", "target") if len(runs) == 2 else ("job",)
    doubts: list[Finding] = []
    remarks: list[Finding] = []
    for name, run in zip(names, runs, strict=True):
        if (ending := run.ending) is None or run.manifest.get("monitor"):
            continue
        if ending.how == "failed":
            doubts.append(ending.finding("warning", f"the {name}", "See the job's log. Fix that, and record it again."))
        elif ending.how != "finished":
            remarks.append(ending.finding("warning", f"the {name}", "Only the steps that it reached were compared."))
    for name, run in zip(names, runs, strict=True):
        if (ending := run.ending) is not None and not run.manifest.get("monitor"):
            others = [other for other in runs if other is not run]
            doubts += [*_missing_steps(name, run, ending, others), *_nothing_trained(name, run, ending)]
    cut = list(_unrecorded_passes(names, runs, comparison.compared["steps"]))
    doubts += cut
    is_explained = any(finding.code == "job-failed" for finding in doubts)
    if (origin := comparison.first_origin) is not None and len(runs) == 2:
        recorded_otherwise = list(_recorded_otherwise(names, runs, origin))
        # Where a pass is missing, so is the account of what was computed from it.
        if recorded_otherwise or (cut and (cut[0].step or 0) <= origin.step and origin.cause in _OF_MISSING_PASSES):
            doubts = [*recorded_otherwise, *doubts]
            comparison.findings = [finding for finding in comparison.findings if finding.severity != "error"]
            comparison.verdict, comparison.first_origin, comparison.spread = "inconclusive", None, []
            is_explained = True
    if len(runs) == 2 and comparison.first_origin is None:
        # After other random draws the losses differ anyway, and only NaN says more.
        later = later_divergence(*runs, comparison.compared["steps"], only_non_finite=comparison.verdict != "match")
        doubts += [later] if later else []
    findings = comparison.findings
    if any(finding.code == "step-missing" for finding in doubts):
        findings = [finding for finding in findings if finding.code != "step-missing"]
    # The first finding is the headline. A job's failure explains what else is missing, but not an origin.
    first = findings[:1] if comparison.first_origin is not None else []
    if comparison.verdict == "inconclusive" and not is_explained and findings[0].code != "drifted":
        first = findings[:1]
    comparison.findings = worst_first([*first, *doubts, *findings[len(first) :], *remarks])
    if doubts and comparison.verdict == "match":
        comparison.verdict = "inconclusive"
    return comparison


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
                try:
                    if marker.get("unrecorded") is not None:
                        found.append(
                            (
                                name,
                                rank,
                                number,
                                marker.get("level"),
                                msgspec.convert(marker["unrecorded"], _Unrecorded),
                            )
                        )
                except (TypeError, ValueError) as error:
                    raise damaged(worker.steps[number], schema.MARKER, error) from error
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
