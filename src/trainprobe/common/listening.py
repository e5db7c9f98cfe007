"""What trainprobe's servers share: their address, their limit on clients, and the check of the Host header."""

from __future__ import annotations

import contextlib
import http.server
import re
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from trainprobe.common.loopback import loopback_address
from trainprobe.errors import TrainprobeError

MAX_CLIENTS = 64


def is_loopback(host: str) -> bool:
    return loopback_address(host) is not None


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: str, handler: type[Handler]) -> None:
        match = re.fullmatch(r"(?:(.+):)?([0-9]{1,5})", address.strip())
        if match is None or int(match[2]) > 65535:
            raise TrainprobeError(f"cannot read --serve {address[:60]!r}; write PORT, or HOST:PORT as in 0.0.0.0:9400")
        host = (match[1] or "127.0.0.1").strip("[]")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.is_local = is_loopback(host)
        self._clients: list[Any] = []
        try:
            super().__init__((host, int(match[2])), handler)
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
        """A client's trouble stays out of the output."""

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        threading.Thread(target=self.serve_forever, args=(0.2,), name="trainprobe-server", daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()
            self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    server: Listener

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def reply(
        self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8", headers: Mapping[str, str] = {}
    ) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def is_misdirected(self) -> bool:
        """A web page can point a name of its own at the loopback address."""
        if self.server.is_local and not is_loopback(re.sub(r":\d+$", "", self.headers.get("Host", ""))):
            self.reply(
                403,
                b"this server accepts only local requests; to allow others, use --serve HOST:PORT\n",
            )
            return True
        return False
