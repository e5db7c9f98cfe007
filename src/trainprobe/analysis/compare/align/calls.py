"""Which call of the target corresponds to which call of the benchmark."""

from __future__ import annotations

import array
import collections
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.dense_experts import calls_in_rerouted_experts
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.align.sequences import align
from trainprobe.analysis.compare.distance import distance
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Calls, Step

_BY_PARAMETER = (Kind.GRADIENT, Kind.UPDATE)


def _in_tree(calls: Calls, call: int) -> bool:
    return calls.forward[call] < 0 and calls.kind[call] not in (*_BY_PARAMETER, Kind.COMPILED)


def _children(calls: Calls, shared_modules: set[str], lone_roots: set[int]) -> dict[int, list[int]]:
    """The call tree. A module that the other run lacks is dissolved into its parent."""
    children: dict[int, list[int]] = collections.defaultdict(list)
    dissolved: dict[int, int] = {}
    for call in range(calls.count):
        if _in_tree(calls, call):
            parent = dissolved.get(calls.parent[call], calls.parent[call])
            # A wrapper such as DDP has the path of the module that it wraps.
            is_module = calls.kind[call] == Kind.MODULE
            repeats_parent = is_module and parent >= 0 and calls.module[call] == calls.module[parent]
            if is_module and (repeats_parent or call in lone_roots or calls.module[call] not in shared_modules):
                dissolved[call] = parent
            else:
                children[parent].append(call)
    return children


def _shared_modules(bench: Step, target: Step) -> set[str]:
    """Paths that mean one module in both runs: it has the same class, or returns the same shape."""
    traits = [
        {
            (step.calls.module[call], trait)
            for call in range(step.calls.count)
            if step.calls.kind[call] == Kind.MODULE and step.calls.forward[call] < 0
            for trait in (step.calls.op[call], *(step.tensors.shape[t] for t in step.calls.outputs[call][:1]))
        }
        for step in (bench, target)
    ]
    return {"", *(path for path, _ in traits[0] & traits[1])}


def _lone_roots(bench: Step, target: Step) -> tuple[set[int], set[int]]:
    """Calls of the unnamed modules that only one run has: a loss as a module, or a model wrapped with its loss."""
    roots = [
        {
            call: (step.tensors.shape[step.calls.outputs[call][0]] if step.calls.outputs[call] else None)
            for call in range(step.calls.count)
            if step.calls.kind[call] == Kind.MODULE and step.calls.forward[call] < 0 and not step.calls.module[call]
        }
        for step in (bench, target)
    ]
    classes = [{step.calls.op[call] for call in found} for step, found in zip((bench, target), roots, strict=True)]
    if classes[0] == classes[1]:
        return set(), set()
    models = [_models_among(step, found) for step, found in zip((bench, target), roots, strict=True)]
    shared = {roots[0][call] for call in models[0]} & {roots[1][call] for call in models[1]}
    ours, theirs = (
        {call for call, shape in found.items() if call not in model or shape not in shared}
        for found, model in zip(roots, models, strict=True)
    )
    return ours, theirs


def _models_among(step: Step, roots: Collection[int]) -> set[int]:
    """Those with a named module inside, or a weight."""
    calls = step.calls
    models: set[int] = set()
    for call in reversed(range(calls.count)):
        if calls.parent[call] in roots and (
            call in models or calls.module[call] or any(step.tensors.name[t] for t in calls.inputs[call])
        ):
            models.add(calls.parent[call])
    return models


def _identity(calls: Calls, call: int) -> Hashable:
    """What two calls must share to be paired at all."""
    kind = calls.kind[call]
    if kind == Kind.MODULE:
        return kind, calls.module[call]
    if kind == Kind.OPAQUE:
        return kind
    return kind, calls.args[call] if kind == Kind.SAVED else canonical(calls.op[call])


