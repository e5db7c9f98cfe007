"""The same pass twice must give the same result, and the same gradients."""

from __future__ import annotations

import re
from collections.abc import Hashable

import numpy as np

from trainprobe.collect.callsite import Site
from trainprobe.collect.selfcheck.framework import Refused, Tensor
from trainprobe.collect.selfcheck.judging import Pairing
from trainprobe.collect.selfcheck.layout import NO_LAYOUT, Kind, Sketch, sketch
from trainprobe.collect.selfcheck.relations import Comparison, Relations, worst
from trainprobe.collect.selfcheck.reruns import Reruns
from trainprobe.collect.selfcheck.trace import Trace, Traced, Tracer
from trainprobe.common.module_paths import owner_of
from trainprobe.numerics.dtypes import facts
from trainprobe.store.run.selfcheck import Check, Outcome, Status

_RANDOM = re.compile("(?i)rand|dropout|bernoulli|normal_?$|uniform|multinomial|gumbel|exponential|from_numpy|tensor$")
_ALL_OF_IT = 0.5  # the error that a NaN causes. A smaller one is a fault that comes and goes.
_GRADIENT_FLOOR, _GRADIENT_SPACINGS = 1e-3, 8.0  # sums in no fixed order repeat themselves this well
_FIRST_SHARE = 0.25  # of that, for the first gradient that differs at all
_NEGLIGIBLE = 1e-2  # of a usual gradient. One that should be 0, as that of a bias before a norm, is all rounding.


def check_repeat(relations: Relations) -> Outcome:
    reruns = relations.reruns
    refusal = ""
    with reruns.together():
        try:
            reruns.traced()  # a first pass may set things up
        except Refused as error:
            refusal = f" ({error})"
        reruns.keep_state()
    if reruns.framework.most(bool(refusal)):
        return Outcome(
            Check.REPEAT, Status.UNSURE, f"the model fails when it is called outside the job's loop{refusal}"
        )
    found = _again(relations)
    draws = bool(found.origin and _RANDOM.search(found.origin.op))
    if reruns.framework.most(draws):
        reruns.evaluates = True
        found = _again(relations)
    poisoned = _again(relations, poisons=True)
    if found.origin and _RANDOM.search(found.origin.op):
        outcome = found.outcome(Check.REPEAT, "", "", "the model draws from a generator of its own, in eval mode too")
        outcome.status = Status.UNSURE
        return outcome
    if poisoned.origin and (
        "empty" in poisoned.origin.op or (not found.origin and poisoned.judgement.error > _ALL_OF_IT)
    ):
        message = "the result depends on memory that was allocated and never written"
        return poisoned.outcome(Check.REPEAT, "", "unwritten-memory", message)
    message = "the same pass gives another result the second time"
    outcome = worst([found, poisoned]).outcome(
        Check.REPEAT, "the same pass gives the same result", "not-repeatable", message
    )
    if outcome.status is Status.SKIPPED:  # it always applies
        outcome.status = Status.UNSURE
    if outcome.status is Status.PASSED and not reruns.framework.is_sharded(reruns.model):
        return _check_gradients(reruns, outcome)
    return outcome


def _again(relations: Relations, *, poisons: bool = False) -> Comparison:
    batch = relations.reruns.batch
    pairing = Pairing.at(batch.real, Kind.SAMPLES, Kind.WHOLE)
    return relations.compare(batch.inputs, pairing, poisons=poisons)


class _GradientTracer(Tracer):
    def _add(self, key: Hashable, op: str, site: Site, tensor: Tensor, inputs: list[int]) -> Traced:
        traced = super()._add(key, op, site, tensor, inputs)
        traced.sketch = None

        def arrived(gradient: Tensor) -> None:
            traced.sketch = sketch(self._framework, gradient, NO_LAYOUT)

        self._framework.on_gradient(tensor, arrived)
        return traced


def _gradients(reruns: Reruns, tracer: Tracer | None = None) -> dict[Hashable, Sketch]:
    framework = reruns.framework

    def forward() -> list[Tensor]:
        if tracer is None:
            return reruns.outputs()
        with framework.observed(tracer, poisons=False):
            return reruns.outputs()

    with reruns.subject.modes():
        found = {name: sketch(framework, own, NO_LAYOUT) for name, own in framework.gradients(reruns.model, forward)}
    return {name: own for name, own in found.items() if own is not None}


def _errors(first: dict[Hashable, Sketch], second: dict[Hashable, Sketch]) -> dict[Hashable, float]:
    least = _NEGLIGIBLE * float(np.median([own.norms.item() for own in first.values()] or [0.0])) + 1e-30
    return {
        key: float(np.linalg.norm(own.projections - second[key].projections)) / max(own.norms.item(), least)
        for key, own in first.items()
        if key in second
    }


def _check_gradients(reruns: Reruns, passed: Outcome) -> Outcome:
    try:
        errors = _errors(_gradients(reruns), _gradients(reruns))
    except Refused:
        return passed
    spacing = max(facts(call.dtype).spacing for call in reruns.base().calls)
    tolerance = max(_GRADIENT_FLOOR, _GRADIENT_SPACINGS * spacing)
    message = "the same backward pass gives other gradients the second time"
    outcome = Outcome(Check.REPEAT, Status.FAILED, message, "gradients-not-repeatable", tolerance=tolerance)
    outcome.error = max(errors.values(), default=0.0)
    wrong = [owner_of(str(name)) for name, error in errors.items() if error > tolerance]
    operators, origin = _backward_origin(reruns, outcome) if outcome.error else ([], None)
    if origin is None and not wrong:
        passed.message += " and gradients" * bool(errors)
        return passed
    if origin := origin or next((call for call in reversed(operators) if call.module == wrong[-1]), None):
        outcome.module, outcome.op, (outcome.file, outcome.line) = origin.module, origin.op, origin.site
    else:
        outcome.module = wrong[-1]
    return outcome


def _backward_origin(reruns: Reruns, outcome: Outcome) -> tuple[list[Traced], Traced | None]:
    """The operators, and the first reader of the last tensor whose gradient differs. Its error goes into `outcome`."""
    traces: list[Trace] = []
    for _ in range(2):
        _gradients(reruns, tracer := _GradientTracer(reruns.framework, reruns.model, NO_LAYOUT, window=range(2**31)))
        traces.append(tracer.trace)
    errors = _errors(*({call.key: call.sketch for call in trace.calls if call.sketch} for trace in traces))
    operators = {place: call for place, call in enumerate(traces[0].calls) if call.owner is None}
    share, tolerance = _FIRST_SHARE, outcome.tolerance or 0.0
    for place, call in reversed(operators.items()):
        if (error := errors.get(call.key, 0.0)) > share * tolerance:
            outcome.error, outcome.tolerance = error, share * tolerance
            return [*operators.values()], next(
                (own for own in operators.values() if place in own.inputs and own.sketch), call
            )
        share = 1.0 if error else share
    return [*operators.values()], None
