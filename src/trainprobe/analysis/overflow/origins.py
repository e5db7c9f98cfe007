"""Reporting the call that first produced a NaN: its place, its cause, and how large the values had become."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from trainprobe.analysis.compare.next_steps import record_command
from trainprobe.analysis.overflow.causes import Cause, cause_of
from trainprobe.analysis.overflow.reading import Reading
from trainprobe.analysis.overflow.records import Birth, Harm, Harmed, Root
from trainprobe.common.module_paths import owner_of
from trainprobe.common.spans import format_spans
from trainprobe.findings import Finding
from trainprobe.numerics import dtypes
from trainprobe.store.run.reader import Run, Worker
from trainprobe.store.run.schema import Kind, Phase, Role

_MONITORS_DELAY = 4  # steps between a NaN and the recording that it sets off, at most
_MOST_STEPS = 50  # that are worth recording in full to find one
_JUMP = 2.0
_JUMPS_SHOWN = 4
_STEPS_SHOWN = 5


def record_again(run: Run, suffix: str, steps: str, **options: str) -> str:
    """The command, or for a run that was recorded from Python the call."""
    words = [word for name, value in {"steps": steps, **options}.items() for word in (f"--{name}", value)]
    given = "".join(f', {name}="{value}"' for name, value in options.items())
    return record_command(run, suffix, *words) or f'with trainprobe.record(RUN, steps="{steps}"{given}): ...'


@dataclasses.dataclass
class _Account:
    message: str
    cause: Cause
    phase: str
    module: str
    command: str = ""
    is_located: bool = True


def explain(run: Run, reading: Reading, root: Root, harm: Harm, ranks: list[int]) -> Finding:
    birth, calls, tensors = root.birth, reading.calls, reading.tensors
    call, tensor = birth.call, birth.tensor
    value = "NaN" if reading.has_nan(tensor) else "Inf" if reading.has_inf(tensor) else "a non-finite value"
    if birth.missing:
        account = _from_elsewhere(run, reading, birth, value)
    else:
        account = (_given if birth.is_given else _made)(run, reading, birth, value)
    is_made = account.is_located and not birth.is_given
    dtype = reading.narrowest(call) if is_made else tensors.dtype[tensor]
    evidence: dict[str, Any] = {
        "phase": account.phase,
        "located": account.is_located,
        "call_index": call,
        "source": calls.source[call],
        "micro_step": calls.micro_step[call],
        "ranks": ranks,
        "cause": account.cause.reason,
        "reached": {"what": str(harm), "step": harm.step, "rank": harm.rank},
        "crossed": list(dict.fromkeys(root.crossed)),
        "became_nan": root.taint.became_nan,
        "came_back": root.taint.came_back if harm.what is Harmed.GRADIENT else "",
        "dtype": dtype,
        "limit": dtypes.largest(dtype),
        "growth": _growth_along_calls(reading, call) if is_made else [],
        "steps": _growth_over_steps(reading, call, run.workers[birth.rank]) if is_made else [],
        "command": account.command,
    }
    if tensors.role[tensor] is not Role.SAMPLE:
        counts = {"nans": int(tensors.nans[tensor]), "infs": int(tensors.infs[tensor])}
        evidence |= {"shape": list(tensors.shape[tensor]), **counts}
    place = birth.rank, birth.step, account.module, calls.op[call], calls.file[call], calls.line[call]
    return Finding("error", account.cause.code, account.message, account.cause.advice, *place, evidence)


def _made(run: Run, reading: Reading, birth: Birth, value: str) -> _Account:
    calls, call = reading.calls, birth.call
    cause, subject = cause_of(reading, birth), calls.op[call]
    if calls.kind[call] in (Kind.UPDATE, Kind.GRADIENT):
        name = "".join(calls.output_names[call][:1])
        place = name if calls.kind[call] == Kind.UPDATE else f"the gradient of {name}"
        message = f"{subject} produces {value} in {place}"
    elif calls.kind[call] == Kind.SUM:
        message = f"the gradient that arrives at {subject} becomes {value}"
    else:
        subject = "the script" if subject == "script" else subject
        subject = f"the backward pass of {subject}" if calls.phase[call] == Phase.BACKWARD else subject
        subject = f"the recomputation of {subject}" if calls.phase[call] == Phase.RECOMPUTE else subject
        message = f"{subject} produces {value} from {'a mask' if birth.mask else 'finite inputs'}"
    is_coarse = reading.step.level == "module" and calls.kind[call] == Kind.OPAQUE
    ranks = {} if run.world_size == 1 else {"ranks": str(birth.rank)}
    command = record_again(run, "api", str(birth.step), **ranks, level="api") if is_coarse else ""
    return _Account(f"{message}: {cause.reason}", cause, reading.phase(call), calls.module[call], command)


def _from_elsewhere(run: Run, reading: Reading, birth: Birth, value: str) -> _Account:
    ranks = format_spans(birth.missing)
    reason = f"no recorded rank sent it, and rank {ranks} was not recorded in step {birth.step}"
    cause = Cause("rank-not-recorded", reason, "Record those ranks too, and copy every node's folder into the run.")
    command = record_again(run, "ranks", str(birth.step), ranks=format_spans({*birth.missing, birth.rank}))
    message = f"{value} arrives through {reading.calls.op[birth.call]}: {reason}"
    return _Account(message, cause, Phase.COMMUNICATION, reading.calls.module[birth.call], command, is_located=False)


def _given(run: Run, reading: Reading, birth: Birth, value: str) -> _Account:
    calls, role, name = reading.calls, reading.tensors.role[birth.tensor], reading.tensors.name[birth.tensor]
    if role is Role.INPUT:
        label = next((n for n, tensor in reading.named_inputs(birth.call).items() if tensor == birth.tensor), "")
        advice = "Check the loader and the normalisation of the data, and drop or fill such samples before the model."
        cause = Cause("non-finite-batch", "it is in the data before any recorded call", advice)
        message = f"the batch holds {value}, in the argument `{label}` of {calls.op[birth.call]}"
        return _Account(message, cause, Phase.INPUT, calls.module[birth.call])
    phase, module = Phase.WEIGHT, owner_of(name) if name else calls.module[birth.call]
    subject = name or ("a weight" if role is Role.PARAMETER else "a tensor from an earlier step")
    if role is Role.SAMPLE:
        phase, subject = Phase.OPTIMIZER, f"the optimizer's state for {''.join(calls.output_names[birth.call][:1])}"
    if birth.step == 0:
        advice = "Check the checkpoint that was loaded, its conversion to this dtype, and the initialisation."
        cause = Cause("non-finite-weight", "it was loaded or initialised with that value", advice)
        return _Account(f"{subject} holds {value} before the first step", cause, phase, module)
    earlier = [step for step in run.workers[birth.rank].steps if step < birth.step]
    if birth.step - 1 in earlier:
        advice = "Look for code that writes to it between two steps: an average of weights, a load, or a hook."
        cause = Cause("non-finite-weight", "no recorded call wrote it", advice)
        return _Account(
            f"{subject} holds {value} that was not there at the end of step {birth.step - 1}", cause, phase, module
        )
    first = max(earlier, default=-1) + 1
    if run.manifest.get("monitor") is not None:
        first = max(first, birth.step - _MONITORS_DELAY)
    advice = "Record the steps before this one."
    if birth.step - first > _MOST_STEPS:
        advice = (
            "Record the steps before this one. `trainprobe monitor` finds the first bad step, if these are too late."
        )
    reason = f"it was made before step {birth.step}, in a step that was not recorded"
    command = record_again(run, "earlier", format_spans(range(max(first, birth.step - _MOST_STEPS), birth.step)))
    cause = Cause("older-than-recording", reason, advice)
    return _Account(f"{subject} already holds {value}: {reason}", cause, phase, module, command, is_located=False)


def _growth_along_calls(reading: Reading, origin: int) -> list[dict[str, Any]]:
    """The start of the chain, the calls at which the largest magnitude rose most, and the origin's input."""
    chain: list[int] = []
    call = origin
    while call >= 0 and (tensor := reading.largest_input(call)) >= 0:
        if reading.tensors.role[tensor] is not Role.VIEW:
            chain.append(tensor)
        call = reading.tensors.call[tensor] if reading.tensors.call[tensor] < call else -1
    chain.reverse()
    rises = {b: reading.peak(b) / max(reading.peak(a), 1e-45) for a, b in itertools.pairwise(chain)}
    jumps = sorted((tensor for tensor, rise in rises.items() if rise >= _JUMP), key=lambda tensor: -rises[tensor])
    shown = {*chain[:1], *jumps[:_JUMPS_SHOWN], *chain[-1:]}
    return [_point(reading, tensor) for tensor in chain if tensor in shown]


