"""How a job ended: each rank's own account, and the exit code of the command that ran it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import platform
import re
import signal
import time
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from trainprobe.findings import Finding
from trainprobe.store.folder import Folder
from trainprobe.store.run import schema
from trainprobe.store.run.live import HEARTBEAT
from trainprobe.store.run.manifest import damaged, read_json, read_manifest, read_object

T = TypeVar("T")
# What a user or a scheduler sends to stop a job.
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SILENT_SECONDS = 600  # a monitored rank writes a heartbeat every few seconds, even while it hangs
_NOTICE_SECONDS = 0.1  # a process's peers may notice its end before the command around the job does


@dataclasses.dataclass
class RankEnd:
    """A rank's `end.json`. A process that is killed, or crashes outside Python, writes none."""

    how: Literal["finished", "exception", "exit", "signal"]
    time: float
    code: int = 0  # of an exit, or a signal's number
    exception: str = ""
    file: str = ""
    line: int = 0
    source: str = ""
    steps: int | None = None  # of the whole job, if they were counted to its end
    has_optimizer: bool = False
    appended: dict[str, int] = dataclasses.field(default_factory=dict)  # once all has been written


@dataclasses.dataclass
class CommandEnd:
    """`exits/<id>.json`, which the command around the job writes on each node."""

    code: int  # negative after a signal
    interrupt: int = 0  # the first signal that asked the command to stop
    interrupted_at: float = 0.0
    exits: dict[str, float] = dataclasses.field(default_factory=dict)  # of a job that failed: when, by process id


@dataclasses.dataclass
class Process:
    """The part of `worker.json` that tells whether a rank is still running."""

    host: str = ""
    pid: int = 0
    pid_namespace: str = ""
    started: float = 0.0
    command_id: str = ""


@dataclasses.dataclass
class Ending:
    """Of one rank, or of the rank that stands for the job."""

    how: Literal["failed", "interrupted", "running", "finished"]
    text: str  # follows "the job"
    rank: int
    own: RankEnd | None = None

    @property
    def steps(self) -> int | None:
        return self.own.steps if self.own else None

    def finding(self, severity: Literal["error", "warning"], subject: str, advice: str) -> Finding:
        own = self.own or RankEnd("finished", 0.0)
        when = "" if own.steps is None or own.how == "finished" else f" in step {own.steps}"
        when += f", at {os.path.basename(own.file)}:{own.line}" if own.file else ""
        message, evidence = f"{subject} {self.text}{when}", {"source": own.source} if own.source else {}
        place = {"rank": self.rank, "step": own.steps, "file": own.file or None, "line": own.line or None}
        return Finding(severity, f"job-{self.how}", message, advice, evidence=evidence, **place)  # type: ignore[arg-type]


def this_process(command_id: str) -> Process:
    import psutil

    return Process(platform.node(), os.getpid(), _pid_namespace(), psutil.Process().create_time(), command_id)


