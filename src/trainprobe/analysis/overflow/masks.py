"""Telling a mask's infinity from one that an overflow made. Fingerprints count infinities, but keep no sign."""

from __future__ import annotations

import math
import re

from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.overflow.reading import Reading
from trainprobe.analysis.overflow.records import Mask
from trainprobe.numerics import dtypes
from trainprobe.store.run.schema import Kind, Phase

_SOFTMAX = re.compile(".*(softmax|attention|logsumexp|logaddexp|cross_?entropy).*", re.IGNORECASE)
_LAYER = re.compile(r"(torch|mindspore(\.mint)?)\.nn\.")
_LABEL = re.compile("mask|(attn|attention|position|alibi).?bias", re.IGNORECASE)
_ARITHMETIC = ("mul", "sub", "rsub", "add", "div", "kl_div")
_FAR_BELOW = 1 / 64  # beside a value that overflowed, others come close to the limit


def is_softmax(reading: Reading, call: int) -> bool:
    return bool(_SOFTMAX.fullmatch(reading.name(call).rpartition(".")[2]))


def given_mask(reading: Reading, tensor: int, label: str) -> Mask:
    """For a batch or a buffer, which comes with a name at best."""
    if reading.has_nan(tensor):
        return Mask.NO
    is_partly_filled = reading.is_filled_like_a_mask(tensor) and reading.share(tensor) < 1
    return Mask.YES if is_partly_filled or _LABEL.search(label) else Mask.MAYBE


def made_mask(reading: Reading, call: int, tensor: int) -> Mask:
    """For a result whose inputs were finite."""
    calls, name = reading.calls, reading.name(call)
    if reading.has_nan(tensor) or calls.phase[call] not in (Phase.FORWARD, Phase.RECOMPUTE):
        return Mask.NO
    if -math.inf in reading.numbers(call):
        return Mask.YES
    if calls.kind[call] == Kind.OPAQUE:
        if reading.is_filled_like_a_mask(tensor) and (reading.share(tensor) < 1 or not reading.tensors.shape[tensor]):
            return Mask.YES
        is_far = reading.peak(tensor) < _FAR_BELOW * dtypes.largest(reading.narrowest(call))
        is_patterned = reading.tensors.infs[tensor] > 1 and reading.share(tensor) < 1
        return Mask.MAYBE if is_far and is_patterned and _is_own_code(reading, call) else Mask.NO
    if name in ("log", "to") and reading.is_filled_like_a_mask(tensor) and reading.share(tensor) < 1:
        return Mask.MAYBE  # the log of ones and zeros; -1e9 in float16
    if name in ("add", "sub", "to") and any(map(reading.is_filled_like_a_mask, reading.inputs(call))):
        return Mask.MAYBE  # the dtype's least value, and a little more
    return Mask.NO


def passes_mask_on(reading: Reading, call: int) -> bool:
    """Whether an infinity that goes through the call is still a mask."""
    if _is_own_code(reading, call):
        return True
    kind = family(reading.calls.op[call])
    return (
        kind.only_moves or kind.has_kink or kind.adds or reading.name(call) in _ARITHMETIC or is_softmax(reading, call)
    )


def misuses_mask(reading: Reading, call: int, mask: Mask) -> bool:
    """Whether a NaN that the call makes of a mask is its own doing, not that of whoever wrote the infinity."""
    if _is_own_code(reading, call):
        return mask is Mask.YES
    is_arithmetic = mask is Mask.YES and reading.name(call) in _ARITHMETIC
    return is_arithmetic or is_softmax(reading, call) or reading.is_backward(call)


def _is_own_code(reading: Reading, call: int) -> bool:
    """Neither an operator nor one of the framework's layers."""
    return reading.calls.kind[call] != Kind.API and not _LAYER.match(reading.calls.op[call])
