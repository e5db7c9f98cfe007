"""Pairing the modules and weights of two runs that name them differently.

Weights pair by their values, then by their order of use. Modules pair by the weights that they use, then by their
place among their siblings.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterable

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.align.sequences import align, side_by_side
from trainprobe.analysis.compare.distance import distance
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Step

Names = dict[str, str]  # from the target's to the benchmark's


@dataclasses.dataclass
class _Module:
    """A module's first call."""

    path: str
    call: int
    parent: str | None
    last_call: int
    weights: set[str] = dataclasses.field(default_factory=set)


class _Model:
    """One run's modules and weights, each in order of first use."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.modules: dict[str, _Module] = {}
        self.weights: dict[str, int] = {}
        calls, tensors = step.calls, step.tensors
        for call in range(calls.count):
            if calls.forward[call] >= 0:
                continue
            parent = calls.module[calls.parent[call]] if calls.parent[call] >= 0 else None
            if calls.kind[call] == Kind.MODULE:
                self.modules.setdefault(calls.module[call], _Module(calls.module[call], call, parent, call))
                continue
            used = {tensors.name[t]: t for t in calls.inputs[call] if tensors.name[t] and tensors.call[t] < 0}
            for name, tensor in used.items():
                self.weights.setdefault(name, tensor)
            outer = calls.parent[call] if calls.phase[call] == Phase.FORWARD else -1
            while outer >= 0:
                module = self.modules.get(calls.module[outer])
                if module is not None and module.call == outer:
                    module.last_call = call
                    module.weights.update(used)
                outer = calls.parent[outer]
        # What tells a weight from all others, in whatever order its elements lie. Ones and zeros have no such mark.
        self.marks: dict[str, Hashable] = {}
        self._marks_by_owner: dict[str, frozenset[Hashable]] = collections.defaultdict(frozenset)
        for name, tensor in self.weights.items():
            norm_if_constant = tensors.absmax[tensor] * math.sqrt(tensors.size[tensor])
            if self.trains(name) and norm_if_constant > th.VARIED_WEIGHT * tensors.norm[tensor]:
                self.marks[name] = tensors.size[tensor], tensors.absmax[tensor]
                self._marks_by_owner[owner_of(name)] |= {self.marks[name]}

    def surroundings(self, weight: str) -> frozenset[Hashable]:
        if weight in self.marks or not self.trains(weight):
            return frozenset({self.marks[weight]} if weight in self.marks else ())
        return self._marks_by_owner[owner_of(weight)]

    def level(self, weight: str) -> str:
        return f"{self.step.tensors.norm[self.weights[weight]]:.2e}"

    def outline(self, weight: str) -> Hashable:
        """What a fingerprint needs to be comparable. Axes of length 1 are one framework's habit."""
        return tuple(length for length in self.step.tensors.shape[self.weights[weight]] if length != 1)

    def trains(self, weight: str) -> bool:
        return bool(self.step.tensors.requires_grad[self.weights[weight]])

    def argument(self, module: _Module) -> int:
        inputs = self.step.calls.inputs[module.call]
        return inputs[0] if inputs else -1

    def result(self, module: _Module) -> int:
        outputs = self.step.calls.outputs[module.call]
        return outputs[0] if outputs else -1


def infer_names(
    bench: Step, target: Step, rename: Callable[[str], str], pinned: Collection[str]
) -> tuple[Names, Names]:
    """The pairs of modules and of weights. `rename` applies the user's file, which names the `pinned` ones."""
    ours_named, theirs_named = set(bench.tensors.name) - {""}, {rename(n) for n in set(target.tensors.name) if n}
    if ours_named <= theirs_named or theirs_named <= ours_named:
        return {}, {}
    ours, theirs = _Model(bench), _Model(target)
    stated = _stated(ours.weights, theirs.weights, rename, pinned)
    if _share_names(ours, theirs, rename):
        stated |= {name: rename(name) for name in theirs.weights if rename(name) in ours.weights}
        return {}, _pair_weights(ours, theirs, stated)
    weights = _pair_weights(ours, theirs, stated)
    modules = _ModulePairs(ours, theirs, weights, _stated(ours.modules, theirs.modules, rename, pinned)).found
    if all(name == other for name, other in modules.items()):
        return {}, weights
    return {path: modules[path] for path in theirs.modules if path in modules and (path or modules[path])}, weights


