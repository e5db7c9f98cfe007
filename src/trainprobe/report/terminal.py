"""Findings as terminal text. Nothing that a run holds is ever read as markup or an escape code."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from trainprobe.errors import printable
from trainprobe.findings import Finding

SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "info": "dim"}
_LABEL_WIDTH = 11


def short_path(path: str) -> str:
    """Relative where that is shorter, so that a terminal can still open it."""
    here = os.getcwd() + os.sep
    return path.removeprefix(here)


def place_of(finding: Finding) -> str:
    parts = [finding.module or ""]
    if finding.file:
        parts.append(short_path(finding.file) + (f":{finding.line}" if finding.line else ""))
    if finding.step is not None:
        parts.append(f"step {finding.step}, rank {finding.rank}")
    return "  ".join(filter(None, parts))


class Screen:
    def __init__(self, *, stderr: bool, file: TextIO | None = None) -> None:
        self._console = Console(stderr=stderr, file=file, soft_wrap=True)

    def line(self, *pieces: tuple[str, str] | str) -> None:
        styled = [(piece, "") if isinstance(piece, str) else piece for piece in pieces]
        encoding = self._console.encoding
        safe = [(printable(text).encode(encoding, "replace").decode(encoding), style) for text, style in styled]
        self._console.print(Text.assemble(*safe))

    def field(self, label: str, *lines: str, style: str = "") -> None:
        for number, text in enumerate(lines):
            self.line((f"  {label if number == 0 else '':<{_LABEL_WIDTH}}", "bold"), (text, style))

    def findings(self, findings: Sequence[Finding], limit: int, rest: str = "; --json lists them") -> None:
        advised = ""
        for finding in findings[:limit]:
            self.line(
                (f"  {finding.severity:<{_LABEL_WIDTH}}", SEVERITY_STYLES[finding.severity]),
                finding.message,
                (f" [{finding.code}]", "dim"),
            )
            for text in filter(None, (place_of(finding), "" if finding.advice == advised else finding.advice)):
                self.field("", text, style="dim")
            advised = finding.advice
        if len(findings) > limit:
            self.field("", f"and {len(findings) - limit} more{rest}")
