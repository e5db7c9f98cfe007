"""A step's readings. They stay on the device until the step ends, and then come to the host in one copy."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trainprobe.collect.monitor.loss_scale import ScaleEvidence
from trainprobe.numerics import fingerprint
from trainprobe.store.run.metrics import Frame, Series, Values

SAMPLED_ELEMENTS = 1024
MAX_CALLS = 16  # of one layer or collective in a step
MAX_LOSSES = 4096
_FLOAT16_NORMAL = 2.0**-14
_FLOAT16_NOISE = 2.0**-24 / math.sqrt(12)  # of rounding to the grid of subnormal numbers
Tensors = Mapping[str, Any]


class Gauge(Protocol):
    """A framework's arithmetic. Nothing but `fetch` waits for the device."""

    def size(self, tensor: Any) -> int: ...

    def dtype(self, tensor: Any) -> str: ...

    def squares(self, tensors: Sequence[Any]) -> list[Any]:
        """Each tensor's sum of squares, in any number of pieces."""

    def extremes(self, tensor: Any) -> list[Any]:
        """The smallest and the largest element."""

    def samples(self, tensors: Sequence[Any]) -> list[Any]:
        """A copy of every `stride_of(size)`th element of each tensor, in any number of pieces."""

    def fetch(self, pieces: Sequence[Any]) -> list[Values]: ...


