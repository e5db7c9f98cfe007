"""The diagnosis of a job's logs, with the lines around its evidence."""

from __future__ import annotations

import collections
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
        "findings": [finding.to_json() | {"excerpt": _excerpt(root, finding.evidence)} for finding in found.findings],
    }


def _excerpt(root: str, evidence: dict[str, Any]) -> list[tuple[int, str]]:
    """A launcher's records name their logs by path, and only a file inside the folder is read."""
    root, log, line = os.path.realpath(root), os.path.realpath(evidence.get("log") or "/"), evidence.get("log_line")
    if os.path.commonpath([root, log]) != root or not os.path.isfile(log):
        return []
    try:
        with gzip.open(log) if log.endswith(".gz") else open(log, "rb") as file:
            lines = itertools.islice(enumerate((text[:_LINE_BYTES] for text in file), 1), line and line + _AFTER)
            kept = collections.deque(lines, _BEFORE + _AFTER)
    except (OSError, EOFError):
        return []
    redactor = Redactor()
    plain = ((number, re.sub(rb"\x1b\[[0-9;]*[A-Za-z]|.*\r(?=.)", b"", text.rstrip())) for number, text in kept)
    return [(number, redactor.text(text.decode(errors="replace"))) for number, text in plain]
