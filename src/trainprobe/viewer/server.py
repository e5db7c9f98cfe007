"""The server of `trainprobe view`, and what a request gets there or in TensorBoard. None names a file of the user's."""

from __future__ import annotations

import functools
import hmac
import importlib.resources
import json
import os
import secrets
import traceback
import urllib.parse
from collections.abc import Mapping
from typing import NamedTuple

from trainprobe.common.listening import Handler, Listener
from trainprobe.errors import TrainprobeError
from trainprobe.viewer.site import ANSWERS, Site

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Reply(NamedTuple):
    status: int
    kind: str
    body: bytes


NOT_FOUND = Reply(404, "text/plain", b"there is no such page\n")


@functools.cache
def page_files() -> dict[str, bytes]:
    """The views' own style sheets are added to `style.css`."""
    listed = sorted((importlib.resources.files("trainprobe.viewer") / "page").iterdir(), key=lambda file: file.name)
    files = {file.name: file.read_bytes() for file in listed if file.name.rpartition(".")[2] in _TYPES}
    sheets = [files.pop("style.css"), *(files.pop(name) for name in list(files) if name.endswith(".css"))]
    return files | {"style.css": b"\n".join(sheets)}


def page_file(name: str) -> Reply:
    if name not in page_files():
        return NOT_FOUND
    return Reply(200, f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8", page_files()[name])


def refusal(message: str) -> Reply:
    """The page shows it in the view's place. The request itself went well."""
    return Reply(200, "application/json", json.dumps({"refused": message}).encode())


def answer(site: Site, name: str, query: Mapping[str, str]) -> Reply:
    if name not in ANSWERS:
        return NOT_FOUND
    try:
        if name == "overview":
            site.refresh()
        return Reply(200, "application/json", site.answer(name, query))
    except TrainprobeError as error:
        return refusal(str(error))
    except Exception as error:
        if os.environ.get("TRAINPROBE_DEBUG"):
            traceback.print_exc()
        return refusal(f"internal error ({type(error).__name__}: {error}); set TRAINPROBE_DEBUG=1 to see the traceback")


class Server(Listener):
    def __init__(self, address: str, site: Site) -> None:
        super().__init__(address, _Handler)
        self.site = site
        self.token = None if self.is_local else secrets.token_urlsafe(24)

    @property
    def link(self) -> str:
        return f"{self.url}/" + (f"?token={self.token}" if self.token else "")


class _Handler(Handler):
    server: Server
    protocol_version = "HTTP/1.1"
    timeout = 60
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.is_misdirected():
            return
        path, _, text = self.path.partition("?")
        query = dict(urllib.parse.parse_qsl(text, keep_blank_values=True))
        cookie = f"trainprobe{self.server.server_address[1]}"  # browsers share cookies between a host's ports
        if self._is_token(query.pop("token", "")) and self.server.token:
            # It moves into a cookie, so that the address of a view can be passed on without it.
            kept = f"{cookie}={self.server.token}; HttpOnly; SameSite=Lax"
            self.reply(303, b"", headers={**_HEADERS, "Location": "./", "Set-Cookie": kept})
            return
        given = (part.strip().partition("=") for part in self.headers.get("Cookie", "").split(";"))
        if self.server.token and not any(name == cookie and self._is_token(value) for name, _, value in given):
            self.reply(401, b"this page needs a token; open the address that `trainprobe view` printed\n")
            return
        if path.startswith("/api/"):
            status, kind, body = answer(self.server.site, path.removeprefix("/api/"), query)
        else:
            status, kind, body = page_file("index.html" if path == "/" else path.removeprefix("/page/"))
        self.reply(status, body, kind, _HEADERS)

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(errors="replace"), (self.server.token or "").encode())
