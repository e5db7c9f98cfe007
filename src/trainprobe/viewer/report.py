"""The page and its answers as one file, which needs no server and no network."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import re
import urllib.parse
from collections.abc import Iterable
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.viewer.answers.graph import NODES_A_PAGE
from trainprobe.viewer.server import page_files, refusal
from trainprobe.viewer.site import Site

PAGE = "report.html"  # in the folder of `compare -o`
# What a report holds beyond its findings' pictures, so that it stays small enough to attach.
_MAX_STEPS, _MAX_NODES, _MAX_DESCRIBED = 6, 300_000, 6000


class _Answers:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.held: dict[str, bytes] = {}

    def ask(self, name: str, under: dict[str, object] | None = None, **query: object) -> Any:
        """None if it was refused. An answer that is kept `under` fewer parameters stands for all that have them."""
        try:
            answer = self._site.answer(name, query)
        except TrainprobeError as error:
            answer = refusal(str(error)).body
        self.held[f"{name}?{urllib.parse.urlencode(sorted((query if under is None else under).items()))}"] = answer
        found = json.loads(answer)
        return None if isinstance(found, dict) and "refused" in found else found


def report(site: Site) -> bytes:
    """One HTML page that holds the answers of `site`, and so needs no server."""
    answers, overview = _Answers(site), site.ask("overview")
    held = _add_graphs(answers, overview)
    answers.held["overview?"] = json.dumps(overview | {"recorded": held, "is_running": False}).encode()
    sides = {view: ("target", "bench")[:count] for view, count in overview["views"].items()}
    if sides["timeline"] or sides["service"] or sides["memory"]:
        from trainprobe.viewer.report_profiles import add_profiles  # slow to import

        add_profiles(answers.ask, sides, overview["findings"])
    for view in ("tokens", "configuration", "failure"):
        if sides[view]:
            answers.ask(view)
    for view in ("checks", "experts"):
        for side in sides[view]:
            answers.ask(view, side=side)
    for side in sides["cluster"] if overview["has_metrics"] else ():
        answers.ask("live", side=side)
    if sides["health"]:
        _add_health(answers, overview["findings"])
    return _page(answers.held)


def _add_health(answers: _Answers, findings: list[dict[str, Any]]) -> None:
    first = answers.ask("health", attempt=0)
    needed = [finding["evidence"].get("attempt", 0) for finding in findings if finding["view"] == "health"]
    for attempt in list(dict.fromkeys([*needed, *first["attempts"]]))[:_MAX_STEPS] if first else ():
        health = answers.ask("health", attempt=attempt)
        of_ranks = [metric for metric in health["of_ranks"] if metric.partition(".")[0] in health["curves"]]
        for name, metrics in (("heat", health["maps"]), ("against", health["shared_maps"]), ("ranks", of_ranks)):
            for metric in metrics:
                answers.ask(name, attempt=health["attempt"], metric=metric)


def _add_graphs(answers: _Answers, overview: dict[str, Any]) -> dict[int, list[int]]:
    """The findings' steps come first, then the other steps of the first one's rank. Returns the steps, by rank."""
    recorded = {int(rank): steps for rank, steps in overview["recorded"].items()}
    places = [(f["rank"], f["step"]) for f in overview["findings"] if f["view"] == "graph"]
    places = [(rank, step) for rank, step in places if step in recorded.get(rank, ())]
    for rank in [rank for rank, _ in places[:1]] or list(recorded)[:1]:
        places += [(rank, step) for step in recorded[rank]]
    nodes = described = 0
    held: dict[int, list[int]] = {}
    for rank, step in list(dict.fromkeys(places))[:_MAX_STEPS]:
        if nodes > _MAX_NODES:
            break
        held[rank] = sorted([*held.get(rank, ()), step])
        for phase in (answers.ask("graph", rank=rank, step=step, phase="forward") or {"phases": []})["phases"]:
            graph = answers.ask("graph", rank=rank, step=step, phase=phase)
            count = len(graph["parent"])
            pages = {node // NODES_A_PAGE for _, node in graph["found"].values() if node is not None}
            pages |= {*range(-(-min(count, max(0, _MAX_DESCRIBED - described)) // NODES_A_PAGE))}
            for page in pages:
                answers.ask("nodes", rank=rank, step=step, phase=phase, page=page)
            nodes, described = nodes + count, described + count
    return held


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _hashes(texts: Iterable[str]) -> str:
    return " ".join(f"'sha256-{_base64(hashlib.sha256(text.encode()).digest())}'" for text in texts)


def _page(held: dict[str, bytes]) -> bytes:
    """Nothing of the user's is in the markup: it is packed, and the page unpacks it as data."""
    files = page_files()
    modules = {
        f"page/{name}": "data:text/javascript;base64," + _base64(re.sub(rb'from "\./', b'from "page/', text))
        for name, text in files.items()
        if name.endswith(".js")
    }
    imports, start, style = json.dumps({"imports": modules}), 'import "page/start.js";', files["style.css"].decode()
    policy = (
        f"default-src 'none'; img-src data:; style-src {_hashes([style])}; script-src data: {_hashes([imports, start])}"
    )
    packed = json.dumps({key: _base64(gzip.compress(answer, 6, mtime=0)) for key, answer in held.items()})
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>trainprobe</title>
<link rel="icon" href="data:image/svg+xml;base64,{_base64(files["icon.svg"])}">
<style>{style}</style>
<script type="importmap">{imports}</script>
<script type="application/json" id="answers">{packed}</script>
<script type="module">{start}</script>
<body><noscript>This report needs JavaScript.</noscript></body>
</html>
""".encode()
