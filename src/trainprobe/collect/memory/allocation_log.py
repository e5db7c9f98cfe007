"""From an allocator's events, and the calls around them, to the blocks of each step."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trainprobe.store.run.memory import KINDS, Block, Facts, ModuleCall, Timeline, total_of

_FIRST_KIND = {"forward": "temporary", "backward": "temporary", "optimizer": "temporary", "recompute": "activation"}
_WEIGHTS = KINDS[:3]  # in the order in which they win a block that two of them claim


@dataclasses.dataclass(slots=True)
class Held(Block):
    sequence: int = -1  # of the autograd node that its call made
    exists: Callable[[], bool] | None = None  # for a block whose release no allocator will report

    def carried(self) -> Held:
        own = (self.address, self.bytes, self.kind, self.module, self.phase, self.op, self.file, self.line, self.step)
        return Held(*own, sequence=self.sequence, exists=self.exists)


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    """An operator, a module, a backward node or any other stretch. What it leaves empty, its caller's decides."""

    op: str
    file: str = ""
    line: int = 0
    module: str | None = None
    phase: str = ""
    kind: str = ""  # of what it allocates
    reads: Sequence[int] = ()  # addresses
    sequence: int = -1  # the number of the next autograd node; for a node, its own
    is_module: bool = False
    is_node: bool = False
    made_node: bool = False
    frees_as: str = ""
    begin: int = 0
    touched: list[Held] = dataclasses.field(default_factory=list)


class Tag(NamedTuple):
    address: int
    kind: str
    module: str | None = None


