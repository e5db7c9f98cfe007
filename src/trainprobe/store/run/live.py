"""What a running rank and its watchers tell each other, through files. docs/monitor-format.md describes it."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import os
import secrets
from typing import Annotated, Literal

import msgspec

from trainprobe.store.folder import Folder, RemoteFolder

VERSION = 1
HEARTBEAT = "pulse.json"  # in a rank's folder
FOLDER, ORDER, TOKEN = "live", "order.json", "token"
TOKEN_VARIABLE = "TRAINPROBE_TOKEN"
MAX_BYTES = 1 << 20  # of a heartbeat or an order
MAX_STEPS = 1000
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Stack = list[tuple[str, int, str]]  # file, line and function, from the outermost


class Pace(msgspec.Struct, gc=False):
    """Over a rank's last few steps: medians, and for `low_` the lower quartile."""

    step: Seconds
    data: Seconds
    communication: Seconds
    own: Seconds  # all but the communication
    low_step: Seconds
    low_own: Seconds
    usual_step: Seconds | None = None  # over the longer past


class Alarm(msgspec.Struct, gc=False):
    code: str
    message: str
    advice: str = ""
    step: int | None = None
    module: str | None = None


class Answer(msgspec.Struct):
    order: str
    status: Literal["accepted", "done", "refused"]
    reason: str = ""
    stack: Stack = []


class Heartbeat(msgspec.Struct, omit_defaults=True):
    version: int
    rank: Count
    world_size: Count
    host: str
    time: Seconds  # by the rank's own clock
    interval: Seconds
    step: Count  # in progress
    step_age: Seconds
    state: Literal["running", "finished", "failed"] = "running"
    activity: Literal["compute", "data", "communication"] = "compute"  # of a failed rank: what has raised
    activity_age: Seconds = 0
    is_capturing: bool = False  # a profile, a recording or saving a checkpoint slows it, or just has
    file: str = ""  # where it is, once a step has lasted a while
    line: int = 0
    pace: Pace | None = None
    loss: float | None = None
    loss_is_finite: bool = True
    device_bytes: Count | None = None
    host_bytes: Count = 0
    alarms: list[Alarm] = []  # the monitor's latest findings
    alarm_count: Count = 0
    answer: Answer | None = None


class Order(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    action: Literal["profile", "record", "stacks"]
    ranks: list[tuple[int, int]]
    first_step: Count = 0
    steps: Annotated[int, msgspec.Meta(ge=1, le=MAX_STEPS)] = 1
    version: int = VERSION


def signature(token: str, message: bytes) -> str:
    return hmac.new(token.encode(errors="surrogateescape"), message, hashlib.sha256).hexdigest()


def sign(order: Order, token: str) -> bytes:
    """The token itself never travels."""
    body = msgspec.json.encode(order)
    return b'{"signature":"%s","order":%s}' % (signature(token, body).encode(), body)


class _Signed(msgspec.Struct):
    signature: str
    order: msgspec.Raw


def verify(data: bytes, token: str | None) -> Order | None:
    with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
        signed = msgspec.json.decode(data, type=_Signed)
        if token and hmac.compare_digest(signed.signature.encode(), signature(token, bytes(signed.order)).encode()):
            return msgspec.json.decode(signed.order, type=Order)
    return None


def read_token(run: Folder | None) -> str | None:
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    with contextlib.suppress(OSError, ValueError):
        if run is not None and not isinstance(run, RemoteFolder):
            return run.child(FOLDER).read(TOKEN).decode("utf-8-sig").strip() or None
    return None


def create_token(run: Folder) -> None:
    """Only its owner can read it, which an object store could not promise. Nodes that share a run keep the first."""
    if not isinstance(run, RemoteFolder) and read_token(run) is None:
        with contextlib.suppress(OSError):  # without one the job takes no orders, and still trains
            os.makedirs(run.child(FOLDER).path, exist_ok=True)
            descriptor = os.open(run.child(FOLDER).child(TOKEN).path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(descriptor, "w") as file:
                file.write(secrets.token_hex(16) + "\n")
