"""One process's traceback, out of a log that others write to as well."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from trainprobe.analysis.diagnose.logs.prefixes import Line, patterns_for, split_prefix, unescaped, without_times
from trainprobe.analysis.diagnose.stacks import parse_traceback
from trainprobe.store.job import Frame

TRACEBACK = "Traceback (most recent call last)"
LINE_BYTES = 2000
_RAY_TASK = re.compile(r"ray::.*\((pid=\d+, ip=[\w.:]+)")


@dataclasses.dataclass
class Traceback:
    process: str
    stack: list[Frame]
    message: str  # empty if it is cut off
    previous: str  # that process's last line before it


def lines_of(process: str, lines: Iterable[str]) -> Iterator[str]:
    usual = f"{process}: " if process.startswith("[rank") else None
    for line in lines:
        if usual and line.startswith(usual) and "\x1b" not in line:
            yield line[len(usual) : LINE_BYTES].rstrip()
        elif usual and "[rank" not in line:
            continue
        elif (split := split_prefix(line[:LINE_BYTES])).process == process:
            yield split.text


def _behind(lead: re.Pattern[str], lines: Iterable[str]) -> Iterator[str]:
    return (line[match.end() : LINE_BYTES].rstrip() for line in lines if (match := lead.match(line)))


def _readings(head: Line, raw: str) -> Iterator[tuple[str, Callable[[Iterable[str]], Iterator[str]]]]:
    """A process, and a way to pick its lines. What precedes the heading may precede each of them, or it alone."""
    known = functools.partial(lines_of, head.process)
    if lead := head.text.partition(TRACEBACK)[0]:
        process = f"{head.process} {without_times(lead)}".strip() if head.rank is None else head.process
        for pattern in patterns_for(lead):
            yield process, lambda lines, pattern=pattern: _behind(pattern, known(lines))  # type: ignore[misc]
    yield head.process, known
    if lead := raw.partition(TRACEBACK)[0]:  # on the other lines, a part of it may look like a known prefix
        for pattern in patterns_for(lead):
            yield head.process, functools.partial(_behind, pattern)


def read_traceback(head: Line, before: list[str], after: list[str]) -> Traceback:
    """`after` begins with the line of its heading."""
    lead, _, rest = after[0].partition(TRACEBACK)
    if rest.startswith(":\\n ") and (found := parse_traceback(unescaped(rest).splitlines()))[1]:  # in a JSON record
        return Traceback(head.process, *found, lead)
    attempts = []
    for process, pick in _readings(head, after[0][:LINE_BYTES]):
        stack, message = parse_traceback(pick(after[1:]))
        previous = next(filter(str.strip, pick(reversed(before))), "")
        attempts.append(Traceback(process, stack, message, previous))
        if message:
            if any("ray::" in line for line in after):
                attempts[-1].process = _ray_worker(pick(after[1:]), message) or process
            return attempts[-1]
    return max(attempts, key=lambda attempt: len(attempt.stack))


def _ray_worker(lines: Iterable[str], message: str) -> str:
    """Ray's driver shows the traceback of a worker, and names that worker inside it."""
    inside = itertools.takewhile(lambda line: not (line and message.startswith(line)), lines)
    tasks = [task[1] for line in inside if "ray::" in line and (task := _RAY_TASK.search(line))]
    return tasks[-1] if tasks else ""