def _share_names(ours: _Model, theirs: _Model, rename: Callable[[str], str]) -> bool:
    """If one run has all of the other's parameters by name, values that differ are a finding and not a hint."""
    left, right = set(filter(ours.trains, ours.weights)), set(map(rename, filter(theirs.trains, theirs.weights)))
    return bool(left and right) and (left <= right or right <= left)


def _stated(
    ours: Collection[str], theirs: Iterable[str], rename: Callable[[str], str], pinned: Collection[str]
) -> Names:
    return {name: rename(name) for name in theirs if (name in pinned or rename(name) != name) and rename(name) in ours}


def _is_near(ours: _Model, b: int, theirs: _Model, t: int, limit: float) -> bool:
    gap = distance(ours.step.tensors, b, theirs.step.tensors, t) if min(b, t) >= 0 else None
    return gap is not None and gap.relative < limit


def _pair_weights(ours: _Model, theirs: _Model, stated: Names) -> Names:
    pairs = dict(stated)
    shared = {*ours.marks.values()} & {*theirs.marks.values()}

    def may_pair(bench_name: str, name: str) -> bool:
        """Not if the values of either, or of the weights beside a constant one, lie elsewhere in the other run."""
        left, right = ours.surroundings(bench_name), theirs.surroundings(name)
        is_elsewhere = left.isdisjoint(right) and not shared.isdisjoint(left | right)
        return ours.outline(bench_name) == theirs.outline(name) and not is_elsewhere

    def is_equal(bench_name: str, name: str) -> bool:
        return _is_near(ours, ours.weights[bench_name], theirs, theirs.weights[name], th.ALIKE)

    # A name that both runs have, for the same values, needs no search.
    for name in theirs.weights.keys() & ours.weights.keys() - pairs.keys() - set(pairs.values()):
        if is_equal(name, name) and may_pair(name, name):
            pairs[name] = name
    taken = set(pairs.values())
    left, right = [n for n in ours.weights if n not in taken], [n for n in theirs.weights if n not in pairs]

    def score(i: int, j: int) -> float:
        if not may_pair(left[i], right[j]):
            return 0.0
        is_alike = ours.trains(left[i]) == theirs.trains(right[j])
        return 1.0 + 4 * is_equal(left[i], right[j]) + 2 * is_alike + (left[i] == right[j])

    keys = [
        [(model.outline(name), model.surroundings(name) or model.level(name)) for name in names]
        for model, names in ((ours, left), (theirs, right))
    ]
    in_order = {right[j]: left[i] for i, j in align(keys[0], keys[1], score)}
    pairs |= {name: other for name, other in in_order.items() if is_equal(other, name)}
    # A port may compute its keys before its queries.
    taken = set(pairs.values())
    free: dict[Hashable, list[str]] = collections.defaultdict(list)
    for name in left:
        if name not in taken:
            free[ours.outline(name)].append(name)
    for name in [name for name in right if name not in pairs]:
        candidates = free[theirs.outline(name)]
        if other := next((o for o in candidates[: th.NEARBY_CALLS] if may_pair(o, name) and is_equal(o, name)), None):
            pairs[name] = other
            candidates.remove(other)
    # A parameter also pairs by its place alone, unless it is the other's transpose. A mask may mean the opposite.
    taken = set(pairs.values())
    return pairs | {
        name: other
        for name, other in in_order.items()
        if name not in pairs and other not in taken and theirs.marks.get(name) not in shared
        if theirs.trains(name) or ours.trains(other)
    }