def _pid_namespace() -> str:
    """Two containers may have one host name, and not see each other's processes."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def read_ending(run: Folder, manifest: dict[str, Any], workers: Mapping[int, Folder]) -> Ending | None:
    """The worst ending among these ranks, and of those the first. None for format version 1, which kept none."""
    if manifest["version"] < 2 or not workers:
        return None
    commands: dict[str, CommandEnd | None] = {}
    endings, exited = [], {}
    for rank, folder in workers.items():
        process = _read(Process, folder, schema.WORKER) or Process()
        if not re.fullmatch(r"[0-9a-f]*", process.command_id):
            raise damaged(folder, schema.WORKER, "`command_id` is not hexadecimal")
        if process.command_id not in commands:
            commands[process.command_id] = _read(CommandEnd, run.child(schema.EXITS), f"{process.command_id}.json")
        endings.append(_judge(rank, folder, process, command := commands[process.command_id]))
        exited[rank] = command.exits.get(str(process.pid), math.inf) if command else math.inf
    order = ("failed", "interrupted", "running", "finished")

    def precedence(ending: Ending) -> tuple[int, bool, float, float]:
        # A rank that finished, or that its launcher stopped, is not the cause.
        own = ending.own
        is_harmless = own is not None and own.how in ("finished", "signal")
        return order.index(ending.how), is_harmless, own.time if own else 0, exited[ending.rank]

    worst = min(endings, key=precedence)
    if len(endings) == 1:
        return worst
    if not any(map(_has_raised, endings)):
        is_first = all(exited[worst.rank] < when for rank, when in exited.items() if rank != worst.rank)
        is_lost = is_first and worst.how == "failed" and worst.own is None
        return dataclasses.replace(worst, text=f"lost rank {worst.rank} and {worst.text}") if is_lost else worst
    return _cause_of_exceptions(sorted(endings, key=precedence), exited, workers)


def _cause_of_exceptions(endings: list[Ending], exited: dict[int, float], workers: Mapping[int, Folder]) -> Ending:
    """A rank that is gone makes the others raise. But a launcher also kills the other ranks of one that has raised."""
    raised = list(filter(_has_raised, endings))
    places = {ending.rank: _raised_in(workers[ending.rank]) for ending in raised}
    first = min(raised, key=lambda ending: places[ending.rank] == "collective")
    gone = [ending.rank for ending in endings if _is_gone_before(ending, first)]
    if gone and set(places.values()) - {None} == {"collective"}:
        victim = next(ending for ending in raised if places[ending.rank])
        return Ending("failed", f"lost rank {gone[0]}, so a collective {victim.text} on rank {victim.rank}", gone[0])
    # A rank may finish while another still has work of its own, such as saving.
    finished = {ending.rank for ending in endings if ending.own and ending.own.how == "finished"}
    began = min(ending.own.time for ending in raised if ending.own) + (0 if places[first.rank] else _NOTICE_SECONDS)
    if died := [rank for rank in gone if rank not in finished and exited[rank] < began]:
        return Ending("failed", f"lost rank {died[0]}, and then {first.text} on rank {first.rank}", died[0])
    lost = f"lost rank {gone[0]}, and " if gone else ""
    return dataclasses.replace(first, text=f"{lost}{first.text} on rank {first.rank}")


def _has_raised(ending: Ending) -> bool:
    return bool(ending.how == "failed" and ending.own and ending.own.exception)


def _raised_in(worker: Folder) -> Literal["collective", "other"] | None:
    """Only a monitored rank tells, and only if its launcher has left it time for its last heartbeat."""
    heartbeat = read_json(worker, HEARTBEAT) if worker.child(HEARTBEAT).exists() else {}
    if heartbeat.get("activity") == "communication":
        return "collective"
    return "other" if heartbeat.get("state") == "failed" else None


def _is_gone_before(ending: Ending, raised: Ending) -> bool:
    if ending.own is None or raised.own is None:
        return ending.how == "failed"
    return ending.own.how in ("finished", "exit") and ending.own.time < raised.own.time


def read_endings(run: Folder, attempts: Mapping[int, Mapping[int, Folder]]) -> dict[int, Ending]:
    """By attempt."""
    manifest = read_manifest(run)
    return {number: found for number, own in attempts.items() if (found := read_ending(run, manifest, own))}


def _read(kind: type[T], folder: Folder, name: str) -> T | None:
    try:
        return read_object(kind, folder, name) if folder.child(name).exists() else None
    except OSError as error:
        raise damaged(folder, name, error) from error


def _judge(rank: int, folder: Folder, process: Process, command: CommandEnd | None) -> Ending:
    is_running = _is_running(process, folder, command)  # first, since it may end at any moment
    own = _read(RankEnd, folder, schema.END)
    if own is not None:
        _check_appended(folder, own)
    if own is None and is_running:
        return Ending("running", "is still running, or was copied before it ended", rank)
    # What fails after Ctrl-C fails because of it.
    if command and command.interrupt and not (own and own.time < command.interrupted_at):
        return Ending("interrupted", f"was interrupted by {_signal_name(command.interrupt)}", rank, own)
    if own and own.how == "exception":
        return Ending("failed", f"raised `{own.exception}`", rank, own)
    if own and own.how == "exit":
        return Ending("failed", f"exited with code {own.code}", rank, own)
    code = command.code if command else 0
    number = -code if code < 0 else code - 128  # as a shell reports it
    if code and number not in INTERRUPTS:
        is_signal = code < 0 or 0 < number < signal.SIGRTMIN
        text = f"was killed by {_signal_name(number)}" if is_signal else f"exited with code {code}"
        return Ending("failed", text, rank, own)
    if code or (own and own.how == "signal"):
        number = own.code if own and own.how == "signal" else number
        return Ending("interrupted", f"was interrupted by {_signal_name(number)}", rank, own)
    if own is None:
        return Ending(
            "failed", "ended without a trace: it was killed, crashed outside Python, or filled its disk", rank
        )
    return Ending("finished", "finished", rank, own)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def has_ended(worker: Folder) -> bool:
    """This process counts as ended: it asks after its own `with` block."""
    process = _read(Process, worker, schema.WORKER) or Process()
    is_own = (process.host, process.pid) == (platform.node(), os.getpid())
    return is_own or worker.child(schema.END).exists() or not _is_running(process, worker, None)


def count_appended(worker: Folder) -> dict[str, int]:
    """Of what grows while the job runs. Each line and file has a checksum, but the loss of the last shows only here."""
    losses, metrics = worker.child(schema.LOSSES), worker.child("metrics")
    lines = worker.read(schema.LOSSES).count(b"\n") if losses.exists() else 0
    return {schema.LOSSES: lines, "metrics": len(metrics.names()) if metrics.exists() else 0}


def _check_appended(worker: Folder, own: RankEnd) -> None:
    try:
        found = count_appended(worker) if own.appended else {}
    except OSError as error:
        raise damaged(worker, "", error) from error
    for name, count in found.items():
        if count < own.appended.get(name, 0):
            raise damaged(worker, name, "cut short or missing")


def _is_running(process: Process, folder: Folder, command: CommandEnd | None) -> bool:
    """Of a rank on another machine, only the command's end or an old heartbeat says that it is gone."""
    if (process.host, process.pid_namespace) == (platform.node(), _pid_namespace()):
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess, ValueError, OverflowError):
            found = psutil.Process(process.pid)
            return abs(found.create_time() - process.started) < 60 and found.status() != psutil.STATUS_ZOMBIE
        return False
    if command is not None:
        return False
    beat = read_json(folder, HEARTBEAT).get("time") if folder.child(HEARTBEAT).exists() else None
    return not isinstance(beat, int | float) or time.time() - beat < _SILENT_SECONDS
