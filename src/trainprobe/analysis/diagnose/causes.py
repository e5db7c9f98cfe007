"""Why one rank ended, if it ended by itself, and which line of its log explains that."""

from __future__ import annotations

import dataclasses
import re
import signal
from collections.abc import Sequence

from trainprobe.analysis.diagnose.rules.general import BY_CODE, EXCEPTION, EXIT_CODE, NATIVE_CRASH, ORDER
from trainprobe.analysis.diagnose.rules.rule import BETWEEN_RANKS, Kind, Rule
from trainprobe.store.job import Clue, RankState

_SAME_REPORT_BYTES = 64 << 10
_JUST_BEFORE_BYTES = 4096
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_KILLED = (
    "Nearly always the kernel has run out of host memory: `dmesg` or the scheduler's record confirms it. Give the "
    "job more, or load less in each rank. Otherwise a user or the scheduler killed it."
)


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


@dataclasses.dataclass
class Cause:
    state: RankState
    rule: Rule
    clue: Clue | None = None


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def cause_of(state: RankState) -> Cause | None:
    clue, code = state.clue, state.exit_code
    if code is not None and 128 < code < 160 and state.raised is None:
        code = 128 - code  # a shell script passes its child's signal on like this
    if state.oom_killed:
        says = "was killed by the kernel because host memory ran out"
        return Cause(state, dataclasses.replace(BY_CODE["host-out-of-memory"], says=says))
    if clue is not None and _holds(state, clue, code):
        return Cause(state, BY_CODE.get(clue.code, EXCEPTION), clue)
    if not code:
        return None
    if code == 2 and clue is not None and clue.text.startswith("trainprobe: "):
        advice = "Follow the instruction in its error message."
        return Cause(state, dataclasses.replace(EXIT_CODE, says="refused its input", advice=advice), clue)
    if code > 0:
        return Cause(state, dataclasses.replace(EXIT_CODE, says=f"exited with code {code}"), clue)
    name = signal_name(-code)
    if clue is not None and kind_of(clue) is Kind.EXCEPTION:  # the log does not tell whether the script caught it
        name += f" (it had logged {clue.text})"
    if -code in _CRASHES:
        advice = BY_CODE["shared-memory-full"].advice if -code == signal.SIGBUS else NATIVE_CRASH.advice
        kind = Kind.VAGUE if -code == signal.SIGABRT else Kind.CAUSE
        dump = clue if clue is not None and clue.code == NATIVE_CRASH.code else None
        return Cause(state, Rule(NATIVE_CRASH.code, kind, f"crashed with {name}", (), advice), dump)
    if -code == signal.SIGKILL:
        return Cause(state, Rule("killed", Kind.CAUSE, "was killed with SIGKILL", (), _KILLED))
    advice = "The signal came from outside the job: look for a time limit, a pre-emption or a user's kill."
    return Cause(state, Rule("terminated", Kind.CAUSE if state.ended else Kind.VAGUE, f"got {name}", (), advice))


def _holds(state: RankState, clue: Clue, code: int | None) -> bool:
    """Whether the clue tells of this end, and not of something that the rank lived through."""
    kind = kind_of(clue)
    if code == 0 or clue.code == EXIT_CODE.code:
        return False
    if state.raised is not None:
        return True
    if code is None:  # it still ran when the job was stopped
        return not state.attempt or kind not in (Kind.EXCEPTION, Kind.VAGUE)
    if clue.ended_script:  # a backend's threads may still crash or hang while the interpreter exits
        return True
    return code > 0 or not (kind is Kind.EXCEPTION or clue.code == NATIVE_CRASH.code)
