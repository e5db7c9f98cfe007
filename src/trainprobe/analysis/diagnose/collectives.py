"""Where the ranks' sequences of collectives part."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from trainprobe.store.job import Collective

Histories = Mapping[int, Sequence[Collective]]
_OTHER_END = {"recv": "send"}
_SAME_SIZE = ("all_reduce", "reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor")


@dataclasses.dataclass
class Parting:
    kind: str  # "mismatch", "skipped", "extra", "absent" or "deadlock"
    culprits: list[int]  # empty if the two sides are equally likely
    others: list[int]
    expected: Collective  # what the others called
    found: Collective | None = None  # what the culprits called in its place


def find_parting(histories: Histories, complete: set[int], waiting: set[int]) -> Parting | None:
    """`complete` are the ranks whose history runs to the end, and `waiting` those blocked by another rank."""
    groups: dict[tuple[str, str], dict[int, dict[int, Collective]]] = collections.defaultdict(dict)
    for rank, history in histories.items():
        for call in history:
            if call.members:
                groups[call.group, call.members].setdefault(rank, {})[call.number] = call
    mismatches = [parting for calls in groups.values() if (parting := _mismatch(calls, histories))]
    if mismatches:
        return min(mismatches, key=lambda parting: parting.expected.step or 0)
    gaps = [gap for (_, members), calls in groups.items() if (gap := _gap(members, calls, histories, complete))]
    # A rank that is behind in one group because it waits in another is not the cause.
    ahead = {rank for gap in gaps for rank in gap.others}
    for excused in (ahead | waiting, ahead):
        for gap in gaps:
            if culprits := [rank for rank in gap.culprits if rank not in excused]:
                return dataclasses.replace(gap, culprits=culprits)
    if not gaps:
        return None

    def waits_as_usual(gap: Parting) -> bool:
        history = histories[gap.culprits[0]]
        return is_habit(history[-1], history)

    gap = min(gaps, key=waits_as_usual)
    held_by = next(other for other in gaps if gap.culprits[0] in other.others)
    return dataclasses.replace(gap, kind="deadlock", found=held_by.expected)


def _signature(call: Collective) -> tuple[object, ...]:
    is_sized = call.op in _SAME_SIZE and call.shape is not None
    return (call.op, math.prod(call.shape or ()), call.dtype) if is_sized else (_OTHER_END.get(call.op, call.op),)


def _mismatch(calls: dict[int, dict[int, Collective]], histories: Histories) -> Parting | None:
    for number in sorted({number for own in calls.values() for number in own}):
        sides = collections.defaultdict(list)
        for rank, own in sorted(calls.items()):
            if number in own:
                sides[_signature(own[number])].append(rank)
        if len(sides) < 2:
            continue

        def support(ranks: list[int], number: int = number) -> tuple[int, int, bool]:
            call = calls[ranks[0]][number]
            return len(ranks), -(call.step or 0), is_habit(call, histories[ranks[0]])

        *_, odd, usual = sorted(sides.values(), key=support)
        mine, theirs = calls[odd[0]], calls[usual[0]]
        for ahead, behind in [(odd, usual), (usual, odd)][: 1 + (len(odd) == len(usual))]:
            if skipped := _first_skipped(calls[ahead[0]], calls[behind[0]], number):
                return Parting("skipped", ahead, behind, skipped)
        if support(odd) == support(usual):
            return Parting("mismatch", [], [usual[0], odd[0]], theirs[number], mine[number])
        return Parting("mismatch", odd, usual, theirs[number], mine[number])
    return None


def is_habit(call: Collective, history: Sequence[Collective]) -> bool:
    """Whether the rank has made this call before, after the same one."""
    keys = [(_signature(each), each.file, each.line) for each in history]
    place = history.index(call)
    return any(keys[earlier - 1 : earlier + 1] == keys[place - 1 : place + 1] for earlier in range(1, place))


def _first_skipped(mine: dict[int, Collective], theirs: dict[int, Collective], number: int) -> Collective | None:
    """After a skip, calls of one size still pair up, each with the wrong one, and the rank runs ahead."""
    first, is_ahead = None, False
    while number in mine and number in theirs:
        own, other = mine[number], theirs[number]
        if _place(own) == _place(other):
            return first if is_ahead else None
        is_ahead |= (own.step or 0) > (other.step or 0) or _place(own) == _place(theirs.get(number + 1, other))
        first, number = other, number - 1
    return None


def _place(call: Collective) -> tuple[int | None, str, int]:
    return call.step, call.file, call.line


def _gap(
    members: str, calls: dict[int, dict[int, Collective]], histories: Histories, complete: set[int]
) -> Parting | None:
    spans = [[int(end) for end in part.split("-") if end.isdecimal()] for part in members.split(",")]
    last = {rank: max(own) for rank, own in calls.items()}
    for rank in complete - last.keys():
        # A history that still has its beginning shows that the rank never used this group.
        is_whole = not histories[rank] or histories[rank][0].number == 1
        if is_whole and any(span and span[0] <= rank <= span[-1] for span in spans):
            last[rank] = 0
    reached = min((number for rank, number in last.items() if rank in complete), default=None)
    others = sorted(rank for rank, own in calls.items() if reached is not None and reached + 1 in own)
    if reached is None or not others:
        return None
    culprits = sorted(rank for rank, number in last.items() if number == reached and rank in complete)
    if skipped := _first_skipped(calls.get(culprits[0], {}), calls[others[0]], reached):
        return Parting("skipped", culprits, others, skipped)
    return Parting("absent", culprits, others, calls[others[0]][reached + 1])
