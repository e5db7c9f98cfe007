"""A custom backward must be the derivative of its forward. Finite differences say what that is."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable

from trainprobe.collect.callsite import Site
from trainprobe.collect.selfcheck.framework import Framework, Refused, Tensor
from trainprobe.numerics.dtypes import facts
from trainprobe.store.run.selfcheck import Check, Outcome, Status

_DIRECTIONS = 4
_SMALL_STEPS = {"float64": (1e-4,), "float32": (3e-3,)}  # relative to the input
_STEPS = (2.0**-5, 2.0**-3)  # for a function that rounds to 16 bits somewhere
_OVER_NOISE = 4.0
_FLOOR, _FLOOR_SPACINGS = 5e-3, 3.0  # a backward may keep its inputs in 16 bits
_SHARP = 0.02  # a tolerance that no other step need better
_TOO_ROUGH = 0.5  # one with which nothing would be found
_JUMPS = 1.0  # one that a kink does not cause
_SAME_RESULT = 0.1
_ODD_FACTOR = 1.375
_MOST_IN_FLOAT64 = 1 << 24  # elements


@dataclasses.dataclass
class CustomFunction(abc.ABC):
    """One call that the job made."""

    name: str
    module: str
    site: Site
    inputs: list[Tensor]  # its real tensors
    wanted: list[int]  # those whose gradients the job needs
    names: list[str]
    used: set[int] = dataclasses.field(default_factory=set)  # of several results, those that got a gradient

    @abc.abstractmethod
    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        """Its differentiable results."""

    @abc.abstractmethod
    def backward(self, inputs: list[Tensor], seeds: list[Tensor]) -> list[Tensor | None]:
        """A gradient for each of the inputs."""


@dataclasses.dataclass
class _Verdict:
    error: float
    tolerance: float
    exception: str = ""

    @property
    def is_sure(self) -> bool:
        return self.tolerance < _TOO_ROUGH

    @property
    def is_wrong(self) -> bool:
        return self.is_sure and self.error > self.tolerance


def check_derivatives(
    framework: Framework, functions: Iterable[CustomFunction], before: Callable[[], None]
) -> list[Outcome]:
    failed: dict[str, Outcome] = {}
    passed: dict[str, _Verdict] = {}
    exceptions: dict[str, str] = {}
    for function in functions:
        before()
        for place, verdict in _verdicts(framework, function):
            if verdict.exception or not verdict.is_sure:
                exceptions.setdefault(function.name, verdict.exception or "is too rough to differentiate")
            elif not verdict.is_wrong:
                passed[function.name] = verdict
            elif function.name not in failed:
                message = f"the backward of `{function.name}` is not the derivative of its forward"
                message += f", for the input `{function.names[place]}`"
                where = function.module, function.name, *function.site
                failed[function.name] = Outcome(
                    Check.DERIVATIVES,
                    Status.FAILED,
                    message,
                    "wrong-derivative",
                    *where,
                    verdict.error,
                    verdict.tolerance,
                )
    notes = [f"`{name}` {reason}" for name, reason in exceptions.items() if name not in passed]
    if passed:
        notes.insert(0, f"the backward of {', '.join(f'`{name}`' for name in passed)} is the derivative of its forward")
    status = Status.PASSED if passed else Status.SKIPPED
    return list(failed.values()) or [
        Outcome(Check.DERIVATIVES, status, "; ".join(notes) or "the job has no custom backward")
    ]


def _verdicts(framework: Framework, function: CustomFunction) -> list[tuple[int, _Verdict]]:
    """A wider type measures more sharply. But a kernel may take only the job's, or be wrong only in that."""
    try:
        own = _Probe(framework, function, None)
        found = {place: own.verdict(place) for place in function.wanted}
    except Refused:
        return [(0, _Verdict(0.0, 0.0, "cannot be called again by itself"))]
    is_small = sum(math.prod(tensor.shape) for tensor in function.inputs) < _MOST_IN_FLOAT64
    for dtype in ("float64", "float32")[not is_small :]:
        with contextlib.suppress(Refused, RuntimeError, TypeError):  # the device may lack the type, or the room
            wide = _Probe(framework, function, dtype)
            if wide.gives_results_of(own):
                return [
                    (place, verdict if verdict.is_wrong else wide.verdict(place)) for place, verdict in found.items()
                ]
    return list(found.items())


