"""How large the values had become: along the calls that fed the origin, and over the steps before it."""

from __future__ import annotations

import itertools
from typing import Any

from trainprobe.analysis.overflow.reading import Reading
from trainprobe.store.run.reader import Worker
from trainprobe.store.run.schema import Kind, Role

_JUMP = 2.0
_JUMPS_SHOWN = 4
_STEPS_SHOWN = 5


def largest_input(reading: Reading, call: int) -> int:
    """-1 if the call has no input but masks."""
    inputs = reading.calls.inputs[call][1:2] if reading.calls.kind[call] == Kind.UPDATE else reading.inputs(call)
    values = [
        tensor
        for tensor in reading.floats(inputs)
        if reading.tensors.role[tensor] is not Role.SAMPLE and not reading.is_filled_like_a_mask(tensor)
    ]
    return max(values, key=reading.peak, default=-1)


def along_calls(reading: Reading, origin: int) -> list[dict[str, Any]]:
    """The start of the chain, the calls at which the largest magnitude rose most, and the origin's input."""
    chain: list[int] = []
    call = origin
    while call >= 0 and (tensor := largest_input(reading, call)) >= 0:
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


def over_steps(reading: Reading, origin: int, worker: Worker) -> list[dict[str, Any]]:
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
            if (tensor := largest_input(other, call)) >= 0:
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
