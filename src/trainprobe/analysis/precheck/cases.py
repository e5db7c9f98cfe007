"""Choosing the calls of a run that are checked."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from trainprobe.numerics import fingerprint
from trainprobe.replay.calls import Call
from trainprobe.replay.signatures import Signatures
from trainprobe.store.run.schema import Kind, Phase, Role

if TYPE_CHECKING:
    from trainprobe.store.steps.step import Step

_PRODUCTS = re.compile(
    r"(?i)linear|dense|matmul|mm$|grouped_mm|mv$|dot|einsum|conv(?!ert)|attention|attn|lstm|gru$|gru_|rnn"
)


@dataclasses.dataclass(frozen=True)
class Recorded:
    """What a run tells of one tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    number: int = -1  # -1 for memory that the call only fills
    file: str = ""  # that holds all of it
    norm: float = 0.0
    largest: float = 0.0  # of its ordinary values
    infinities: int = 0
    extremes: int = 0
    values: tuple[float, ...] | None = None  # a tiny tensor's


@dataclasses.dataclass
class Case:
    """One call, with its gradient if that was taken."""

    call: Call
    signature: int
    arguments: dict[str, Any]  # by name
    inputs: list[Recorded]
    outputs: list[Recorded]
    arriving: dict[int, Recorded]  # gradients, by output
    leaving: dict[int, list[Recorded]]  # the parts of each input's gradient
    is_stored: bool
    is_random: bool
    obstacle: str  # why it cannot be checked, where the run alone tells
    folder: str
    device: str
    loss_scale: float
    rank: int
    step: int
    module: str
    file: str
    line: int

    @property
    def is_product(self) -> bool:
        return is_product(self.call.op)

    @property
    def is_scaled_product(self) -> bool:
        return bool(re.search("scaled_(grouped_)?mm", self.call.op))

    def describe_inputs(self) -> str:
        return ", ".join(f"{tensor.dtype}[{'x'.join(map(str, tensor.shape))}]" for tensor in self.inputs[:6])


def is_product(op: str) -> bool:
    return bool(_PRODUCTS.search(op.rpartition(".")[2]))


class Planner:
    """Stored results are judged in each step and on each rank, since a fault may come later or lie in one chip.

    Generated inputs serve all steps and ranks.
    """

    def __init__(self, *, is_online: bool) -> None:
        self._is_online = is_online
        self._numbers: dict[Hashable, int] = {}
        self._seen = Signatures()
        self._stored: set[int] = set()
        self._cases: list[Case] = []

    def add(self, step: Step, rank: int, number: int) -> None:
        calls, tensors = step.calls, step.tensors
        backward_rows: dict[int, list[int]] = {}
        for row, (kind, phase) in enumerate(zip(calls.kind, calls.phase, strict=True)):
            if phase == Phase.BACKWARD and kind in (Kind.API, Kind.FUNCTION):
                backward_rows.setdefault(calls.forward[row], []).append(row)
        for row in _forward_rows(step):
            inputs = _own_inputs(step, row)
            shapes = tuple((tensors.dtype[tensor], tensors.shape[tensor]) for tensor in inputs)
            key = calls.op[row], calls.replay[row] or calls.args[row], shapes
            signature = self._numbers.setdefault(key, len(self._numbers))
            read = [tensor for slot, tensor in enumerate(inputs) if slot != _blank(step, row)]
            is_stored = all(tensors.whole[tensor] for tensor in (*read, *calls.outputs[row]))
            # A gradient is stored without the loss scale, whether or not the job had removed it by then.
            is_stored &= step.loss_scale == 1 or not any(_is_gradient(step, tensor) for tensor in inputs)
            backward = _usable_backward(step, row, backward_rows.get(row, []), is_stored)
            magnitudes = [tensors.absmax[tensor] for tensor in inputs]
            # What a call with its gradient has shown, one without need not show again.
            places = [(rank, number), None] if is_stored else [None]
            scopes = [(scope, place) for place in places for scope in range(1 + (backward >= 0))]
            admitted = [self._seen.admit((signature, scope), magnitudes) for scope in scopes]
            if admitted[int(backward >= 0)]:
                self._cases.append(_case(step, row, backward, signature, is_stored, (rank, number)))
                self._stored.update([signature] * is_stored)

    def cases(self) -> list[Case]:
        """A run made for the pre-check has stored what there is to see of a signature."""
        return [c for c in self._cases if c.is_stored or not (self._is_online and c.signature in self._stored)]


def _forward_rows(step: Step) -> Iterator[int]:
    calls, roles = step.calls, step.tensors.role
    for row, (kind, phase) in enumerate(zip(calls.kind, calls.phase, strict=True)):
        is_call = kind in (Kind.API, Kind.FUNCTION) and phase in (Phase.FORWARD, Phase.OPTIMIZER)
        if is_call and any(roles[tensor] != Role.UNREAD for tensor in calls.outputs[row]):
            yield row


def _blank(step: Step, row: int) -> int:
    """The place of an input in uninitialised memory that the call only fills, or -1."""
    replay = step.calls.replay[row]
    return int(json.loads(replay).get("blank", -1)) if '"blank"' in replay else -1


def _is_gradient(step: Step, tensor: int) -> bool:
    maker: int = step.tensors.call[tensor]
    return maker >= 0 and (step.calls.phase[maker] == Phase.BACKWARD or step.calls.kind[maker] == Kind.GRADIENT)


