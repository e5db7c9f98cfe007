"""The states of Python's and NumPy's global generators, as one array."""

from __future__ import annotations

import inspect
import math
import random
from typing import Any

import numpy as np

from trainprobe.collect.follow.party import Values

_WORDS = 625  # of a Mersenne Twister, with its position


def read_states() -> Values:
    _, words, spare = random.getstate()
    state: Any = np.random.get_state(legacy=False)
    values = [*words, math.nan if spare is None else spare]
    if state["bit_generator"] == "MT19937":
        values += [*state["state"]["key"], state["state"]["pos"], state["gauss"] if state["has_gauss"] else math.nan]
    return np.array(values, np.float64)


def set_states(values: Values) -> None:
    python, numpy = values[: _WORDS + 1], values[_WORDS + 1 :]
    # Past our own hooks, which would count these calls as the job's.
    set_python, set_numpy = inspect.unwrap(random.setstate), inspect.unwrap(np.random.set_state)
    set_python((3, tuple(map(int, python[:-1])), None if math.isnan(python[-1]) else float(python[-1])))
    if len(numpy) and len(read_states()) == len(values):
        has_spare = not math.isnan(numpy[-1])
        words, spare = numpy[:-2].astype(np.uint32), float(numpy[-1]) if has_spare else 0.0
        set_numpy(("MT19937", words, int(numpy[-2]), has_spare, spare))
