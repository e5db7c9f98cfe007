"""Python's tracebacks and crash dumps as frames, and what a stack says about its rank."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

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
