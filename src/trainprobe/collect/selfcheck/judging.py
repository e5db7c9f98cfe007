"""Whether two passes agree where they must, and if not, the module and the operator at which they part."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable

import numpy as np

from trainprobe.collect.selfcheck.framework import Values
from trainprobe.collect.selfcheck.layout import Kind, Sketch
from trainprobe.collect.selfcheck.trace import Trace, Traced
from trainprobe.numerics.dtypes import facts, is_float

_OVER_NOISE, _OVER_WIDE_NOISE = 4.0, 16.0
_FLOOR = 1e-4
_MANY_TOKENS = 4
_FLOOR_SPACINGS = 3.0  # of a narrow type
_OVER_FLOOR = 10.0  # for the rounding of an earlier layer, which is passed on
_MIXES_NOTHING = re.compile(
    r"(?i).*\._*(view(_as)?|reshape|transpose|permute|contiguous|(un)?flatten|(un)?squeeze|to|type(_as)?|float|clone"
    r"|getitem|split|chunk|unbind|swapaxes|cast|astype|dropout|[ri]?(add|sub|mul|(true)?div)|silu|gelu|relu)_*"
)


@dataclasses.dataclass
class Pairing:
    """The tokens that must agree: their rows and positions in the first pass, and in the other."""

    rows: Values
    positions: Values
    other_rows: Values
    other_positions: Values
    kinds: tuple[Kind, ...] = (Kind.TOKENS,)  # with SAMPLES, the whole of each row must agree too

    @classmethod
    def at(cls, where: Values, *kinds: Kind) -> Pairing:
        rows, positions = np.nonzero(where)
        return cls(rows, positions, rows, positions, (Kind.TOKENS, *kinds))

    def with_itself(self) -> Pairing:
        return Pairing(self.rows, self.positions, self.rows, self.positions, self.kinds)

    def swapped(self) -> Pairing:
        return Pairing(self.other_rows, self.other_positions, self.rows, self.positions, self.kinds)

    def errors(self, one: Sketch | None, other: Sketch | None) -> Values | None:
        """Relative, for each token. None if the two cannot be compared."""
        if one is None or other is None or one.view.kind not in self.kinds:
            return None
        if (one.view.kind, one.width) != (other.view.kind, other.width):
            return None
        by_row, by_token = one.view.kind is not Kind.WHOLE, one.view.kind is Kind.TOKENS
        ours = self.rows * by_row, self.positions * by_token
        theirs = self.other_rows * by_row, self.other_positions * by_token
        sizes = np.linalg.norm(one.projections[ours].astype(np.float64) - other.projections[theirs], axis=-1)
        norms = np.maximum(one.norms[ours], other.norms[theirs]).astype(np.float64)
        errors: Values = sizes / np.maximum(np.maximum(norms, np.sqrt(np.mean(norms**2))), 1e-30)
        return errors

    def and_later(self, chosen: Values) -> Values:
        """Those tokens, and the later ones of their rows."""
        first = np.full(self.rows.max() + 1, np.inf)
        np.minimum.at(first, self.rows[chosen], self.positions[chosen])
        later: Values = self.positions >= first[self.rows]
        return later


@dataclasses.dataclass
class Judgement:
    error: float = 0.0
    tolerance: float = 0.0
    call: Traced | None = None  # the first output beyond its tolerance
    valid: Values | None = None  # the tokens that could be compared there
    exception: str = ""  # why some could not


def are_identical(base: Trace, other: Trace, pairing: Pairing, results: list[Hashable]) -> bool | None:
    """None if no result can be compared."""
    ours, theirs = base.by_key(), other.by_key()
    found = (pairing.errors(ours[key].sketch, theirs[key].sketch) for key in results if key in theirs)
    compared = [errors for errors in found if errors is not None]
    return not any(errors.any() for errors in compared) if compared else None


def judge(
    traces: tuple[Trace, Trace, Trace],
    pairing: Pairing,
    results: list[Hashable],
    is_judged: Callable[[Traced], bool],
    excuse: Callable[[Traced, float], str],
) -> Judgement:
    """`traces` are the base pass, the other one, and the base pass with jitter, which gives each output's noise.

    `excuse` gets an output and the share of the tokens that differ in it, and names a legitimate reason if it has one.
    """
    base, others, jittered = traces[0], traces[1].by_key(), traces[2].by_key()
    valid, steady = np.ones(len(pairing.rows), bool), np.ones(len(pairing.rows), bool)
    found, spacing, left, itself = Judgement(), 0.0, set(results), pairing.with_itself()
    has_differed = False
    for call in base.calls:
        spacing = max(spacing, facts(call.dtype).spacing if is_float(call.dtype) else 0.0)
        other, noisy, is_result = others.get(call.key), jittered.get(call.key, call), call.key in left
        if not left or not valid.any():
            break
        left.discard(call.key)
        if other is None or not (is_result or call.scores is not None or is_judged(call)):
            continue
        if (errors := pairing.errors(call.sketch, other.sketch)) is None:
            continue
        if call.scores is not None:  # a near tie may go either way, and that token then differs for good
            inherited = pairing.errors(call.scores, other.scores)
            allowed = _tolerance(itself.errors(call.scores, noisy.scores), steady, spacing)
            if (flips := itself.errors(call.sketch, noisy.sketch)) is not None:
                steady &= flips == 0
            if inherited is not None:
                ties = (errors > 0) & (inherited > 0) & (inherited <= allowed)
                # What a flip does to later tokens is part of the noise only if the jitter has caused some.
                valid &= ~(pairing.and_later(ties) if steady.all() else ties)
            continue
        noise = itself.errors(call.sketch, noisy.sketch)
        # A few tokens' own noise may be small by chance.
        least = _tolerance(_usual_noise(call.sketch, noisy.sketch), None, spacing)
        error, tolerance = float(errors[valid].max()), max(least, _tolerance(noise, steady, spacing))
        # One very sensitive token, as a trained model has, must not hide an error in most of the others.
        if noise is not None and error <= tolerance and valid.sum() >= _MANY_TOKENS:
            usual = float(np.median(errors[valid])), max(least, _tolerance(np.median(noise[valid]), None, spacing))
            error, tolerance = max((error, tolerance), usual, key=lambda pair: pair[0] / pair[1])
        if Kind.WHOLE in pairing.kinds:  # a pass that does not repeat itself spoils the measure of the noise
            floor = _tolerance(None, steady, spacing)
            tolerance, has_differed = (
                min(tolerance, floor * (_OVER_FLOOR if has_differed else 1)),
                has_differed or error > 0,
            )
        if error > tolerance:
            beyond = valid & (errors > tolerance)
            if not (reason := excuse(call, float(beyond.sum() / valid.sum()))):
                return Judgement(error, tolerance, call, valid)
            found.exception = found.exception or reason
            valid &= ~pairing.and_later(beyond)
        elif is_result and error >= found.error:
            found.error, found.tolerance = error, tolerance
    found.valid = valid
    return found


def _usual_noise(one: Sketch | None, other: Sketch | None) -> Values | None:
    if one is None:
        return None
    noise = Pairing.at(np.ones(one.norms.shape, bool), one.view.kind).errors(one, other)
    return None if noise is None else np.median(noise)


def _tolerance(noise: Values | None, steady: Values | None, spacing: float) -> float:
    """`steady` are the tokens whose routing the jitter has left alone."""
    floor = max(_FLOOR, _FLOOR_SPACINGS * spacing)
    if noise is None:
        return floor
    largest = noise[steady].max() if steady is not None and steady.any() else np.median(noise)
    return max(floor, float(largest) * (_OVER_NOISE if floor > _FLOOR else _OVER_WIDE_NOISE))


def first_operator(base: Trace, other: Trace, pairing: Pairing, judgement: Judgement) -> Traced | None:
    """For passes with their operators traced. It follows the difference back from the module's output."""
    assert judgement.call is not None
    others, calls = other.by_key(), base.calls

    def error_of(call: Traced) -> float | None:
        errors = pairing.errors(call.sketch, others[call.key].sketch) if call.key in others else None
        return None if errors is None else float(errors[judgement.valid].max())

    def differing_source(call: Traced) -> Traced | None:
        """Among its inputs, or behind those whose tokens cannot be told apart."""
        waiting, seen, differing = list(call.inputs), set(call.inputs), {}
        for place in waiting:  # grows as we go
            if (error := error_of(calls[place])) is None:
                waiting += [earlier for earlier in calls[place].inputs if earlier not in seen]
                seen.update(calls[place].inputs)
            elif error > judgement.tolerance / 2:
                differing[place] = error
        return calls[max(differing, key=lambda place: differing[place])] if differing else None

    found = base.by_key().get(judgement.call.key)
    while found is not None and (before := differing_source(found)) is not None:
        found = before
    # A view or a sum mixes nothing, unless what it was given is known to agree.
    while found is not None and (found.owner is not None or _MIXES_NOTHING.fullmatch(found.op)):
        if not (unknown := [calls[place] for place in found.inputs if error_of(calls[place]) is None]):
            break
        found = max(unknown, key=lambda call: 0 if call.sketch is None else call.sketch.norms.size * call.sketch.width)
    return found
