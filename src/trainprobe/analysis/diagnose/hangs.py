"""The cause when no rank failed by itself: who kept the others waiting, or called something else."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import replace

from trainprobe.analysis.diagnose.causes import Cause, accused_by
from trainprobe.analysis.diagnose.collectives import Histories, Parting, find_parting, is_habit
from trainprobe.analysis.diagnose.logs.lines import rank_in
from trainprobe.analysis.diagnose.rules.rule import Kind
from trainprobe.analysis.diagnose.stacks import is_loading, is_waiting
from trainprobe.analysis.diagnose.wording import about, name_collective, name_ranks, spans_of, stack_groups
from trainprobe.findings import Finding
from trainprobe.store.job import Frame, RankState

_SAME_CALLS = (
    "Every rank of a group must make the same collectives in the same order, with the same sizes: look for a "
    "branch or a shape that depends on the rank or on its data."
)
_STUCK = "Find what that line waits for. If it is only slow, raise the collective's timeout and --hang-timeout."
_TIMED_OUT = re.compile(r"Work[A-Z]+\(SeqNum=(\d{1,18}), OpType=(\w+)(?:, NumelIn=(\d{1,18}))?")
_IN_PAIRS = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_LOADING = (
    "Check the dataset's storage and locks. With num_workers=0, the stack shows the line inside the dataset. "
    "If it is only slow, raise the collective's timeout and --hang-timeout."
)


def from_records(states: Sequence[RankState]) -> Finding | None:
    by_rank = {state.rank: state for state in states if state.rank is not None}
    waiting = {rank for rank, state in by_rank.items() if is_waiting(state.stack)}
    from_python = {rank: state.collectives for rank, state in by_rank.items() if state.collectives is not None}
    flight = {rank: state.flight for rank, state in by_rank.items() if state.flight is not None}
    # A crashed rank's flight record is from some time before its end.
    fresh = {rank for rank in flight if (by_rank[rank].exit_code or 0) >= 0}
    parting, in_flight = find_parting(from_python, set(from_python), waiting), find_parting(flight, fresh, waiting)
    # Python never sees the collectives of DDP and DTensor, so a rank that seems absent may be in one of those.
    if parting and parting.kind == "absent" and set(parting.culprits) <= waiting:
        parting = _among_waiting_ranks(parting, in_flight, from_python, flight)
    parting = parting or in_flight
    if frozen := [state for state in states if state.frozen]:
        return _absent(frozen, "", _awaited(states, frozen))
    return _explain(parting, by_rank) if parting else None


def _among_waiting_ranks(gap: Parting, in_flight: Parting | None, from_python: Histories, flight: Histories) -> Parting:
    skip = replace(gap, kind="skipped")
    if in_flight and in_flight.found and in_flight.culprits:
        history, found = flight[in_flight.culprits[0]], in_flight.found
        is_regular = any((call.op, call.shape) == (found.op, found.shape) for call in history[: history.index(found)])
        return skip if is_regular and set(in_flight.culprits) <= set(gap.culprits) else in_flight
    lead = len(gap.others) - len(gap.culprits)
    if lead > 0 or (lead == 0 and is_habit(gap.expected, from_python[gap.others[0]])):
        return skip
    return Parting("extra", gap.others, gap.culprits, gap.expected)


def _explain(parting: Parting, states: dict[int, RankState]) -> Finding:
    expected, found, others = parting.expected, parting.found, name_ranks(parting.others)
    state = states[(parting.culprits or parting.others)[0]]
    who, call = name_ranks(parting.culprits), name_collective(expected)
    placed = found or expected
    stack = [Frame(placed.file, placed.line)] if placed.file else state.stack
    if parting.kind == "absent":
        culprits = [states[rank] for rank in parting.culprits]
        missed = f"never reached {call} (number {expected.number}), which {others} did"
        if expected.op in ("send", "recv"):
            missed = f"never answered {call} of {others}"
        finding = _absent(culprits, missed, None)
    elif found is None:
        code, message = "collective-skipped", f"{who} skipped {call}, which {others} made"
        if parting.kind == "extra":
            code, message = "collective-mismatch", f"{who} called {call}, which {others} did not"
        finding = about(state, code, message, _SAME_CALLS, stack, ranks=spans_of(parting.culprits))
        finding.step = expected.step
    else:
        if not parting.culprits:
            who, others = name_ranks(parting.others[1:]), name_ranks(parting.others[:1])
        verb = "waits in" if parting.kind == "deadlock" else "called"
        message = f"{who} {verb} {name_collective(found)}, but {others} {verb} {call}"
        code = "deadlock" if parting.kind == "deadlock" else "collective-mismatch"
        finding = about(state, code, message, _SAME_CALLS, stack, ranks=spans_of(parting.culprits))
        finding.step = state.step if found.step is None else found.step
        finding.rank = parting.culprits[0] if parting.culprits else None
    finding.op = expected.op
    finding.evidence["collective"] = {"op": expected.op, "number": expected.number, "group": expected.members}
    return finding


def _absent(culprits: Sequence[RankState], missed: str, consequence: str | None) -> Finding:
    state = culprits[0]
    code, advice, doing = "hang", _STUCK, "is stuck"
    if state.frozen == "stopped":
        code, doing = "process-stopped", "is stopped by a signal"
        advice = "Something sent it SIGSTOP or attached a debugger; `kill -CONT` on its process resumes it."
    elif state.frozen:
        doing, advice = "is blocked in the kernel", "Check that node's file systems and drivers; `dmesg` may name it."
    elif state.exit_code == 0:
        code, doing = "exited-early", "exited normally"
        advice = (
            "All ranks must exit together. Look for an exception that it caught, or for fewer batches on this rank."
        )
    elif is_loading(state.stack):
        code, doing, advice = "hang-in-data-loader", "is stuck in its data loader", _LOADING
    ranks = [culprit.rank for culprit in culprits]
    if len(ranks) > 1:
        doing = doing.replace("is ", "are ", 1).replace("its", "their")
    message = f"{name_ranks(ranks)} {doing}" + (
        f" and {missed}" if missed else f"; {consequence}" if consequence else ""
    )
    if state.exit_code == 0:
        return about(state, code, message, advice, [], ranks=spans_of(ranks), said=state.clue and state.clue.text)
    return about(state, code, message, advice, state.stack, ranks=spans_of(ranks))


def from_stacks(states: Sequence[RankState]) -> Finding | None:
    """Without records of collectives, the ranks that are not waiting are the suspects."""
    running = [state for state in states if state.exit_code is None and state.raised is None and state.stack]
    busy = [state for state in running if not is_waiting(state.stack)]
    if early := [state for state in states if state.exit_code == 0]:
        return None if busy and not any(map(_gave_up, states)) else _absent(early, "", "the others still needed it")
    if not (groups := stack_groups(busy)):
        return None
    is_everyone = len(groups[0]) == sum(state.rank is not None for state in states)
    return _absent(groups[0], "", None if is_everyone else _awaited(states, groups[0]))


def _awaited(states: Sequence[RankState], culprits: Sequence[RankState]) -> str:
    blamed = {state.rank for state in culprits}
    waiting = [state for state in states if state.rank not in blamed and state.flight and is_waiting(state.stack)]
    if not waiting or not waiting[0].flight:
        return "the others wait"
    call = waiting[0].flight[-1]
    ranks = [state.rank for state in waiting if state.flight and state.flight[-1] == call]
    return f"{name_ranks(ranks)} got as far as {name_collective(call)} (number {call.number})"


def _gave_up(state: RankState) -> bool:
    return state.exit_code not in (None, 0) or state.raised is not None


def from_timeouts(causes: Sequence[Cause]) -> Finding | None:
    """Ranks whose watchdogs name different collectives under one sequence number."""
    by_number: dict[int, list[tuple[str, Cause]]] = collections.defaultdict(list)
    for cause in causes:
        if cause.clue and (work := _TIMED_OUT.search(cause.clue.text)) and work[2] not in _IN_PAIRS:
            size = f" of {int(work[3]):,} element(s)" if work[3] and work[2] in _SAME_SIZE else ""
            by_number[int(work[1])].append((work[2].strip("_") + size, cause))
    for number, calls in sorted(by_number.items()):
        sides = collections.defaultdict(list)
        for call, cause in calls:
            sides[call].append(cause)
        # Each group counts for itself. The line has the rank within its group, so one that repeats shows several.
        places = [place for _, cause in calls if cause.clue and (place := rank_in(cause.clue.text)) is not None]
        if len(sides) < 2 or len(set(places)) < len(places):
            continue
        (call, odd), *_, (usual_call, usual) = sorted(sides.items(), key=lambda side: len(side[1]))
        who, others = ([cause.state.rank for cause in side] for side in (odd, usual))
        message = (
            f"{name_ranks(who)} called {call} as collective {number}, but {name_ranks(others)} called {usual_call}"
        )
        state, clue = odd[0].state, odd[0].clue
        assert clue is not None
        finding = about(state, "collective-mismatch", message, _SAME_CALLS, clue.stack, said=clue.text)
        finding.rank = state.rank if len(odd) < len(usual) else None
        finding.evidence["ranks"] = spans_of(who if len(odd) < len(usual) else who + others)
        finding.evidence["collective"] = {"op": usual_call.partition(" ")[0].lower(), "number": number, "group": ""}
        return finding
    return None


def from_logs(states: Sequence[RankState], causes: Sequence[Cause]) -> Finding | None:
    """The ranks that a line accuses, or else the few that did not complain."""
    by_rank = {state.rank: state for state in states if state.rank is not None}
    witnesses = [cause for cause in causes if cause.clue is not None and cause.rule.code != "bystander"]
    if not witnesses:
        return None
    witness = min(witnesses, key=lambda c: (not (c.clue and accused_by(c.clue)), c.rule.kind is Kind.ECHO))
    assert witness.clue is not None
    suspects: list[int | None] = [*accused_by(witness.clue)]
    suspects = suspects or [cause.state.rank for cause in causes if cause.rule.code == "bystander"]
    waited = {cause.state.rank for cause in witnesses if cause.rule.kind is witness.rule.kind} - {None}
    if not suspects and waited:
        silent = set(range(max(by_rank) + 1)) - {cause.state.rank for cause in witnesses}
        suspects = [*sorted(silent)] if len(silent) <= len(waited) else []
    if not spans_of(suspects):
        return None
    state = by_rank.get(suspects[0] or 0, RankState(suspects[0]))
    code, did, advice = "hang", "never joined", witness.rule.advice
    if witness.rule.kind is Kind.ECHO or witness.rule.code == "scheduler-lost-worker":
        code, did = "vanished", "ended with no error message"
        advice = "This is typical of SIGKILL: check `dmesg` on its node for lack of memory, and that the node is up."
        if len(suspects) > 1:  # the engine kills the others, and they leave no word either
            state, did = RankState(None), "ended with no error message, and it is not known which ended first"
    complainers = "the scheduler" if "scheduler" in witness.rule.code else name_ranks(waited - set(suspects))
    message = f"{name_ranks(suspects)} {did}: {complainers} {witness.rule.says}"
    return about(state, code, message, advice, state.stack, ranks=spans_of(suspects), said=witness.clue.text)
