"""What the launcher and the worker agent inside a worker pass to each other, through a private folder on their node."""

from __future__ import annotations

import dataclasses
import signal

TYPES = ("crash", "hang", "numerics", "memory")
# Scripts and schedulers use SIGUSR1 and SIGUSR2.
STACK_SIGNAL = getattr(signal, "SIGRTMIN", signal.SIGURG - 7) + 7

REQUEST = "request"  # the launcher writes a new number here to be given a fresh flight record
HEARTBEAT = "pulse.json"
RING = "ring"
FLIGHT = "flight.json"
STACK = "stack.txt"
EXCEPTION = "exception.json"
COMPILE_FAILURE = "compile_failure.txt"


@dataclasses.dataclass
class Orders:
    folder: str
    framework: str
    types: list[str]  # empty outside diagnosis mode
