"""The angles of a rotary or sinusoidal embedding must not have been rounded to 16 bits. Positions would merge."""

from __future__ import annotations

import math
import re

import numpy as np

from trainprobe.collect.callsite import Site
from trainprobe.collect.selfcheck.framework import Framework, Tensor
from trainprobe.numerics.dtypes import facts
from trainprobe.store.run.selfcheck import Check, Outcome, Status

TAKES_ANGLES = re.compile(r"(?i).*\.(sin|cos|polar)")
_COARSE = 1.0  # radians between neighbouring values
_MANY = 64  # values that are no whole numbers. Whole ones may be exact.


class Angles:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._seen: set[Site] = set()
        self.outcome = Outcome(Check.ANGLES, Status.SKIPPED, "no sine or cosine is taken in a step")

    def taken(self, op: str, angles: Tensor, module: str) -> None:
        framework = self._framework
        if (site := framework.sites.current()) in self._seen or self.outcome.status is Status.FAILED:
            return
        self._seen.add(site)
        self.outcome = Outcome(Check.ANGLES, Status.PASSED, "no large angle has been rounded to 16 bits")
        if not framework.is_real(angles) or (values := framework.read(angles)) is None or not np.isfinite(values).all():
            return
        largest = float(np.abs(values).max(initial=0))
        for dtype in ("bfloat16", "float16"):
            spacing = facts(dtype).spacing * 2.0 ** math.floor(math.log2(largest or 1))
            if spacing >= _COARSE and len(np.unique(values[values % 1 != 0])) >= _MANY:
                rounded = framework.read(framework.copy(angles, dtype))
                if rounded is not None and np.array_equal(rounded, values):
                    message = (
                        f"angles up to {largest:.0f} have been rounded to {dtype}, in steps of {spacing:g} radians"
                    )
                    self.outcome = Outcome(Check.ANGLES, Status.FAILED, message, "angles-rounded", module, op, *site)
                    return
