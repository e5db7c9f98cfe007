"""What a snapshot's stacks tell of a block: its line, operator, phase and kind."""

from __future__ import annotations

import bisect
import re
from typing import Any

from trainprobe.store.run.memory import Block

MAX_FRAMES = 1000
_LIBRARY = re.compile(r"/(torch|torch_npu)/|/lib/python[\d.]+/(?!(site|dist)-packages)|^<")
_OPERATOR = re.compile(r"at::_ops::(\w+?)(_[A-Z]\w*|_memory_format|_dtype\w*)?::call|generated::(\w+)::apply")
# The first that fits any frame, as "file function", gives the phase and the kind.
_RULES = [
    (re.compile(pattern), phase, kind)
    for pattern, phase, kind in (
        (r"c10d::Reducer|torch/distributed/|/distributed\.py _(ddp_init_helper|pre_forward)", "", "communication"),
        (r"autograd::Engine::|torch/autograd/\w+\.py (backward|grad|_engine_run_backward)$", "backward", "temporary"),
        (r"nn/modules/module\.py _call_impl$", "forward", "temporary"),
        (r"torch/optim/", "optimizer", "temporary"),
        (r"nn/modules/\w+\.py (_apply|__init__)$", "setup", "parameter"),
    )
]
_Described = tuple[str, None, str, str, str, int]


class Stacks:
    def __init__(self) -> None:
        self._frames: dict[int, tuple[int, str, str, int]] = {}
        self._stacks: dict[tuple[int, ...], _Described] = {}

    def block(self, address: int, size: int, frames: Any) -> Block:
        """A pickle holds each distinct frame once, so its identity is its key."""
        if frames is None:
            return Block(address, size)
        key = tuple(map(id, frames := frames[:MAX_FRAMES]))
        if key not in self._stacks:
            self._stacks[key] = self._describe(frames)
        return Block(address, size, *self._stacks[key])

    def _frame(self, frame: Any) -> tuple[int, str, str, int]:
        """Its first rule, the operator that it names, and its place if it is the user's."""
        if id(frame) not in self._frames:
            file, name, line = frame["filename"], frame["name"], frame["line"]
            if (type(file), type(name), type(line)) != (str, str, int):
                raise ValueError("a frame has no file, function or line")
            file, name = file[:4096].replace("\\", "/"), name[:500]
            rule = next((n for n, rule in enumerate(_RULES) if rule[0].search(f"{file} {name}")), len(_RULES))
            is_python = file.endswith(".py") or file.startswith("<") or "ipykernel" in file
            is_own = is_python and (not _LIBRARY.search(file) or file.startswith("<ipython"))
            match = _OPERATOR.search(name)
            op = match[1] or match[3] if match else name if file.endswith("torch/nn/functional.py") else ""
            self._frames[id(frame)] = rule, op, file if is_own else "", line if 0 <= line < 2**31 else 0
        return self._frames[id(frame)]

    def _describe(self, frames: list[Any]) -> _Described:
        described = list(map(self._frame, frames))
        if not described:
            return "unknown", None, "", "", "", 0
        own = next((place for place, frame in enumerate(described) if frame[2]), len(described))
        # A wrapper's frames lie around a whole model, so only those below the user's line speak of communication.
        rules = {rule for place, (rule, *_) in enumerate(described) if rule or place < own} - {len(_RULES)}
        phase = next((_RULES[rule][1] for rule in sorted(rules) if rule), "other")
        op = next((frame[1] for frame in reversed(described[:own]) if frame[1]), "")
        file, line = described[own][2:] if own < len(described) else ("", 0)
        return _RULES[min(rules)][2] if rules else "other", None, phase, op, file, line


def settle_kinds(blocks: list[Block], ticks: int) -> None:
    """What outlives its phase is no temporary. Without C++ frames, a backward pass has no stack at all."""
    if any(block.phase == "forward" for block in blocks) and not any(block.phase == "backward" for block in blocks):
        for block in blocks:
            if block.born and block.kind == "unknown":
                block.kind, block.phase = "temporary", "backward"
    births = {
        "forward": [block.born for block in blocks if block.phase == "backward"],
        "backward": [block.born for block in blocks if block.phase in ("forward", "optimizer")],
        "optimizer": [block.born for block in blocks if block.phase == "forward"],
    }
    lasting = {"forward": "activation", "backward": "gradient", "optimizer": "optimizer_state"}
    for block in blocks:
        if block.kind == "temporary":
            later = births[block.phase]
            place = bisect.bisect_right(later, block.born)
            if block.died > (later[place] if place < len(later) else ticks - 1):
                block.kind = lasting[block.phase]
