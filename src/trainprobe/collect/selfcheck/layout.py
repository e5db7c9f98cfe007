"""Where the samples and the tokens lie in a tensor, and a few numbers for each that stand for its values."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from typing import NamedTuple

import numpy as np

from trainprobe.collect.selfcheck.framework import Array, Framework, Tensor, Values

_PROJECTIONS = 8
_BLOCK = 8192  # features at a time, so that a vocabulary is never widened whole
_MASK_FILL = 1e8
_NAN = 1e7


class Kind(enum.Enum):
    TOKENS = enum.auto()
    SAMPLES = enum.auto()
    WHOLE = enum.auto()


class View(NamedTuple):
    """Reshaped to `shape`, with two axes swapped, a tensor begins with `rows` samples of `length` tokens."""

    kind: Kind
    rows: int
    length: int
    shape: tuple[int, ...]
    swap: tuple[int, int] = (0, 0)
    is_plain: bool = False  # no other reading of its shape is likely

    def of(self, array: Array) -> Array:
        return array.reshape(self.shape).swapaxes(*self.swap).reshape(self.rows, self.length, -1)


WHOLE = View(Kind.WHOLE, 1, 1, (-1,))


@dataclasses.dataclass(frozen=True)
class Layout:
    rows: int
    length: int | None = None  # None where a sample is no sequence
    is_time_major: bool = False

    def view(self, shape: tuple[int, ...]) -> View:
        rows, length = self.rows, self.length
        if not shape or not math.prod(shape):
            return WHOLE
        if length is not None:
            # Attention's scores have the tokens twice.
            if length > 1 and len(shape) > 3 and shape[1:].count(length) > 1 and shape[-1] == length:
                return WHOLE
            is_plain = len(shape) == 3
            by_row = View(Kind.TOKENS, rows, length, (rows, length, -1), is_plain=is_plain)
            by_time = View(Kind.TOKENS, rows, length, (length, rows, -1), (0, 1), is_plain)
            views = (by_time, by_row) if self.is_time_major else (by_row, by_time)
            for view in views:
                if shape[:2] == view.shape[:2]:
                    return view
            if shape[0] == rows * length:
                return views[0]._replace(is_plain=False)
            if len(shape) == 2 and shape[0] % (rows * length) == 0 and not self.is_time_major:  # heads come after
                return by_row._replace(is_plain=False)
            if len(shape) > 2 and shape[0] == rows and shape[2] == length:  # heads or channels come first
                return View(Kind.TOKENS, rows, length, (rows, shape[1], length, -1), (1, 2))
            if len(shape) == 3 and shape[0] % rows == 0 and shape[1] == length != shape[2]:
                return View(Kind.TOKENS, rows, length, (rows, shape[0] // rows, length, -1), (1, 2))
        # A square matrix compares the samples with each other, as a contrastive loss does.
        if shape[0] == rows and (shape != (rows, rows) or rows == 1):
            # Of a sequence, one with further axes may be a slice, such as its last tokens.
            is_plain = rows > 1 and rows not in shape[1:2] and (length is None or len(shape) == 2)
            return View(Kind.SAMPLES, rows, 1, (rows, -1), is_plain=is_plain)
        return WHOLE


NO_LAYOUT = Layout(0)


class Sketch(NamedTuple):
    view: View
    width: int  # the features of one token
    projections: Values  # by sample and token. Their distance estimates that of the features.
    norms: Values


_DIRECTIONS: dict[str, tuple[Array, Array]] = {}  # by device


@functools.cache
def _directions() -> tuple[Values, Values]:
    generator = np.random.default_rng(0)
    directions = generator.standard_normal((_BLOCK, _PROJECTIONS), np.float32) / np.float32(math.sqrt(_PROJECTIONS))
    return directions, generator.choice(np.array([-1, 1], np.float32), (1024, _PROJECTIONS))


def sketch(framework: Framework, tensor: Tensor, layout: Layout) -> Sketch | None:
    with framework.unseen():
        return _sketch(framework, tensor, layout)


def signature(framework: Framework, tensor: Tensor) -> bytes | None:
    """Equal for tensors with equal values."""
    found = sketch(framework, tensor, NO_LAYOUT)
    return None if found is None else np.append(found.projections, found.norms).tobytes()


def _sketch(framework: Framework, tensor: Tensor, layout: Layout) -> Sketch | None:
    array = framework.array(tensor)
    if array is None or not math.prod(array.shape):
        return None
    view = layout.view(tuple(array.shape))
    array = view.of(array)
    with np.errstate(all="ignore"):
        projections, norms = _project(framework, array, cleans=False)
    if not norms.max() < _MASK_FILL / 2:  # few tensors hold a mask's fill or a NaN, and removing them takes four passes
        projections, norms = _project(framework, array, cleans=True)
    return Sketch(view, array.shape[2], projections, norms)


def _project(framework: Framework, array: Array, *, cleans: bool) -> tuple[Values, Values]:
    xp = framework.arrays
    if (device := f"{xp.__name__} {getattr(array, 'device', '')}") not in _DIRECTIONS:
        _DIRECTIONS[device] = framework.constant(_directions()[0], array), framework.constant(_directions()[1], array)
    directions, signs = _DIRECTIONS[device]
    projections = squares = 0
    for number, start in enumerate(range(0, array.shape[2], _BLOCK)):
        block = framework.widened(array[:, :, start : start + _BLOCK])
        if cleans:
            block = xp.nan_to_num(block, nan=_NAN)
            block = xp.where(abs(block) < _MASK_FILL, block, 0)
        projections += (block @ directions[: block.shape[2]]) * signs[number % len(signs)]
        squares += (block * block).sum(-1)
    return framework.to_host(projections), np.sqrt(framework.to_host(squares))
