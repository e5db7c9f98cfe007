"""What a run has itself found about its compiled graphs. That needs no second run."""

from __future__ import annotations

import math
from typing import Any

from trainprobe.analysis.compare.origins import Cause, Origin, Site
from trainprobe.store.run.manifest import read_json
from trainprobe.store.run.reader import Run
from trainprobe.store.run.schema import MARKER, NO_SIZE, Agreement, Kind, Phase
from trainprobe.store.steps.step import Step, parse_arguments


def check_of(step: Step, call: int) -> dict[str, Any]:
    return {"status": Agreement.SUSPECT} | parse_arguments(step.calls.args[call])


def miscompilation(step: Step, call: int, name: str) -> Origin:
    """For a `compiled` call that is wrong. `name` is the run's."""
    found = check_of(step, call)
    phase = Phase.BACKWARD if found.get("phase") == Phase.BACKWARD else Phase.FORWARD
    origin = Origin(Cause.COMPILED, phase, *Site.of(step, call), call, name == "benchmark")
    origin.op, origin.details = str(found.get("operator", origin.op)), [_description(name, found)]
    origin.error, origin.expected = share(found, "difference"), share(found, "allowed")
    origin.evidence |= {key: found.get(key) for key in ("backend", "calls", "narrowed")}
    return origin


def first_miscompilation(run: Run, name: str) -> Origin | None:
    places = ((number, rank) for rank, worker in run.workers.items() for number in worker.steps)
    for number, rank in sorted(places):
        if read_json(folder := run.workers[rank].steps[number], MARKER).get("compiled") == Agreement.WRONG:
            step = Step(folder)
            for call, kind in enumerate(step.calls.kind):
                if kind == Kind.COMPILED and check_of(step, call)["status"] == Agreement.WRONG:
                    origin = miscompilation(step, call, name)
                    origin.step, origin.rank = number, rank
                    return origin
    return None


def share(found: dict[str, Any], name: str) -> float:
    size, norm = found.get(name), found.get("norm")
    is_known = isinstance(size, int | float) and isinstance(norm, int | float) and norm > 0 and size < NO_SIZE
    return float(found[name] / found["norm"]) if is_known else math.inf


def _description(name: str, found: dict[str, Any]) -> str:
    what = "gradient" if found.get("phase") == Phase.BACKWARD else "result"
    start = f"in the {name}, the back end `{found.get('backend')}` gives a wrong {what}"
    count, whole = found.get("operators"), found.get("graph")
    if found.get("narrowed") == "fully":
        names = ", ".join(f"`{str(op).rpartition('.')[2]}`" for op in found.get("calls") or ())
        return f"{start} also when only {names} is compiled" if count == 1 else f"{start} for {count} calls: {names}"
    if found.get("narrowed") == "partly":
        return f"{start} for {count} of the graph's {whole} calls; there was no time to narrow it further"
    if found.get("has_failed"):
        return f"{start} for a graph of {whole} calls, which could not be compiled again to narrow it"
    if found.get("is_out_of_time"):
        return f"{start} for a graph of {whole} calls; there was no time to narrow it"
    return f"{start} for a graph of {whole} calls, but not when that is compiled afresh; suspect the compiler's cache"
