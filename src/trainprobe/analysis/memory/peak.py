"""What is alive at the peak, and how that differs between two timelines."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable
from typing import Any

from trainprobe.common.module_paths import in_any_layer
from trainprobe.store.run.memory import Block, Timeline

Row = dict[str, Any]
_GROUPS: dict[str, tuple[tuple[str, ...], Callable[[Block], tuple[Any, ...]]]] = {
    "modules": (
        ("module", "kind"),
        lambda b: (None if b.module is None else in_any_layer(b.module) or "(model)", b.kind),
    ),
    "lines": (("file", "line", "op", "kind"), lambda b: (b.file or None, b.line or None, b.op or None, b.kind)),
    "phases": (("phase",), lambda b: (b.phase or None,)),
}


def describe_peak(timeline: Timeline) -> Row:
    tick, facts = timeline.peak_tick, timeline.facts
    last = next((block for block in timeline.blocks if block.born == tick and tick), Block(0, 0))
    placed = (b for b in timeline.live_at(tick) if b.kind != "unknown" and (b.file or b.module is not None))
    has_cache = bool(timeline.reserved.any())
    return {
        "step": facts.step,
        "device": facts.device,
        "bytes": timeline.peak,
        "attributed_bytes": min(timeline.peak, sum(block.bytes for block in placed)),
        "reserved_bytes": int(timeline.reserved.max()) if has_cache else None,
        "final_bytes": int(timeline.allocated[-1]),
        "final_reserved_bytes": int(timeline.reserved[-1]) if has_cache else None,
        "stranded_bytes": facts.stranded,
        "phase": timeline.phases[tick] or None,
        "module": last.module,
        "op": last.op or None,
        "file": last.file or None,
        "line": last.line or None,
    }


def peak_tables(timeline: Timeline) -> dict[str, list[Row]]:
    tick = timeline.peak_tick
    live, kinds = timeline.live_at(tick), timeline.kinds_at(tick)
    tables: dict[str, list[Row]] = {"kinds": [{"kind": kind, "bytes": size} for kind, size in kinds.items() if size]}
    for name, (columns, key_of) in _GROUPS.items():
        groups = collections.defaultdict(list)
        for block in live:
            if any((key := key_of(block))[: 3 if name == "lines" else 1]):
                groups[key].append(block.bytes)
        tables[name] = [
            {**dict(zip(columns, key, strict=True)), "bytes": sum(sizes), "blocks": len(sizes)}
            for key, sizes in groups.items()
        ]
    return {name: sorted(rows, key=lambda row: -row["bytes"]) for name, rows in tables.items()}


def changes(tables: dict[str, list[Row]], against: dict[str, list[Row]]) -> dict[str, list[Row]]:
    """Files are paired by name, since two machines keep them in different folders."""
    found = {}
    for name in ("kinds", "modules", "lines"):
        rows: dict[tuple[Any, ...], Row] = {}
        for column, table in (("bytes", tables[name]), ("against_bytes", against[name])):
            for row in table:
                labels = {key: value for key, value in row.items() if key not in ("bytes", "blocks")}
                key = tuple(os.path.basename(v) if k == "file" and v else v for k, v in labels.items())
                rows.setdefault(key, {**labels, "bytes": 0, "against_bytes": 0})[column] += row["bytes"]
        changed = [row | {"change_bytes": row["bytes"] - row["against_bytes"]} for row in rows.values()]
        changed = [row for row in changed if row["change_bytes"]]
        found[f"changed_{name}"] = sorted(changed, key=lambda row: -abs(row["change_bytes"]))
    return found