class AllocationLog:
    def __init__(self, *, on_host: bool) -> None:
        self.device = "cpu"
        self.step = 0
        self.live: dict[int, Held] = {}
        self.stack = [Call("", phase="setup")]
        self.last_node: Call | None = None
        self._on_host = on_host
        self._events = [(0, 0, 0, "setup")]
        self._start_timeline()

    def _start_timeline(self) -> None:
        self._events = self._events[-1:]
        self._blocks = list(self.live.values())
        self._forward: list[Held] = []  # born since the last backward pass began
        self._modules: list[tuple[Call, int]] = []
        self._sequences: list[int] = []
        self._makers: list[Call] = []
        for call in self.stack:
            call.begin, call.touched = 0, []

    @property
    def tick(self) -> int:
        return len(self._events) - 1

    def set_phase(self, phase: str) -> None:
        self.stack[0].phase = phase

    def follows(self, device: str) -> bool:
        """The host is followed until the first accelerator allocates."""
        if device != self.device and self.device == "cpu" and not self._on_host:
            self.device, self.live, self._events = device, {}, [(0, 0, 0, self.stack[-1].phase)]
            self._start_timeline()
        return device == self.device

    def enter(self, call: Call) -> None:
        outer, call.begin = self.stack[-1], self.tick
        if call.is_node:
            self.last_node = call
            if call.sequence >= 0 and (place := bisect.bisect_right(self._sequences, call.sequence)):
                maker = self._makers[place - 1]
                call.file, call.line, call.module = maker.file, maker.line, maker.module
                call.touched = [] if maker.is_module else [block for block in maker.touched if block.died < 0]
        else:
            call.touched = [block for address in call.reads if (block := self.live.get(address)) is not None]
            if call.sequence >= 0 and (not self._sequences or call.sequence >= self._sequences[-1]):
                self._sequences.append(call.sequence)
                self._makers.append(call)
        if not call.file:
            call.file, call.line = outer.file, outer.line
        call.module = outer.module if call.module is None else call.module
        call.kind, call.frees_as = call.kind or outer.kind, call.frees_as or outer.frees_as
        if outer.phase in ("backward", "recompute") and call.phase == "forward":
            call.phase = "recompute"
        call.phase = call.phase or outer.phase
        if call.phase == "backward" and self._forward:
            self._name_activations()
        if not call.is_module:
            for block in call.touched:
                self._use(block, call.begin)
        self.stack.append(call)

    def leave(self, call: Call) -> None:
        if call not in self.stack:
            return
        self.stack.remove(call)  # two threads of a backward pass need not nest
        tick = self.tick
        if call.is_module:
            if call.phase == "forward" and call.module:
                self._modules.append((call, tick))
            return
        for block in call.touched:
            if block.first_use >= 0:
                block.last_use = tick
                if call.phase == "forward":
                    block.last_forward_use = tick

    @staticmethod
    def _use(block: Held, tick: int) -> None:
        if block.first_use < 0:
            block.first_use = tick
        elif tick - block.last_use > block.idle_until - block.idle_from:
            block.idle_from, block.idle_until = block.last_use, tick
        block.last_use = tick

    def _name_activations(self) -> None:
        for block in self._forward:
            if block.died < 0 and block.kind in ("temporary", "other"):
                block.kind = "activation"
        self._forward = []

    def allocate(self, address: int, size: int, time_ns: int, allocated: int, reserved: int) -> None:
        call = self.stack[-1]
        self._events.append((time_ns, allocated, reserved, call.phase))
        self._retire(address, self.tick)
        kind = call.kind or _FIRST_KIND.get(call.phase, "other" if call.file else "unknown")
        block = Held(address, size, kind, call.module, call.phase, call.op, call.file, call.line, self.step, self.tick)
        block.sequence = call.sequence if call.made_node else -1
        self.live[address] = block
        self._blocks.append(block)
        if not call.is_module:
            call.touched.append(block)
        if call.phase == "forward":
            self._forward.append(block)

    def free(self, address: int, time_ns: int, allocated: int, reserved: int) -> None:
        call = self.stack[-1]
        self._events.append((time_ns, allocated, reserved, call.phase))
        if (block := self._retire(address, self.tick)) is not None:
            block.freed_by = call.frees_as

    def _retire(self, address: int, tick: int) -> Held | None:
        if (block := self.live.pop(address, None)) is not None:
            block.died = tick
        return block

    def adopt(self, address: int, size: int, exists: Callable[[], bool]) -> None:
        """Memory from before the tracking began, or from no allocator, such as a mapped file's."""
        if address not in self.live:
            self.live[address] = Held(address, size, "other", phase="setup", op="(untracked)", exists=exists)
            self._blocks.append(self.live[address])

    def forget(self, address: int) -> None:
        """A block that was adopted at an address that it has left since."""
        if (block := self.live.get(address)) is not None and not block.born:
            self._retire(address, 0)

    def tag(self, tags: Iterable[Tag]) -> None:
        for address, kind, module in tags:
            if (block := self.live.get(address)) is None:
                continue
            if kind in _WEIGHTS:
                if block.kind not in _WEIGHTS or _WEIGHTS.index(kind) < _WEIGHTS.index(block.kind):
                    block.kind, block.module = kind, module
            elif block.kind in ("temporary", "other", "unknown") and block.phase != "forward":
                block.kind = kind

    def _retire_unreported(self) -> None:
        """Another thread's release goes unseen, but shows when the address is handed out again."""
        for block in [block for block in self.live.values() if block.exists is not None and not block.exists()]:
            self._retire(block.address, self.tick)
        live = sorted(self.live.values(), key=lambda block: block.address)
        starts, ends = [block.address for block in live], [block.address + block.bytes for block in live]
        for newer in (block for block in self._blocks if block.born):
            place = bisect.bisect_left(starts, newer.address + newer.bytes) - 1
            while place >= 0 and (ends[place] > newer.address or starts[place] >= newer.address):
                if live[place].born < newer.born and live[place].died < 0 and live[place].exists is None:
                    self._retire(starts[place], newer.born)
                place -= 1

    def cut(self) -> Timeline:
        """What has happened since the last cut."""
        self._retire_unreported()
        self._name_activations()
        ticks = len(self._events)
        for block in self.live.values():
            block.died = ticks
        blocks = sorted(self._blocks, key=lambda block: block.born)
        times, allocated, reserved, phases = zip(*self._events, strict=True)
        own_total = total_of([(block.born, block.died, block.bytes) for block in blocks], ticks)
        rows = {id(block): row for row, block in enumerate(blocks)}
        calls = [
            ModuleCall(call.module or "", call.begin, end, [rows[id(block)] for block in call.touched])
            for call, end in self._modules
        ]
        moments = np.array(times, np.int64)
        moments[0] = moments[0] or moments[min(1, ticks - 1)]
        timeline = Timeline(
            Facts(self.device, self.step),
            moments,
            np.array(allocated, np.int64) if self.device != "cpu" and any(allocated) else own_total,
            np.array(reserved, np.int64) * (self.device != "cpu"),  # shared memory reports a block's size as reserved
            list(phases),
            list(blocks),
            calls,
        )
        self.live = {address: block.carried() for address, block in self.live.items()}
        self._start_timeline()
        return timeline
