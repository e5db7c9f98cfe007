"""Gradients are values here, so only the script's own accumulator can be left uncleared."""

from __future__ import annotations

import numpy as np

from trainprobe.collect.monitor.readings import rms
from trainprobe.store.run.metrics import Values

_EXACT = 1e-3


def carried_share(applied: Values, fresh: Values, previous: Values) -> float:
    """How much of the last step's gradient this step's holds, if the two and nothing else make it up."""
    if not (applied.shape == fresh.shape == previous.shape and np.isfinite([applied, fresh, previous]).all()):
        return 0.0

    def fit(*parts: Values) -> tuple[float, float]:
        factors = np.linalg.lstsq(np.stack(parts, 1), applied, rcond=None)[0]
        return float(factors[-1]), rms(applied - np.stack(parts, 1) @ factors) / (rms(applied) or 1)

    (share, residue), (_, without) = fit(fresh, previous), fit(fresh)
    return share if residue < _EXACT and without > 100 * max(residue, 1e-6) and share > 0.5 else 0.0
