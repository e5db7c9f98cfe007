"""The lines that show a training going on."""

from __future__ import annotations

import collections
import re

from trainprobe.analysis.diagnose.logs.prefixes import split_prefix

LONG_AFTER = 10  # lines of one process
_NO_PROGRESS = re.compile(r'\[INFO\] [A-Z_]+\(|  File "|    [a-z_^~]|.*(Error|ERROR|srun: |slurmstepd)')
_IN_TRACEBACK = re.compile(rb'(?:\[rank\d+\]: )?(?:  File "|    [a-z_^~])')  # the usual case, and quick to tell
_PROGRESS = re.compile(
    rb"(?i)\b(?:step|iter|iteration|epoch|loss)\W{1,6}\d|\d+/\d+ \["
    rb"|(?:training|train) (?:is )?(?:finished|complete|done)"
)
_FINISHED = re.compile(
    rb"(?i)(?:training|train) (?:is )?(?:finished|complete|done)|finished training|after training is done"
    rb"|\b(?:step|iter|iteration):? +(\d+) ?/ *\1\b|train_runtime|exits successfully|Successfully completed"
    rb"|max_(?:steps|epochs)=\d+` reached|worker group successfully finished|Job '[^']*' succeeded"
)


def shows_the_end(tail: bytes) -> bool:
    """Of the whole training: the last step of an epoch is not, if more steps follow."""
    ends = [match.end() for match in _FINISHED.finditer(tail)]
    return bool(ends) and not any(map(_PROGRESS.search, tail[ends[-1] :].splitlines()[1:]))


def last_progress(data: bytes, start: int, base: int) -> dict[str, list[int]]:
    """For each process, the offsets of its last such lines, from the end, until one process has LONG_AFTER."""
    found: dict[str, list[int]] = collections.defaultdict(list)
    end = len(data)
    while end > start:
        begin = max(data.rfind(b"\n", start, end - 1) + 1, start)
        line, end = data[begin:end], begin
        if _IN_TRACEBACK.match(line) or not _PROGRESS.search(line):
            continue
        process, _, text = split_prefix(line[:2000].decode(errors="replace"))
        if not _NO_PROGRESS.match(text):
            count = len(_PROGRESS.findall(line)) if b"\r" in line[:-2] else 1
            found[process] += [base + begin] * min(count, LONG_AFTER)
            if len(found[process]) >= LONG_AFTER:
                break
    return dict(found)
