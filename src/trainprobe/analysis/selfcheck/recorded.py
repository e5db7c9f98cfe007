"""The checks that the recorded step has made by itself: compiled against eager, and recomputed against stored."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainprobe.analysis.compare.checks.calls.gradient_checks import first_bad_recomputation
from trainprobe.analysis.compare.miscompilation import check_of, miscompilation, share
from trainprobe.analysis.compare.origins import Cause
from trainprobe.store.folder import Folder
from trainprobe.store.run.manifest import read_json
from trainprobe.store.run.schema import COMPILED, MARKER, UNCHECKED, Agreement, Kind, Phase
from trainprobe.store.run.selfcheck import Check, Outcome, Status
from trainprobe.store.steps.step import Step


def recorded_outcomes(folder: Folder) -> Iterator[Outcome]:
    step = Step(folder)
    yield _compiled(step, has_graphs=bool(read_json(folder, MARKER).get("compiled")))
    yield _recomputed(step)


def _compiled(step: Step, *, has_graphs: bool) -> Outcome:
    found = {call: check_of(step, call) for call, kind in enumerate(step.calls.kind) if kind == Kind.COMPILED}
    statuses = {own["status"]: call for call, own in reversed(found.items())}
    if Agreement.WRONG in statuses:
        origin = miscompilation(step, statuses[Agreement.WRONG], "job")
        message = f"compiled code differs from eager code: {origin.details[0].removeprefix('in the job, ')}"
        place = origin.module, origin.op, origin.file, origin.line
        return Outcome(
            Check.COMPILED, Status.FAILED, message, Cause.COMPILED.value, *place, origin.error, origin.expected
        )
    if Agreement.SUSPECT in statuses:
        size = share(found[statuses[Agreement.SUSPECT]], "difference")
        message = f"a compiled graph differs from eager code by {size:.1e}, but no part of it fails alone"
        return Outcome(Check.COMPILED, Status.UNSURE, message)
    if Agreement.DRAWS in statuses:
        return Outcome(
            Check.COMPILED, Status.UNSURE, "compiled code draws random numbers in its own way; add --no-dropout"
        )
    for note in step.notes:
        if note.startswith((UNCHECKED, COMPILED, "a compiled graph is seen only")):
            return Outcome(Check.COMPILED, Status.UNSURE, note)
    if has_graphs:
        return Outcome(Check.COMPILED, Status.PASSED, "compiled code gives the results and gradients of eager code")
    return Outcome(Check.COMPILED, Status.SKIPPED, "nothing is compiled")


def _recomputed(step: Step) -> Outcome:
    calls = step.calls
    # A custom backward may repeat a call too, but only a checkpoint builds a graph again.
    repeated = (call for call, phase in enumerate(calls.phase) if phase == Phase.RECOMPUTE)
    if not any(step.tensors.requires_grad[tensor] for call in repeated for tensor in calls.outputs[call]):
        return Outcome(Check.RECOMPUTED, Status.SKIPPED, "nothing is recomputed")
    if (found := first_bad_recomputation(step)) is None:
        return Outcome(Check.RECOMPUTED, Status.PASSED, "each recomputed call gives the result of its forward pass")
    call, gap = found
    message = "a call gives another result when it is recomputed for the backward pass"
    message += ", since it draws new random numbers" * bool(calls.random_state[call])
    place = calls.module[call], calls.op[call], calls.file[call], calls.line[call]
    error = gap.relative if math.isfinite(gap.relative) else None
    return Outcome(Check.RECOMPUTED, Status.FAILED, message, Cause.RECOMPUTE.value, *place, error)
