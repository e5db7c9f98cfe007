"""A node's server: metrics for Prometheus, pulses for a watcher, and orders if they were allowed.

It runs beside the job, never inside a rank, so no client can hold training up.
"""

from __future__ import annotations

import contextlib
import hmac
import http.server
import importlib.util
import ipaddress
import re
import socket
import socketserver
import threading
from collections.abc import Iterator
from typing import Any

import msgspec

from trainprobe.errors import TrainprobeError
from trainprobe.store import live
from trainprobe.watching.cluster import Cluster
from trainprobe.watching.sources import Source, reading_proof

MAX_CLIENTS = 64
_CLIENT_SECONDS = 5


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    source: Source
    run: str

    def __init__(self, address: str, *, takes_orders: bool) -> None:
        match = re.fullmatch(r"(?:(.+):)?([0-9]{1,5})", address.strip())
        if match is None or int(match[2]) > 65535:
            raise TrainprobeError(f"cannot read --serve {address[:60]!r}; write PORT, or HOST:PORT as in 0.0.0.0:9400")
        if importlib.util.find_spec("prometheus_client") is None:
            raise TrainprobeError('--serve needs prometheus-client; pip install "trainprobe[watch]"')
        host = (match[1] or "127.0.0.1").strip("[]")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.takes_orders, self.is_local = takes_orders, _is_loopback(host)
        self.cluster, self.lock = Cluster(), threading.Lock()
        self._clients: list[Any] = []
        try:
            super().__init__((host, int(match[2])), _Handler)
        except (OSError, TypeError) as error:
            reason = getattr(error, "strerror", error)
            raise TrainprobeError(f"cannot listen on {address}: {reason}; choose another --serve") from error
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest client makes room, so that stuck ones cannot shut the others out."""
        self._clients = [client for client in self._clients if client.fileno() >= 0] + [request]
        if len(self._clients) > MAX_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client's trouble stays out of the job's output."""

    @contextlib.contextmanager
    def serving(self, source: Source, run: str) -> Iterator[None]:
        self.source, self.run = source, run
        threading.Thread(target=self.serve_forever, args=(0.2,), name="trainprobe-server", daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()
            self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    timeout = _CLIENT_SECONDS

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _reply(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _is_misdirected(self) -> bool:
        """A web page can point a name of its own at the loopback address."""
        if self.server.is_local and not _is_loopback(re.sub(r":\d+$", "", self.headers.get("Host", ""))):
            self._reply(403, b"this server is for its own machine; serve on another address with --serve HOST:PORT\n")
            return True
        return False

    def do_GET(self) -> None:
        from trainprobe.watching.metrics import CONTENT_TYPE, exposition

        server, path = self.server, self.path.partition("?")[0]
        if self._is_misdirected():
            return
        if path not in ("/metrics", "/pulses"):
            self._reply(404, b"see /metrics\n")
        elif path == "/pulses" and not self._has_proof():
            self._refuse_token()
        else:
            with server.lock:
                server.cluster.update(server.source.pulses())
                if path == "/metrics":
                    reply = exposition(server.cluster, server.run), CONTENT_TYPE
                else:
                    reply = msgspec.json.encode(list(server.cluster.pulses.values())), "application/json"
            self._reply(200, *reply)

    def _has_proof(self) -> bool:
        token, given = self.server.source.token, self.headers.get("Authorization", "").encode(errors="replace")
        return token is not None and hmac.compare_digest(given, reading_proof(token).encode())

    def _refuse_token(self) -> None:
        self._reply(401, f"that needs the job's token; set {live.TOKEN_VARIABLE} as the job has it\n".encode())

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch(r"[0-9]{1,7}", length) or int(length) > live.MAX_BYTES:
            self._reply(413, b"an order has a length, of at most 1 MiB\n")
            return
        order = self.rfile.read(int(length))
        if self._is_misdirected():
            return
        if self.path != "/control":
            self._reply(404, b"see /metrics\n")
        elif not self.server.takes_orders:
            self._reply(403, b"it takes no requests over the network; start the job with --control\n")
        elif live.verify(order, self.server.source.token) is None:
            self._refuse_token()
        else:
            with self.server.lock:
                self.server.source.send(order)
            self._reply(202, b"")
