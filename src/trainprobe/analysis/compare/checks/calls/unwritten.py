"""Memory that a kernel leaves unwritten: a workspace, padding, or a result that it returns only for form's sake.

Such a tensor differs between any two runs. It is told from a wrong one by its effect: whatever reads it leaves the
differing part out, so that nothing which training depends on differs.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Collection

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.run.schema import OVERWRITTEN, Kind, Phase, Role
from trainprobe.store.steps.step import Step

_SELECTS = re.compile(
    "getitem|narrow|select|split.*|chunk|unbind|gather|index_select|take.*|masked_(select|fill)|where|embedding"
    "|setitem|copy|index_(put|copy|fill)|tri[lu]|fill|zero|.*_like|new_.*"
)
_JOINS = re.compile("cat|[hv]?stack|pad|scatter|masked_scatter")  # their backward passes select
_COMPUTING = (Kind.API, Kind.FUNCTION, Kind.OPAQUE, Kind.ALIAS, Kind.SUM)


@functools.cache
def is_kernel(kind: str, op: str) -> bool:
    """Code from outside the framework, or one of PyTorch's own operators that leave padding unwritten."""
    is_foreign = op.startswith("torch.ops.") or bool(re.search("grouped_mm|_attention", op))
    return kind in (Kind.FUNCTION, Kind.OPAQUE) or (kind == Kind.API and is_foreign and not family(op).only_moves)


def _readers(side: Side) -> dict[int, list[int]]:
    """A module's arguments and results count only where they leave the model."""
    calls, readers = side.calls, collections.defaultdict(list)
    for call, kind in enumerate(calls.kind):
        if kind != Kind.MODULE and calls.phase[call] != Phase.RECOMPUTE:
            for tensor in dict.fromkeys(side.reads(call)):
                readers[tensor].append(call)
        elif kind == Kind.MODULE and calls.parent[call] < 0 and calls.phase[call] == Phase.FORWARD:
            for tensor in calls.outputs[call][: 1 if Kind.LOSS in side.kinds else None]:
                readers[tensor].append(call)
    return readers


def is_side_result(side: Side | Step, call: int, place: int) -> bool:
    """A kernel's further result without a gradient. If it matters, the first result or the backward pass shows it."""
    tensor = side.calls.outputs[call][place]
    is_further = len(side.calls.outputs[call]) > 1 and not side.tensors.requires_grad[tensor]
    return is_further and place > 0 and is_kernel(side.calls.kind[call], side.calls.op[call])


def kernel_behind(pair: StepPair, t: int) -> int | None:
    """The last kernel before a call, if the call is the first to show what that kernel has written."""
    calls, call = pair.target.calls, t
    while padded := [tensor for tensor in calls.inputs[call] if tensor in pair.padded]:
        call = pair.target.tensors.call[padded[0]]
        if is_kernel(calls.kind[call], calls.op[call]):
            break
    return None if call == t else call


@dataclasses.dataclass
class _Reach:
    """The tensors that one difference spreads to."""

    links: list[Link]
    sizes: dict[int, float] = dataclasses.field(default_factory=dict)  # of a written element, where a part is used
    is_harmless: bool = False