@functools.lru_cache(maxsize=4096)
def stride_of(size: int) -> int:
    """It shares no factor with any axis, so the sample meets every row and column alike."""
    stride = max(1, -(-size // SAMPLED_ELEMENTS))
    while size and math.gcd(stride, size) > 1:
        stride += 1
    return stride


@functools.cache
def _probe_weights() -> Values:
    weights = fingerprint.weights(fingerprint.ROWS, 0, SAMPLED_ELEMENTS)[:, 0].astype(np.float64)
    return weights / rms(weights)


def rms(values: Values) -> float:
    return math.sqrt(float(np.square(values).sum()) / max(len(values), 1))


def probe(sample: Values) -> float:
    """A fixed projection. Two tensors' probes differ by about their relative distance."""
    return float((sample * _probe_weights()[: len(sample)]).sum()) / (rms(sample) * math.sqrt(len(sample)) or 1)


class Extent:
    """Of one tensor, or of all those that a layer gave in a step."""

    __slots__ = ("absmax", "is_float16", "size", "squares")

    def __init__(self, size: int = 0, *, is_float16: bool = False) -> None:
        self.size, self.is_float16 = size, is_float16
        self.squares = self.absmax = 0.0

    def fill(self, values: Values) -> None:
        self.squares, self.absmax = float(values[0]), float(np.abs(values[1:]).max())

    @classmethod
    def joined(cls, parts: Sequence[Extent]) -> Extent:
        if len(parts) == 1:
            return parts[0]
        whole = cls(sum(part.size for part in parts), is_float16=parts[0].is_float16)
        whole.squares, whole.absmax = sum(part.squares for part in parts), float(np.max([p.absmax for p in parts]))
        return whole

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.size)

    @property
    def underflow(self) -> float:
        """The relative error that the end of float16's range adds."""
        if not self.absmax < _FLOAT16_NORMAL:
            return 0.0
        return min(1.0, _FLOAT16_NOISE / self.rms) if self.squares else 1.0


class Readings:
    def __init__(self, gauge: Gauge, evidence: ScaleEvidence) -> None:
        self.gauge = gauge
        self._evidence = evidence
        self._gradient_sizes: dict[bool, float] = {}  # of one gradient, by whether it was about to be applied
        self._first: list[tuple[list[Any], Callable[[Values], None]]] = []
        self.reads_norms = True
        self.loss_scale = 1.0  # known once the readings are fetched
        self._waiting: list[tuple[list[Any], Callable[[Values], None]]] = []
        self._losses = self._batches = 0
        self._derived: list[Callable[[], None]] = []
        self._extents: dict[str, dict[str, list[Extent]]] = {}
        self._values: dict[str, dict[str, float]] = {}

    def later(self, pieces: list[Any], use: Callable[[Values], None]) -> None:
        """`use` gets the pieces end to end. The calls come in the order of this one's."""
        self._waiting.append((pieces, use))

    def put(self, metric: str, value: float, name: str = "") -> None:
        self._values.setdefault(metric, {})[name] = value

    def put_each(self, metric: str, values: Mapping[str, float]) -> None:
        if values:
            self._values.setdefault(metric, {}).update(values)

    def add(self, metric: str, value: float, name: str = "") -> None:
        self.put(metric, self.of(metric).get(name, 0.0) + value, name)

    def finally_put(self, metric: str, values: Callable[[], Mapping[str, float]]) -> None:
        """For what is worked out from earlier readings."""
        self.finally_do(lambda: self.put_each(metric, values()))

    def finally_do(self, action: Callable[[], None]) -> None:
        self._derived.append(action)

    def __contains__(self, metric: str) -> bool:
        return metric in self._values

    def of(self, metric: str) -> dict[str, float]:
        return self._values.get(metric, {})

    def norms(self, metric: str, tensors: Tensors, *, scaled: bool = False, divisor: float = 1.0) -> None:
        names = list(tensors)

        def use(squares: Values) -> None:
            norms = np.sqrt(squares) / (self.loss_scale if scaled else divisor)
            self.put_each(metric, dict(zip(names, norms.tolist(), strict=True)))

        if names and self.reads_norms:
            self.later(self.gauge.squares(list(tensors.values())), use)

    def samples(self, tensors: Tensors, use: Callable[[dict[str, Values]], None]) -> None:
        names, sizes = list(tensors), map(self.gauge.size, tensors.values())
        ends = np.cumsum([-(-size // stride_of(size)) for size in sizes])
        if names:
            pieces = self.gauge.samples(list(tensors.values()))
            self.later(pieces, lambda values: use(dict(zip(names, np.split(values, ends[:-1]), strict=True))))

    def measure(self, tensor: Any) -> Extent:
        extent = Extent(self.gauge.size(tensor), is_float16=self.gauge.dtype(tensor) == "float16")
        self.later([*self.gauge.squares([tensor]), *self.gauge.extremes(tensor)], extent.fill)
        return extent

    def wants(self, kind: str, name: str) -> bool:
        """A step may have hundreds of micro-batches, or never end."""
        return len(self._extents.get(kind, {}).get(name, ())) < MAX_CALLS

    def note(self, kind: str, name: str, extent: Extent) -> None:
        self._extents.setdefault(kind, {}).setdefault(name, []).append(extent)

    def scale_evidence(self, gradient: Any, *, is_applied: bool, divisor: float = 1.0) -> None:
        """One gradient after the backward pass, and again before it is clipped or applied."""

        def use(sample: Values) -> None:
            self._gradient_sizes[is_applied] = rms(sample) / divisor

        self._first.append((self.gauge.samples([gradient]), use))

    def _shrinkage(self) -> float | None:
        before, after = (self._gradient_sizes.get(is_applied, 0.0) for is_applied in (False, True))
        return after / before if 0 < before < math.inf and 0 < after < math.inf else None

    def loss(self, loss: Any, scale: Any, *, is_scaled: bool, is_guess: bool = False) -> None:
        """A guessed scale is any factor that the loss ends with. It counts if there is evidence for it."""

        def use(values: Values) -> None:
            factor = float(values[-1]) if scale is not None else 1.0
            if (
                scale is not None
                and factor > 0
                and (not is_guess or self._evidence.is_scale(factor, self._shrinkage()))
            ):
                self.loss_scale = factor
                self.put("loss_scale", factor)
            self._note_kept(factor, is_guess=is_guess)
            self.add("loss", float(values[0]) / (self.loss_scale if is_scaled else 1.0))
            self.add("losses", 1)

        self._losses += 1
        if self._losses <= MAX_LOSSES:
            self.later(self.gauge.samples([loss] if scale is None else [loss, scale]), use)

    def seed(self, seed: Any) -> None:
        """The gradient that the script gives its loss."""
        if self._losses <= MAX_CALLS:
            self.later(self.gauge.samples([seed]), lambda values: self._note_kept(float(values[0]), is_guess=True))

    def _note_kept(self, factor: float, *, is_guess: bool) -> None:
        if factor > 1 and (shrinkage := self._shrinkage()) is not None:
            self.put("loss_scale.kept", factor * shrinkage)
            self.put_each("loss_factor", {"": factor} if is_guess else {})

    def batch(self, tensors: Sequence[Any]) -> None:
        def use(samples: dict[str, Values]) -> None:
            earlier = int(self.of("batch").get("", 0))
            self.put("batch", zlib.crc32(np.concatenate(list(samples.values())).tobytes(), earlier))

        self._batches += 1
        if self._batches <= MAX_CALLS:
            self.samples({str(place): tensor for place, tensor in enumerate(tensors)}, use)

    def frame(self, step: int) -> Frame:
        self._waiting, self._first = [*self._first, *self._waiting], []
        with np.errstate(all="ignore"):  # the job's own settings could make an overflow here raise
            fetched = iter(self.gauge.fetch([piece for pieces, _ in self._waiting for piece in pieces]))
            for pieces, use in self._waiting:
                use(np.concatenate([next(fetched) for _ in pieces]))
            for action in self._derived:
                action()
        for kind, layers in self._extents.items():
            scale = self.loss_scale if kind.endswith("gradient") else 1.0
            for name, parts in layers.items():
                extent = Extent.joined(parts)
                self.put(f"{kind}.rms", extent.rms / scale, name)
                self.put(f"{kind}.absmax", extent.absmax / scale, name)
                if extent.is_float16 and kind == "activation_gradient":
                    self.put(f"{kind}.underflow", extent.underflow, name)
        if norms := self.of("gradient.norm"):
            self.put("grad_norm", math.sqrt(sum(norm * norm for norm in norms.values())))
        self._waiting, self._derived = (
            [],
            [],
        )  # their functions point back here, and would wait for the garbage collector
        metrics = {m: Series(tuple(own), np.array(list(own.values()), np.float64)) for m, own in self._values.items()}
        return Frame(step, metrics)
