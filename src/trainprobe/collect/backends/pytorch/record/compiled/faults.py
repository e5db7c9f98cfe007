"""Placing a miscompilation, and describing its smallest failing part for a reproducer."""

from __future__ import annotations

import dataclasses
import math
import operator
import re
import time
import weakref
from typing import Any, NamedTuple

import torch

from trainprobe.collect.backends.pytorch.arguments import to_json
from trainprobe.collect.backends.pytorch.compiled.agreement import Gap
from trainprobe.collect.backends.pytorch.compiled.evaluation import Evaluation, Tensors
from trainprobe.collect.backends.pytorch.compiled.narrowing import Narrowed, narrow
from trainprobe.collect.backends.pytorch.compiled.program import Op, Slot
from trainprobe.collect.backends.pytorch.hooks.compiled import Graph
from trainprobe.collect.backends.pytorch.operators import operator_name
from trainprobe.collect.backends.pytorch.record.tensor_registry import dtype_name
from trainprobe.collect.callsite import Site
from trainprobe.common.module_paths import common_module
from trainprobe.errors import notify
from trainprobe.store.run.schema import CallRow, Phase

_SECONDS = 240.0  # for a whole job. Other ranks wait meanwhile, and NCCL gives up after 600.
_LISTED = 8
_IN_PLACE = re.compile(r".*[^_]_|i(add|sub|mul|truediv|pow)|setitem|(batch|instance)_norm")
_HOLDS_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")


class Places(NamedTuple):
    """What was recorded for the values of one call of a graph."""

    rows: dict[Slot, CallRow]
    numbers: dict[Slot, int]


class Fault(NamedTuple):
    module: str
    site: Site
    details: dict[str, Any]  # for the arguments of its row
    replay: str
    is_confirmed: bool  # a part of the graph fails alone


