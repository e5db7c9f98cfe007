"""One node's processes in one attempt: the engine, its worker wrappers and their workers."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from typing import Any

from trainprobe.common.variables import WORKER_AGENT_VARIABLE
from trainprobe.launch import engines, worker_wrapper
from trainprobe.launch.channel import CLOSED, Channel, Events, Message, accept_all, stop_accepting
from trainprobe.launch.checks.preflight import visible_devices
from trainprobe.launch.log_layout import Layout
from trainprobe.launch.modes import mode_variables
from trainprobe.launch.plan import Plan
from trainprobe.store.worker_agent import HEARTBEAT, Orders

VMSTAT = "/proc/vmstat"
_FOR_THE_SCRIPT = (signal.SIGUSR1, signal.SIGUSR2)  # they would kill its shell and its loader workers
_WRAPPER_SECONDS = 60
_OOM_WINDOW_SECONDS = 60  # a large process takes long to give its memory back


@dataclasses.dataclass(eq=False)
class Worker:
    rank: int | None  # None for MindSpore's scheduler
    log: str
    folder: str  # its worker agent's
    channel: Channel | None = None
    pid: int | None = None
    exit_code: int | None = None
    ended: float | None = None
    oom_killed: bool = False
    is_childless: bool = False  # of its worker wrapper

    @property
    def is_running(self) -> bool:
        return self.pid is not None and self.exit_code is None

    @property
    def has_processes(self) -> bool:
        """A shell script dies of SIGTERM at once, while the program that it started still saves its checkpoint."""
        if self.pid is None or self.channel is None or self.is_childless:
            return self.is_running
        try:
            os.killpg(self.pid, 0)
        except OSError:
            return self.is_running
        return True

    def read(self, name: str) -> dict[str, Any]:
        """One of its worker agent's files. Empty if there is none."""
        try:
            with open(os.path.join(self.folder, name), "rb") as file:
                content: dict[str, Any] = json.load(file)
        except (OSError, ValueError):
            return {}
        return content