class _ModulePairs:
    def __init__(self, ours: _Model, theirs: _Model, weights: Names, stated: Names) -> None:
        self._ours, self._theirs = ours, theirs
        self.found = dict(stated)
        paired = set(weights.values())
        nests = side_by_side(
            ((frozenset(m.weights & paired), m) for m in ours.modules.values()),
            ((frozenset(weights[name] for name in m.weights if name in weights), m) for m in theirs.modules.values()),
        )
        # Modules that use the same weights are wrappers of each other, or share a weight.
        self._pair_in_order([nest for used, nest in nests.items() if used])
        identity, (left, right) = {path: path for path in self.found.values()}, nests[frozenset()]
        siblings = side_by_side(
            ((_paired_ancestor(ours, module, identity), module) for module in left),
            ((_paired_ancestor(theirs, module, self.found), module) for module in right),
        )
        self._pair_in_order(list(siblings.values()), weightless=True)

    def _pair_in_order(self, groups: list[tuple[list[_Module], list[_Module]]], *, weightless: bool = False) -> None:
        taken = set(self.found.values())
        for left, right in groups:
            self._align(
                [m for m in left if m.path not in taken], [m for m in right if m.path not in self.found], weightless
            )

    def _align(self, left: list[_Module], right: list[_Module], weightless: bool) -> None:
        def score(i: int, j: int) -> float:
            return self._likeness(left[i], right[j], weightless)

        # No key is equal, so that every pair is weighed.
        for i, j in align(range(-len(left), 0), range(len(right)), score):
            self.found[right[j].path] = left[i].path

    def _likeness(self, first: _Module, second: _Module, weightless: bool) -> float:
        ours, theirs = self._ours, self._theirs
        b, t = ours.result(first), theirs.result(second)
        if min(b, t) < 0 or ours.step.tensors.shape[b] != theirs.step.tensors.shape[t]:
            return 0.0
        classes = (model.step.calls.op[module.call] for model, module in ((ours, first), (theirs, second)))
        is_alike = len({canonical(name).rpartition(".")[2].lower() for name in classes}) == 1
        agrees = _is_near(ours, b, theirs, t, th.GROSS)
        # A result that the other run has elsewhere shows that the modules end at different places.
        if _lies_elsewhere(ours, b, theirs, second) or _lies_elsewhere(theirs, t, ours, first):
            return 0.0
        if weightless and not (is_alike or _is_near(ours, b, theirs, t, th.ALIKE)):
            return 0.0
        starts_alike = _is_near(ours, ours.argument(first), theirs, theirs.argument(second), th.GROSS)
        are_models = not (first.path or second.path)
        return 1.0 + 4 * agrees + 3 * starts_alike + 2 * is_alike + (first.path == second.path) + are_models


def _lies_elsewhere(model: _Model, tensor: int, other: _Model, module: _Module) -> bool:
    """Whether a tensor near the end of `module` is far closer to `tensor` than the module's own result is."""
    calls = other.step.calls
    own = distance(model.step.tensors, tensor, other.step.tensors, other.result(module))
    if own is None or own.relative < th.SAME_RESULT:
        return False
    limit = min(th.ALIKE, own.relative / th.FAR_CLOSER)
    nearby = range(
        max(module.call, module.last_call - th.NEARBY_CALLS), min(calls.count, module.last_call + th.NEARBY_CALLS)
    )
    return any(
        _is_near(model, tensor, other, candidate, limit)
        for call in nearby
        if calls.phase[call] == Phase.FORWARD
        for candidate in calls.outputs[call]
    )


def _paired_ancestor(model: _Model, module: _Module, names: Names) -> str | None:
    """By the benchmark's name."""
    seen, path = {module.path}, module.parent
    while path is not None and path not in names and path not in seen:
        seen.add(path)
        path = model.modules[path].parent if path in model.modules else None
    return names.get(path) if path is not None else None