class _Probe:
    def __init__(self, framework: Framework, function: CustomFunction, dtype: str | None) -> None:
        inputs = [framework.copy(tensor, dtype) for tensor in function.inputs]
        self._framework, self._function, self._inputs = framework, function, inputs
        self._outputs = function.forward(inputs)
        if not self._outputs:
            raise Refused
        self._seeds = [
            [
                framework.copy(framework.noise(own, 1000 * trial + place), framework.dtype(own))
                for place, own in enumerate(self._outputs)
            ]
            for trial in range(1, _DIRECTIONS + 1)
        ]
        self._gradients = [function.backward(inputs, seeds) for seeds in self._seeds]
        self._scaled = function.backward(inputs, [seed * _ODD_FACTOR for seed in self._seeds[0]])
        self._spacing = max(facts(framework.dtype(tensor)).spacing for tensor in (*inputs, *self._outputs))

    def _wide(self, tensor: Tensor) -> Tensor:
        return self._framework.copy(tensor, "float64" if self._framework.dtype(tensor) == "float64" else "float32")

    def _dot(self, one: Tensor, other: Tensor) -> float:
        return float((self._wide(one) * self._wide(other)).sum())

    def _are_equal(self, one: Tensor | None, other: Tensor) -> bool:
        return one is not None and one.shape == other.shape and bool((self._wide(one) == self._wide(other)).all())

    def _distance(self, one: Tensor, other: Tensor) -> float:
        gap = self._wide(one) - self._wide(other)
        return math.sqrt(self._dot(gap, gap) / (self._dot(other, other) or 1.0))

    def gives_results_of(self, other: _Probe) -> bool:
        """A kernel may misread a type that it was not written for."""
        pairs = list(zip(self._outputs, other._outputs, strict=False))
        return all(one.shape == own.shape and self._distance(one, own) < _SAME_RESULT for one, own in pairs)

    def verdict(self, place: int) -> _Verdict:
        tensor, gradient, scaled = self._inputs[place], self._gradients[0][place], self._scaled[place]
        if any(self._are_equal(output, tensor) for output in self._outputs) and self._is_identity(place):
            return _Verdict(0.0, 0.0, "returns its input, and may change the gradient on purpose")
        for output, seed in zip(self._outputs, self._seeds[0], strict=True):
            # Such as clipping, which leaves some elements as they are.
            if self._are_equal(gradient, seed) and self._is_partly(output, tensor):
                return _Verdict(0.0, 0.0, "passes the gradient straight through")
        # A backward that rounds is not quite linear.
        rounding = 0.0 if gradient is None or scaled is None else self._distance(scaled / _ODD_FACTOR, gradient)
        floor = max(_FLOOR, _FLOOR_SPACINGS * self._spacing, _OVER_NOISE * rounding)
        found: list[_Verdict] = []
        for step in (*_SMALL_STEPS.get(self._framework.dtype(tensor), ()), *_STEPS):
            found.append(verdict := self._with_step(place, step, floor))
            if verdict.error <= verdict.tolerance <= max(floor, _SHARP) and not verdict.exception:
                return verdict
        best = min(found, key=lambda verdict: math.inf if verdict.exception else verdict.tolerance)
        if (best.is_wrong and any(own.exception or own.tolerance > _JUMPS for own in found[-2:])) or best.exception:
            return _Verdict(0.0, 0.0, "has steps, so its gradient is an estimate")
        return best

    def _is_partly(self, output: Tensor, tensor: Tensor) -> bool:
        return (
            bool(((self._wide(output) == self._wide(tensor)) & (self._wide(tensor) != 0)).any())
            and tensor.dtype == output.dtype
        )

    def _moved(self, place: int, change: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The input as it is after rounding, and the results for it."""
        tensor, inputs = self._inputs[place], list(self._inputs)
        inputs[place] = self._framework.copy(self._wide(tensor) + change, self._framework.dtype(tensor))
        return self._wide(inputs[place]), list(map(self._wide, self._function.forward(inputs)))

    def _is_identity(self, place: int) -> bool:
        moved, outputs = self._moved(place, self._framework.noise(self._inputs[place], 0))
        return any(self._are_equal(output, moved) for output in outputs)

    def _with_step(self, place: int, step: float, floor: float) -> _Verdict:
        """Differences over one step and over half of it disagree by the measurement's own error."""
        tensor = self._wide(self._inputs[place])
        size = math.sqrt(self._dot(tensor, tensor) / math.prod(tensor.shape))
        wrong = noise = scale = response = 0.0
        for trial in range(_DIRECTIONS):
            direction = self._framework.noise(tensor, trial) * (step * (size if 0 < size < math.inf else 1.0))
            residuals = []
            for part in (1.0, 0.5):
                (high, above), (low, below) = (self._moved(place, direction * (sign * part)) for sign in (1, -1))
                changes = [one - other for one, other in zip(above, below, strict=True)]
                measured = [sum(map(self._dot, changes, seeds)) / part for seeds in self._seeds]
                claimed = [
                    0.0 if own[place] is None else self._dot(own[place], high - low) / part for own in self._gradients
                ]
                residuals.append([one - other for one, other in zip(measured, claimed, strict=True)])
                response += sum(value**2 for value in measured)
                scale += sum(max(abs(one), abs(other)) ** 2 for one, other in zip(measured, claimed, strict=True)) / 2
            wrong += sum(half**2 for half in residuals[1])
            noise += sum((whole - half) ** 2 for whole, half in zip(*residuals, strict=True))
        if not response and scale:
            return _Verdict(0.0, 0.0, "is flat")
        if not math.isfinite(scale + wrong + noise):
            return _Verdict(math.inf, math.inf)
        return _Verdict(math.sqrt(wrong / (scale or 1.0)), max(floor, _OVER_NOISE * math.sqrt(noise / (scale or 1.0))))