class Workers:
    def __init__(self, plan: Plan, layout: Layout, events: Events, ranks: range, nodes: int, restarts: int) -> None:
        self._plan, self._layout, self._restarts = plan, layout, restarts
        # A socket's path is at most 107 bytes long.
        self._private = tempfile.mkdtemp(prefix="trainprobe-", dir=None if len(tempfile.gettempdir()) < 60 else "/tmp")
        devices = visible_devices()[1]
        self.ranked = [
            self._prepare(rank, layout.worker_log(rank, devices[local] if local < len(devices) else str(local)))
            for local, rank in enumerate(ranks)
        ]
        has_scheduler = plan.engine == "msrun" and plan.node == 0
        self._scheduler = self._prepare(None, layout.scheduler_log) if has_scheduler else None
        self.all = [*self.ranked, *filter(None, [self._scheduler])]
        self._by_channel: dict[Channel, Worker] = {}
        self._oom_kills: collections.deque[tuple[float, int]] = collections.deque(maxlen=_OOM_WINDOW_SECONDS)
        address = os.path.join(self._private, "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(len(self.all) + 1)
        command, variables = engines.engine_command(
            plan, nodes, self._private, ["-I", "-S", worker_wrapper.__file__, address]
        )
        # torchrun's agent on node 0 holds the job's store, and is its scheduler.
        self.engine_log = layout.scheduler_log if plan.engine == "torchrun" and plan.node == 0 else layout.engine_log
        with open(self.engine_log, "ab") as log:
            self._engine = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=worker_wrapper.die_with_parent,
            )
        self._engine_ended = 0.0
        self._accepting = accept_all(self._listener, events)

    def _prepare(self, rank: int | None, log: str) -> Worker:
        worker = Worker(rank, log, os.path.join(self._private, f"rank_{rank}"))
        os.mkdir(worker.folder)
        for folder in () if rank is None else (self._layout.plog(rank), self._layout.device_dumps(rank)):
            os.makedirs(folder, exist_ok=True)
        os.makedirs(self._layout.records if rank is None else self._layout.rank_folder(rank), exist_ok=True)
        open(log, "ab").close()
        return worker

    def hear(self, channel: Channel, message: Message) -> None:
        worker = self._by_channel.get(channel)
        if message["kind"] == "wrapper":
            self._assign(channel, message["variables"])
        elif worker is None:
            return
        elif message["kind"] == "started":
            worker.pid = message["pid"]
        elif message["kind"] == "exited":
            self._ended(worker, message["code"], message["time"])
        elif message["kind"] == "childless":
            worker.is_childless = True
        elif message["kind"] == CLOSED:
            if worker.exit_code is None:  # a worker dies with its worker wrapper
                self._signal(worker, signal.SIGKILL)
                self._ended(worker, -signal.SIGKILL, time.time())
            worker.channel = None

    def _assign(self, channel: Channel, given: dict[str, str]) -> None:
        plan, local = self._plan, engines.local_rank_of(self._plan.engine, given)
        worker = self._scheduler if local is None else self.ranked[local]
        if worker is None:  # msrun starts a scheduler wherever MASTER_ADDR is local
            channel.close()
            return
        worker.channel, self._by_channel[channel] = channel, worker
        variables = mode_variables(plan, self._layout, worker.rank)
        variables |= engines.corrections(plan, worker.rank, self._restarts)
        if worker.rank is not None:
            orders = Orders(worker.folder, engines.FRAMEWORKS[plan.engine], plan.types)
            variables |= {WORKER_AGENT_VARIABLE: json.dumps(vars(orders)), **plan.variables}
        channel.send("order", command=plan.command, variables=variables, log=worker.log, umask=plan.umask)

    def _ended(self, worker: Worker, code: int, when: float) -> None:
        worker.exit_code, worker.ended = code, when
        was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
        worker.oom_killed = was_killed and bool(self._oom_kills) and _oom_kills() > self._oom_kills[0][1]

    def note_memory_kills(self) -> None:
        if not self._oom_kills or time.monotonic() > self._oom_kills[-1][0] + 1:
            self._oom_kills.append((time.monotonic(), _oom_kills()))

    @property
    def engine_failure(self) -> int | None:
        """Its exit code, if it failed while it still had workers to start."""
        is_needed = not set(self.ranked) <= set(self._by_channel.values())
        if not is_needed or (code := self._engine.poll()) is None:
            return None
        self._engine_ended = (
            self._engine_ended or time.monotonic()
        )  # msrun leaves before its worker wrappers have called
        return code or (1 if time.monotonic() > self._engine_ended + _WRAPPER_SECONDS else None)

    @property
    def has_failed(self) -> bool:
        return any(worker.exit_code for worker in self.all) or self.engine_failure is not None

    @property
    def has_succeeded(self) -> bool:
        return all(worker.exit_code == 0 for worker in self.ranked)

    def bytes_written(self) -> int:
        import psutil

        written = 0
        for worker in (worker for worker in self.ranked if worker.has_processes):
            with contextlib.suppress(psutil.Error, NotImplementedError, OSError, ValueError):
                written += psutil.Process(worker.read(HEARTBEAT).get("pid", worker.pid)).io_counters().write_chars
        return written

    def signal(self, number: int) -> None:
        """MindSpore's scheduler gets only SIGKILL: without it, ranks that still save would end themselves."""
        for worker in self.all if number == signal.SIGKILL else self.ranked:
            self._signal(worker, number)

    def _signal(self, worker: Worker, number: int) -> None:
        if worker.has_processes and worker.pid is not None:
            with contextlib.suppress(OSError):
                if number in _FOR_THE_SCRIPT:
                    os.kill(worker.read(HEARTBEAT).get("pid", worker.pid), number)
                else:
                    os.killpg(worker.pid, number)

    def stop_starting(self) -> None:
        stop_accepting(self._listener, self._accepting)

    def dismiss_wrappers(self, *, succeeded: bool) -> None:
        for worker in self.all:
            if worker.channel is not None:
                worker.channel.send("farewell", succeeded=succeeded and worker.rank is not None)

    def end_engine(self) -> None:
        self._engine.kill()
        self._engine.wait()

    def remove(self) -> None:
        shutil.rmtree(self._private, ignore_errors=True)


def _oom_kills() -> int:
    """How often the kernel has killed a process for lack of memory, in any cgroup."""
    with contextlib.suppress(OSError), open(VMSTAT) as file:
        if match := re.search(r"(?m)^oom_kill (\d+)", file.read()):
            return int(match[1])
    return 0
