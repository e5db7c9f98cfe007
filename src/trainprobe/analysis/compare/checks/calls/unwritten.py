"""Memory that a kernel leaves unwritten: a workspace, padding, or a result that it returns only for form's sake.

Such a tensor differs between any two runs. It is told from a wrong one by its effect: whatever reads it leaves the
differing part out, so that nothing which training depends on differs.
"""

from __future__ import annotations

import collections
import functools
import math
import re

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.calls.step_pair import Link, StepPair
from trainprobe.analysis.compare.distance import Distance
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.run.schema import OVERWRITTEN, Kind, Phase, Role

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


def is_side_result(side: Side, call: int, place: int) -> bool:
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


class Unwritten:
    def __init__(self, pair: StepPair) -> None:
        self._pair = pair

    @functools.cached_property
    def _readers(self) -> dict[int, list[int]]:
        return _readers(self._pair.target)

    @functools.cached_property
    def _bench_readers(self) -> dict[int, list[int]]:
        return _readers(self._pair.bench)

    def set_aside(self) -> None:
        """From here on, such tensors count as not read. What is taken from them is judged in their place."""
        pair, calls, seen = self._pair, self._pair.target.calls, set[int]()
        if pair.disturbed or pair.crosses_frameworks:
            return
        self._judge_carried()
        for t, partner in enumerate(pair.target.partner):
            if partner < 0 or not is_kernel(calls.kind[t], calls.op[t]):
                continue
            given = [link for link in pair.inputs(t) if self._may_be_workspace(link)]
            for link in (*given, *pair.outputs(t)):
                if link.target not in seen and (gap := self._large_gap(link)) is not None:
                    spoilt, is_harmless = self._follow(link, gap)
                    seen.update(spoilt)
                    if is_harmless:
                        self._hide(link, spoilt)

    def _may_be_workspace(self, link: Link) -> bool:
        tensors, tensor = self._pair.target.tensors, link.target
        is_raw = is_float(tensors.dtype[tensor]) or tensors.dtype[tensor] in ("uint8", "int8")
        return is_raw and tensors.call[tensor] < 0 and not tensors.requires_grad[tensor]

    def _large_gap(self, link: Link) -> Distance | None:
        gap = self._pair.distance(link)
        least = min(th.UNWRITTEN_UNITS * self._pair.precision.coarsest, th.GROSS)
        return gap if gap is not None and gap.mismatch != "shape" and (gap.mismatch or gap.relative > least) else None

    def _follow(self, first: Link, first_gap: Distance) -> tuple[dict[int, tuple[Link, float]], bool]:
        """The tensors that the difference reaches, with the size of their proper elements. Does it end there?"""
        pair, target = self._pair, self._pair.target
        calls, spoilt, gaps = target.calls, [first], {first.target: first_gap}
        sizes: dict[int, float] = {}
        made_from: dict[int, int] = {}
        is_harmless = True
        # A buffer that was loaded or set wrongly may have only a small effect.
        drop = math.inf if target.tensors.name[first.target] else th.UNWRITTEN_DROP
        for link in spoilt:  # grows as we go
            readers = self._readers.get(link.target, [])
            maker = target.tensors.call[link.target]
            is_weight = target.tensors.name[link.target] and (maker >= 0 or target.tensors.requires_grad[link.target])
            is_gradient = maker >= 0 and calls.phase[maker] != Phase.FORWARD
            is_only_result = link is first and maker >= 0 and len(calls.outputs[maker]) == 1
            is_only_result = is_only_result and OVERWRITTEN not in calls.input_names[maker]
            is_unpaired = any(pair.bench.partner[b] < 0 for b in self._bench_readers.get(link.bench, ()))
            if is_weight or is_unpaired or (not readers and (is_gradient or is_only_result)):
                is_harmless = False
            for t in readers if is_harmless else ():
                results = pair.outputs(t) if target.partner[t] >= 0 and calls.kind[t] in _COMPUTING else []
                found = [(result, gap) for result in results if (gap := pair.distance(result)) is not None]
                is_harmless &= bool(found) or (bool(results) and calls.forward[t] >= 0)
                for result, gap in found:
                    if result.target in gaps:
                        continue
                    if self._large_gap(result) and gap.relative * drop > min(gaps[link.target].relative, 1):
                        gaps[result.target], made_from[result.target] = gap, link.target
                        spoilt.append(result)
                    elif link.target in calls.inputs[t]:
                        is_harmless &= self._may_leave_out(t, link.target, result.target)
                        if self._takes_part(t, link.target, result.target):
                            size = pair.bench.term(result.bench, "").rms
                            sizes[link.target] = max(sizes.get(link.target, 0.0), size)
            if not is_harmless:
                break
        for link in reversed(spoilt[1:]):
            if link.target in sizes:
                sizes.setdefault(made_from[link.target], sizes[link.target])
        return {link.target: (link, sizes.get(link.target, 0.0)) for link in spoilt}, is_harmless

    def _may_leave_out(self, t: int, given: int, result: int) -> bool:
        """Arithmetic cannot. If its result agrees, it has only made a real difference look small."""
        calls, tensors = self._pair.target.calls, self._pair.target.tensors
        name = canonical(calls.op[t])
        if is_kernel(calls.kind[t], calls.op[t]):
            return not tensors.requires_grad[given] or tensors.size[result] < tensors.size[given]
        return bool(
            _SELECTS.fullmatch(name)
            or calls.kind[t] == Kind.ALIAS
            or (calls.forward[t] >= 0 and _JOINS.fullmatch(name))
        )

    def _takes_part(self, t: int, given: int, result: int) -> bool:
        calls, tensors = self._pair.target.calls, self._pair.target.tensors
        is_data = tensors.requires_grad[given] or calls.forward[t] >= 0 or not is_kernel(calls.kind[t], calls.op[t])
        return bool(is_data) and is_float(tensors.dtype[given]) and is_float(tensors.dtype[result])

    def _hide(self, first: Link, spoilt: dict[int, tuple[Link, float]]) -> None:
        pair, maker = self._pair, self._pair.target.tensors.call[first.target]
        for link, size in spoilt.values():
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
        for t, partner in enumerate(pair.target.partner) if earlier else ():
            for link in pair.inputs(t) if partner >= 0 else ():
                origin = earlier.pop(self._key(link.target), None) if tensors.call[link.target] < 0 else None
                if origin and (gap := self._large_gap(link)) and not self._follow(link, gap)[1]:
                    origin.details.append("the next step reads this result")
                    pair.tally.add_origin(origin)
                    pair.disturbed = True
