"""The page and its answers as one file, which needs no server and no network."""

from __future__ import annotations

import base64
import gzip
import hashlib
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterable
from typing import Any

from trainprobe.analysis.compare.checks.curves.compare_curves import CurveComparison
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.errors import TrainprobeError
from trainprobe.viewer.answers import logged
from trainprobe.viewer.answers.accuracy import compared
from trainprobe.viewer.answers.graph import NODES_A_PAGE
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.report_profiles import add_profiles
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
    answers.ask("overview")
    _add_graphs(answers, overview)
    sides = {view: ("target", "bench")[:count] for view, count in overview["views"].items()}
    add_profiles(answers.ask, sides, overview["findings"])
    for view in ("configuration", "failure"):
        if sides[view]:
            answers.ask(view)
    for side in sides["health"]:
        answers.ask("live", side=side)
    first = answers.ask("health", attempt=0) if sides["health"] else None
    for attempt in first["attempts"][:_MAX_STEPS] if first else ():
        for metric, side in itertools.product(answers.ask("health", attempt=attempt)["maps"], sides["health"]):
            answers.ask("heat", attempt=attempt, metric=metric, side=side)
    return _page(answers.held)


def comparison_report(paths: list[str], made: Comparison, mapping: str | None, tolerance: float) -> bytes:
    """The page for the comparison already `made` of `paths`, with this `mapping` file and `tolerance`."""
    offset = made.compared.get("offset")
    if isinstance(made, CurveComparison):
        site = Site(paths, tolerance=tolerance, known=Data.CURVES, offset=offset)
        logged.compared(site, made)
        return report(site)
    site = Site(paths, mapping=mapping, tolerance=tolerance, known=Data.TENSORS, offset=offset)
    compared(site, made)
    return report(site)


def _add_graphs(answers: _Answers, overview: dict[str, Any]) -> None:
    """The findings' steps come first, then the other steps of the first one's rank."""
    recorded = {int(rank): steps for rank, steps in overview["recorded"].items()}
    places = [(f["rank"], f["step"]) for f in overview["findings"] if f["view"] == "graph"]
    places = [(rank, step) for rank, step in places if step in recorded.get(rank, ())]
    for rank in [rank for rank, _ in places[:1]] or list(recorded)[:1]:
        places += [(rank, step) for step in recorded[rank]]
    nodes = described = 0
    for rank, step in list(dict.fromkeys(places))[:_MAX_STEPS]:
        if nodes > _MAX_NODES or not (first := answers.ask("graph", rank=rank, step=step, phase="forward")):
            break
        for phase in first["phases"]:
            graph = answers.ask("graph", rank=rank, step=step, phase=phase)
            count = len(graph["parent"])
            pages = {node // NODES_A_PAGE for _, node in graph["found"].values() if node is not None}
            pages |= {*range(-(-min(count, max(0, _MAX_DESCRIBED - described)) // NODES_A_PAGE))}
            for page in pages:
                answers.ask("nodes", rank=rank, step=step, phase=phase, page=page)
            nodes, described = nodes + count, described + count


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
