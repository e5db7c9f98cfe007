"""What a launched worker tells its launcher: where it stands, twice a second, and how it failed."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import fcntl
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

from trainprobe.collect.fatal import fatal_exception
from trainprobe.collect.flight_recorder.recorder import FlightRecorder
from trainprobe.collect.thread_stack import thread_stack
from trainprobe.errors import notify
from trainprobe.store import worker_agent as files
from trainprobe.store.folder import Folder

HEARTBEAT_SECONDS = 0.5
_SHARE_FOR_SNAPSHOTS = 0.005  # of the job's time


def start_worker_agent(text: str, framework: str) -> None:
    orders = files.Orders(**json.loads(text))
    if framework != orders.framework:
        return
    # Loader and compiler processes inherit the orders. The rank is the first process that imports the framework.
    try:
        claim = os.open(os.path.join(orders.folder, files.STACK), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    except FileNotFoundError:
        return  # the job is over, and this process has outlived it
    try:
        fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(claim)
        return
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    faulthandler.register(files.STACK_SIGNAL, claim, all_threads=False)
    _WorkerAgent(orders)


class _WorkerAgent:
    def __init__(self, orders: files.Orders) -> None:
        self._folder = Folder(orders.folder)
        self._pid = os.getpid()
        self._main_thread = threading.main_thread().ident or 0
        self._is_over = False
        self._lock = threading.Lock()
        self._last_heartbeat: dict[str, Any] = {}
        self._answered = ""
        self._raised: BaseException | None = None
        self._next_snapshot = 0.0 if "hang" in orders.types else float("inf")
        for earlier in (files.EXCEPTION, files.COMPILE_FAILURE, files.FLIGHT):  # of a program that ran before this one
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(orders.folder, earlier))
        self._flight: Any = None
        if orders.framework == "pytorch":
            self._flight = importlib.import_module(
                "trainprobe.collect.backends.pytorch.flight_recorder.collective_records"
            ).CollectiveRecords()
        self._flight_recorder = FlightRecorder(orders) if orders.types else None
        if self._flight_recorder is not None:
            importlib.import_module(f"trainprobe.collect.backends.{orders.framework}.flight_recorder.hooks").follow(
                self._flight_recorder
            )
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._safely, self._at_exit)
        threading.Thread(target=self._keep_beating, name="trainprobe", daemon=True).start()

    def _safely(self, method: Callable[..., None], *args: Any) -> None:
        if os.getpid() != self._pid:
            return
        try:
            with self._lock:
                if not self._is_over:
                    method(*args)
        except Exception as error:
            self._is_over = True
            notify(f"this rank is no longer watched ({type(error).__name__}: {error}); training goes on")

    def _keep_beating(self) -> None:
        while not self._is_over:
            self._safely(self._beat)
            time.sleep(HEARTBEAT_SECONDS)

    def _beat(self) -> None:
        try:
            request = self._folder.read(files.REQUEST).decode()
        except FileNotFoundError:
            request = ""
        counters, is_waiting = self._flight.counters() if self._flight else ("", False)
        is_due = time.monotonic() > self._next_snapshot and counters != self._last_heartbeat.get("snapshot")
        snapshot = self._last_heartbeat.get("snapshot")
        if request != self._answered or (is_due and self._flight and self._flight.is_safe_while_running()):
            self._snapshot()
            self._answered, snapshot = request, counters
        if self._flight_recorder is not None:
            self._flight_recorder.read_host_memory()
        heartbeat = {
            "pid": self._pid,
            **thread_stack(self._main_thread),
            "counters": counters,
            "waiting": is_waiting and time.monotonic(),  # when it was last seen to
            "step": self._flight_recorder and self._flight_recorder.clock.step,
            "snapshot": snapshot,
            "answered": self._answered,
        }
        if heartbeat != self._last_heartbeat:
            self._last_heartbeat = heartbeat
            self._folder.write(files.HEARTBEAT, json.dumps(heartbeat).encode())

    def _snapshot(self) -> None:
        """The framework's recorder is in this process's memory, and would die with it."""
        began = time.thread_time()
        if self._flight is not None and (record := self._flight.dump()):
            self._folder.write(files.FLIGHT, record)
        wait = (time.thread_time() - began) / _SHARE_FOR_SNAPSHOTS
        self._next_snapshot = max(self._next_snapshot, time.monotonic() + wait)

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        when = time.time()
        self._previous_hook(kind, error, trace)
        if fatal_exception() is error:
            self._safely(self._dump_exception, error, when)

    def _dump_exception(self, error: BaseException, when: float) -> None:
        from trainprobe.collect.flight_recorder.exception_dump import compile_failure, describe_exception

        self._raised = error
        self._folder.write(files.EXCEPTION, json.dumps({"time": when, **describe_exception(error)}).encode())
        if text := compile_failure(error):
            self._folder.write(files.COMPILE_FAILURE, text.encode(errors="replace"))
        self._snapshot()

    def _at_exit(self) -> None:
        error = fatal_exception()
        if error is not None and self._raised is None:  # the script has a hook of its own
            self._dump_exception(error, time.time())
        elif error is None:
            self._snapshot()
        if self._flight_recorder is not None:
            self._flight_recorder.close()
        self._is_over = True  # the thread must not be inside the framework while that shuts down
