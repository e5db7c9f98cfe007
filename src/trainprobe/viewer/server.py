"""The server of `trainprobe view`."""

from __future__ import annotations

import hmac
import secrets
import urllib.parse

from trainprobe.common.listening import Handler, Listener
from trainprobe.viewer import routes
from trainprobe.viewer.site import Site

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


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
            status, kind, body = routes.answer(self.server.site, path.removeprefix("/api/"), query)
        else:
            status, kind, body = routes.page_file("index.html" if path == "/" else path.removeprefix("/page/"))
        self.reply(status, body, kind, _HEADERS)

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(errors="replace"), (self.server.token or "").encode())
