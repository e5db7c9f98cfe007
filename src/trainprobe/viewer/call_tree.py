"""The calls of one step as a tree of modules, for one run or for two at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from trainprobe.analysis.compare.align.calls import in_target_order
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Calls, Step

PHASES = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
BENCH, TARGET = 0, 1


@dataclasses.dataclass(slots=True)
class Node:
    """A call and its counterpart, or a group that only holds others."""

    label: str
    op: str
    module: str
    sides: list[bool]
    calls: list[int]  # -1 where a side has none
    children: list[Node] = dataclasses.field(default_factory=list)


class Half:
    """One run's calls."""

    def __init__(self, step: Step, partner: Sequence[int]) -> None:
        self.step, self.calls, self.partner = step, step.calls, partner
        self.phases = list(_phases(step.calls))
        self.has_micro_steps = any(step.calls.micro_step)
        self.gradient_rows = {
            self.anchor(call): call
            for call, kind in enumerate(step.calls.kind)
            if kind == Kind.MODULE and step.calls.phase[call] == Phase.BACKWARD
        }

    def anchor(self, call: int) -> int:
        """The forward call that it differentiates or recomputes, or itself."""
        while call >= 0 and self.calls.forward[call] >= 0:
            call = self.calls.forward[call]
        return call

    def holder(self, call: int) -> int:
        return self.anchor(self.calls.parent[self.anchor(call)])


def _phases(calls: Calls) -> Iterator[str]:
    """A collective belongs to the phase that it interrupts."""
    latest = Phase.FORWARD
    for phase in calls.phase:
        latest = phase if phase in PHASES else Phase.BACKWARD if phase == Phase.RECOMPUTE else latest
        yield latest


class CallTree:
    """In the target's order. A call of the benchmark's own stands after the pair that precedes it."""

    def __init__(self, halves: dict[int, Half], phase: str) -> None:
        self._halves, self._phase = halves, phase
        self._root = self._group("")
        self._known: dict[Hashable, Node] = {}
        of_bench = halves[BENCH].partner if BENCH in halves else ()
        for is_targets, call in in_target_order(of_bench, halves[TARGET].calls.count):
            side = TARGET if is_targets else BENCH
            half = halves[side]
            if half.phases[call] != phase:
                continue
            if half.calls.kind[call] != Kind.MODULE:
                self._home(side, call).children.append(self._leaf(side, call))
            elif half.calls.forward[call] < 0:
                self._module(side, call)

    def walk(self) -> Iterator[tuple[int, Node]]:
        """Each node before those inside it, with the number of the one around it, or -1."""
        waiting, count = [(-1, child) for child in reversed(self._root.children)], 0
        while waiting:
            parent, node = waiting.pop()
            yield parent, node
            waiting += [(count, child) for child in reversed(node.children)]
            count += 1

    def _group(self, label: str, module: str = "") -> Node:
        return Node(label, "", module, [BENCH in self._halves, True], [-1, -1])

    def _pair(self, side: int, call: int) -> list[int]:
        partner = self._halves[side].partner[call]
        return [partner, call] if side == TARGET else [call, partner]

    def _leaf(self, side: int, call: int) -> Node:
        calls, pair = self._halves[side].calls, self._pair(side, call)
        kind, label = calls.kind[call], calls.op[call].rpartition(".")[2]
        if kind in (Kind.GRADIENT, Kind.UPDATE):
            label = "".join(calls.output_names[call][:1]).rpartition(".")[2] or label
        elif kind == Kind.SUM:
            label = "sum of gradients"
        elif calls.phase[call] == Phase.RECOMPUTE:
            label += " (recomputed)"
        return Node(label, calls.op[call], calls.module[call], [own >= 0 for own in pair], pair)

    def _home(self, side: int, call: int) -> Node:
        half = self._halves[side]
        if (holder := half.holder(call)) >= 0:
            return self._module(side, holder)
        calls, home = half.calls, self._root
        if half.has_micro_steps and self._phase != Phase.OPTIMIZER:
            home = self._inside(home, f"micro-step {calls.micro_step[call]}")
        if calls.kind[call] == Kind.GRADIENT:
            home = self._inside(home, "gradients of the weights")
        if calls.kind[call] in (Kind.GRADIENT, Kind.UPDATE) and calls.module[call]:
            parts = calls.module[call].split(".")
            for depth, part in enumerate(parts):
                home = self._inside(home, part, ".".join(parts[: depth + 1]))
        return home

    def _inside(self, home: Node, label: str, module: str = "") -> Node:
        if (group := self._known.get((id(home), label))) is None:
            group = self._known[id(home), label] = self._group(label, module)
            home.children.append(group)
        return group

    def _module(self, side: int, call: int) -> Node:
        pair = self._pair(side, call)
        if side == BENCH and pair[TARGET] >= 0:
            side, call = TARGET, pair[TARGET]
        if (node := self._known.get((side, call))) is None:
            home, calls = self._home(side, call), self._halves[side].calls
            path, op = calls.module[call], calls.op[call]
            label = path.removeprefix(f"{home.module}.") if path != home.module else op.rpartition(".")[2]
            shown = [
                own if own < 0 or self._phase != Phase.BACKWARD else self._halves[which].gradient_rows.get(own, -1)
                for which, own in enumerate(pair)
            ]
            node = self._known[side, call] = Node(label or op, op, path, [own >= 0 for own in pair], shown)
            home.children.append(node)
        return node
