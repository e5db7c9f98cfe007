"""Comparing two passes that must agree, with the legitimate reasons for which they do not."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from trainprobe.collect.selfcheck.batch import Inputs
from trainprobe.collect.selfcheck.framework import Refused
from trainprobe.collect.selfcheck.judging import Judgement, Pairing, are_identical, first_operator, judge
from trainprobe.collect.selfcheck.layout import Kind
from trainprobe.collect.selfcheck.reruns import Reruns
from trainprobe.collect.selfcheck.trace import Trace, Traced, has_parameters
from trainprobe.common.module_paths import in_any_layer, owner_of
from trainprobe.store.run.selfcheck import Check, Outcome, Status

NO_OUTPUT = "no output of the model has a value for each token or sample"
_WINDOW = 24  # module calls before a difference, whose operators are traced
_CAPACITY = re.compile("capacity|(^|_)cap$|expert_choice")
_DROPPED_SHARE = 0.5  # of the tokens. A wrong permutation changes more than a full expert does.


class Pass(Protocol):
    def __call__(self, *, window: range) -> Trace: ...


@dataclasses.dataclass
class Comparison:
    judgement: Judgement
    origin: Traced | None = None  # of a difference
    base: Trace = dataclasses.field(default_factory=Trace)
    is_identical: bool = False
    refusal: str = ""  # why nothing was compared

    def outcome(self, check: Check, holds: str, code: str = "", message: str = "") -> Outcome:
        """`holds` and `message` are sentences."""
        found, origin = self.judgement, self.origin
        if self.refusal:
            return Outcome(check, Status.SKIPPED, self.refusal)
        if origin is not None:
            place = origin.module, origin.op, *origin.site
            return Outcome(check, Status.FAILED, message, code, *place, found.error, found.tolerance)
        if self.is_identical:
            return Outcome(check, Status.PASSED, holds, error=0.0)
        if found.valid is not None and not found.valid.any():
            if found.exception:
                return Outcome(check, Status.SKIPPED, found.exception)
            return Outcome(check, Status.UNSURE, "rounding changed the routing of every token that could be compared")
        holds += f", except where {found.exception}" if found.exception else ""
        return Outcome(check, Status.PASSED, holds, error=found.error, tolerance=found.tolerance)


def worst(comparisons: list[Comparison]) -> Comparison:
    return max(comparisons, key=lambda own: (bool(own.origin), not own.refusal, not own.is_identical))


class Relations:
    def __init__(self, reruns: Reruns) -> None:
        self.reruns = reruns
        self._limited: set[str] = set()  # the modules whose experts were seen to drop tokens
        self._has_parameters = functools.cache(lambda call: has_parameters(reruns.framework, call.owner))

    def compare(
        self,
        variant: Inputs | None,
        pairing: Pairing | None,
        *,
        poisons: bool = False,
        first_result: bool = False,
        is_wanted: bool = True,
    ) -> Comparison:
        """The job's batch against a changed one. Every rank must call this, whatever it has to compare."""
        reruns = self.reruns
        with reruns.together(variant):
            if variant is None or pairing is None or not len(pairing.rows) or not is_wanted:
                return Comparison(Judgement(), refusal="the batch has nothing that could be changed")
            # A model draws the same numbers again only for the same shapes.
            evaluates = variant.layout != reruns.batch.layout and reruns.base().has_drawn
            base = reruns.base(evaluates=evaluates)
            if evaluates and base.has_drawn:
                return Comparison(Judgement(), refusal="the model draws random numbers in eval mode too")
            return self.compare_passes(
                base,
                lambda window: reruns.traced(evaluates=evaluates, window=window)[0],
                lambda window: reruns.traced(variant, evaluates=evaluates, poisons=poisons, window=window)[0],
                lambda: reruns.base(evaluates=evaluates, jitters=True),
                pairing,
                first_result=first_result,
            )

    def compare_passes(
        self,
        base: Trace,
        base_pass: Pass,
        other_pass: Pass,
        jittered: Callable[[], Trace],
        pairing: Pairing,
        *,
        first_result: bool = False,
    ) -> Comparison:
        try:
            other = other_pass(window=range(0))
        except Refused as error:
            return Comparison(Judgement(), refusal=f"the model raises {error} on the changed batch")
        results = [call for call in self.reruns.results(base) if call.sketch and call.sketch.view.kind in pairing.kinds]
        results += base.returned if Kind.WHOLE in pairing.kinds else []
        keys: list[Hashable] = [call.key for call in results][: 1 if first_result else None]
        if (is_identical := are_identical(base, other, pairing, keys)) is None:
            return Comparison(Judgement(), refusal=NO_OUTPUT)
        if is_identical:
            return Comparison(Judgement(), base=base, is_identical=True)
        is_repeat = Kind.WHOLE in pairing.kinds
        is_judged = (lambda call: call.owner is not None) if is_repeat else self._is_judged
        excuse = (lambda *_: "") if is_repeat else functools.partial(self._excuse, base)
        found = judge((base, other, jittered()), pairing, keys, is_judged, excuse)
        if found.call is None:
            return Comparison(found, base=base)
        ours, theirs = (
            range(c.modules_done - _WINDOW, c.modules_done + 1) for c in (found.call, other.by_key()[found.call.key])
        )
        base, other = base_pass(window=ours), other_pass(window=theirs)
        # Where other code runs for the two, as it does with a cache, the unusual one is the likelier to be wrong.
        return Comparison(found, first_operator(other, base, pairing.swapped(), found) or found.call, base)

    def follows_limited_experts(self, found: Comparison) -> bool:
        """They may have dropped a token that is not compared, and that later ones attend to."""
        modules = {path: module for module, path in self.reruns.framework.tree.walk(self.reruns.model).values()}
        earlier = [call for call in found.base.calls if found.origin and call.modules_done < found.origin.modules_done]
        routers = {call.module for call in earlier if call.scores is not None}
        routers |= set(map(owner_of, routers))
        return any(
            in_any_layer(path) in self._limited or _names_capacity(modules[path]) for path in routers & modules.keys()
        )

    def _is_judged(self, call: Traced) -> bool:
        """Tensors between layers. Others, such as rotated queries, may differ and still give the same result."""
        is_plain = call.owner is not None and call.sketch is not None and call.sketch.view.is_plain
        return is_plain and self._has_parameters(call)

    def _excuse(self, base: Trace, call: Traced, share: float) -> str:
        earlier = [own for own in base.calls[: base.calls.index(call)] if self._is_judged(own)]
        operators = base.operators[
            min([call.first_operator, *(c.last_operator for c in earlier[-1:])]) : call.last_operator
        ]
        modules = {path: module for module, path in self.reruns.framework.tree.walk(self.reruns.model).values()}
        names = {op.rpartition(".")[2].lower() for _, op, _ in operators}
        shown = f"`{call.module}`" if call.module else "the model"
        for path, op, _ in operators:
            if "batchnorm" in op.lower().replace("_", "") and not self.reruns.uses_running_statistics(modules[path]):
                return f"{shown} normalises over the batch"
        if any(re.search("round|quantize", name) for name in names) and names & {"max", "amax", "aminmax"}:
            return f"{shown} quantises with one scale for the whole batch"
        paths = {path for path, *_ in operators}
        choices = (own.scores for own in base.calls if own.scores is not None and own.module in paths)
        routes = "topk" in names or any(scores.view.kind is Kind.TOKENS for scores in choices)
        has_capacity = share <= _DROPPED_SHARE or any(_names_capacity(modules[path]) for path in paths)
        if routes and (has_capacity or in_any_layer(call.module) in self._limited):
            self._limited.add(in_any_layer(call.module))
            return f"the experts of {shown} take only so many tokens"
        return ""


def _names_capacity(module: Any) -> bool:
    """In an attribute, or in a variable of one of its methods."""
    names = [name for name, value in vars(module).items() if value is not None]
    for method in vars(type(module)).values():
        if inspect.isfunction(method):
            names += inspect.unwrap(method).__code__.co_varnames
    return any(map(_CAPACITY.search, names))
