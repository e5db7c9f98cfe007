"""Of all that one process logged, the clue that explains its end."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from trainprobe.analysis.diagnose.rules.general import BY_CODE, EXCEPTION, NATIVE_CRASH, ORDER
from trainprobe.analysis.diagnose.rules.rule import BETWEEN_RANKS, Kind
from trainprobe.store.job import Clue

_SAME_REPORT_BYTES = 64 << 10
_JUST_BEFORE_BYTES = 4096


def kind_of(clue: Clue) -> Kind:
    return BY_CODE.get(clue.code, EXCEPTION).kind


def choose(clues: Sequence[Clue], *, is_one_process: bool = True) -> Clue | None:
    if not clues:
        return None
    tracebacks = [clue for clue in clues if clue.stack and clue.code != NATIVE_CRASH.code]
    fatal = tracebacks[-1] if tracebacks and is_one_process else None
    if fatal is not None:
        # Earlier tracebacks were caught and printed. So, if the script then failed in its own way, was all the rest.
        since = fatal.offset - _JUST_BEFORE_BYTES if fatal.code == EXCEPTION.code else 0
        clues = [c for c in clues if c is fatal or (c not in tracebacks and (c.log != fatal.log or c.offset >= since))]
    # An exception that follows trouble between the ranks is that trouble's result, unless it is another process's.
    first = next((kind for kind in map(kind_of, clues) if kind in (Kind.EXCEPTION, *BETWEEN_RANKS)), None)
    precedence = [Kind.CAUSE, *BETWEEN_RANKS, Kind.VAGUE]
    precedence.insert(1 if first is Kind.EXCEPTION or not is_one_process else 4, Kind.EXCEPTION)

    def preference(clue: Clue) -> tuple[int, bool, int]:
        kind = kind_of(clue)
        order = 0 if kind in (Kind.CAUSE, Kind.EXCEPTION) else ORDER.get(clue.code, 0)
        return precedence.index(kind), not accused_by(clue), order

    best = min(clues, key=preference)
    if best.code == "graph-build" and tracebacks and not best.stack:  # MindSpore's line only names a file
        return dataclasses.replace(min(tracebacks, key=lambda c: abs(c.offset - best.offset)), code=best.code)
    near = (c for c in (*tracebacks[::-1], *clues) if c.stack and abs(c.offset - best.offset) < _SAME_REPORT_BYTES)
    return dataclasses.replace(best, stack=best.stack or next((c.stack for c in near if c.log == best.log), []))


def accused_by(clue: Clue) -> list[int]:
    pattern = BY_CODE.get(clue.code, EXCEPTION).suspects
    match = re.search(pattern, clue.text) if pattern else None
    return [int(rank) for rank in re.findall(r"\d{1,7}", match[1])] if match else []
