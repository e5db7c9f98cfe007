"""Whether compiled results agree with eager ones.

The noise is measured: the graph is evaluated again with other rounding, which also moves its ties and kinks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.evaluation import Evaluation, Pass, Tensors
from trainprobe.collect.backends.pytorch.compiled.interpreter import Interpreter
from trainprobe.collect.backends.pytorch.compiled.program import Modes, Op, leaves_of, mapped
from trainprobe.collect.backends.pytorch.compiled.state import State, in_modes, out_of_sight

# Relative to an element. Wide types get many units in the last place, since compilers also reorder long sums.
_JITTER = {torch.bfloat16: 1.5 * 2**-8, torch.float16: 1.5 * 2**-11, torch.float32: 2**-19, torch.float64: 2**-40}
# Relative to a result's norm. A difference below it needs no measurement.
_FLOOR = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 1e-5, torch.float64: 1e-10}
_NARROW = (torch.bfloat16, torch.float16)
_TRIALS = 6
_OVER_JITTER = 1.25  # a trial adds about twice the rounding that eager code has
# Errors that all terms of a long sum share are larger than independent ones. Wide types can afford the room.
_OVER_WIDE_JITTER = 8.0
_PURE_NOISE = 0.5  # a trial changes such a gradient by this share, as it does that of a bias before a norm
_OVER_PURE_NOISE = 16.0
_OVER_EAGER = 2.0  # times eager code's own distance from float32
_FEW_ELEMENTS = 3.0  # the noise of n elements is less sure by this over the root of n
_SURE = 2.0  # times what is allowed
_ALLOCATES = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")


@dataclasses.dataclass
class Gap:
    """Norms, for one tensor."""

    size: float  # of the difference
    allowed: float
    norm: float  # of the eager tensor

    @property
    def excess(self) -> float:
        return 0.0 if not self.size or self.allowed == math.inf else self.size / (self.allowed or math.ulp(0.0))

    @property
    def is_suspect(self) -> bool:
        return self.excess > 1

    @property
    def is_wrong(self) -> bool:
        return self.excess > _SURE


def values_of(made: Pass, seeds: Tensors | None) -> Tensors:
    """Its results, or with `seeds` the gradients of its inputs."""
    return dict(enumerate(made.results)) if seeds is None else made.gradients(seeds)


def check(evaluation: Evaluation, compiled: Tensors, eager: Tensors, seeds: Tensors | None = None) -> dict[int, Gap]:
    """A gap for each of `compiled`. They are results, or with the results' gradients as `seeds` the inputs'."""
    with out_of_sight(), torch.no_grad():
        eager = {place: eager.get(place, tensor.new_zeros(())) for place, tensor in compiled.items()}
        gaps = {place: _first_gap(tensor, eager[place]) for place, tensor in compiled.items()}
        variations = _variations(evaluation, seeds)
        while any(gap.is_suspect for gap in gaps.values()) and (variation := next(variations, None)) is not None:
            factor, values = variation
            for place in gaps.keys() & values.keys():
                margin = factor * (1 + _FEW_ELEMENTS / math.sqrt(eager[place].numel() or 1))
                gap, noise = gaps[place], distance(values[place], eager[place])
                if _is_inexact(eager[place]) and seeds is not None and noise > _PURE_NOISE * gap.norm:
                    margin = max(margin, _OVER_PURE_NOISE)
                gap.allowed = max(gap.allowed, margin * noise)
    return gaps


def _first_gap(compiled: torch.Tensor, eager: torch.Tensor) -> Gap:
    size = distance(compiled, eager)
    if size == math.inf and compiled.shape == eager.shape and _has_overflowed(eager) and not _has_overflowed(compiled):
        return Gap(size, math.inf, 0.0)  # compiled code keeps more in float32
    values = _wide(eager)
    if eager.is_floating_point():  # a mask's fill would hide the rest
        values = values.where(values.abs() < min(torch.finfo(eager.dtype).max, 2.0**128) / 2, 0)
    norm = _norm(values)
    floor = _FLOOR.get(eager.dtype.to_real(), _FLOOR[torch.bfloat16]) if _is_inexact(eager) else 0.0
    return Gap(size, floor * norm * (1 + _FEW_ELEMENTS / math.sqrt(eager.numel() or 1)), norm)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _has_overflowed(tensor: torch.Tensor) -> bool:
    return not bool(_wide(tensor).isfinite().all())


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return tensor if tensor.is_complex() or tensor.dtype is torch.float64 else tensor.float()


def _norm(values: torch.Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    return largest * float(torch.linalg.vector_norm(values / largest)) if 0 < largest < math.inf else largest


def distance(tensor: torch.Tensor, other: torch.Tensor) -> float:
    """Integers count by how many differ. A missing gradient may be given as a single zero."""
    if tensor.shape != other.shape and other.dim():
        return math.inf
    if not _is_inexact(tensor):
        return math.sqrt(int((tensor != other).sum()))
    first, second = _wide(tensor), _wide(other)
    size = _norm((first - second).where((first != second) & ~(first.isnan() & second.isnan()), 0))
    return math.inf if math.isnan(size) else size


def _variations(evaluation: Evaluation, seeds: Tensors | None) -> Iterator[tuple[float, Tensors]]:
    for trial in range(_TRIALS):
        jitter = _Jitter(trial)
        made = evaluation.run(jitter)
        yield _OVER_JITTER if jitter.is_narrow else _OVER_WIDE_JITTER, values_of(made, seeds)
        if not trial and jitter.is_narrow and not made.has_drawn:
            values: Tensors = {}
            with contextlib.suppress(RuntimeError):  # an operator may insist on its dtype
                values = values_of(evaluation.run(_Widened(), convert=_widened), seeds and mapped(seeds, _widened))
            yield _OVER_EAGER, values


class _Jitter(Interpreter):
    """Moves every result and every gradient by about its rounding."""

    def __init__(self, trial: int) -> None:
        super().__init__()
        self._trial = trial
        self.is_narrow = False

    def call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = leaves_of((args, kwargs), torch.Tensor)
        versions = list(map(internals.version, given))
        result = super().call(op, args, kwargs)
        unchanged = {_storage(own) for own, was in zip(given, versions, strict=True) if internals.version(own) == was}
        # Pairs of trials move in opposite ways, so that one of them crosses any kink that is near.
        seed, sign = zlib.crc32(f"{self._trial // 2} {op.slot.name} {op.site}".encode()), (-1) ** self._trial
        for tensor in leaves_of(result, torch.Tensor):
            if tensor.dtype not in _JITTER or tensor.layout is not torch.strided or _storage(tensor) in unchanged:
                continue
            self.is_narrow |= tensor.dtype in _NARROW
            if _ALLOCATES.fullmatch(op.name):
                tensor.data.fill_(math.nan)  # what is never written may be anything
            elif 0 not in tensor.stride() or tensor.numel() == 1:
                tensor.data.copy_(_jittered(tensor.data, seed, sign))
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda gradient: None if gradient is None else _jittered(gradient, seed + 1, sign))
        return result


def _storage(tensor: torch.Tensor) -> int:
    return internals.storage_id(tensor.untyped_storage()) if tensor.layout is torch.strided else id(tensor)


def _jittered(tensor: torch.Tensor, seed: int, sign: int) -> torch.Tensor:
    if tensor.is_sparse:
        return tensor
    values, generator = _wide(tensor), torch.Generator(tensor.device).manual_seed(seed)
    noise = torch.empty(values.shape, dtype=values.dtype, device=values.device).uniform_(-1, 1, generator=generator)
    is_exact = (values == values.round()).all()  # positions, counts and masks
    moved = (values * (1 + sign * _JITTER[tensor.dtype] * noise)).to(tensor.dtype)
    return torch.where(is_exact | ~moved.isfinite(), tensor, moved)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _NARROW else value


class _Widened(Interpreter):
    """Computes in float32. Some eager kernels add up in 16 bits, and compiled code is then the better of the two."""

    def run(self, program: Any, inputs: Any) -> Any:
        off = tuple((device, None, False) for device, *_ in State.now(self.devices).modes.autocasts)
        with in_modes(Modes(autocasts=off)):
            return super().run(program, inputs)

    def modes_of(self, op: Op) -> Modes:
        return dataclasses.replace(op.modes, autocasts=(), attention=None)

    def call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return mapped(super().call(op, args, kwargs), _widened)
