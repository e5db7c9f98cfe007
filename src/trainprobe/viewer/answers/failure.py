"""The diagnosis of a job's logs, with the lines around its evidence."""

from __future__ import annotations

import collections
import contextlib
import gzip
import itertools
import os
import re
from typing import Any

from trainprobe.analysis.diagnose.folder import Diagnosis, diagnose
from trainprobe.common.redaction import Redactor
from trainprobe.findings import Finding
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site

_BEFORE, _AFTER, _LINE_BYTES = 25, 8, 2000
_TRACEBACK_LINES, _SAID = 1000, 40


def _diagnosis(site: Site) -> Diagnosis:
    return site.remember("diagnosis", None, lambda: diagnose(site.path_of(Data.LOGS)))


def findings(site: Site) -> list[Finding]:
    return _diagnosis(site).findings


def failure(site: Site) -> dict[str, Any]:
    found, root = _diagnosis(site), site.path_of(Data.LOGS)
    return {
        "logs": found.logs,
        "ranks": found.ranks,
        "remark": found.remark,
        "finished": found.has_finished,
        "findings": [finding.to_json() | _excerpt(root, finding) for finding in found.findings],
    }


def _excerpt(root: str, finding: Finding) -> dict[str, Any]:
    """A launcher's records name their logs by path, and only a file inside the folder is read."""
    root, log = os.path.realpath(root), os.path.realpath(finding.evidence.get("log") or "/")
    line, kept = finding.evidence.get("log_line"), list[tuple[int, bytes]]()
    if os.path.commonpath([root, log]) == root and os.path.isfile(log):
        with contextlib.suppress(OSError, EOFError), gzip.open(log) if log.endswith(".gz") else open(log, "rb") as file:
            lines = enumerate((text[:_LINE_BYTES] for text in file), 1)
            kept += collections.deque(itertools.islice(lines, line), _BEFORE)
            kept += itertools.islice(lines, _TRACEBACK_LINES)
    redactor = Redactor()
    plain = ((number, re.sub(rb"\x1b\[[0-9;]*[A-Za-z]|.*\r(?=.)", b"", text.rstrip())) for number, text in kept)
    excerpt = [(number, redactor.text(text.decode(errors="replace"))) for number, text in plain]
    if line is None:
        return {"excerpt": excerpt, "marked": None}
    # The evidence of a traceback starts at its first line, and its exception is the last.
    said = (finding.evidence.get("said") or finding.message.partition(" raised ")[2])[:_SAID]
    marked = next((number for number, text in excerpt if number >= line and said in text), None)
    return {"excerpt": [own for own in excerpt if not marked or own[0] <= marked + _AFTER], "marked": marked or line}
