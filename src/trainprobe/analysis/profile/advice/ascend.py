"""Kernels that an Ascend NPU runs badly."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.summary import Opportunity
from trainprobe.analysis.profile.trace.events import Detail
from trainprobe.analysis.profile.trace.intervals import Array

_BUSY_CUBE = 0.8


def _time_of(costs: Costs, rows: Array) -> Array:
    """Without what other kernels or collectives run beside."""
    events, timeline = costs.events, costs.timeline
    others = events.during(np.setdiff1d(timeline.kernels, rows, assume_unique=True))
    return timeline.per_step(events.during(rows) - others)


def _heaviest(costs: Costs, rows: Array) -> tuple[str, Detail]:
    events = costs.events
    number = int(np.bincount(events.detail[rows], events.duration[rows] + 1).argmax())
    return costs.operator_name(int(rows[events.detail[rows] == number][0])), events.details[number]


def cpu_fallbacks(costs: Costs) -> Iterator[Opportunity]:
    events, rows = costs.events, costs.timeline.chosen(costs.timeline.kernels)
    rows = rows[events.of_details(lambda detail: "AICPU" in detail.core.upper().replace("_", ""), rows)]
    if not len(rows):
        return
    op, detail = _heaviest(costs, rows)
    advice = "Cast the inputs to float32, float16 or int32, or use an equivalent operator that has an AI Core kernel."
    message = f"{costs.each_step(len(rows))} kernel(s) per step run on the AI CPU, mainly {op}"
    message += f" with {detail.dtypes} inputs" if detail.dtypes else ""
    place = costs.place_of(rows, events.duration[rows])
    yield costs.opportunity("ai-cpu", message, advice, _time_of(costs, rows) * 0.9, place, shapes=detail.shapes)


def format_conversions(costs: Costs) -> Iterator[Opportunity]:
    events, rows = costs.events, costs.timeline.chosen(costs.timeline.kernels)
    rows = np.union1d(events.named(".*TransData", rows), rows[events.of_details(lambda d: d.op == "TransData", rows)])
    if len(rows):
        yield costs.opportunity(
            "format-conversion",
            f"{costs.each_step(len(rows))} TransData kernel(s) per step convert between memory formats",
            "Set torch.npu.config.allow_internal_format = False, so that tensors keep one format.",
            _time_of(costs, rows),
            costs.place_of(rows, events.duration[rows]),
            formats=_heaviest(costs, rows)[1].formats,
        )


def idle_cube(costs: Costs) -> Iterator[Opportunity]:
    events, kernels = costs.events, costs.timeline.chosen(costs.timeline.kernels)
    found = []
    for op, use in events.facts.cores.items():
        metrics = use.means()
        busy = metrics.get("aic_mac_ratio", metrics.get("mac_ratio", 0))
        if "matmul" in op.lower() and 0 < busy < _BUSY_CUBE * 0.75:
            found.append((use.time * (1 - busy / _BUSY_CUBE), op, busy, metrics))
    if not found:
        return
    _, op, busy, metrics = max(found)
    rows = kernels[events.of_details(lambda detail: detail.op == op, kernels)]
    if len(rows):
        loading = metrics.get("aic_mte2_ratio", metrics.get("mte2_ratio", 0))
        yield costs.opportunity(
            "idle-cube",
            f"{op} keeps the cube unit busy {busy:.0%} of its time and loads data {loading:.0%} of it; "
            f"the costliest inputs are [{_heaviest(costs, rows)[1].shapes}]",
            "Use half precision, make the inner dimensions multiples of 512 bytes, and multiply larger matrices.",
            _time_of(costs, rows) * (1 - busy / _BUSY_CUBE) / 2,
            costs.place_of(rows, events.duration[rows]),
            ceiling="warning",
            mac_ratio=round(busy, 3),
        )
