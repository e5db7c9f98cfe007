"""A loss scaler's skipped updates: how it finds its scale, or a fault that no scale cures."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

from trainprobe.analysis.overflow.causes import cause_of
from trainprobe.analysis.overflow.harms import MINDSPORE_SCALING
from trainprobe.analysis.overflow.ranks import Root
from trainprobe.analysis.overflow.reading import Reading
from trainprobe.analysis.overflow.records import Attempt, Birth
from trainprobe.numerics import dtypes
from trainprobe.store.run.schema import Phase

_ENOUGH = 3  # skips in a row; a scaler with hysteresis tries one scale twice
_ENOUGH_FOR_ANY_SCALE = 64


@dataclasses.dataclass
class Verdict:
    """On the skips of a run. Without a `reason`, they are the scaler's ordinary work."""

    attempt: Attempt | None = None
    reason: str = ""
    is_stuck: bool = False


def judge_skips(
    attempts: list[Attempt], root_of: Callable[[Attempt], Root | None], read: Callable[[Birth], Reading]
) -> Verdict:
    streak = list(itertools.takewhile(lambda attempt: attempt.is_skipped, reversed(attempts)))[::-1]
    skipped = [attempt for attempt in attempts if attempt.is_skipped]
    if not skipped:
        return Verdict()
    last = skipped[-1]
    root = root_of(last)
    is_lasting = len(streak) >= min(_ENOUGH, len(attempts))
    if root is not None and (reason := _incurable(read(root.birth), root.birth)):
        return Verdict(last, reason, is_lasting)
    if streak and last.scale is not None and last.scale <= 1:
        return Verdict(last, f"the scale has fallen to {last.scale:g}", is_lasting)
    if len(streak) >= _ENOUGH_FOR_ANY_SCALE:
        return Verdict(last, f"it has skipped {len(streak)} in a row", True)
    if len(streak) < _ENOUGH:
        return Verdict()
    recent = streak[-_ENOUGH:]
    if last.scale is not None and len({attempt.scale for attempt in recent}) == 1:
        return Verdict(last, f"the scale stays at {last.scale:g}", True)
    roots = [found.birth for found in map(root_of, recent) if found is not None]
    if len(roots) == _ENOUGH and len({birth.site for birth in roots}) == 1 and _is_pole(read(roots[-1]), roots[-1]):
        return Verdict(last, "a lower scale has not helped, and the call's finite results are far from the limit", True)
    return Verdict()


def _incurable(reading: Reading, birth: Birth) -> str:
    if birth.missing:
        return ""
    is_scaled_loss = reading.tensors.size[birth.tensor] == 1 and reading.name(birth.call) in (
        "mul",
        "to",
        MINDSPORE_SCALING,
    )
    if birth.is_given or (birth.site[0] == Phase.FORWARD and not is_scaled_loss):
        return "the value comes from the forward pass, which no scale changes"
    dtype = reading.narrowest(birth.call)
    if (
        dtypes.largest(dtype) > 1e38
        and cause_of(reading, birth).code != "range-overflow"
        and reading.step.level == "api"
    ):
        return f"the call works in {dtype}, far from its limit, so no scale helps"
    return ""


def _is_pole(reading: Reading, birth: Birth) -> bool:
    is_far = reading.share(birth.tensor) < 1 and reading.peak(birth.tensor) < dtypes.largest("float16") / 16
    return is_far and not birth.missing and cause_of(reading, birth).code == "infinite-derivative"