def _own_inputs(step: Step, row: int) -> list[int]:
    """A custom function's row also lists the results of the calls inside it."""
    named = zip(step.calls.input_names[row], step.calls.inputs[row], strict=False)
    return [tensor for name, tensor in named if not name.startswith("result.")]


def _usable_backward(step: Step, forward: int, rows: list[int], is_stored: bool) -> int:
    """The row that holds the call's whole gradient and nothing else, or -1."""
    calls, tensors = step.calls, step.tensors
    if not rows or calls.input_names[rows[0]] != calls.input_names[rows[-1]]:
        return -1
    row, inputs = rows[0], _own_inputs(step, forward)
    arriving, leaving = calls.input_names[row], calls.output_names[row]
    names = calls.input_names[forward][: len(inputs)]
    if not arriving or not all(re.fullmatch(r"grad(\.\d{1,6})?", name) for name in arriving):
        return -1
    if (blank := _blank(step, forward)) >= 0:
        shapes = (tensors.shape[own[0]] for own in (calls.inputs[row], calls.outputs[forward]))
        if names[blank] in leaving or len(set(shapes)) > 1:
            return -1
    for name, tensor in zip(leaving, calls.outputs[row], strict=False):
        # A write through a view sends its gradient to the view's base.
        if name not in names or tensors.shape[tensor] != tensors.shape[inputs[names.index(name)]]:
            return -1
        # x and x.detach() are one recorded tensor, and which of them has the gradient is not recorded.
        twins = [slot for slot, other in enumerate(inputs) if other == inputs[names.index(name)]]
        if any(f'{{"tensor":{slot}}}' in calls.replay[forward] for slot in twins[1:]):
            return -1
    if is_stored and not all(tensors.whole[tensor] for tensor in (*calls.inputs[row], *calls.outputs[row])):
        return -1
    return -1 if any(tensors.nans[tensor] or tensors.infs[tensor] for tensor in calls.inputs[row]) else row


def _recorded(step: Step, name: str, number: int) -> Recorded:
    tensors = step.tensors
    size = tensors.size[number]
    is_whole = size <= fingerprint.SKETCH and not tensors.is_coded[number]
    return Recorded(
        name,
        tensors.dtype[number],
        tensors.shape[number],
        number,
        tensors.whole[number],
        tensors.norm[number],
        tensors.absmax[number],
        int(tensors.infs[number]),
        int(tensors.extremes[number]),
        tuple(tensors.sketch[number, :size].tolist()) if is_whole else None,
    )


def _drops(op: str, arguments: dict[str, Any]) -> bool:
    """A device may draw from a generator that the recorder does not see."""
    is_dropout = "dropout" in op and arguments.get("training", arguments.get("train")) is True
    return bool(arguments.get("p" if is_dropout else "dropout_p"))


def _case(step: Step, row: int, backward: int, signature: int, is_stored: bool, when: tuple[int, int]) -> Case:
    calls = step.calls
    op, numbers = calls.op[row], _own_inputs(step, row)
    names = calls.input_names[row][: len(numbers)]
    inputs = [_recorded(step, name, number) for name, number in zip(names, numbers, strict=True)]
    output_names = calls.output_names[row] or ("",)
    outputs = [_recorded(step, name, number) for name, number in zip(output_names, calls.outputs[row], strict=True)]
    if (blank := _blank(step, row)) >= 0:
        inputs[blank] = Recorded(names[blank], outputs[0].dtype, outputs[0].shape)
        del numbers[blank]
    arriving: dict[int, Recorded] = {}
    leaving: dict[int, list[Recorded]] = {}
    if backward >= 0:
        for name, number in zip(calls.input_names[backward], calls.inputs[backward], strict=True):
            arriving[int(name.partition(".")[2] or 0)] = _recorded(step, name, number)
        for name, number in zip(calls.output_names[backward], calls.outputs[backward], strict=True):
            leaving.setdefault(names.index(name), []).append(_recorded(step, name, number))
    arguments = json.loads(calls.args[row])
    replay = json.loads(calls.replay[row] or '{"args": [], "kwargs": {}}')
    call = Call(
        op,
        list(replay["args"]),
        dict(replay["kwargs"]),
        tuple(tensor.dtype for tensor in inputs),
        tuple(names.index(name) for name in output_names if name in names),
        tuple(leaving),
        replay.get("autocast"),
        {int(slot): tuple(strides) for slot, strides in replay.get("strides", {}).items()},
        step.reduced_precision["conv" if "conv" in op.lower() else "matmul"] if is_product(op) else None,
    )
    obstacle = (
        "" if calls.replay[row] else "the run does not hold its arguments in full, as it never does for a DTensor"
    )
    if any(step.tensors.role[number] == Role.UNREAD for number in (*numbers, *calls.outputs[row])):
        obstacle = "it works on uninitialised memory, or on tensors that cannot be read"
    if any("complex" in tensor.dtype for tensor in (*inputs, *outputs)):
        obstacle = "it works on complex numbers"
    return Case(
        call,
        signature,
        arguments,
        inputs,
        outputs,
        arriving,
        leaving,
        is_stored,
        bool(calls.random_state[row]) or _drops(op, arguments),
        obstacle,
        step.folder.path,
        step.device,
        step.loss_scale,
        *when,
        calls.module[row],
        calls.file[row],
        calls.line[row],
    )
