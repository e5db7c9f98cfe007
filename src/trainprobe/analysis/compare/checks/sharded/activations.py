"""A rank's tensors at module boundaries, and their gradients, each beside the reference's."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.sharded.boundaries import Key, RankReport, Side
from trainprobe.analysis.compare.checks.sharded.readings import Memory, Reading, Way, read
from trainprobe.analysis.compare.checks.sharded.reference import Model, Reference
from trainprobe.analysis.compare.origins import Site
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.steps.step import Calls


@dataclasses.dataclass
class _Slot:
    """An argument or a result of a module call, in both runs."""

    side: Side
    calls: tuple[int, int]  # the reference's, then the rank's
    names: tuple[str, str]
    tensors: tuple[int, int]
    memory: Memory = dataclasses.field(default_factory=dict)


def _slots(ours: Calls, b: int, theirs: Calls, t: int, side: Side) -> list[_Slot]:
    """By name, or else by place. Of results that pair in neither way, the first is the one that counts."""
    left, right = (
        list(zip(calls.input_names[n], calls.inputs[n], strict=False))
        if side is Side.INPUT
        else list(zip(calls.output_names[n], calls.outputs[n], strict=False))
        for calls, n in ((ours, b), (theirs, t))
    )
    by_name = dict(left)
    pairs = [((name, by_name[name]), (name, tensor)) for name, tensor in right if name in by_name]
    if not pairs:
        pairs = list(zip(left, right, strict=False))[: None if len(left) == len(right) else 1]
    return [_Slot(side, (b, t), (first[0], second[0]), (first[1], second[1])) for first, second in pairs]


def _ownership(slot: _Slot) -> tuple[int, bool, int]:
    """A tensor belongs to the innermost module that returns it, or else to the first that takes it."""
    is_input = slot.side is Side.INPUT
    return slot.tensors[1], is_input, slot.calls[1] if is_input else -slot.calls[1]


def _returns_bias(model: Model, call: int) -> bool:
    """Megatron's layers may leave it to their caller to add."""
    return any(model.step.tensors.name[tensor] for tensor in model.step.calls.outputs[call])


def _gradients(model: Model, call: int, name: str, side: Side) -> Sequence[int]:
    calls, row = model.step.calls, model.backward.get(call)
    if row is None:
        return ()
    names, tensors = (calls.output_names, calls.outputs) if side is Side.INPUT else (calls.input_names, calls.inputs)
    return [tensor for found, tensor in zip(names[row], tensors[row], strict=False) if found == name]


