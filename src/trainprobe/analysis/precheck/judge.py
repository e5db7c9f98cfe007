"""Judging the device's results of one call. Dearer evidence is gathered only for what the cheaper leaves in doubt.

With ties, repeated indices or dropout's mask, an operator may give any of several results.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from trainprobe.analysis.precheck.cases import Case
from trainprobe.analysis.precheck.noise import Errors, Noise, unit
from trainprobe.numerics.dtypes import is_float
from trainprobe.replay.calls import Array, Results, Unchecked
from trainprobe.store.run.schema import Phase

Status = Literal["error", "warning", "pass", "skipped"]
Evaluate = Callable[[Sequence[Array], Mapping[int, Array]], Results]
WARNING = 0.6  # of the score at which an error begins
_SUMS_ROWS = re.compile(r"(?i)softmax|norm|cum|entropy|loss|attention|attn")
_TRIALS = (2, 8)  # with shaken inputs, before and after asking the CPU's own kernel
_SELECTS = re.compile(r"(?i)(arg|a|cum)?(max|min)(withvalue|dim)?|(arg|m)?sort|topk|kthvalue|median|mode|.*max_?pool.*")
_OVERWRITES = re.compile(r"_*(scatter|index_put|index_copy|put|setitem)_*")
_DROPOUT = re.compile(r"(?i)dropout(_|_?ext)?")


@dataclasses.dataclass
class Verdict:
    status: Status
    reason: str = ""
    code: str = ""
    phase: str = ""
    tensor: str = ""
    dtype: str = ""
    error: float | None = None  # relative
    score: float | None = None
    has_backward: bool = False
    reproducer: str = ""


@dataclasses.dataclass
class Subject:
    """An output, or an input's gradient."""

    phase: str
    place: int
    name: str
    dtype: str
    result: Array
    exact: Array
    noise: Noise | None = None  # None for integers
    errors: Errors = dataclasses.field(default_factory=Errors)
    cpu: Errors | None = None
    flaw: str = ""  # one that is no matter of degree

    def within(self, results: Results) -> Array | None:
        if self.phase == Phase.BACKWARD:
            found = results.gradients.get(self.place)
        else:
            found = results.outputs[self.place] if self.place < len(results.outputs) else None
        return found.reshape(self.exact.shape) if found is not None and found.size == self.exact.size else None

    @property
    def score(self) -> float:
        return math.inf if self.flaw else self.errors.score(self.cpu)


