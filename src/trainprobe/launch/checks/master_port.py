"""MASTER_PORT before the start.

The launchers meet on it, so that no second port has to be opened. Node 0 then stops listening and the engine takes
the port over, while the launchers keep their connections.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import json
import os
import socket

from trainprobe.errors import TrainprobeError
from trainprobe.launch.channel import PROTOCOL
from trainprobe.launch.plan import Plan

_GREETING = json.dumps({"kind": PROTOCOL}).encode() + b"\n"


class Stranger(Exception):
    """What listens there is no waiting launcher."""


def open_port(plan: Plan) -> tuple[socket.socket, bool]:
    """For NODE_RANK 0: a listener, or else a connection to the launcher that already is node 0, and which it is."""
    family, address = _resolve(plan)
    try:
        return _listen(plan, family, address), True
    except OSError as error:
        if not plan.is_alone:
            with contextlib.suppress(OSError, Stranger):
                return reach(plan, 2), False
        if error.errno == errno.EADDRNOTAVAIL:
            raise TrainprobeError(
                f"MASTER_ADDR {plan.address} is not an address of this machine, whose NODE_RANK is 0; correct "
                "whichever is wrong (behind NAT, give node 0 its own address)"
            ) from error
        problem = (
            f"is taken{_holder(plan.port)}"
            if error.errno == errno.EADDRINUSE
            else f"cannot be opened: {error.strerror}"
        )
        raise TrainprobeError(
            f"MASTER_PORT {plan.port} {problem}; end that job, or choose another port, the same on all nodes"
        ) from error


def _resolve(plan: Plan) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(plan.host, plan.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise TrainprobeError(f"MASTER_ADDR {plan.address!r} does not resolve; give node 0's IP address") from error
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])


def _listen(plan: Plan, family: socket.AddressFamily, address: str) -> socket.socket:
    with socket.socket(family) as trial:  # an engine may listen on every interface
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.bind(("", plan.port))
    # Debian resolves a machine's own name to 127.0.1.1, which other nodes cannot reach.
    is_own_name = plan.host not in (address, "localhost") and ipaddress.ip_address(address).is_loopback
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("" if is_own_name and not plan.is_alone else address, plan.port))
        listener.listen(4096)
    except OSError:
        listener.close()
        raise
    return listener


def reach(plan: Plan, patience: float) -> socket.socket:
    """Node 0 speaks first, so that nothing is ever sent to another program."""
    connection = socket.create_connection((plan.host, plan.port), timeout=3)
    try:
        if connection.getsockname() == connection.getpeername():  # on loopback, a socket can meet itself
            raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        connection.settimeout(patience)
        try:
            greeting = connection.recv(len(_GREETING), socket.MSG_WAITALL)
        except TimeoutError:
            raise Stranger from None
        if not greeting:  # a proxy with nothing behind it yet
            raise ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        if greeting != _GREETING:
            raise Stranger
    except BaseException:
        connection.close()
        raise
    return connection


def _holder(port: int) -> str:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            if connection.laddr and connection.laddr.port == port and connection.pid:
                return f" by process {connection.pid} ({psutil.Process(connection.pid).name()})"
    return ""