class Activations:
    def __init__(self, reference: Reference, own: Model, report: RankReport, *, is_stage: bool, is_alone: bool) -> None:
        """`is_stage`: the rank has only some of the model. `is_alone`: the reference has all of its job's samples."""
        self._reference, self._own, self._report = reference, own, report
        self._is_stage, self._is_alone = is_stage, is_alone
        self._memories: dict[int, Memory] = {}  # by the reference's micro-step

    def read_all(self) -> None:
        step, report = self._own.step, self._report
        passes = {}
        for root, inside in self._own.roots.items():
            paths = [report.mapping.bench_name(step.calls.module[call]) for call in inside]
            micro_step = self._anchor(inside, paths)
            if micro_step is not None:
                passes[root] = self._read_pass(inside, paths, micro_step)
            elif root in self._own.backward and self._is_alone:
                report.strays.append(Site.of(step, root))
        self._note_losses(passes)

    def _read(self, slot: _Slot, memory: Memory) -> Reading | None:
        ours, theirs = slot.tensors
        if self._reference.step.tensors.size[ours] == 1:  # a rank's own loss is not the reference's
            return None
        return read(self._reference.step, [ours], self._own.step, [theirs], memory)

    def _anchor(self, inside: list[int], paths: list[str]) -> int | None:
        """The reference's micro-step that has this pass's samples: the only one in which some tensor is found."""
        ours, theirs = self._reference.step.calls, self._own.step.calls
        known = [(call, self._reference.calls_of[path]) for call, path in zip(inside, paths, strict=True)]
        known = [(call, by_micro_step) for call, by_micro_step in known if by_micro_step][: th.MODULES_TO_ANCHOR]
        if known and len(known[0][1]) == 1 and self._is_alone:
            return next(iter(known[0][1]))
        if (same := self._with_same_arguments(inside[0], paths[0])) is not None:
            return same
        fitting: list[int] | None = None  # narrowed by each tensor that is found in some and not in others
        computed = 0
        for (call, by_micro_step), side in itertools.product(known, (Side.INPUT, Side.OUTPUT)):
            gaps: dict[int, dict[int, float]] = collections.defaultdict(dict)
            for micro_step in by_micro_step.keys() & (fitting or by_micro_step):
                for slot in _slots(ours, by_micro_step[micro_step][0], theirs, call, side):
                    if (reading := self._read(slot, {})) and not reading.way.is_of_norms:
                        gaps[slot.tensors[1]][micro_step] = reading.relative
            for tensor, found in gaps.items():
                least = min(found.values())
                fits = [
                    n for n, gap in found.items() if gap <= th.STANDS_OUT * least + th.EXACT_READING and gap < th.GROSS
                ]
                # Positions and masks are the same for other samples too, so alone they prove nothing.
                is_computed = bool(self._own.step.tensors.requires_grad[tensor])
                if fits and (is_computed or (len(fits) < len(found) and least < th.EXACT_READING)):
                    fitting, computed = fits, computed + is_computed
            if fitting and (len(fitting) == 1 or computed >= th.TENSORS_TO_ANCHOR):
                break
        # Micro-steps that are all alike, as with synthetic data, are taken in turn.
        return min(fitting or (), key=lambda n: (n in self._memories, n), default=None)

    def _with_same_arguments(self, root: int, path: str) -> int | None:
        """The usual case, and a quick one: the search goes on from where the last pass was found."""
        ours, theirs, calls = self._reference.step.calls, self._own.step.calls, self._reference.calls_of[path]
        last = next(reversed(self._memories), -1)

        def is_same(micro_step: int) -> bool:
            readings = (self._read(slot, {}) for slot in _slots(ours, calls[micro_step][0], theirs, root, Side.INPUT))
            same = itertools.takewhile(
                lambda r: r and not r.way.is_of_norms and r.relative < th.EXACT_READING, readings
            )
            return 0 < len(theirs.inputs[root]) == len(list(same))

        in_turn = sorted(calls, key=lambda n: (n <= last, n))
        found = next(filter(is_same, in_turn), None)
        # A stage that is handed its input in another way has the same arguments in every pass.
        other = next((micro_step for micro_step in in_turn if micro_step != found), None)
        return found if found is not None and other is not None and not is_same(other) else None

    def _counterparts(self, paths: list[str], micro_step: int) -> list[int | None]:
        """The reference's call for each of a pass's calls."""
        known = {path: self._reference.calls_of[path].get(micro_step, []) for path in paths}
        in_turn = {path: iter(calls) for path, calls in known.items()}
        found = [next(in_turn[path], None) for path in paths]
        # A stage may make only some of a module's calls, as of an embedding that both ends of a pipeline use.
        # The calls that follow them tell which, or else those before them.
        counts = collections.Counter(paths)
        shared = [n for n, path in enumerate(paths) if self._is_stage and counts[path] < len(known[path])]
        last = max(set(range(len(paths))).difference(shared), key=lambda n: (found[n] is not None, n), default=0)
        for n in (n for n in reversed(shared) if n < last):
            following = next((call for call in found[n + 1 :] if call is not None), 0)
            found[n] = max((call for call in known[paths[n]] if call < following), default=None)
        for n in (n for n in shared if n > last):
            preceding = next((call for call in reversed(found[:n]) if call is not None), -1)
            found[n] = min((call for call in known[paths[n]] if call > preceding), default=None)
        return found

    def _pair(self, inside: list[int], paths: list[str], micro_step: int) -> Iterator[_Slot]:
        reference, theirs, counterparts = self._reference, self._own.step.calls, self._counterparts(paths, micro_step)
        present = set(counterparts)
        for call, b in zip(inside, counterparts, strict=True):
            if b is None:
                continue
            # A stage of a pipeline has the model's name, but takes or returns something else.
            for side, end in zip((Side.INPUT, Side.OUTPUT), reference.ends.get(b, (b, b)), strict=True):
                is_unfinished = side is Side.OUTPUT and _returns_bias(reference, b) != _returns_bias(self._own, call)
                if (end in present or not self._is_stage) and not is_unfinished:
                    yield from _slots(reference.step.calls, b, theirs, call, side)

    def _read_pass(self, inside: list[int], paths: list[str], micro_step: int) -> tuple[object, float | None]:
        """Returns what identifies the pass's samples, and the weight of its gradient."""
        memory, module_of = self._memories.setdefault(micro_step, {}), self._reference.step.calls.module
        slots = sorted(self._pair(inside, paths, micro_step), key=_ownership)
        # An embedding has no stored rows to tell where this pass's samples lie, so the tensors after it tell first.
        if any(self._own.step.has_hidden_rows(slot.tensors[1]) for slot in slots[: th.READ_AHEAD]):
            for slot in slots[: th.READ_AHEAD]:
                self._read(slot, memory)
        seen: set[tuple[int, int]] = set()
        for slot in slots:
            if slot.tensors not in seen and (reading := self._read(slot, memory)):
                seen.add(slot.tensors)
                key = Key(slot.tensors[:1], slot.side, module_of[slot.calls[0]], slot.names[0])
                self._report.readings.append((key, slot.tensors[1], reading))
            slot.memory = dict(memory)
        # Tensor parallelism may cut a stage's input, but not the labels and positions beside it.
        tensors, arguments = self._own.step.tensors, list(self._own.step.calls.inputs[inside[0]])
        samples = [tensor for tensor in arguments if not is_float(tensors.dtype[tensor])] or arguments
        identity = micro_step, *map(tensors.identity, samples)
        return identity, self._read_gradients(slots)

    def _read_gradients(self, slots: list[_Slot]) -> float | None:
        """Each is divided by the pass's weight: a rank's loss may be the mean over its own samples."""
        reference, own = self._reference, self._own
        found: dict[tuple[tuple[int, ...], ...], tuple[Key, int, Reading]] = {}
        by_norms = 0
        # A gradient belongs to the innermost module that passes it back.
        for slot in sorted(slots, key=lambda slot: (slot.side is Side.OUTPUT, -slot.calls[1])):
            ours = tuple(_gradients(reference, slot.calls[0], slot.names[0], slot.side))
            theirs = tuple(_gradients(own, slot.calls[1], slot.names[1], slot.side))
            if not (ours and theirs) or (ours, theirs) in found or reference.step.tensors.size[ours[0]] == 1:
                continue
            reading = read(reference.step, ours, own.step, theirs, slot.memory, is_gradient=True)
            if reading and reading.way is not Way.NORM:  # it may be one term of a sum, which a norm cannot tell
                side = Side.INPUT_GRADIENT if slot.side is Side.INPUT else Side.OUTPUT_GRADIENT
                key = Key(ours, side, reference.step.calls.module[slot.calls[0]], slot.names[0])
                found[ours, theirs] = key, max(theirs), reading
            elif reading:
                by_norms += 1
        in_order = sorted(found.values(), key=lambda entry: entry[1])
        weight = next((factor for _, _, reading in in_order if (factor := reading.factor())), None)
        if weight is not None:
            self._report.pass_weights.append(weight)
            for _, _, reading in in_order:
                reading.divide(weight)
        elif by_norms > len(in_order):  # the few others, such as a position embedding's, have an unknown weight
            in_order = [entry for entry in in_order if entry[2].mismatch]
        self._report.readings += in_order
        return weight

    def _note_losses(self, passes: dict[int, tuple[object, float | None]]) -> None:
        calls, tensors = self._own.step.calls, self._own.step.tensors
        for call in self._own.losses:
            for loss in calls.inputs[call][:1]:
                root = max((root for root in passes if root < tensors.call[loss]), default=None)
                if tensors.size[loss] == 1 and root is not None and (weight := passes[root][1]):
                    self._report.losses.setdefault(passes[root][0], float(tensors.sketch[loss, 0]) / weight)
                if tensors.size[loss] == 1 and self._report.loss_site is None:
                    self._report.loss_site = Site.of(self._own.step, max(tensors.call[loss], 0))