def _point(reading: Reading, tensor: int) -> dict[str, Any]:
    tensors, calls, call = reading.tensors, reading.calls, reading.tensors.call[tensor]
    point = {"largest": reading.peak(tensor), "dtype": tensors.dtype[tensor]}
    if call >= 0 and calls.kind[call] == Kind.LOSS:
        return {**point, "tensor": "the loss's own gradient"}
    if call < 0:
        given = "the batch" if tensors.role[tensor] is Role.INPUT else "a tensor of an earlier step"
        return {**point, "tensor": tensors.name[tensor] or given}
    place = {"module": calls.module[call], "op": calls.op[call], "file": calls.file[call], "line": calls.line[call]}
    return {**point, "phase": reading.phase(call), **place}


def _growth_over_steps(reading: Reading, origin: int, worker: Worker) -> list[dict[str, Any]]:
    """The largest input of the same call in some of the steps up to this one, the last two among them."""
    earlier = [number for number in worker.steps if number < reading.number]
    if len(earlier) > _STEPS_SHOWN:
        stride = (len(earlier) - 2) / (_STEPS_SHOWN - 2)
        earlier = [*(earlier[int(place * stride)] for place in range(_STEPS_SHOWN - 2)), *earlier[-2:]]
    identity, points = _identity(reading, origin), []
    turn = _alike(reading, identity).index(origin)
    for number in (*earlier, reading.number):
        other = reading if number == reading.number else Reading(reading.rank, number, worker.steps[number])
        for call in _alike(other, identity)[turn : turn + 1]:
            if (tensor := other.largest_input(call)) >= 0:
                points.append({"step": number, "largest": other.peak(tensor)})
    return points


def _identity(reading: Reading, call: int) -> tuple[Any, ...]:
    calls = reading.calls
    weight = calls.output_names[call] if calls.kind[call] in (Kind.UPDATE, Kind.GRADIENT) else ()
    return calls.op[call], calls.module[call], calls.line[call], calls.phase[call], calls.kind[call], weight


def _alike(reading: Reading, identity: tuple[Any, ...]) -> list[int]:
    return [
        call for call, op in enumerate(reading.calls.op) if op == identity[0] and _identity(reading, call) == identity
    ]