def _gradient_owners(step: Step) -> dict[int, str]:
    """By call: the weight whose gradient it measures or clips. The runs may hold other numbers of weights."""
    calls, names, owners = step.calls, dict[int, str](), dict[int, str]()
    for call, kind in enumerate(calls.kind):
        if kind == Kind.GRADIENT:
            names[calls.outputs[call][0]] = calls.output_names[call][0]
        elif kind == Kind.API and calls.phase[call] == Phase.OPTIMIZER:
            found = {names[tensor] for tensor in calls.inputs[call] if tensor in names}
            if len(found) == 1 and calls.inputs[call][0] in names and len(calls.inputs[call]) <= 2:
                owners[call] = found.pop()
                names |= dict.fromkeys(calls.outputs[call], owners[call])
    return owners


class Pairing:
    """Forward calls are aligned inside each module call. The rest follow their forward call or parameter."""

    def __init__(self, bench: Step, target: Step, *, crosses_frameworks: bool = False) -> None:
        self._crosses_frameworks = crosses_frameworks
        self._bench, self._target = bench, target
        self.of_bench = array.array("i", [-1]) * bench.calls.count
        self.of_target = array.array("i", [-1]) * target.calls.count
        self._owners = _gradient_owners(bench), _gradient_owners(target)
        shared = _shared_modules(bench, target)
        lone = _lone_roots(bench, target)
        trees = _children(bench.calls, shared, lone[0]), _children(target.calls, shared, lone[1])
        for tree, unpaired in zip(trees, calls_in_rerouted_experts(bench, target), strict=True):
            for siblings in tree.values() if unpaired else ():
                siblings[:] = [call for call in siblings if call not in unpaired]
        parents = [(-1, -1)]
        while parents:
            b, t = parents.pop()
            for pair in self._align(trees[0].pop(b, []), trees[1].pop(t, [])):
                self._pair(*pair)
                if bench.calls.kind[pair[0]] == Kind.MODULE:
                    parents.append(pair)
        self._pair_dependents()

    def _pair(self, b: int, t: int) -> None:
        self.of_bench[b], self.of_target[t] = t, b

    def _align(self, ours: list[int], theirs: list[int]) -> list[tuple[int, int]]:
        bench, target = self._bench, self._target
        if self._crosses_frameworks:  # each clips in its own order; the gradients are judged at their updates
            ours, theirs = (
                [call for call in calls if step.calls.phase[call] != Phase.OPTIMIZER]
                for step, calls in ((bench, ours), (target, theirs))
            )
        identities = [
            [(_identity(step.calls, call), owners.get(call)) for call in calls]
            for step, calls, owners in zip((bench, target), (ours, theirs), self._owners, strict=True)
        ]
        if identities[0] == identities[1]:
            return list(zip(ours, theirs, strict=True))
        # The text of a line, not its number: an edit higher up in the file must not matter.
        left = [(key, bench.calls.source[b], _outline(bench, b)) for key, b in zip(identities[0], ours, strict=True)]
        right = [
            (key, target.calls.source[t], _outline(target, t)) for key, t in zip(identities[1], theirs, strict=True)
        ]

        def score(i: int, j: int) -> float:
            if left[i][0] != right[j][0]:
                return 0.0
            is_elsewhere = left[i][1] != right[j][1] or bench.calls.module[ours[i]] != target.calls.module[theirs[j]]
            is_doubtful = is_elsewhere or bench.calls.phase[ours[i]] == Phase.OPTIMIZER
            if is_doubtful and self._only_share_a_name(ours[i], theirs[j]):
                return 0.0
            likeness = 1.0 + 2 * (left[i][1] == right[j][1]) + (left[i][2] == right[j][2])
            return likeness + 4 * self._agree(ours[i], theirs[j]) + 8 * (bench.calls.kind[ours[i]] == Kind.MODULE)

        return [(ours[i], theirs[j]) for i, j in align(left, right, score)]

    def _only_share_a_name(self, b: int, t: int) -> bool:
        """For calls in different places: only one lies inside a custom function, or their results differ in size."""
        ours, theirs = _outline(self._bench, b), _outline(self._target, t)
        if self._bench.calls.kind[b] != Kind.API or ours is None or theirs is None:
            return False
        is_inside_function = ours[1] != theirs[1] and not self._crosses_frameworks
        return is_inside_function or math.prod(ours[0]) != math.prod(theirs[0])

    def _agree(self, b: int, t: int) -> bool:
        ours, theirs = self._bench.calls.outputs[b], self._target.calls.outputs[t]
        gap = distance(self._bench.tensors, ours[0], self._target.tensors, theirs[0]) if ours and theirs else None
        return gap is not None and gap.relative < th.GROSS

    def _pair_dependents(self) -> None:
        renamed = self._parameter_names()
        waiting: dict[Hashable, list[int]] = collections.defaultdict(list)
        bench, target = self._bench.calls, self._target.calls
        for b in reversed(range(bench.count)):
            if (key := _dependent_key(bench, b, self.of_bench.__getitem__, renamed)) is not None:
                waiting[key].append(b)
        for t in range(target.count):
            key = _dependent_key(target, t, lambda forward: forward, {})
            if key is not None and (candidates := waiting.get(key)):
                b = candidates.pop()
                if not self._crosses_frameworks or self._mean_the_same(b, t):
                    self._pair(b, t)

    def _mean_the_same(self, b: int, t: int) -> bool:
        """PyTorch leaves a gradient accumulated and reduced. MindSpore returns it raw, and the script does that."""
        bench, target = self._bench.calls, self._target.calls
        if target.kind[t] != Kind.GRADIENT:
            return True
        return bench.phase[b] == target.phase[t] and not (bench.micro_step[b] or target.micro_step[t])

    def _parameter_names(self) -> dict[str, str]:
        """Weights that paired calls use in the same place, where only one run has the benchmark's name."""
        bench, target = self._bench, self._target
        absent = set(bench.tensors.name) - set(target.tensors.name)
        names: dict[str, str] = {}
        for b, t in enumerate(self.of_bench) if absent else ():
            if t >= 0:
                for ours, theirs in zip(bench.calls.inputs[b], target.calls.inputs[t], strict=False):
                    if bench.tensors.name[ours] in absent and target.tensors.name[theirs]:
                        names.setdefault(bench.tensors.name[ours], target.tensors.name[theirs])
        return names


