"""The layer in which two runs' curves part."""

from __future__ import annotations

import dataclasses

import numpy as np

from trainprobe.analysis.compare.checks.curves.divergence import LEAST, LEAST_GRADIENT, Parting, shifts_at
from trainprobe.analysis.compare.checks.curves.gaps import Curves, Gaps
from trainprobe.analysis.monitor.layers import owner_of
from trainprobe.store.run.schema import Phase

_SHARE = 0.3  # of a metric's largest shift: later layers enlarge a fault


@dataclasses.dataclass(frozen=True)
class Blame:
    phase: str
    metric: str
    name: str | None = None  # of a layer or a weight
    shift: float = 0.0  # the logarithm of the factor

    @property
    def module(self) -> str | None:
        is_weight = self.metric in ("gradient.norm", "weight.norm", "update.ratio")
        return owner_of(self.name) if is_weight and self.name is not None else self.name


def _shifts(found: dict[str, Gaps], metric: str, parting: Parting) -> dict[str, float]:
    """Those that stand out of their noise."""
    gaps = found.get(metric)
    if gaps is None or (row := gaps.row_at(parting.step)) == len(gaps.steps):
        return {}
    if parting.is_sudden:
        shifts, noise = shifts_at(gaps, metric, row, points=3 if metric == "gradient.norm" else 1)
        least = np.maximum(3 * noise, LEAST.get(metric, LEAST_GRADIENT) / 4)
    else:  # what has built up by the next point, and stays on its side
        points = gaps.logs[row : row + 3]
        is_steady = np.abs(np.sign(points).sum(axis=0)) == len(points)
        shifts, least = np.median(points, axis=0), np.where(is_steady, LEAST.get(metric, LEAST_GRADIENT), np.inf)
    return {name: float(shift) for name, shift, own in zip(gaps.names, shifts, least, strict=True) if abs(shift) > own}


def _largest(shifts: dict[str, float]) -> float:
    return max(map(abs, shifts.values()), default=0.0)


def _leading(shifts: dict[str, float]) -> list[str]:
    least = _SHARE * _largest(shifts)
    return [name for name, shift in shifts.items() if abs(shift) >= least]


def _batches_part(bench: Curves, target: Curves, step: int) -> bool:
    steps = sorted(bench.batches.keys() & target.batches.keys()) if bench.ranks == target.ranks else []
    before, after = [s for s in steps if s < step][-1:], [s for s in steps if s >= step][:1]
    return [bench.batches[s] == target.batches[s] for s in (*before, *after)] == [True, False]


def blame(found: dict[str, Gaps], parting: Parting, bench: Curves, target: Curves) -> Blame:
    culprit = _culprit(found, parting, bench, target)
    gaps = found.get(culprit.metric)
    if gaps is None or not parting.is_sudden or culprit.metric in ("lr", "update.ratio"):
        return culprit
    # The gaps are taken above a floor, which is right for finding one and makes its factor a little too small.
    column, row = gaps.names.index(culprit.name or ""), min(gaps.row_at(parting.step), len(gaps.steps) - 1)
    with np.errstate(all="ignore"):
        logs = np.log(np.abs(gaps.target[: row + 1, column] / gaps.bench[: row + 1, column]))[-6:]
        shift = float(logs[-1] - (np.median(logs[:-1]) if row else 0.0))
    return dataclasses.replace(culprit, shift=shift) if abs(shift - culprit.shift) < abs(culprit.shift) / 4 else culprit


def _scales_all_gradients(found: dict[str, Gaps], parting: Parting, gradients: dict[str, float]) -> bool:
    """A factor on the loss is in each gradient too."""
    shift = _shifts(found, "loss", parting).get("", 0.0)
    return bool(gradients) and abs(float(np.median(list(gradients.values()))) - shift) < abs(shift) / 5


def _culprit(found: dict[str, Gaps], parting: Parting, bench: Curves, target: Curves) -> Blame:
    if parting.metric == "lr":
        logs = found["lr"].logs[found["lr"].row_at(parting.step)]
        return Blame(Phase.OPTIMIZER, "lr", None, float(logs[np.abs(logs).argmax()]))
    if _batches_part(bench, target, parting.step):
        return Blame(Phase.INPUT, "batch")
    weights, activations, updates, gradients = (
        _shifts(found, metric, parting) for metric in ("weight.norm", "activation.rms", "update.ratio", "gradient.norm")
    )
    # An update follows its gradient, so only what exceeds that is the optimizer's doing.
    own_updates = {name: shift for name, shift in updates.items() if abs(shift) > 2 * abs(gradients.get(name, 0))}
    others = max(LEAST["update.ratio"], 2 * _largest(activations), _largest(gradients), _largest(weights))
    if _largest(own_updates) > others:
        name = max(own_updates, key=lambda name: abs(own_updates[name]))
        is_everywhere = len(_leading(own_updates)) > len(found["update.ratio"].names) / 2
        return Blame(Phase.OPTIMIZER, "update.ratio", None if is_everywhere else name, own_updates[name])
    if _largest(weights) > 0.7 * max(_largest(activations), 0.5 * _largest(gradients)):
        name = max(weights, key=lambda name: abs(weights[name]))
        return Blame(Phase.WEIGHT, "weight.norm", name, weights[name])
    if activations and (_largest(activations) > 0.15 * _largest(gradients) or _loss_moved(found, parting)):
        name = _leading(activations)[0]
        return Blame(Phase.FORWARD, "activation.rms", name, activations[name])
    if gradients and not (_loss_moved(found, parting) or _scales_all_gradients(found, parting, gradients)):
        name = bench.order.of_weights(_leading(gradients))[-1]
        return Blame(Phase.BACKWARD, "gradient.norm", name, gradients[name])
    loss = found.get("loss")
    row = min(loss.row_at(parting.step), len(loss.steps) - 1) if loss is not None else 0
    return Blame(Phase.FORWARD, "loss", None, float(loss.logs[row, 0]) if loss is not None else 0.0)


def _loss_moved(found: dict[str, Gaps], parting: Parting) -> bool:
    """A fault of the backward pass leaves the loss of its first step as it was."""
    loss = found.get("loss")
    if loss is None or not parting.is_sudden or not 0 < (row := loss.row_at(parting.step)) < len(loss.steps):
        return False
    shift, noise = shifts_at(loss, "loss", row, points=1)
    return bool(abs(shift[0]) > max(1e-4, 8 * noise[0]))
