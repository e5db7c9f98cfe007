"""Telling a webhook of each finding, without ever waiting for it."""

from __future__ import annotations

import contextlib
import html
import json
import queue
import threading

from trainprobe.analysis.watch.heartbeats import checked_url, request
from trainprobe.analysis.watch.watcher import Change
from trainprobe.errors import notify

_BACKLOG = 100
_ATTEMPTS = 2


class Webhook:
    def __init__(self, url: str, run: str) -> None:
        self._url, self._run = checked_url(url, "--webhook"), run
        self._bodies: queue.Queue[bytes | None] = queue.Queue(_BACKLOG)
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)
        self._sender.start()

    def tell(self, change: Change) -> None:
        finding = change.finding
        text = f"{self._run}: {'resolved: ' * (change.event == 'resolved')}{finding.message} [{finding.code}]"
        # Chat services show `text`, and read <…> in it as a link or a mention.
        content = {"text": html.escape(text, quote=False), "event": change.event, "run": self._run}
        with contextlib.suppress(queue.Full):
            self._bodies.put_nowait(json.dumps({**content, "finding": finding.to_json()}).encode())

    def _keep_sending(self) -> None:
        while (body := self._bodies.get()) is not None:
            for _ in range(_ATTEMPTS):
                status, _ = request(self._url, body, {"Content-Type": "application/json"})
                if 0 < status < 500:
                    break
            if not 200 <= status < 300:  # the rest of the URL is often a secret
                notify(f"the webhook at {self._url.hostname} {f'answers {status}' if status else 'does not answer'}")

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._bodies.put_nowait(None)
        self._sender.join(5)
