"""Measuring a follower's own values against the leader's, before they are replaced. `compare` judges the figures."""

from __future__ import annotations

import math

import numpy as np

from trainprobe.collect.follow.party import Values
from trainprobe.store.steps.lead import Own

_SAMPLES = 1 << 15
_CHUNK = 1 << 22
_NOISE_SIGMAS, _LEAST_NOISE = 5.0, 16
_RENUMBERED = 0.9999  # the correlation of tokens that are all off by one amount
_ALIGNED, _UNALIGNED = 0.8, 0.5  # shares of equal tokens


def _finite(values: Values) -> Values:
    """A mask's fill value is the same in every dtype."""
    return np.clip(np.nan_to_num(values.astype(np.float64)), -1e30, 1e30)


def relative_error(leaders: Values, own: Values) -> float:
    if leaders.size != own.size:
        return math.inf
    squares, (leaders, own) = np.zeros(3), (leaders.reshape(-1), own.reshape(-1))
    for start in range(0, own.size, _CHUNK):
        a, b = (_finite(values[start : start + _CHUNK]) for values in (leaders, own))
        squares += (a - b) @ (a - b), a @ a, b @ b
    return math.sqrt(squares[0] / (squares[1] or squares[2] or 1.0))


def _sample(values: Values) -> Values:
    flat = values.reshape(-1)
    return _finite(flat if flat.size <= _SAMPLES else flat[np.arange(_SAMPLES) * 2654435761 % flat.size])


def _counts_up(values: Values) -> bool:
    """In each row from the same number. Tokens may count up too, but from others."""
    if values.dtype.kind != "i" or values.ndim == 0 or values.shape[-1] < 2 or not values.size:
        return False
    return bool((np.diff(values) == 1).all() and (values[..., 0] == values.flat[0]).all())


def is_constant(values: Values) -> bool:
    """Or it counts up, as positions do. Either way it says nothing about which data this is."""
    return values.size < 2 or bool((values == values.flat[0]).all()) or _counts_up(values)


def as_drawn(leaders: Values, own: Values) -> tuple[Values, Values]:
    """Dropout of whole channels repeats each draw along the last axes."""
    while own.ndim > 1 and own.size and all((values == values[..., :1]).all() for values in (leaders, own)):
        leaders, own = leaders[..., 0], own[..., 0]
    return leaders, own


def _distinct_rows(leaders: Values, own: Values) -> tuple[Values, Values]:
    """A prompt that is repeated for each of its samples counts once."""
    if own.dtype.kind != "i" or own.ndim != 2 or leaders.shape != own.shape or own.size > _SAMPLES:
        return leaders, own
    rows = np.unique(np.concatenate([leaders, own], 1), axis=0, return_index=True)[1]
    return leaders[rows], own[rows]


def measure(own: Own, leaders: Values, values: Values) -> Own:
    own.is_constant, own.error = is_constant(leaders), relative_error(leaders, values)
    if not (own.error and leaders.size and values.size):
        return own
    if values.size >= _LEAST_NOISE and 0 in (leaders.flat[0], values.flat[0]):
        own.both_count_up = _counts_up(leaders) and _counts_up(values)
    a, b = map(_sample, _distinct_rows(leaders, values))
    own.is_mask = bool(np.isin(a, (0, 1)).all() and np.isin(b, (0, 1)).all())
    own.samples = min(a.size, b.size)
    deviations = float(a.std()), float(b.std())
    if a.size == b.size and all(deviations):
        own.correlation = float(np.mean((a - a.mean()) * (b - b.mean())) / math.prod(deviations))
        if values.dtype.kind == "i" and np.mean(a == b) < _UNALIGNED and own.correlation < _RENUMBERED:
            own.correlation = 0.0  # tokens with nearby numbers are other tokens
    if all(deviations):
        own.spread = deviations[1] / deviations[0]
        kurtoses = (np.mean(((x - x.mean()) / s) ** 4) for x, s in zip((a, b), deviations, strict=True))
        own.spread_noise = math.sqrt(max(0.0, float(sum(kurtoses)) - 2) / 4 / own.samples)
    elif any(deviations):
        own.spread = math.inf if deviations[1] else 0.0
    apart = abs(float(a.mean() - b.mean()))
    own.shift = apart / max(deviations) if any(deviations) else math.inf if apart else 0.0
    own.is_noise = leaders.dtype.kind == "f" and any(_is_like(a, *law) and _is_like(b, *law) for law in _LAWS)
    a.sort()
    b.sort()
    points = np.concatenate([a, b])
    own.distribution_gap = float(
        np.abs(a.searchsorted(points, "right") / a.size - b.searchsorted(points, "right") / b.size).max()
    )
    return own


_LAWS = ((0.0, 1.0), (0.5, 12**-0.5))  # means and standard deviations


def _is_like(values: Values, mean: float, deviation: float) -> bool:
    limit = _NOISE_SIGMAS / math.sqrt(values.size)
    fits = abs(values.mean() - mean) < limit * deviation and abs(values.std() / deviation - 1) < limit
    return bool(fits) or values.size < _LEAST_NOISE


def lost_offset(first: tuple[Values, Values], later: tuple[Values, Values]) -> int | None:
    """Labels are the tokens, moved by at most one place. That must hold in both jobs, whatever their text."""
    for offset in (0, 1, -1):
        shares = [_share(tokens, labels, offset) for tokens, labels in zip(first, later, strict=True)]
        if shares[0] > _ALIGNED:
            return offset if 0 <= shares[1] < _UNALIGNED else None
    return None


def _share(tokens: Values, labels: Values, offset: int) -> float:
    if tokens.size != labels.size or tokens.size < _LEAST_NOISE or not (counted := labels.reshape(-1) > 1).any():
        return -1.0
    return float(np.mean((np.roll(tokens.reshape(-1), -offset) == labels.reshape(-1))[counted]))
