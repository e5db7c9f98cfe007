"""Time in which the device waits for the host."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.profile.costs import Costs
from trainprobe.analysis.profile.summary import Opportunity, Place
from trainprobe.analysis.profile.trace import names
from trainprobe.analysis.profile.trace.events import Kind
from trainprobe.analysis.profile.trace.intervals import Intervals
from trainprobe.common.units import duration_text

_MANY_OPERATORS = 50
# Allocating, freeing and dispatching between two operators: nothing that a script could leave out.
_FRAMEWORK_AT_WORK = r"torch\.(_tensor\.backward|nn\.modules\.|optim\.)|mindspore\.(?!dataset|train)"


def _idle(costs: Costs, cause: str) -> Intervals | None:
    moments = costs.timeline.causes.get(cause)
    return moments if moments is not None and len(moments.starts) else None


def _place_during(costs: Costs, moments: Intervals) -> tuple[Place, str, Intervals]:
    """By the samples; without them, by the innermost module or Python call that lasts through the longest."""
    events = costs.events
    site, callee, there = costs.line_during(moments)
    longest = there.lengths.argmax()
    start, length = there.starts[longest], there.lengths[longest]
    rows = events.rows(Kind.MODULE, Kind.PYTHON, Kind.RANGE)
    rows = rows[np.minimum(events.end(rows), start + length) - np.maximum(events.start[rows], start) > length * 0.6]
    if not len(rows):
        return Place(site=site), callee, there
    inner = rows[events.duration[rows].argmin()]
    place = Place(events.strings[events.module[inner]], "", site or events.strings[events.site[inner]])
    return place, callee or ("" if events.kind[inner] == Kind.MODULE else events.strings[events.name[inner]]), there


def starved_loader(costs: Costs) -> Iterator[Opportunity]:
    if (idle := _idle(costs, "data")) is None:
        return
    events, waits = costs.events, costs.timeline.per_step(idle)
    ranges = events.rows(Kind.RANGE)
    advice = "Raise num_workers and prefetch_factor, keep the workers with persistent_workers=True, or decode ahead."
    message = f"the job waits {duration_text(waits.mean())} per step for its next batch"
    if len(events.named(".*_SingleProcessDataLoaderIter", ranges)):
        message += ", which the training process loads itself"
        advice = "Give the DataLoader workers: num_workers=4 or more, and pin_memory=True with an accelerator."
    elif not len(events.named(names.DATA_LOADING, ranges)):
        advice = "Raise num_parallel_workers of the dataset and of its map calls, or decode ahead."
    yield costs.opportunity("starved-loader", message, advice, waits, _place_during(costs, idle)[0])


def collector_pauses(costs: Costs) -> Iterator[Opportunity]:
    if (idle := _idle(costs, "gc")) is None:
        return
    longest = int(costs.timeline.pauses.lengths.max())
    yield costs.opportunity(
        "gc-pauses",
        f"Python's garbage collector stops the job for up to {duration_text(longest)} at a time",
        "Call gc.freeze() once the model and the data are set up. With several ranks, gc.disable() and "
        "gc.collect() on all of them in the same, rare steps.",
        costs.timeline.per_step(idle),
        Place(site=costs.line_during(idle)[0]),
        longest_ms=longest / 1e6,
    )


def _changing_shapes(costs: Costs) -> tuple[int, int, str]:
    """How many steps bring an input shape that no earlier one had; an operator that gets one, and two of them."""
    events, timeline = costs.events, costs.timeline
    rows = events.named(
        r"(?i)(aten::|aclnn)?(linear|addmm|b?mm|(batch)?matmul|conv)",
        timeline.chosen(events.rows(Kind.OPERATOR, Kind.KERNEL)),
    )
    rows = rows[np.argsort(timeline.place[rows], kind="stable")]
    firsts = rows[np.unique(events.detail[rows], return_index=True)[1]]
    new = firsts[timeline.place[firsts] > 0]
    if not len(new):
        return 0, -1, ""
    row = int(new[events.start[new].argmin()])
    earlier = rows[(events.name[rows] == events.name[row]) & (events.module[rows] == events.module[row])][0]
    shapes = (events.details[events.detail[one]].shapes for one in (earlier, row))
    return len(np.unique(timeline.place[new])), row, " then ".join(f"[{shape.strip(';')}]" for shape in shapes)


def recompilation(costs: Costs) -> Iterator[Opportunity]:
    timeline = costs.timeline
    steps, row, example = _changing_shapes(costs)
    shapes = f"{steps} of {len(timeline.numbers)} steps have new input shapes, such as {example}" if steps else ""
    if (idle := _idle(costs, "compile")) is not None:
        traced = costs.events.rows(Kind.OPERATOR, Kind.RANGE)
        traced = traced[idle.holding(costs.events.start[traced]) >= 0]
        waits = (timeline.per_step(idle) - timeline.sum_per_step(traced) * timeline.event_cost).clip(min=0)
        advice = "TORCH_LOGS=recompiles names the guard that failed. Pass changing numbers as tensors."
        if len(costs.events.named(".*opCompile", costs.events.rows(Kind.RUNTIME))):
            advice = "Use the compiled operators: torch.npu.set_compile_mode(jit_compile=False)."
        elif steps:
            advice = "Pad the batches to a few fixed lengths, or compile with dynamic shapes (dynamic=True)."
        elif not len(costs.events.named(names.COMPILING, costs.events.rows(Kind.RANGE))):
            advice = "Keep the arguments' shapes and types the same, and pass changing numbers as tensors."
        message = f"the job compiles in {np.count_nonzero(waits)} of {len(waits)} steps"
        place = _place_during(costs, idle)[0]
        yield costs.opportunity("recompilation", "; ".join(filter(None, (message, shapes))), advice, waits, place)
    elif steps >= 2:
        advice = "Padding to a few fixed lengths lets compilers, tuned kernels and the allocator reuse their work."
        place = costs.place_of(np.array([row]), np.ones(1))
        yield costs.opportunity(
            "dynamic-shapes", shapes, advice, np.zeros(len(timeline.numbers)), place, ceiling="info"
        )


def python_stall(costs: Costs) -> Iterator[Opportunity]:
    if (idle := _idle(costs, "python")) is None:
        return
    place, callee, there = _place_during(costs, idle)
    waits = costs.timeline.per_step(there)
    if re.match(_FRAMEWORK_AT_WORK, callee):
        return
    advice = "Do that work less often, in another thread or process, or before training starts."
    if not place.site:
        advice += " `trainprobe profile` finds the line."
    message = f"the host spends {duration_text(waits.mean())} per step outside any operator"
    message += f", in {callee[:120]}" if callee else ""
    yield costs.opportunity("python-stall", message, advice, waits, place, usual_share=0.03)


def needless_syncs(costs: Costs) -> Iterator[Opportunity]:
    events, syncs = costs.events, costs.timeline.syncs
    if not len(syncs):
        return
    place, count = costs.place_of(syncs, events.duration[syncs]), max(costs.each_step(len(syncs)), 1)
    yield costs.opportunity(
        "synchronization",
        f"the host waits for the device {count} time(s) per step, mostly in {place.op}, and then falls behind",
        "Keep values on the device: no .item(), .cpu(), print or `if` on a tensor inside the step. "
        "Copy with non_blocking=True, and read logged values every few steps.",
        costs.timeline.lost_to_sync,
        place,
        syncs_per_step=count,
    )


def pageable_copies(costs: Costs) -> Iterator[Opportunity]:
    events, timeline = costs.events, costs.timeline
    rows = timeline.chosen(events.named(r".*HtoD.*Pageable", events.rows(Kind.COPY)))
    yield costs.opportunity(
        "pageable-copy",
        f"{costs.each_step(len(rows))} copies per step come from pageable memory while nothing is computed",
        "Use pin_memory=True in the DataLoader, and .to(device, non_blocking=True).",
        timeline.per_step(timeline.copies & events.during(rows)) / 2,  # pinned memory is about twice as fast
        costs.place_of(rows, events.duration[rows]),
    )


def slow_host_calls(costs: Costs) -> Iterator[Opportunity]:
    if costs.blocking.any():
        place = costs.place_of(costs.rows, costs.blocking)
        yield costs.opportunity(
            "slow-host-call",
            f"the device waits while {place.op[:80]} runs on the host",
            "Its tensors may be on the CPU, or it may have no kernel for this device and fall back. "
            "In a job's first steps, libraries are still initialising, so profile later steps.",
            costs.per_step(costs.blocking),
            place,
            usual_share=0.03,
        )


def late_launches(costs: Costs) -> Iterator[Opportunity]:
    """The optimizer's part is its own advice."""
    timeline = costs.timeline
    is_counted = ~costs.in_phase("optimizer", "data", "compile")
    count = costs.each_step(costs.launches[is_counted].sum())
    if count < _MANY_OPERATORS:
        return
    delay = costs.delay * is_counted
    typical = duration_text(np.median((costs.time / costs.launches.clip(min=1))[is_counted & (costs.launches > 0)]))
    remedy = {
        "gpu": "or let torch.compile(mode='reduce-overhead') fuse them and replay them as a graph",
        "npu": "or set TASK_QUEUE_ENABLE=2 and CPU_AFFINITY_CONF=1",
        "cpu": "or compile the module",
    }[costs.events.facts.device]
    late = timeline.per_step(timeline.causes.get("launch", timeline.idle))
    is_inflated = bool(costs.events.is_a(Kind.PYTHON).any())
    yield costs.opportunity(
        "host-bound",
        f"the host cannot issue work fast enough: {count:,} {'operators' if timeline.is_on_host else 'launches'} "
        f"per step, typically of {typical}",
        f"Replace Python loops by operators on whole batches, raise the batch size, {remedy}."
        + (" Tracing Python calls slowed this host down: profile without stacks to be sure." if is_inflated else ""),
        costs.per_step(delay) * (1 - timeline.lost_to_sync / late.clip(min=1)),
        costs.place_of(costs.rows, delay),
        ceiling="warning" if is_inflated else "error",
        usual_share=0.08 if timeline.is_on_host else 0.03,
        calls_per_step=count,
    )
