"""The graph view as a tab of TensorBoard, for the recorded runs under its --logdir."""

from __future__ import annotations

import functools
import glob
import http
import itertools
import json
import os
import urllib.parse
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tensorboard.plugins import base_plugin

from trainprobe.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.viewer.server import Reply
    from trainprobe.viewer.site import Site

_MAX_DEPTH, _MAX_RUNS = 3, 1000


class Plugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "trainprobe"

    def __init__(self, context: Any) -> None:
        self._logdir = os.path.expanduser(context.logdir or "")
        self._site = functools.lru_cache(maxsize=2)(self._open)

    def get_plugin_apps(self) -> dict[str, Callable[..., Iterable[bytes]]]:
        return dict.fromkeys(("/page/*", "/api/*"), self._serve)

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/page/tensorboard.js", disable_reload=True)

    def is_active(self) -> bool:
        return bool(self._runs())

    def _runs(self) -> list[str]:
        patterns = (os.path.join(*["*"] * depth, "run.json") for depth in range(_MAX_DEPTH + 1) if self._logdir)
        found = (name for pattern in patterns for name in sorted(glob.iglob(pattern, root_dir=self._logdir)))
        names = (os.path.dirname(name) or "." for name in itertools.islice(found, _MAX_RUNS))
        folders = {name: os.path.join(self._logdir, name) for name in names}
        return [
            name for name, path in folders.items() if next(glob.iglob("rank*/step*/step.json", root_dir=path), None)
        ]

    def _open(self, *names: str) -> Site:
        from trainprobe.viewer.site import Site, one_of

        runs = self._runs()
        return Site([os.path.join(self._logdir, one_of(name, runs, "run")) for name in names])

    def _reply(self, path: str, query: dict[str, str]) -> Reply:
        from trainprobe.viewer import server  # late: every TensorBoard imports this file as it starts

        folder, name = path.split("/")[-2:]
        if folder == "page":
            return server.page_file(name)
        if name == "runs":
            return server.Reply(200, "application/json", json.dumps(self._runs()).encode())
        try:
            site = self._site(*filter(None, [query.pop("bench", "")]), query.pop("target", ""))
        except TrainprobeError as error:
            return server.refusal(str(error))
        return server.answer(site, name, query) if name in ("overview", "graph", "nodes") else server.NOT_FOUND

    def _serve(self, environ: dict[str, Any], start_response: Callable[..., object]) -> Iterable[bytes]:
        status, kind, body = self._reply(environ["PATH_INFO"], dict(urllib.parse.parse_qsl(environ["QUERY_STRING"])))
        headers = {"Content-Type": kind, "Content-Length": str(len(body)), "X-Content-Type-Options": "nosniff"}
        start_response(f"{status} {http.HTTPStatus(status).phrase}", list(headers.items()))
        return [body]
