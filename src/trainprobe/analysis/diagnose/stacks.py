"""Python's tracebacks and crash dumps as frames, out of a log that others write to as well, and what a stack says."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from trainprobe.analysis.diagnose.logs.lines import Line, patterns_for, split_prefix, unescaped, without_times
from trainprobe.store.job import Frame

_FRAME = re.compile(r'[\s>]*File "([^"]+)", line (\d{1,9}),? in (\S+)')
_BOXED_FRAME = re.compile(r"│ (\S+):(\d{1,9}) in (\S*)")  # as rich draws it
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(?:_?[A-Z]\w*(?:: .*|:)?|\w+(?:error|timeout): .*)")
_RAY_WRAPPER = re.compile(r"[\w.]*RayTaskError")  # the worker's own frames and exception follow
_IN_GRAPH = re.compile(r"# \d+ In file (\S+?):(\d{1,9})")
_NOT_THE_USERS = re.compile(
    r"[/\\](torch|torch_npu|mindspore|trainprobe[/\\]collect)[/\\]|[/\\]lib(64)?[/\\]python[\d.]+[/\\](?!\w+-packages)|^<"
)
_WAITS = re.compile(
    r"torch/(distributed|autograd|nn/parallel|cuda)/|torch_npu/(distributed|npu)/"
    r"|mindspore/(communication|mint/distributed|ops|common|graph|runtime|nn/wrap)/"
)
_DISPATCHES = re.compile(r"torch/(_ops|_tensor|_compile|overrides|_dynamo/eval_frame|_library/\w+)\.py")
_LOADS = re.compile(r"torch/utils/data/|mindspore/dataset/")
_MAX_FRAMES = 200
TRACEBACK = "Traceback (most recent call last)"
LINE_BYTES = 2000
_RAY_TASK = re.compile(r"ray::.*\((pid=\d+, ip=[\w.:]+)")


def parse_traceback(lines: Iterable[str]) -> tuple[list[Frame], str]:
    """From the lines after "Traceback": the frames, and the exception's line."""
    frames: list[Frame] = []
    rest = iter(lines)
    for line in rest:
        if match := _FRAME.match(line) or _BOXED_FRAME.match(line):
            frames.append(Frame(match[1], int(match[2]), match[3]))
        elif frames and _EXCEPTION.fullmatch(line) and not _RAY_WRAPPER.match(line):
            message = line
            break
    else:
        return frames[-_MAX_FRAMES:], ""
    if re.search(r"Caught \w+ in (DataLoader worker|replica|pin memory)", message):
        inner, inner_message = parse_traceback(rest)
        return (frames + inner)[-_MAX_FRAMES:], inner_message or message
    # A compiler's traceback ends inside the compiler; the code that it was reading is named below.
    in_user_code = False
    for line, _ in zip(rest, range(80), strict=False):
        if line.startswith(("Traceback (most", "During handling", "The above exception")):
            break
        in_user_code |= line.startswith("from user code:")
        if match := _IN_GRAPH.match(line) or (_FRAME.match(line) if in_user_code else None):
            frames.append(Frame(match[1], int(match[2])))
        elif "- Ascend Error Message" in line:
            message += " (see its Ascend Error Message)"
        elif message.endswith(":") and line.strip():
            message += f" {line.strip()}"
    return frames[-_MAX_FRAMES:], message


def parse_crash_dump(lines: Iterable[str]) -> list[Frame]:
    """faulthandler lists threads, innermost frame first. The one that crashed, or else the main one."""
    frames: list[Frame] = []
    is_current = False
    for line in lines:
        if line.startswith(("Thread 0x", "Current thread", "Stack (most")):
            if is_current and frames:
                break
            frames, is_current = [], line.startswith("Current")
        elif match := _FRAME.match(line):
            frames.append(Frame(match[1], int(match[2]), match[3]))
        elif frames and line and not line.startswith(" "):
            break
    return frames[::-1]


def place_in(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or failing that of a library that is no framework."""
    frames = [frame for frame in stack if not _NOT_THE_USERS.search(frame.file)]
    frames = [frame for frame in frames if "-packages" not in frame.file] or frames
    return frames[-1] if frames else None


def shown(stack: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in stack if "/trainprobe/collect/" not in frame.file]


def is_waiting(stack: Sequence[Frame]) -> bool:
    """Inside a call that blocks until other ranks arrive."""
    frames = [frame for frame in shown(stack) if not _DISPATCHES.search(frame.file)]
    return bool(frames and _WAITS.search(frames[-1].file))


def is_loading(stack: Sequence[Frame]) -> bool:
    return any(_LOADS.search(frame.file) for frame in stack)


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