class Unwritten:
    def __init__(self, pair: StepPair, overwritten: Collection[int]) -> None:
        """What a follower has `overwritten` has no effect, however much it matters."""
        self._pair, self._overwritten = pair, overwritten

    @functools.cached_property
    def _readers(self) -> dict[int, list[int]]:
        return _readers(self._pair.target)

    @functools.cached_property
    def _bench_readers(self) -> dict[int, list[int]]:
        return _readers(self._pair.bench)

    def set_aside(self) -> None:
        """From here on, such tensors count as not read. What is taken from them is judged in their place."""
        pair, calls, seen = self._pair, self._pair.target.calls, set[int]()
        if pair.crosses_frameworks:
            return
        self._judge_carried()
        for t, partner in enumerate(pair.target.partner):
            if partner < 0 or not is_kernel(calls.kind[t], calls.op[t]):
                continue
            given = [link for link in pair.inputs(t) if self._may_be_workspace(link)]
            for link in (*given, *pair.outputs(t)):
                if link.target not in seen and (gap := self._large_gap(link)) is not None:
                    reach = self._follow(link, gap)
                    seen.update(reached.target for reached in reach.links)
                    if reach.is_harmless:
                        self._hide(reach)

    def _may_be_workspace(self, link: Link) -> bool:
        tensors, tensor = self._pair.target.tensors, link.target
        if tensors.name[tensor] and self._pair.target.step.is_mindspore:  # a graph is given all of a model's statistics
            return False
        is_raw = is_float(tensors.dtype[tensor]) or tensors.dtype[tensor] in ("uint8", "int8")
        return is_raw and tensors.call[tensor] < 0 and not tensors.requires_grad[tensor]

    def _large_gap(self, link: Link) -> Distance | None:
        gap = self._pair.distance(link)
        least = min(th.UNWRITTEN_UNITS * self._pair.precision.coarsest, th.GROSS)
        return gap if gap is not None and gap.mismatch != "shape" and (gap.mismatch or gap.relative > least) else None

    def _follow(self, first: Link, first_gap: Distance) -> _Reach:
        pair, calls = self._pair, self._pair.target.calls
        reach, gaps, made_from = _Reach([first]), {first.target: first_gap}, dict[int, int]()
        # A buffer that was loaded or set wrongly may have only a small effect.
        drop = math.inf if pair.target.tensors.name[first.target] else th.UNWRITTEN_DROP
        for link in reach.links:  # grows as we go
            if self._matters_itself(link, is_first=link is first):
                return reach
            for t in self._readers.get(link.target, ()):
                is_argument = link.target in calls.inputs[t]
                if not is_argument and any(map(self._large_gap, pair.inputs(t) if pair.target.partner[t] >= 0 else ())):
                    continue  # a backward call whose gradient arrives wrong says nothing about what it has saved
                results = pair.outputs(t) if pair.target.partner[t] >= 0 and calls.kind[t] in _COMPUTING else []
                found = [(result, gap) for result in results if (gap := pair.distance(result)) is not None]
                if not (found or (results and calls.forward[t] >= 0)):
                    return reach
                for result, gap in (each for each in found if each[0].target not in gaps):
                    if self._large_gap(result) and gap.relative * drop > min(gaps[link.target].relative, 1):
                        gaps[result.target], made_from[result.target] = gap, link.target
                        reach.links.append(result)
                    elif is_argument and not self._may_leave_out(t, link.target, gaps[link.target], result.target):
                        return reach
                    elif is_argument and self._takes_part(t, link.target, result.target):
                        size = pair.bench.term(result.bench, "").rms
                        reach.sizes[link.target] = max(reach.sizes.get(link.target, 0.0), size)
        for link in reversed(reach.links[1:]):
            if link.target in reach.sizes:
                reach.sizes.setdefault(made_from[link.target], reach.sizes[link.target])
        reach.is_harmless = True
        return reach

    def _matters_itself(self, link: Link, *, is_first: bool) -> bool:
        """A weight does, and so does a gradient or a kernel's only result, though no call is seen to read it."""
        pair, calls, tensors = self._pair, self._pair.target.calls, self._pair.target.tensors
        maker = tensors.call[link.target]
        if link.target in self._overwritten:
            return True
        if tensors.name[link.target] and (maker >= 0 or tensors.requires_grad[link.target]):
            return True
        if any(pair.bench.partner[b] < 0 for b in self._bench_readers.get(link.bench, ())):
            return True  # what it does there cannot be followed
        if maker < 0 or link.target in self._readers:
            return False
        is_only_result = is_first and len(calls.outputs[maker]) == 1 and OVERWRITTEN not in calls.input_names[maker]
        return is_only_result or calls.phase[maker] != Phase.FORWARD

    def _may_leave_out(self, t: int, given: int, gap: Distance, result: int) -> bool:
        """Arithmetic cannot. If its result agrees, it has only made a real difference look small."""
        calls, tensors = self._pair.target.calls, self._pair.target.tensors
        name = canonical(calls.op[t])
        is_unrelated = gap.relative > th.GROSS
        if not (is_unrelated or is_float(tensors.dtype[given])) and tensors.dtype[result] != tensors.dtype[given]:
            return False  # a few other indices, as after a near tie, have a small effect too
        if is_kernel(calls.kind[t], calls.op[t]):
            return (is_unrelated and not tensors.requires_grad[given]) or tensors.size[result] < tensors.size[given]
        return bool(
            _SELECTS.fullmatch(name)
            or calls.kind[t] == Kind.ALIAS
            or (calls.forward[t] >= 0 and _JOINS.fullmatch(name))
        )

    def _takes_part(self, t: int, given: int, result: int) -> bool:
        calls, tensors = self._pair.target.calls, self._pair.target.tensors
        is_data = tensors.requires_grad[given] or calls.forward[t] >= 0 or not is_kernel(calls.kind[t], calls.op[t])
        return bool(is_data) and is_float(tensors.dtype[given]) and is_float(tensors.dtype[result])

    def _hide(self, reach: _Reach) -> None:
        pair, maker = self._pair, self._pair.target.tensors.call[reach.links[0].target]
        for link in reach.links:
            size = reach.sizes.get(link.target, 0.0)
            if maker >= 0:
                self._remember(link, maker)
            for side, tensor in ((pair.bench, link.bench), (pair.target, link.target)):
                tensors = side.tensors
                tensors.role[tensor] = Role.UNREAD
                tensors.norm[tensor] = size * math.sqrt(tensors.size[tensor])
                tensors.absmax[tensor] = size * th.OUTLIER
                tensors.nans[tensor] = tensors.infs[tensor] = tensors.extremes[tensor] = 0
                if not size:
                    side.set_error(tensor, 0.0)
            if size and maker >= 0:
                pair.padded.add(link.target)

    def _remember(self, link: Link, maker: int) -> None:
        """It may be a state that only the next step reads."""
        pair = self._pair
        if (gap := pair.distance(link)) is not None and len(pair.tally.set_aside) < th.KEPT_FINDINGS:
            origin = pair.with_evidence(Origin.at(Cause.RESULT, pair.target, maker), link, gap, 0.0)
            origin.tensors = None
            pair.tally.set_aside[self._key(link.target)] = pair.placed(origin)

    def _key(self, tensor: int) -> tuple[int, bytes]:
        tensors = self._pair.target.tensors
        return tensors.size[tensor], (tensors.sketch[tensor] > 0).tobytes()  # the same in any order of summing

    def _judge_carried(self) -> None:
        pair, tensors = self._pair, self._pair.target.tensors
        earlier, pair.tally.set_aside = pair.tally.set_aside, {}
        for t, partner in enumerate(pair.target.partner) if earlier and not pair.disturbed else ():
            for link in pair.inputs(t) if partner >= 0 else ():
                origin = earlier.pop(self._key(link.target), None) if tensors.call[link.target] < 0 else None
                if origin and (gap := self._large_gap(link)) and not self._follow(link, gap).is_harmless:
                    origin.details.append("the next step reads this result")
                    pair.tally.add_origin(origin)
                    pair.disturbed = True