class Faults:
    """A graph is narrowed once for each direction, however many layers and steps use it."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Graph, dict[bool, Narrowed | None]] = weakref.WeakKeyDictionary()
        self._failed: weakref.WeakSet[Graph] = weakref.WeakSet()  # could not be compiled again
        self._seconds = _SECONDS

    def find(
        self,
        graph: Graph,
        evaluation: Evaluation,
        places: Places,
        compiled: Tensors,
        gaps: dict[int, Gap],
        seeds: Tensors | None,
    ) -> Fault:
        known, is_backward = self._known.setdefault(graph, {}), seeds is not None
        if is_backward and known.get(False) is not None:  # a wrong result has a wrong gradient
            is_backward = False
        if is_backward not in known and self._seconds > 0:
            if self._seconds == _SECONDS:
                notify("a compiled graph differs from eager code; compiling parts of it to find where")
            start = time.monotonic()
            try:
                found = narrow(evaluation, graph.backend, compiled, gaps, seeds, self._seconds)
                known[is_backward] = found and dataclasses.replace(found, inputs=_described(found.inputs))
            except Exception:  # the fault stands
                known[is_backward] = None
                self._failed.add(graph)
            self._seconds -= time.monotonic() - start
        found = known.get(is_backward)
        is_backward = seeds is not None if found is None else found.is_backward
        ops = evaluation.program.ops if found is None else found.part.ops
        rows = [places.rows[op.slot] for op in ops if op.slot in places.rows]
        details: dict[str, Any] = {"backend": getattr(graph.backend, "compiler_name", ""), "operators": len(rows)}
        details["narrowed"] = "no" if found is None else "fully" if found.is_smallest else "partly"
        details["is_out_of_time"], details["has_failed"] = self._seconds <= 0, graph in self._failed
        details["graph"], details["phase"] = len(places.rows), Phase.BACKWARD if is_backward else Phase.FORWARD
        if not rows:
            return Fault("", ("", 0), details, "", found is not None)
        # The wrong value first shows in the last of them, and the wrong gradient in the first.
        row = rows[0 if is_backward else -1]
        is_placed = found is not None and found.is_smallest
        module = row.module if is_placed else common_module([own.module for own in rows])
        details |= {"operator": row.op} if is_placed else {}
        details["calls"] = [own.op for own in rows[:_LISTED]]
        replay = "" if found is None else _replay(found, graph, evaluation, places, is_backward)
        return Fault(module, (row.file, row.line), details, replay, found is not None)


def _described(value: Any) -> Any:
    """What inputs can be generated from. Of integers it is the leading bit of the largest, as in a fingerprint."""
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return [_described(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    found = {"dtype": dtype_name(value.dtype), "shape": list(value.shape), "strides": list(value.stride())}
    found |= {"device": value.device.type, "requires_grad": value.requires_grad}
    values = value.detach().abs().float() if value.is_complex() else value.detach().float()
    values = values[values.isfinite() & (values.abs() < 1e30)]
    if not values.numel():
        return _Input(found | {"mean": 0.0, "deviation": 0.0, "is_positive": False, "below": 1})
    if not (value.is_floating_point() or value.is_complex()):
        return _Input(found | {"below": 2 ** max(0, int(values.max()).bit_length() - 1) + 1})
    moments = {"mean": _rounded(float(values.mean())), "deviation": _rounded(float(values.std(unbiased=False)))}
    return _Input(found | moments | {"is_positive": bool(values.min() >= 0)})


def _rounded(number: float) -> float:
    return float(f"{number:.1e}") if math.isfinite(number) else 0.0


@dataclasses.dataclass
class _Input:
    description: dict[str, Any]


def _replay(found: Narrowed, graph: Graph, evaluation: Evaluation, places: Places, is_backward: bool) -> str:
    """Empty if an operator or an argument has no such form."""
    part, inputs = found.part, list[dict[str, Any]]()
    given = dict(zip(part.inputs, found.inputs, strict=True))
    made = {op.slot: place for place, op in enumerate(part.ops)}
    known: dict[int, int] = {}

    def encode(value: Any, number: int = -1) -> Any:
        if isinstance(value, Slot):
            return {"result": made[value]} if value in made else encode(given[value], places.numbers.get(value, -1))
        if isinstance(value, _Input):
            if known.setdefault(id(value), len(inputs)) == len(inputs):
                inputs.append(value.description | {"tensor": number})
            return {"input": known[id(value)]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
        if isinstance(value, slice):
            return {"slice": [encode(end) for end in (value.start, value.stop, value.step)]}
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
            return {"constant": str(value).rpartition(".")[2]}
        if isinstance(value, torch.device):
            return {"device": value.type}
        if value is Ellipsis:
            return {"ellipsis": None}
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError

    def described(op: Op) -> dict[str, Any]:
        modes = evaluation.state.modes
        autocasts = [(device, encode(dtype), is_on) for device, dtype, is_on in modes.autocasts + op.modes.autocasts]
        arguments = {"args": [encode(arg) for arg in op.args], "kwargs": {k: encode(v) for k, v in op.kwargs.items()}}
        grad = modes.grad if op.modes.grad is None else op.modes.grad
        return {"op": _public_name(op), **arguments, "grad": grad, "autocasts": autocasts}

    try:
        ops = [described(op) for op in part.ops]
    except TypeError:
        return ""
    options = getattr(graph.backend, "config", {})
    options = {name: value for name, value in options.items() if isinstance(value, int | float | str)}
    backend = {"backend": getattr(graph.backend, "compiler_name", ""), "options": options, "dynamic": part.is_dynamic}
    check = {"backward": is_backward, "allowed": min(found.gap.allowed / (found.gap.norm or 1.0), 1.0)}
    writes = any(_IN_PLACE.fullmatch(op.name) or op.kwargs.get("inplace") for op in part.ops)
    outputs = [made[slot] for slot in part.outputs]
    return to_json(backend | check | {"ops": ops, "inputs": inputs, "outputs": outputs, "writes": writes})


def _public_name(op: Op) -> str:
    if op.name in _HOLDS_DATA:
        raise TypeError
    if isinstance(op.target, str):
        return f"torch.Tensor.{op.target}"
    if op.target is getattr or getattr(operator, op.name, None) is op.target:
        return f"operator.{op.name}"
    return operator_name(op.target)
