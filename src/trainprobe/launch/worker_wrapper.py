"""Stands between the engine and one worker. It runs as a script, with the standard library alone.

An engine kills all workers at the first failure, before anyone has seen where they stood, and leaves their children
behind. So the wrapper tells the launcher of its worker's end, and not the engine. When the launcher hangs up or dies,
it ends everything that the worker started.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS = 5
_prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def main(address: str) -> None:
    # A scheduler signals every process of the job; this one must outlast its worker.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # an orphan comes here, even if it has left the worker's session
    launcher = socket.socket(socket.AF_UNIX)
    launcher.connect(address)
    replies = launcher.makefile("rb")

    def tell(**message: object) -> None:
        with contextlib.suppress(OSError):
            launcher.sendall(json.dumps(message).encode() + b"\n")

    tell(kind="wrapper", variables={name: os.environ.get(name, "") for name in ("LOCAL_RANK", "MS_ROLE", "DEVICE_ID")})
    order = json.loads(replies.readline() or "{}")
    if "command" not in order:
        return
    with open(order["log"], "ab", buffering=0) as log:
        try:
            worker = subprocess.Popen(
                order["command"],
                env={**os.environ, **order["variables"]},
                stdout=log,
                stderr=log,
                start_new_session=True,
                umask=order["umask"],
                preexec_fn=die_with_parent,
            )
        except OSError as error:
            log.write(f"trainprobe: cannot run {order['command'][0]}: {error.strerror}\n".encode())
            tell(kind="exited", code=126, time=time.time())
            replies.readline()
            return
    tell(kind="started", pid=worker.pid)

    def reap() -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == worker.pid:
                    worker.returncode = os.waitstatus_to_exitcode(status)
                    tell(kind="exited", code=worker.returncode, time=time.time())
        tell(kind="childless")

    reaper = threading.Thread(target=reap, daemon=True)
    reaper.start()
    try:
        farewell = json.loads(replies.readline() or "{}")
    except OSError:
        farewell = {}
    if not farewell.get("succeeded"):  # after a success, what the script left running is its own affair
        _sweep(worker.pid, reaper)
    if not farewell:
        shutil.rmtree(os.path.dirname(address), ignore_errors=True)


def _sweep(group: int, reaper: threading.Thread) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGTERM)
        os.killpg(group, signal.SIGCONT)
    for pid in _children():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) != group:
                os.kill(pid, signal.SIGTERM)
    reaper.join(_GRACE_SECONDS)
    while reaper.is_alive():
        for pid in _children():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        reaper.join(0.05)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


if __name__ == "__main__":
    main(sys.argv[1])
