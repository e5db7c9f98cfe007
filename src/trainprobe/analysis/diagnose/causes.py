"""Why one rank ended, if it ended by itself."""

from __future__ import annotations

import dataclasses
import signal

from trainprobe.analysis.diagnose.choice import kind_of
from trainprobe.analysis.diagnose.rules.general import BY_CODE, EXCEPTION, EXIT_CODE, NATIVE_CRASH
from trainprobe.analysis.diagnose.rules.rule import Kind, Rule
from trainprobe.store.job import Clue, RankState

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_KILLED = (
    "Nearly always the kernel has run out of host memory: `dmesg` or the scheduler's record confirms it. Give the "
    "job more, or load less in each rank. Otherwise a user or the scheduler killed it."
)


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
        rule = dataclasses.replace(
            BY_CODE["host-out-of-memory"], says="was killed by the kernel because host memory ran out"
        )
        return Cause(state, rule)
    if clue is not None and _holds(state, clue, code):
        return Cause(state, BY_CODE.get(clue.code, EXCEPTION), clue)
    if not code:
        return None
    if code == 2 and clue is not None and clue.text.startswith("trainprobe: "):
        return Cause(
            state,
            dataclasses.replace(
                EXIT_CODE, says="refused its input", advice="Follow the instruction in its error message."
            ),
            clue,
        )
    if code > 0:
        return Cause(state, dataclasses.replace(EXIT_CODE, says=f"exited with code {code}"), clue)
    name = signal_name(-code)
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
    return code > 0 or not (kind is Kind.EXCEPTION or clue.code == NATIVE_CRASH.code)
