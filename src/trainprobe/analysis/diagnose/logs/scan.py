"""One pass over a log, for its signs of failure and for what the engine said of its workers."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import itertools
import re

import ahocorasick_rs as aho

from trainprobe.analysis.diagnose.exits import MARKS, Exits
from trainprobe.analysis.diagnose.logs.lines import (
    FRAMEWORK_CHATTER,
    LONG_AFTER,
    Line,
    blocks_of,
    last_progress,
    rank_in,
    shows_the_end,
    split_prefix,
    time_in,
)
from trainprobe.analysis.diagnose.rules.general import BY_CODE, CUT_OFF, EXCEPTION, NATIVE_CRASH, RULES
from trainprobe.analysis.diagnose.rules.rule import BETWEEN_RANKS, Rule
from trainprobe.analysis.diagnose.stacks import LINE_BYTES, TRACEBACK, lines_of, parse_crash_dump, read_traceback
from trainprobe.store.job import Clue

_RAY_RANK = "world_rank="
# A few words are found fifteen times faster than all the needles. But for a log's tail, only a line with
# one of them is searched further.
GATES = (
    *("Traceback", "rror", "ERROR", "CRITICAL", "NCCL WARN", "what():", "Fatal", "ailed", "imeout", "imed out"),
    *("xception", "ignal", "xitcode", "return code", "EI00", "EJ00", "EL00", "EZ10", "EZ30", "EE10", "E400", "9999:"),
    *("Duplicate GPU", "interface f", "emory", "oom-kill", "oom_kill", "DUE TO", "analyze_fail", "._dynamo.exc."),
    *("Cannot find", "enqueued", "shutdown process", "ompletion", "(local_rank", "Call to ibv"),
    *("essage truncated", "Connect to", "remote peer", "Cuda failure", "EB00", "E800", "E300", "9999)", "Killed"),
    *("job killed", "TERM_", "reempt", "Evict", "NodeLost", "NodeNotReady", "node shutdown", "marked dead"),
    *("has died", "low on resource", "MaxRuntime", "specified deadline", "host      :", _RAY_RANK),
)
_CONTEXT_BYTES = 64 << 10  # a traceback may run on for this long
_TAIL_BYTES = 16 << 10
_END_BYTES = 2000
_DENSE = 2000  # past so many gate words in a block, searching all of it is faster
_KEPT = 5000  # clues from the start of a log, and as many from its end
_ENGINES_OWN = re.compile(r"ChildFailedError|SignalException|Distributed job exited|ProcessExitedException")
_DAY = r"(?:\d{4}|\d{3}(?= \d\d:)) "  # as in W1225; c10d writes a month before October with one digit
_HARMLESS_TRACEBACK = re.compile(rf"Exception ignored|--- Logging error|Error in atexit|\[WARNING\]|\bW{_DAY}")
_QUOTING = re.compile(rf"\bWARNING\b|\b[WIV]{_DAY}(?!.*\.go:\d)|traceback :")  # Go programs only pass a line on
_PROCESS = re.compile(rb"\] [A-Z_]+\((\d{1,9})[,:]")
_LOG_RECORD = re.compile(r"\bERROR\b(?!\] [A-Z_]+\()")
_UNCAUGHT = re.compile(rb"\[rank\d+\]: Traceback")  # torchrun --role rank --tee leaves out the space
_CHAINED = re.compile(r"During handling of the above|was the direct cause of")
_NOT_A_FAILURE = re.compile(r"\[(WARNING|INFO|DEBUG)\]|\s*(Solution|Possible Cause):|\s+raise |.*\b\w+Warning: ")
_OF_SCHEDULER = re.compile(r"\b(srun|slurmstepd)[\w.-]*: ")
_RAY_WORKER = re.compile(r"ip=([\w.:]+), pid=(\d+)\) world_rank=(\d{1,7})")
_RAY_SUMMARY = re.compile(r"ray\.train\.[\w.]*TrainingFailedError")  # it only points at the exception before it
_RAY_LABEL = re.compile(r"pid=(\d+)(?:, ip=([\w.:]+))?")


@dataclasses.dataclass
class Scan:
    path: str
    clues: list[Clue]
    exits: Exits
    progress: dict[str, list[int]]  # by process, from the end
    labels: dict[int, str]  # by a clue's offset, its process. A scheduler's line has none.
    is_text: bool = True
    process: int | None = None  # MindSpore's lines give it
    has_finished: bool = False

    def _progress_after(self, clue: Clue) -> dict[str, int]:
        return {process: sum(offset > clue.offset for offset in offsets) for process, offsets in self.progress.items()}

    def was_survived(self, clue: Clue) -> bool:
        """One line proves little: a buffer may have written it after the failure. A scheduler gives time to save."""
        enough = LONG_AFTER if clue.offset not in self.labels else 2
        return max(self._progress_after(clue).values(), default=0) >= enough

    def was_outlived(self, clue: Clue) -> bool:
        """Only other processes went on, and not for long."""
        after, process = self._progress_after(clue), self.labels.get(clue.offset)
        return bool(process) and after.get(process or "", 0) < 2 and max(after.values(), default=0) < LONG_AFTER


@functools.cache
def _searchers() -> tuple[aho.BytesAhoCorasick, aho.BytesAhoCorasick, list[Rule | None]]:
    meanings: list[tuple[str, Rule | None]] = [(needle, rule) for rule in RULES for needle in rule.needles]
    meanings += [(mark, None) for mark in (TRACEBACK, _RAY_RANK, *MARKS)]
    fast = aho.Implementation.DFA
    gate = aho.BytesAhoCorasick([word.encode() for word in GATES], aho.MatchKind.LeftmostFirst, fast)
    needles = aho.BytesAhoCorasick([needle.encode() for needle, _ in meanings], implementation=fast)
    return gate, needles, [rule for _, rule in meanings]


def rule_for(text: str) -> Rule | None:
    _, needles, rules = _searchers()
    for number, _, _ in sorted(needles.find_matches_as_indexes(text.encode(errors="replace"), overlapping=True)):
        if (rule := rules[number]) and re.search(rule.requires, text):
            return rule
    return None


def scan_log(path: str, limit: int | None = None) -> Scan:
    scanner, process = _Scanner(path), None
    data, base, done = b"", 0, 0  # `data` begins at `base` in the log, and is searched up to `done`
    for block in blocks_of(path, limit):
        if (end := data.rfind(b"\n", done, max(len(data) - _CONTEXT_BYTES, 0)) + 1) or len(data) > 4 * len(block):
            end = end or max(done, len(data) - _CONTEXT_BYTES)
            scanner.search(data, base, done, end)
            cut = max(end - LINE_BYTES, 0)
            data, base, done = data[cut:], base + cut, end - cut
        if not data and (match := _PROCESS.search(block, 0, 4096)):
            process = int(match[1])
        data = data + block if data else block
    tail = max(data.rfind(b"\n", done, max(len(data) - _TAIL_BYTES, 0)) + 1, done)
    scanner.search(data, base, done, tail)
    scanner.search(data, base, tail, len(data), is_gated=False)
    clues = [*scanner.first, *scanner.last]
    progress = last_progress(data, max(clues[0].offset - base, 0), base) if clues else {}
    has_finished = shows_the_end(data[-_END_BYTES:])
    labels = {clue.offset: scanner.labels[clue.offset] for clue in clues if clue.offset in scanner.labels}
    return Scan(path, clues, scanner.exits, progress, labels, bool(data), process, has_finished)


def _needles_near(data: bytes, gates: list[int]) -> list[int]:
    """The lines of all the gate words are searched in one call, which costs less than a call for each."""
    starts, lines, end = [], [], 0
    for place in gates:
        if place >= end:
            low = place - LINE_BYTES if place > LINE_BYTES else 0
            starts.append(data.rfind(b"\n", low, place) + 1 or low)
            end = data.find(b"\n", place, place + LINE_BYTES) + 1 or place + LINE_BYTES
            lines.append(data[starts[-1] : end])
    joined = list(itertools.accumulate(map(len, lines), initial=0))
    found = (place for _, place, _ in _searchers()[1].find_matches_as_indexes(b"".join(lines)))
    return [starts[line := bisect.bisect(joined, place) - 1] + place - joined[line] for place in found]


def _line_around(data: bytes, place: int) -> tuple[int, int]:
    low, high = max(place - LINE_BYTES, 0), min(place + LINE_BYTES, len(data))
    start = max(data.rfind(b"\n", low, place), low - 1) + 1
    end = data.find(b"\n", place, high)
    end = high if end < 0 else end
    carriage = data.find(b"\r", place, end)  # a progress bar rewrites its line
    return max(start, data.rfind(b"\r", start, place) + 1), end if carriage < 0 else carriage


class _Scanner:
    def __init__(self, path: str) -> None:
        self._path = path
        self.first: list[Clue] = []
        self.last: collections.deque[Clue] = collections.deque(maxlen=_KEPT)
        self.exits = Exits()
        self.labels: dict[int, str] = {}
        self._ray_ranks: dict[tuple[str, str | None], int] = {}  # by pid and address; the driver's node has none
        self._chain_start: dict[str, Clue] = {}

    def search(self, data: bytes, base: int, start: int, end: int, *, is_gated: bool = True) -> None:
        gate, needles, _ = _searchers()
        region = memoryview(data)[start:end]
        hits = gate.find_matches_as_indexes(region) if is_gated else []
        if len(hits) > _DENSE or not is_gated:
            places = [start + place for _, place, _ in needles.find_matches_as_indexes(region)]
            places = places if len(places) <= _KEPT else places[: _KEPT // 2] + places[-_KEPT // 2 :]
        else:
            places = _needles_near(data, [start + place for _, place, _ in hits])
        line_end = 0
        for place in places:
            if place >= line_end:
                line_start, line_end = _line_around(data, place)
                self._read_line(data, base, line_start, line_end)

    def _read_line(self, data: bytes, base: int, start: int, end: int) -> None:
        raw = data[start:end].decode(errors="replace")
        line = split_prefix(raw)
        process, rank, text = line
        if self.exits.read(text, base + start) or FRAMEWORK_CHATTER.match(text):
            return
        if worker := _RAY_WORKER.search(text):
            self._ray_ranks[worker[2], worker[1]] = self._ray_ranks[worker[2], None] = int(worker[3])
            return
        if TRACEBACK in raw:
            clue, process = self._traceback(data, start, line)
        elif (rule := None if _NOT_A_FAILURE.match(text) else rule_for(text)) is not None:
            dump = lines_of(process, _lines_from(data, start)[1:]) if rule is NATIVE_CRASH else ()
            clue = Clue(rule.code, _excerpt(text, rule), stack=parse_crash_dump(dump))
        else:
            return
        if clue is None:
            return
        clue.log, clue.offset, clue.time = self._path, base + start, time_in(raw)
        # Slurm labels its own lines with the node's first task, whichever they are about.
        if not (BY_CODE[clue.code].ends_job or _OF_SCHEDULER.search(raw, 0, 120)):
            if rank is None and (label := _RAY_LABEL.search(process)):
                rank = self._ray_ranks.get((label[1], label[2]))
            clue.rank = rank_in(text) if rank is None else rank
            self.labels[clue.offset] = process
        if len(self.last) == _KEPT:
            self.labels.pop(self.last[0].offset, None)
        (self.first if len(self.first) < _KEPT else self.last).append(clue)

    def _traceback(self, data: bytes, start: int, head: Line) -> tuple[Clue | None, str]:
        """Also returns the process that raised."""
        if "Original Traceback" in head.text or _QUOTING.search(head.text):
            return None, ""
        before = data[max(start - LINE_BYTES, 0) : start].decode(errors="replace").splitlines()
        found = read_traceback(head, before, _lines_from(data, start))
        message, previous, process = found.message, found.previous, found.process
        if _HARMLESS_TRACEBACK.search(previous.partition("(")[0][:60]):
            return None, ""
        if not message and found.stack:
            return Clue(CUT_OFF.code, f"its last frame is {found.stack[-1].file}:{found.stack[-1].line}"), process
        if not message or message == "KeyboardInterrupt" or _ENGINES_OWN.search(message):
            return None, ""
        rule = rule_for(message) or EXCEPTION
        was_caught = not process.startswith("[rank") and bool(_LOG_RECORD.search(previous))
        clue = Clue(rule.code, _excerpt(message, rule), stack=found.stack, was_caught=was_caught)
        clue.ended_script = bool(_UNCAUGHT.search(data, *_line_around(data, start)))
        cause = self._chain_start.get(head.process) if _CHAINED.search(previous) else None
        if cause is not None and cause.code != EXCEPTION.code and rule is EXCEPTION:
            return None, ""  # a clean-up that failed in its turn
        if cause is not None and _RAY_SUMMARY.match(message):
            return None, ""
        if cause is not None and cause.code == EXCEPTION.code and "During handling" in previous:
            if rule.kind in BETWEEN_RANKS:
                return None, ""  # its clean-up waited for ranks that knew nothing of the exception
            # The first of the two may have been meant to be caught, or the second be a failed clean-up.
            clue.text = f"{clue.text} (while handling {cause.text})"[:600]
        self._chain_start[head.process] = clue
        return clue, process


def _lines_from(data: bytes, start: int) -> list[str]:
    return data[start : start + _CONTEXT_BYTES].decode(errors="replace").splitlines()


def _excerpt(text: str, rule: Rule) -> str:
    place = min((place for needle in rule.needles if (place := text.find(needle)) >= 0), default=0)
    start = max(place - 60, 0) if place > 200 and len(text) > 400 else 0
    return ("..." if start else "") + text[start : start + 400].strip()
