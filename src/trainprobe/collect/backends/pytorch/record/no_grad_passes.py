"""Which forward passes without gradients are recorded: decoding and second models are, a long evaluation is not."""

from __future__ import annotations

import bisect
import collections
import dataclasses
from typing import Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.internals import undisturbed
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.backends.pytorch.record.tensor_registry import readable
from trainprobe.collect.callsite import Site
from trainprobe.collect.settings import DEFAULT_BUDGET, EVALUATION_PASSES

_TRACED_CALLS = 200  # from a pass's inputs back to earlier passes
_Caller = tuple[int, Site]  # a model, and the line that calls it


@dataclasses.dataclass(slots=True)
class _Pass:
    start: int  # its rows
    end: int
    callers: frozenset[_Caller]  # its own, and those of the passes that its inputs came from


class NoGradPasses:
    """Those of one step. With a `budget` of the user's, evaluations are recorded in full too."""

    def __init__(self, call_graph: CallGraph, budget: int | None) -> None:
        self._call_graph = call_graph
        self._budget, self._cuts_evaluations = budget or DEFAULT_BUDGET, budget is None
        self._passes: list[_Pass] = []
        self._counts: collections.Counter[_Caller] = collections.Counter()  # since the last pass with gradients
        self._generating: set[_Caller] = set()
        self._previous: tuple[_Caller, torch.Tensor | None] | None = None  # and its tokens
        self._last_skipped = 0
        self._open_since: int | None = None
        self._spent = self._recorded = self._skipped = self._cut = 0

    def admits(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        call_graph = self._call_graph
        self._close()
        inputs = [tensor for _, tensor in tensors_in([args, kwargs])]
        if torch.is_grad_enabled() or call_graph.function_depth:  # a reentrant checkpoint builds its graph later
            call_graph.reads_unrecorded |= any(map(call_graph.is_unrecorded, inputs))
            self._counts.clear()
            self._previous = None
            return True
        caller = id(model), call_graph.sites.current()
        sources = self._sources(inputs)
        follows_unrecorded = any(map(call_graph.is_unrecorded, inputs))
        if any(key == id(model) for key, _ in sources) or (follows_unrecorded and self._last_skipped == id(model)):
            self._generating |= {caller, *sources}
        self._look_for_tokens(caller, inputs)
        self._counts[caller] += 1
        is_evaluation = caller not in self._generating and call_graph.names.is_trained(model)
        is_long = self._counts[caller] > EVALUATION_PASSES
        is_plain = is_evaluation and self._cuts_evaluations and not model.training
        if follows_unrecorded or (is_long and (is_plain or self._spent >= self._budget)):
            self._skipped, self._last_skipped = self._skipped + 1, id(model)
            self._cut += not is_evaluation
            if is_plain:
                call_graph.notes.add(f"only the first {EVALUATION_PASSES} passes of an evaluation are recorded")
            elif is_evaluation:
                call_graph.notes.add(f"only the first {self._budget:,} calls of an evaluation are recorded")
            return False
        self._recorded, self._open_since = self._recorded + 1, len(call_graph.calls)
        self._passes.append(_Pass(len(call_graph.calls), len(call_graph.calls), sources | {caller}))
        return True

    def returned(self) -> None:
        """A pass that was admitted."""
        if self._open_since is not None:
            self._passes[-1].end = len(self._call_graph.calls)

    def skipped(self, given: Any, result: Any) -> None:
        self._call_graph.mark_unrecorded(tensors_in(result), but=tensors_in(given))

    def _close(self) -> None:
        """The script's calls after a pass, such as its sampling, count with it."""
        if self._open_since is not None:
            self._spent, self._open_since = self._spent + len(self._call_graph.calls) - self._open_since, None

    def _sources(self, inputs: list[torch.Tensor]) -> frozenset[_Caller]:
        """The earlier passes without gradients whose results these were computed from."""
        call_graph, found, seen = self._call_graph, frozenset[_Caller](), set[int]()
        numbers = []
        for tensor in inputs:
            if (memory := call_graph.registry.memory(tensor)) is not None and memory.computed:
                numbers += [*memory.writes[-1:], *(number for number, _ in list(memory.views.values())[-2:])]
        for number in numbers:  # grows as we go
            call = call_graph.registry.rows[number].call if number >= 0 else -1
            if call < 0 or call in seen or len(seen) > _TRACED_CALLS:
                continue
            seen.add(call)
            place = bisect.bisect_right(self._passes, call, key=lambda earlier: earlier.start) - 1
            if place >= 0 and call < self._passes[place].end:
                found |= self._passes[place].callers
            else:
                numbers += call_graph.calls[call].inputs
        return found

    def _look_for_tokens(self, caller: _Caller, inputs: list[torch.Tensor]) -> None:
        """A loop that takes each token through Python hands the model one token, or the same ones and one more."""
        previous, self._previous = self._previous, (caller, None)
        if caller in self._generating or not inputs or inputs[0].is_floating_point() or not readable(inputs[0]):
            return
        tokens = inputs[0]
        with undisturbed():
            self._previous = caller, tokens.clone()
            if previous is None or previous[0][0] != caller[0] or (earlier := previous[1]) is None:
                return
            follows_prompt = tokens.dim() == earlier.dim() == 2 and tokens.shape[1] == 1 < earlier.shape[1]
            is_longer = tokens.dim() > 0 and earlier.shape == (*tokens.shape[:-1], tokens.shape[-1] - 1)
            if (
                tokens.numel() == 1
                or follows_prompt
                or (is_longer and earlier.device == tokens.device and earlier.equal(tokens[..., :-1]))
            ):
                self._generating |= {caller, previous[0]}

    def left_out(self) -> dict[str, Any] | None:
        """For `step.json`, if what was left out makes the step incomplete."""
        self._close()
        if not (self._cut or self._call_graph.reads_unrecorded):
            return None
        per_pass = self._spent / max(self._recorded, 1)
        return {
            "passes": self._skipped,
            "is_trained_on": self._call_graph.reads_unrecorded,
            "budget": self._budget if self._spent >= self._budget else None,
            "calls": int(self._spent + self._skipped * per_pass),
        }
