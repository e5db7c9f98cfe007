"""The report, in Markdown, with nothing in it that names the machine or its user."""

import collections
import os
import pathlib
import re
import socket
import sys
import tempfile
from typing import NamedTuple

from trainprobe.common.redaction import Redactor

PASSED, FAILED, NOT_RUN = STATUSES = "passed", "failed", "not run"


class Result(NamedTuple):
    name: str
    status: str
    remark: str = ""
    seconds: float | None = None


def anonymous(text):
    places = {
        os.path.expanduser("~"): "~",
        tempfile.gettempdir(): "<tmp>",
        sys.base_prefix: "<python>",
        sys.prefix: "<python>",
        str(pathlib.Path(__file__).parent.parent.parent): ".",
    }
    for place in sorted(places, key=len, reverse=True):
        if place != "/":
            text = re.sub(rf"(?<![\w/>.]){re.escape(place)}(?![\w-])", places[place], text)
    host = socket.gethostname().partition(".")[0]
    text = re.sub(rf"(?i)(?<![\w-]){re.escape(host)}(\.[\w-]+)*(?![\w-])", "<host>", text)
    text = re.sub(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?!\.?\d)|\b([0-9a-f]{0,4}:){4,7}[0-9a-f]{1,4}\b", "<address>", text)
    return Redactor().text(text)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(str(cell).replace('|', '/') for cell in line)} |" for line in lines)


def summary(groups):
    counts = {title: collections.Counter(result.status for result in results) for title, results in groups.items()}
    rows = [[title, *(count[status] for status in STATUSES)] for title, count in counts.items()]
    return _table(["Checks", *map(str.capitalize, STATUSES)], rows)


def render(facts, groups, cost):
    """`groups` has the results by title, and `cost` is the benchmark's table."""
    parts = ["# trainprobe on a device", _table(["", ""], facts.items()), summary(groups)]
    if cost:
        parts += ["## Cost", anonymous(cost.strip())]
    for title, results in groups.items():
        rows, failures = [], []
        for name, status, remark, seconds in results:
            time = "" if seconds is None else f"{seconds:.1f}"
            rows.append([name, status, time, "see below" if status == FAILED else anonymous(remark)])
            if status == FAILED:
                failures += [f"### {name}", f"````\n{anonymous(remark).strip()[-6000:]}\n````"]
        parts += [f"## {title}", _table(["Check", "Result", "Seconds", "Remark"], rows), *failures]
    return "\n\n".join(parts) + "\n"
