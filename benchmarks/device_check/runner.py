"""Starts the processes that use the device, and outlives their crashes and hangs."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import threading
import time

from benchmarks.device_check.report import FAILED, NOT_RUN, Result
from trainprobe import devices

ROOT = pathlib.Path(__file__).parent.parent.parent
OUT_OF_TIME = "the time ran out; allow more with `--minutes`"
ALL = "(all)"


def _seconds_since(*files):
    return time.time() - max(file.stat().st_mtime for file in files)


class Runner:
    def __init__(self, scratch, seconds, *, is_simulated):
        self._scratch, self._deadline = scratch, time.monotonic() + seconds
        self._silence = seconds / 3  # after which a check counts as hanging
        self.interrupted = threading.Event()
        path = [ROOT, ROOT / "src", *[ROOT / "tests/simulated"] * is_simulated]
        path += filter(None, [os.environ.get("PYTHONPATH")])
        self._variables = {
            **os.environ,
            **devices.loopback_variables(),
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }

    def is_over(self):
        return self.interrupted.is_set() or time.monotonic() > self._deadline

    def run(self, module, *words, folder=None):
        """Returns the exit code, or None if it was stopped; its output; and the end of its errors."""
        folder = folder or pathlib.Path(tempfile.mkdtemp(dir=self._scratch))
        events, command = folder / "events", [sys.executable, "-m", module, *map(str, words)]
        events.touch()
        with (folder / "out").open("w") as out, (folder / "log").open("a") as log:
            # In a folder of its own, since Ascend's compiler leaves files in the current one.
            options = {"cwd": folder, "env": self._variables, "start_new_session": True}
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=log, **options)
        try:
            while (
                child.poll() is None and not self.is_over() and _seconds_since(events, folder / "out") < self._silence
            ):
                time.sleep(0.1)
            code = child.poll()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output, errors = ((folder / name).read_text(errors="replace") for name in ("out", "log"))
        return code, output, "\n".join(errors.splitlines()[-30:])

    def ending(self, code, errors):
        """The status and the remark of what was running when its process ended."""
        if code is None and self.is_over():
            return NOT_RUN, OUT_OF_TIME
        what = (
            f"It made no progress for {self._silence:.0f} s."
            if code is None
            else f"Its process ended with code {code}."
        )
        return FAILED, f"{what}\n{errors}"

    def group(self, group, device, pattern):
        """The results of the checks in the module `group` whose names match."""
        names, results = None, {}
        while not self.is_over() and (names is None or len(results) < len(names)):
            folder = pathlib.Path(tempfile.mkdtemp(dir=self._scratch))
            words = group, device, folder, pattern, *results
            code, _, errors = self.run("benchmarks.device_check.worker", *words, folder=folder)
            running = None
            for event in map(json.loads, (folder / "events").read_text().splitlines()):
                if "missing" in event:
                    return [Result(ALL, NOT_RUN, f"the package `{event['missing']}` is not installed")]
                names, running = event.get("names", names), event.get("started", running)
                if "status" in event:
                    results[running] = Result(**event)
            if running is None and names != []:
                return [*results.values(), Result(ALL, *self.ending(code, errors))]
            if running is not None and running not in results:
                results[running] = Result(running, *self.ending(code, errors))
        return [results.get(name) or Result(name, NOT_RUN, OUT_OF_TIME) for name in ([ALL] if names is None else names)]
