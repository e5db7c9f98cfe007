"""An object in a process of its own, so that neither the job's patches nor a kernel's crash can reach the rest."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import threading
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.replay.calls import Unchecked

TIME_LIMIT = 1800  # seconds for one request
_START = (
    "import json, sys; sys.path[:], sys.prefix = json.loads(sys.argv[1]); sys.exec_prefix = sys.prefix; "
    "from trainprobe.replay.process import serve; serve()"
)
# Freed arrays are used again: fresh pages cost more than the arithmetic on them.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
_IS_LIMITED = "_TRAINPROBE_LIMITED"  # tells a child that its limit is only inherited
_READY = b"trainprobe is ready\n"
_LOWER_PRECISION = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


class Process:
    """Holds `module:name` called with `arguments`. After a crash, the next request starts it again.

    A `clean` process runs no sitecustomize and no .pth file, and so none of the patches that they install.
    """

    def __init__(self, maker: str, *arguments: Any, clean: bool) -> None:
        self._start_request = maker, arguments
        self._clean = clean
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        """Returns at once, while the process loads its framework."""
        if self._child is not None:
            return self._child
        left_out = ("TRAINPROBE_", *(_LOWER_PRECISION if self._clean else ()))  # it must not be recorded itself
        environment = _KEEP_MEMORY | {name: text for name, text in os.environ.items() if not name.startswith(left_out)}
        home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        path = [*(entry for entry in sys.path if isinstance(entry, str) and entry), home]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, *(["-S", "-E"] if self._clean else []), "-c", _START, json.dumps([path, sys.prefix])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )
        for pipe in (self._child.stdin, self._child.stdout):
            with contextlib.suppress(OSError, AttributeError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)  # type: ignore[arg-type]
        self._has_answered = False
        with contextlib.suppress(BrokenPipeError):
            _send(self._child.stdin, self._start_request)
        return self._child

    def request(self, method: str, *arguments: Any) -> Any:
        """Raises Unchecked if the process dies of it."""
        child = self.start()
        assert child.stdout is not None
        timer = threading.Timer(TIME_LIMIT, child.kill)
        timer.daemon = True
        timer.start()
        try:
            if not self._has_answered:
                self._await_start(child.stdout)
            _send(child.stdin, (method, arguments))
            return _unwrap(pickle.load(child.stdout))
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            code, last_line = child.wait(), self._last_line()
            self.close()
            if not self._has_answered:
                reason = last_line or f"exit code {code}"
                raise TrainprobeError(f"cannot start the pre-check ({reason}); run it where the job runs") from error
            cause = f"took over {TIME_LIMIT} s" if timer.finished.is_set() else f"ended its process (code {code})"
            raise Unchecked(f"making the call again {cause}") from error
        finally:
            timer.cancel()

    def _await_start(self, answers: Any) -> None:
        while (line := answers.readline()) and not line.endswith(_READY):
            pass  # a sitecustomize may print
        _unwrap(pickle.load(answers))
        self._has_answered = True

    def _last_line(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 4096))
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:200]

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            with contextlib.suppress(BrokenPipeError), child, self._log:
                pass


def _send(stream: Any, message: Any) -> None:
    pickle.dump(message, stream, protocol=5)
    stream.flush()


def _unwrap(answer: tuple[Any, Exception | None]) -> Any:
    if answer[1] is not None:
        raise answer[1]
    return answer[0]


def describe(error: BaseException) -> str:
    if isinstance(error, Unchecked | NotImplementedError) and str(error):
        return " ".join(str(error).split())[:200]
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "it needs more memory than this machine has free"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def limit_memory() -> None:
    """A run's shapes and arguments may ask for any amount. Past what is free, an allocation fails cleanly."""
    import psutil

    with contextlib.suppress(ValueError, OSError, AttributeError):
        limit = psutil.Process().memory_info().data + free_memory()
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit if soft < 0 else min(soft, limit), hard))
        os.environ[_IS_LIMITED] = "1"


def free_memory() -> int:
    import psutil

    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        free = min(free, int(file.read()))
    return free * 4 // 5


def serve() -> None:
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    answers.write(_READY)
    served = None
    if os.environ.pop(_IS_LIMITED, ""):  # a device's driver maps far more than it uses
        resource.setrlimit(resource.RLIMIT_DATA, (resource.getrlimit(resource.RLIMIT_DATA)[1],) * 2)
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        try:
            if served is None:
                module, _, maker = name.partition(":")
                served, result = getattr(importlib.import_module(module), maker)(*arguments), None
            else:
                result = getattr(served, name)(*arguments)
        except Exception as error:
            if served is None and not isinstance(error, TrainprobeError):
                raise
            _send(answers, (None, error if isinstance(error, TrainprobeError) else Unchecked(describe(error))))
        else:
            _send(answers, (result, None))
        arguments = result = None
    os._exit(0)