class Judge:
    def __init__(self, case: Case, inputs: Sequence[Array], gradients: Mapping[int, Array]) -> None:
        self._case = case
        self._inputs = inputs
        self._gradients = gradients
        self._random = np.random.default_rng(case.signature)
        types = [tensor.dtype for tensor in (*case.inputs, *case.outputs) if is_float(tensor.dtype)]
        if case.is_scaled_product:  # its 8-bit operands are exact, and matrix units add them up with over 8 bits
            types = [case.outputs[0].dtype, "bfloat16"]
        self._working = max([*types, case.call.reduced_precision or "float32"], key=unit)

    def judge(
        self, device: Results, exact: Results, exactly: Evaluate, on_cpu: Evaluate | None
    ) -> tuple[Verdict, Subject]:
        """`on_cpu` makes the call in its own dtypes. Returns the verdict, and the tensor that decided it."""
        subjects = self._subjects(device, exact)
        if not subjects:
            raise Unchecked("its reference returns no tensor")
        self._shake(subjects, exactly, _TRIALS[0])
        if on_cpu is not None and (doubtful := [subject for subject in subjects if subject.score > WARNING]):
            with contextlib.suppress(Exception):  # not every kernel exists for the CPU in half precision
                self._ask_cpu(doubtful, on_cpu(self._inputs, self._gradients))
        self._shake(subjects, exactly, _TRIALS[1])
        # A gradient made from a wrong result is wrong too, so the result is named.
        worst = max(subjects, key=lambda s: (s.score > 1, s.score > 1 and s.phase == Phase.FORWARD, s.score))
        if worst.score > WARNING and overwrites(self._case) and self._writes_twice(exactly):
            raise Unchecked("its indices repeat, so the result depends on the order of the writes")
        if worst.score <= WARNING:
            worst = next(filter(_is_imprecise_everywhere, subjects), worst)
        verdict = self._verdict(worst)
        verdict.has_backward = any(subject.phase == Phase.BACKWARD for subject in subjects)
        return verdict, worst

    def _subjects(self, device: Results, exact: Results) -> list[Subject]:
        case, subjects = self._case, []
        is_sorted = case.arguments.get("sorted") is not False
        for place, (tensor, result, wanted) in enumerate(
            zip(case.outputs, device.outputs, exact.outputs, strict=False)
        ):
            if result is not None and wanted is not None:
                if not is_sorted and is_float(tensor.dtype):
                    result, wanted = (np.sort(each, case.arguments.get("dim", -1)) for each in (result, wanted))
                name = tensor.name if tensor.name and not tensor.name.isdecimal() else f"output {tensor.name}".strip()
                subjects.append(Subject(Phase.FORWARD, place, name, tensor.dtype, result, wanted))
        for slot, wanted in exact.gradients.items() if is_sorted else ():
            if slot in device.gradients:
                name = "gradient of " + re.sub(r"^arg(?=\d)", "argument ", case.inputs[slot].name)
                dtype = case.leaving[slot][0].dtype
                subjects.append(Subject(Phase.BACKWARD, slot, name, dtype, device.gradients[slot], wanted))
        for subject in subjects:
            self._measure(subject, is_sorted)
        return subjects

    def _measure(self, subject: Subject, is_sorted: bool) -> None:
        case, result, exact = self._case, subject.result, subject.exact
        if result.squeeze().shape != exact.squeeze().shape:
            subject.flaw = f"has shape {list(result.shape)}, not {list(exact.shape)}"
            return
        subject.result = result = result.reshape(exact.shape)
        if _is_equal(result, exact):
            return
        may_tie = selects(case)
        if not is_float(subject.dtype):
            is_distinct = bool(re.search("(?i)topk|sort", case.call.op))
            order = {"is_distinct": is_distinct, "is_sorted": is_sorted}
            if not (may_tie and picks_equal_values(self._inputs[0], result, exact, **order)):
                subject.flaw = f"differs in {np.count_nonzero(result != exact):,} of {exact.size:,} elements"
            return
        noise = Noise(exact, subject.dtype, self._working, self._terms(exact.size), is_product=case.is_product)
        subject.noise, subject.errors = noise, noise.errors(result)
        if may_tie and subject.phase == Phase.BACKWARD and subject.score > WARNING:
            if shares_between_ties(self._inputs[subject.place], result, exact, noise.unit):
                subject.errors = Errors()
            elif subject.score > 1 and len(case.inputs) == 1:  # shaking breaks ties, and would excuse it
                subject.flaw = f"is off by {subject.errors.relative:.2g}, for any order of its equal values"

    def _terms(self, size: int) -> float:
        """Roughly how many terms were added up for each element of a tensor of this size."""
        tensors = (*self._case.inputs, *self._case.outputs)
        sizes = sorted((math.prod(tensor.shape) for tensor in tensors), reverse=True)
        terms = sizes[0] / size
        if self._case.is_product:
            terms = max(terms, math.sqrt(math.prod(sizes[:3])) / size)
        if _SUMS_ROWS.search(self._case.call.op.rpartition(".")[2]):
            terms = max(terms, *tensors[0].shape, 1)
        return terms

    def _shake(self, subjects: list[Subject], exactly: Evaluate, trials: int) -> None:
        """Learn how far rounding the inputs moves each element."""
        for _ in range(trials // 2):
            doubtful = [s for s in subjects if s.noise is not None and WARNING < s.score < math.inf]
            for _ in range(2 if doubtful else 0):
                inputs = [self._shaken(values) for values in self._inputs]
                needs_backward = any(subject.phase == Phase.BACKWARD for subject in doubtful)
                gradients = {place: self._shaken(values) for place, values in self._gradients.items() if needs_backward}
                try:
                    results = exactly(inputs, gradients)
                except MemoryError:
                    raise
                except Exception:  # a probability of 1 has left its domain
                    continue
                for subject in doubtful:
                    if subject.noise is not None and (shaken := subject.within(results)) is not None:
                        subject.noise.widen(shaken)
            for subject in doubtful:
                subject.errors = subject.noise.errors(subject.result) if subject.noise else subject.errors

    def _shaken(self, values: Array) -> Array:
        if values.dtype.kind != "f":
            return values
        step = unit(self._working)
        shaken: Array = np.array([1 - step, 1 + step])[self._random.integers(2, size=values.size, dtype=np.uint8)]
        shaken *= values.reshape(-1)
        return shaken.reshape(values.shape)

    def _ask_cpu(self, subjects: list[Subject], results: Results) -> None:
        """Some error comes with the dtype's usual algorithm, such as a gradient made from a rounded result."""
        for subject in subjects:
            if (own := subject.within(results)) is None or subject.result.shape != own.shape:
                continue
            if subject.noise is not None:
                subject.cpu = subject.noise.errors(own)
            elif ((subject.result == own) | (subject.result == subject.exact)).all():
                subject.flaw = ""  # a threshold, rounded to the dtype

    def _writes_twice(self, exactly: Evaluate) -> bool:
        """Writing ones into zeros shows how many places are written."""
        if len(self._inputs) < 3:
            return False
        first, *indices, source = self._inputs
        written = exactly([np.zeros_like(first), *indices, np.ones_like(source)], {}).outputs[0]
        return written is not None and int(np.count_nonzero(written)) < source.size

    def _verdict(self, subject: Subject) -> Verdict:
        errors, score, working = subject.errors, subject.score, self._working
        status: Status = "error" if score > 1 else "warning" if score > WARNING else "pass"
        code, reason = "wrong-result", subject.flaw
        index = [int(i) for i in np.unravel_index(errors.worst, subject.exact.shape)] if subject.noise else []
        if status == "pass" and _is_imprecise_everywhere(subject):
            status, code = "warning", "imprecise-dtype"
            what = "is not finite" if errors.broken else f"is off by {errors.relative:.2g}"
            reason = f"{what} in {working}, and so is the CPU's own kernel"
        elif status == "pass":
            code = ""
        elif errors.broken and not reason:
            found, wanted = (float(each[tuple(index)]) for each in (subject.result, subject.exact))
            code, reason = "wrong-non-finite", f"is {found:.6g} at {index}, not {wanted:.6g}"
            reason += f" ({errors.broken:,} such elements)" * (errors.broken > 1)
        elif not reason:
            code = code if status == "error" else "doubtful-result"
            reason = f"is off by {errors.relative:.2g}, {score:.3g} times the limit for {working}"
            if errors.peak > 2 * max(errors.spread, errors.gain):
                found, wanted = (float(each[tuple(index)]) for each in (subject.result, subject.exact))
                reason += f"; at {index} it is {found:.7g}, not {wanted:.7g}"
        reason = reason and f"the {subject.name} {reason}"
        return Verdict(status, reason, code, subject.phase, subject.name, working, errors.relative, score)


def _is_imprecise_everywhere(subject: Subject) -> bool:
    """Only the CPU's equal error excuses it, and it is large enough to matter."""
    errors = subject.errors
    if subject.noise is None or subject.cpu is None:
        return False
    return bool(errors.broken) or (errors.score() > 2 and errors.relative > max(16 * subject.noise.unit, 1e-3))


def _is_equal(result: Array, exact: Array) -> bool:
    """Most calls only move data. The others show it in their first elements."""
    first, second = result.reshape(-1), exact.reshape(-1)
    return np.array_equal(first[:1024], second[:1024]) and np.array_equal(first, second)


def _short(case: Case) -> str:
    return re.sub(r"(?i)_?ext$", "", case.call.op.rpartition(".")[2])


def selects(case: Case) -> bool:
    return bool(case.inputs and _SELECTS.fullmatch(_short(case)))


def overwrites(case: Case) -> bool:
    return bool(_OVERWRITES.fullmatch(_short(case)))


def picks_equal_values(source: Array, indices: Array, expected: Array, *, is_distinct: bool, is_sorted: bool) -> bool:
    """Whether the indices differ only between equal elements, along some axis or over the last few."""
    views = [(source, axis) for axis in range(source.ndim)]
    views += [(source.reshape(*source.shape[:axis], -1), -1) for axis in range(source.ndim - 1)]
    for values, axis in views:
        shape = list(values.shape)
        length, shape[axis] = shape[axis], -1
        try:
            if not 0 <= indices.min() <= indices.max() < length:
                continue
            given, wanted = (each.reshape(shape).astype(np.int64) for each in (indices, expected))
            picked = [np.take_along_axis(values, each, axis) for each in (given, wanted)]
        except (ValueError, IndexError):
            continue
        if is_distinct and not np.diff(np.sort(given, axis), axis=axis).all():
            continue
        first, second = picked if is_sorted else (np.sort(each, axis) for each in picked)
        if np.array_equal(first, second, equal_nan=source.dtype.kind == "f"):
            return True
    return False


def shares_between_ties(source: Array, gradient: Array, exact: Array, unit: float) -> bool:
    """Whichever of equal elements get the gradient, together they get the same."""
    groups = np.unique(source.reshape(-1), return_inverse=True)[1]
    gap, scale = (np.bincount(groups, weights.reshape(-1)) for weights in (gradient - exact, np.abs(exact)))
    total, given = np.abs(exact).sum(), np.abs(gradient, dtype=np.float64).sum()
    return bool((np.abs(gap) <= 6 * unit * scale).all() and given <= 2 * total)


class Dropout:
    """With the mask that the device drew, dropout is a product. The mask itself is judged by its rate."""

    def __init__(self, rate: float, source: Array, device: Results) -> None:
        output = device.outputs[0]
        assert output is not None
        self._rate = rate
        self._shown = np.abs(source) > 0
        self._kept = output != 0
        if 0 in device.gradients:  # an input of zero hides its part of the mask
            self._kept = self._kept | (~self._shown & (device.gradients[0] != 0))

    @staticmethod
    def rate_of(case: Case) -> float | None:
        rate = case.arguments.get("p", 1 - case.arguments.get("keep_prob", 0.5))
        is_dropout = case.is_random and case.inputs and _DROPOUT.fullmatch(_short(case))
        return float(rate) if is_dropout and 0 <= rate < 1 else None

    def __call__(self, inputs: Sequence[Array], gradients: Mapping[int, Array]) -> Results:
        factor = self._kept / (1 - self._rate)
        return Results([inputs[0] * factor], {0: gradients[0] * factor} if 0 in gradients else {})

    def wrong_rate(self) -> str:
        count, rate = int(self._shown.sum()), self._rate
        dropped = int((self._shown & ~self._kept).sum())
        # Some kernels draw against a threshold of 8 bits.
        if abs(dropped - rate * count) <= 7 * math.sqrt(count * rate * (1 - rate)) + 7 + count / 256:
            return ""
        return f"drops {dropped / count:.1%} of the elements, not {rate:.1%}"
