"""A watched job on the terminal: a table that is redrawn, or in a log a line for each change."""

from __future__ import annotations

import collections
import heapq
import time
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from trainprobe.analysis.watch.watcher import Change, Watcher
from trainprobe.common.spans import Spans, covers, format_spans
from trainprobe.common.units import duration_text, memory_text
from trainprobe.errors import printable
from trainprobe.findings import Finding
from trainprobe.report.terminal import Screen, place_of, short_path
from trainprobe.store.run.live import Stack

_COLUMNS = ("rank", "host", "step", "time", "data", "compute", "comm", "memory", "loss", "")
_FINDINGS, _LOGGED_ROWS, _FRAMES = 5, 32, 12
_STATUS_SECONDS = 60


class WatchScreen:
    def __init__(self, watcher: Watcher, name: str, ranks: Spans, *, is_once: bool, stderr: bool) -> None:
        self._watcher, self._name, self._ranks, self._is_once = watcher, name, ranks, is_once
        self._console, self._screen = Console(stderr=stderr), Screen(stderr=stderr)
        is_live = self._console.is_terminal and not is_once
        self._live = Live(console=self._console, auto_refresh=False, transient=True) if is_live else None
        self._next_status = 0.0

    def __enter__(self) -> WatchScreen:
        if self._live is not None:
            self._live.start()
        return self

    def __exit__(self, *details: Any) -> None:
        if self._live is not None:
            self._live.stop()
        if self._watcher.cluster.heartbeats:
            self._console.print(self._headline(), self._table(_LOGGED_ROWS))
            self._screen.findings(self._watcher.findings(), 10)

    def show(self, changes: list[Change]) -> None:
        if self._live is not None:
            findings = self._watcher.current()[:_FINDINGS]
            rows = max(4, self._console.height - 5 - 2 * len(findings))
            self._live.update(Group(self._headline(), self._table(rows), *map(_line, findings)), refresh=True)
        elif not self._is_once:
            clock = time.strftime("%H:%M:%S")
            for change in changes:
                self._screen.line(
                    f"{clock}  {'resolved  ' * (change.event == 'resolved')}{_line(change.finding).plain}"
                )
            if time.monotonic() > self._next_status:
                self._next_status = time.monotonic() + _STATUS_SECONDS
                self._screen.line(f"{clock}  {self._headline().plain}")

    def _headline(self) -> Text:
        heartbeats = self._watcher.cluster.heartbeats.values()
        if not heartbeats:
            return Text(printable(f"{self._name}: waiting for the first rank to run its model"))
        states = collections.Counter(heartbeat.state for heartbeat in heartbeats)
        counts = ", ".join(f"{count:,} {state}" for state, count in states.items())
        step, size = (
            min(heartbeat.step for heartbeat in heartbeats),
            max(heartbeat.world_size for heartbeat in heartbeats),
        )
        return Text(printable(f"{self._name}: step {step:,}; of {size:,} rank(s), {counts}"), "bold")

    def _table(self, limit: int) -> Table:
        """Where not all fit, the named ranks come first, and then the slowest."""
        cluster = self._watcher.cluster
        named = {finding.rank: finding.code for finding in self._watcher.active.values()}
        heartbeats = [heartbeat for heartbeat in cluster.heartbeats.values() if covers(self._ranks, heartbeat.rank)]
        shown = heapq.nlargest(limit, heartbeats, key=lambda p: (p.rank in named, p.pace.own if p.pace else 0))
        hidden = len(heartbeats) - len(shown)
        table = Table(box=None, header_style="dim", caption=f"and {hidden:,} faster ranks" if hidden else None)
        for title in _COLUMNS:
            table.add_column(title, justify="left" if title in ("host", "") else "right", no_wrap=True)
        for heartbeat in sorted(shown, key=lambda heartbeat: heartbeat.rank):
            row = cluster.row(heartbeat.rank)
            seconds = (row[f"{part}_seconds"] for part in ("step", "data", "compute", "communication"))
            cells = [
                str(heartbeat.rank),
                heartbeat.host.partition(".")[0][-12:],
                str(heartbeat.step),
                *(duration_text(part * 1e9) if part else "-" for part in seconds),
                memory_text(heartbeat.host_bytes if heartbeat.device_bytes is None else heartbeat.device_bytes),
                "NaN" if not heartbeat.loss_is_finite else "-" if heartbeat.loss is None else f"{heartbeat.loss:.4g}",
                named.get(heartbeat.rank) or ("" if heartbeat.state == "running" else heartbeat.state),
            ]
            table.add_row(*(Text(printable(cell)) for cell in cells), style="red" if heartbeat.rank in named else None)
        table.padding = (0, 0, 0, 1)
        return table


def _line(finding: Finding) -> Text:
    text = f"{finding.severity}  {finding.message} [{finding.code}]  {place_of(finding)}"
    return Text(printable(text.rstrip()), "red" if finding.severity == "error" else "yellow")


def show_stacks(screen: Screen, stacks: dict[int, Stack]) -> None:
    """The odd one out comes first."""
    groups = collections.defaultdict(list)
    for rank, stack in stacks.items():
        groups[tuple(stack)].append(rank)
    for frames, ranks in sorted(groups.items(), key=lambda group: len(group[1])):
        screen.line((f"rank {format_spans(ranks)}", "bold"))
        own = [frame for frame in frames if "/trainprobe/collect/" not in frame[0]]
        outer = [frame for frame in own[:-_FRAMES] if "-packages/" not in frame[0]]
        for file, line, function in [*outer, *own[-_FRAMES:]]:
            screen.line(
                (f"  {short_path(file).rpartition('-packages/')[2]}:{line}", "dim" * ("-packages/" in file)),
                f"  {function}",
            )