def _outline(step: Step, call: int) -> tuple[tuple[int, ...], int] | None:
    outputs: Sequence[int] = step.calls.outputs[call]
    return (step.tensors.shape[outputs[0]], step.tensors.requires_grad[outputs[0]]) if outputs else None


def _dependent_key(calls: Calls, call: int, in_target: Callable[[int], int], renamed: dict[str, str]) -> Hashable:
    kind = calls.kind[call]
    if kind in _BY_PARAMETER:
        name = calls.output_names[call][0]
        return kind, renamed.get(name, name)
    if calls.phase[call] != Phase.BACKWARD or calls.forward[call] < 0:
        return None
    forward = in_target(calls.forward[call])
    if forward < 0:
        return None
    return (forward, calls.output_names[call]) if kind == Kind.SUM else forward


def partners_in(of_target: Sequence[int], bench_count: int) -> array.array[int]:
    """The same pairs, by the benchmark's call."""
    of_bench = array.array("i", [-1]) * bench_count
    for t, b in enumerate(of_target):
        if b >= 0:
            of_bench[b] = t
    return of_bench


def in_target_order(of_bench: Sequence[int], target_count: int) -> Iterator[tuple[bool, int]]:
    """Each call of the target (True), and each of the benchmark's own (False) after the pair that precedes it."""
    after: dict[int, list[int]] = collections.defaultdict(list)
    previous = -1
    for b, t in enumerate(of_bench):
        if t < 0:
            after[previous].append(b)
        else:
            previous = t
    for t in range(-1, target_count):
        if t >= 0:
            yield True, t
        yield from ((False, b) for b in after.get(t, ()))
