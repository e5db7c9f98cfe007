"""The peak: what is alive at it, how it differs between two timelines, and what a change would take off it.

Each saving is found by playing the step again with other lifetimes.
"""

from __future__ import annotations

import bisect
import collections
import os
from collections.abc import Callable, Iterator
from typing import Any

from trainprobe.common.module_paths import in_any_layer
from trainprobe.common.units import memory_text
from trainprobe.findings import Finding
from trainprobe.store.run.memory import Block, ModuleCall, Timeline, total_of

Row = dict[str, Any]
_GROUPS: dict[str, tuple[tuple[str, ...], Callable[[Block], tuple[Any, ...]]]] = {
    "modules": (
        ("module", "kind"),
        lambda b: (None if b.module is None else in_any_layer(b.module) or "(model)", b.kind),
    ),
    "lines": (("file", "line", "op", "kind"), lambda b: (b.file or None, b.line or None, b.op or None, b.kind)),
    "phases": (("phase",), lambda b: (b.phase or None,)),
}
Span = tuple[int, int, int]
_WORTH_TELLING, _WORTH_A_WARNING = 0.02, 0.15  # of the peak
_WASTES = {
    "freed-late": ("are kept after their last use", "Delete the variable after that use, or let it go out of scope."),
    "allocated-early": ("are allocated long before their first use", "Allocate them where they are first needed."),
    "left-idle": ("are unused for most of the step", "Keep them on the host or on disk until they are needed."),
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


def _saving(timeline: Timeline, absent: list[Span]) -> int:
    return timeline.peak - int((timeline.allocated - total_of(absent, len(timeline.allocated))).max())


def recomputation(timeline: Timeline) -> list[Row]:
    """For each pattern of modules, what its calls keep for the backward pass, and what checkpointing them saves."""
    calls: dict[str, list[ModuleCall]] = collections.defaultdict(list)
    for call in timeline.calls:
        calls[in_any_layer(call.module)].append(call)
    births = [block.born for block in timeline.blocks]
    rows = [
        {"module": pattern, "calls": len(own), **_recomputed(timeline, own, births)} for pattern, own in calls.items()
    ]
    return sorted(
        (row for row in rows if row["kept_bytes"]), key=lambda row: (-row["saving_bytes"], -row["kept_bytes"])
    )


def _recomputed(timeline: Timeline, calls: list[ModuleCall], births: list[int]) -> dict[str, int]:
    allocated = timeline.allocated
    absent: list[Span] = []
    second_passes = []
    inputs_until: dict[int, int] = {}
    for call in calls:
        made = timeline.blocks[bisect.bisect_right(births, call.begin) : bisect.bisect_right(births, call.end)]
        saved = [b for b in made if b.died > call.end >= b.last_forward_use and b.freed_by == "backward"]
        if not saved:
            continue
        # They are back as the first node that reads one begins, and the inputs stay until the last has ended.
        needed = min(block.idle_until if block.idle_until > call.end else block.died - 1 for block in saved)
        size = sum(block.bytes for block in saved)
        absent.append((call.end, needed, size))
        second_passes.append((needed, int(allocated[call.begin : call.end + 1].max() - allocated[call.begin]) - size))
        last = max(block.died for block in saved)
        inputs_until |= {row: max(last, inputs_until.get(row, 0)) for row in call.inputs}
    kept = sum(size for *_, size in absent)
    absent += [(timeline.blocks[row].died, last, -timeline.blocks[row].bytes) for row, last in inputs_until.items()]
    after = allocated - total_of(absent, len(allocated))
    peak = max([int(after.max()), *(int(after[tick]) + extra for tick, extra in second_passes)])
    return {"kept_bytes": kept, "saving_bytes": timeline.peak - peak}


def recomputation_advice(timeline: Timeline, rows: list[Row]) -> Iterator[Finding]:
    if rows and (best := rows[0])["saving_bytes"] >= _WORTH_TELLING * timeline.peak:
        yield Finding(
            "info",
            "recompute",
            f"recomputing {best['module']} would lower the peak by {_share(timeline, best['saving_bytes'])}",
            "Wrap these modules in torch.utils.checkpoint; their forward pass then runs twice.",
            module=best["module"],
            evidence={"bytes": best["saving_bytes"]},
        )


def sharding_advice(timeline: Timeline, world_size: int) -> Iterator[Finding]:
    ranks = world_size if world_size > 1 else 8
    state = [block for block in timeline.blocks if block.kind == "optimizer_state"]
    saving = _saving(timeline, [(block.born, block.died, block.bytes * (ranks - 1) // ranks) for block in state])
    if saving >= _WORTH_TELLING * timeline.peak:
        yield Finding(
            "info",
            "shard-optimizer",
            f"sharding the optimizer's state over {ranks} data-parallel ranks would lower the peak by "
            f"{_share(timeline, saving)}",
            "Use ZeroRedundancyOptimizer, FSDP, or the trainer's own distributed optimizer.",
            evidence={"bytes": saving, "ranks": ranks},
        )


def _waste(block: Block, peak: int, ticks: int) -> tuple[str, Span] | None:
    """The backward pass and the optimizer use their own blocks unseen, so those are never called idle."""
    is_stale = block.kind == "gradient" and not block.born and block.first_use < 0 and block.died < ticks
    if is_stale and block.freed_by != "backward":
        return "freed-late", (0, block.died, block.bytes)
    if block.kind not in ("activation", "temporary", "other") or block.phase in ("backward", "recompute", "optimizer"):
        return None
    if block.freed_by == "backward":
        return None
    if block.first_use < 0:
        code = "left-idle" if block.died == ticks else "freed-late"
        return code, (block.born + bool(block.born), block.died, block.bytes)
    if block.last_use < peak and (block.born or block.died < ticks):
        return "freed-late", (block.last_use + 1, block.died, block.bytes)
    if block.born and block.first_use > peak:
        return "allocated-early", (block.born, block.first_use, block.bytes)
    if block.idle_from < peak < block.idle_until and block.idle_until - block.idle_from > ticks / 2:
        return "left-idle", (block.idle_from + 1, block.idle_until, block.bytes)
    return None


def wasted_lifetimes(timeline: Timeline) -> Iterator[Finding]:
    peak, ticks = timeline.peak_tick, len(timeline.allocated)
    found: dict[tuple[str, str, int], list[tuple[Block, Span]]] = collections.defaultdict(list)
    for block in timeline.live_at(peak) if timeline.facts.sees_uses else ():
        if (waste := _waste(block, peak, ticks)) is not None and block.file:
            place = ("", 0) if block.kind == "gradient" else (block.file, block.line)
            found[(waste[0], *place)].append((block, waste[1]))
    for (code, file, line), own in found.items():
        saving = _saving(timeline, [span for _, span in own])
        if saving < _WORTH_TELLING * timeline.peak:
            continue
        what, advice = _WASTES[code]
        largest = max((block for block, _ in own), key=lambda block: block.bytes)
        subject = "the tensors created here" if file else "the last step's gradients"
        yield Finding(
            "warning" if saving >= _WORTH_A_WARNING * timeline.peak else "info",
            code,
            f"{subject} {what}, which adds {_share(timeline, saving)} to the peak",
            advice if file else "Call `zero_grad()` before the forward pass.",
            module=largest.module if file else None,
            op=largest.op if file else None,
            file=file or None,
            line=line or None,
            evidence={"bytes": saving},
        )


def _share(timeline: Timeline, size: int) -> str:
    return f"{memory_text(size)} ({size / timeline.peak:.0%})"
