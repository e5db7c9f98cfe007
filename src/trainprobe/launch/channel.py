"""Messages between launchers, and between a launcher and its worker wrappers: one JSON object a line."""

from __future__ import annotations

import contextlib
import json
import queue
import socket
import threading
from typing import Any

PROTOCOL = "trainprobe-launch-1"
Message = dict[str, Any]
Events = queue.SimpleQueue[tuple[Any, Message]]
CLOSED = "closed"
_MAX_MESSAGE_BYTES = 256 << 20
_LOST_AFTER_SECONDS = 120


class Channel:
    def __init__(self, connection: socket.socket, events: Events) -> None:
        """Each message that arrives goes to `events` as (channel, message), the last of kind CLOSED."""
        self._connection = connection
        self._lock = threading.Lock()
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            # The kernel answers these probes, so a launcher that is only busy or suspended is not taken for lost.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            options = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_USER_TIMEOUT": _LOST_AFTER_SECONDS * 1000}
            for name, value in {**options, "TCP_NODELAY": 1}.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()

    def send(self, kind: str, **content: Any) -> None:
        """A failure shows as CLOSED."""
        with self._lock, contextlib.suppress(OSError):
            self._connection.sendall(json.dumps({"kind": kind, **content}, default=vars).encode() + b"\n")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _listen(self, events: Events) -> None:
        with contextlib.suppress(OSError, ValueError, RecursionError), self._connection.makefile("rb") as lines:
            while isinstance(message := json.loads(lines.readline(_MAX_MESSAGE_BYTES)), dict) and "kind" in message:
                events.put((self, message))
        with self._lock:
            self._connection.close()
        events.put((self, {"kind": CLOSED}))


def accept_all(listener: socket.socket, events: Events, greeting: str | None = None) -> threading.Thread:
    """Until `stop_accepting`."""

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ConnectionError):
                    channel = Channel(listener.accept()[0], events)
                    if greeting:
                        channel.send(greeting)

    thread = threading.Thread(target=accept, daemon=True)
    thread.start()
    return thread


def stop_accepting(listener: socket.socket, thread: threading.Thread) -> None:
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
    thread.join(5)
    listener.close()


def next_event(events: Events, seconds: float) -> tuple[Any, Message]:
    """One of kind "" if nothing came."""
    try:
        return events.get(timeout=max(seconds, 0))
    except queue.Empty:
        return None, {"kind": ""}
