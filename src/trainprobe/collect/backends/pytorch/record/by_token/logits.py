"""What a job makes of a pass's logits: the log-probabilities that it trains on, or the tokens that it draws."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.record.by_token.batches import Batch, is_integer
from trainprobe.collect.backends.pytorch.record.by_token.passes import TILE, TracedPass, is_values, on_host
from trainprobe.collect.record.sequences import Link, Sequence, following, key_of
from trainprobe.store.run.token_trace import DRAW, How

_LOG_PROBABILITIES = re.compile(r"log_?p(rob)?s?$")
_DIVIDES = frozenset({"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"})
_MULTIPLIES = frozenset({"mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"})
_NORMALISES = frozenset({"softmax", "log_softmax", "logsumexp", "cross_entropy"})
WATCHED = _DIVIDES | _MULTIPLIES | _NORMALISES | {"multinomial", "argmax", "topk", "gather", "take_along_dim"}
_PADDED_VOCABULARY = 0.1  # the share by which a head and an embedding may differ in size
_FITTED = 8  # the most likely tokens, from which a sampler's temperature is found


def find_logits(result: Any, vocabulary: int) -> Tensor | None:
    named = [(name, own) for name, own in tensors_in(result) if is_values(own) and own.dim() in (2, 3)]
    fitting = (own for _, own in named if abs(own.shape[-1] - vocabulary) <= _PADDED_VOCABULARY * vocabulary)
    is_other = any("hidden" in name or _LOG_PROBABILITIES.search(name) for name, _ in named)
    return next((own for name, own in named if name == "logits"), None if is_other else next(fitting, None))


def logit_rows(logits: Tensor, batch: Batch, ends: list[int]) -> dict[int, int]:
    """The row of the flattened logits for each token that has one. `ends` are the last tokens of the sequences."""
    (height, width), count = batch.tokens.shape, logits.numel() // logits.shape[-1]
    if batch.logit_places is not None and count == height * batch.logit_places.numel():
        columns = [column % width for column in batch.logit_places.reshape(-1).tolist()]
    elif height == 1 and count == len(ends) and count != width:
        columns = ends
    else:
        columns = list(range(width - count // height, width)) if count % height == 0 else []
    places = (row * width + column for row in range(height) for column in columns)
    return {place: number for number, place in enumerate(places)}


def take_fused_result(traced: TracedPass, result: Any) -> None:
    """A fused head returns no logits, but each token's log-probability. It leaves 0 where there is no label."""
    height, width = traced.batch.tokens.shape
    for name, values in tensors_in(result):
        if (
            _LOG_PROBABILITIES.search(name)
            and is_values(values)
            and values.shape in ((height, width - 1), (height, width))
        ):
            table = np.zeros((height, width), np.float32)
            table[:, : values.shape[1]] = on_host(values.detach().float().clone())
            found = table.reshape(-1)[traced.places]
            traced.tokens["logprob"] = np.where(found == 0, math.nan, found)
            return


class Scoring:
    """The log-probability of each next token of a full pass, at the temperature that the script then applies."""

    def __init__(self, traced: TracedPass, logits: Tensor, rows: list[int]) -> None:
        self._header, self._tokens, self._logits = traced.header, traced.tokens, logits
        self._known = [n for n, row in enumerate(rows) if row >= 0 and 0 <= traced.targets[n] < logits.shape[1]]
        self._pairs = [(rows[n], traced.targets[n]) for n in self._known]
        self._score(1.0)

    def _score(self, temperature: float) -> None:
        self._header.temperature, logits = temperature, self._logits
        if self._pairs:
            tiles = torch.tensor(self._pairs, device=logits.device).split(max(1, TILE // logits.shape[1]))
            found = [(logits[own[:, 0]].float() / temperature).log_softmax(1).gather(1, own[:, 1:]) for own in tiles]
            self._tokens["logprob"][self._known] = on_host(torch.cat(found))[:, 0]

    def call_begins(self, name: str, args: tuple[Any, ...]) -> bool:
        """Returns whether the temperature is now known."""
        if not (args and is_values(args[0]) and self._logits.shape[1] in args[0].shape[1:]):
            return False
        if name in _DIVIDES | _MULTIPLIES and len(args) > 1:
            is_number = isinstance(args[1], int | float) or (is_values(args[1]) and args[1].numel() == 1)
            if is_number and 0 < (factor := float(args[1])) < math.inf:
                self._score(factor if name in _DIVIDES else 1 / factor)
                return True
        return name in _NORMALISES


class Sampling:
    """The draws from one pass's logits. `ends` has the sequence of each row that a sampler would be given."""

    def __init__(self, logits: Tensor, ends: list[tuple[int, Sequence | None]], draws: list[NDArray[Any]]) -> None:
        self._sequences, self._draws = [sequence for _, sequence in ends], draws
        traced = [(row, own) for row, own in ends if own is not None and own.is_traced]
        self._rows = {own: number for number, (_, own) in enumerate(traced)}
        self._ends = {own: (len(own.states) - 1, own.states[-1]) for own in self._rows}
        self._raw = logits[[row for row, _ in traced]].float().log_softmax(1)
        self._probabilities: Tensor | None = None
        self._unnamed: dict[Sequence, tuple[Tensor, int]] = {}  # drawn from sorted probabilities
        self._taken = 0  # by a sampler that takes a few rows at a time
        self._has_drawn = self.is_beam_search = False
        self._sorted: tuple[Tensor, Tensor, int] | None = None  # a draw's result, its probabilities and its first row

    def undrawn(self) -> list[Sequence]:
        """The traced sequences whose next token is not known."""
        self._probabilities = self._sorted = None
        return [sequence for sequence in self._rows if sequence.sampled is None]

    def call_ended(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if self._sorted is not None and any(value is self._sorted[0] for value in args[1:]) and is_integer(result):
            drawn, weights, first = self._sorted
            self._named(first, result.reshape(-1).tolist(), drawn.reshape(-1).tolist(), weights)
        if name == "topk" and args and is_values(args[0]) and args[0].dim() == 2:  # over all beams of a sequence
            self.is_beam_search |= (
                args[0].numel() == len(self._sequences) * self._raw.shape[1] > len(args[0]) * self._raw.shape[1]
            )
        if not (args and is_values(given := args[0]) and given.dim() and type(result) is Tensor):
            return
        count, is_whole = given.numel() // given.shape[-1], given.shape[-1] == self._raw.shape[1]
        if count > len(self._sequences) or not (is_whole or name == "multinomial"):
            return
        if name == "softmax":  # an `argmax` over these, divided by noise, is a draw
            self._probabilities = result.detach().reshape(count, -1).clone()
        elif name in ("multinomial", "argmax") and is_integer(result) and result.numel() == count:
            if name == "argmax" and self._has_drawn:
                return
            self._has_drawn |= name == "multinomial"
            weights = given.detach().reshape(count, -1) if name == "multinomial" else self._probabilities
            self._drew(result, weights if weights is not None and len(weights) == count else None)

    def _drew(self, drawn: Tensor, weights: Tensor | None) -> None:
        indices = drawn.reshape(-1).tolist()
        first = self._taken if self._taken + len(indices) <= len(self._sequences) else 0
        self._taken = first + len(indices)
        is_whole = weights is None or weights.shape[1] == self._raw.shape[1]
        if weights is None or (is_whole and not (weights[:, 1:] <= weights[:, :-1]).all()):
            self._named(first, indices, indices, weights)
            return
        self._sorted = drawn, weights, first  # the script will look the tokens up in the order of its sorting
        for row, (sequence, index) in enumerate(zip(self._sequences[first:], indices, strict=False)):
            if sequence is not None and sequence in self._rows:
                self._unnamed[sequence] = weights[row].clone(), index

    def _named(self, first: int, tokens: list[int], indices: list[int], weights: Tensor | None) -> None:
        for row, (sequence, token, index) in enumerate(zip(self._sequences[first:], tokens, indices, strict=False)):
            if sequence is not None:
                sequence.sampled = token
            if sequence is not None and sequence in self._rows:
                self._note(sequence, token, None if weights is None else weights[row], index)

    def continued(self, link: Link) -> None:
        """Where the draw did not name its token, the next pass does."""
        if link.sequence in self._rows and link.was_sampled is None and link.first == self._ends[link.sequence][0] + 1:
            is_prompt = len(link.segment.tokens) > 1 and link.sequence not in self._unnamed
            if not is_prompt and 0 <= link.segment.tokens[0] < self._raw.shape[1]:
                self._note(link.sequence, link.segment.tokens[0], *self._unnamed.get(link.sequence, (None, 0)))

    def _note(self, sequence: Sequence, token: int, weights: Tensor | None, index: int) -> None:
        raw, (last, state) = self._raw[self._rows[sequence]], self._ends[sequence]
        numbers = [raw[token], raw[token] - (raw.exp() * raw.clamp(min=-1e4)).sum(), raw.max()]
        if weights is not None:
            sampler, count = weights.float() / weights.float().sum(), min(_FITTED, len(weights))
            ours, theirs = sampler.topk(count).values.log(), raw.topk(count).values
            ratios = (theirs[0] - theirs[1:]) / (ours[0] - ours[1:])
            temperature = ratios.masked_fill(~ratios.isfinite() | (ratios <= 0), math.nan).nanmedian()
            numbers += [sampler[index].log(), temperature, (sampler > 0).sum().float()]
        own, slope, best, *sampled = torch.stack([number.to(raw.device) for number in numbers]).tolist()
        how = How.SAMPLED if sampled else How.GREEDY if own == best else How.UNSEEN
        logprob, fitted, kept = sampled or (own, math.nan, len(raw))
        row = sequence.number, last, key_of(following(state, token)), how, own, logprob, slope, fitted, kept, len(raw)
        self._draws.append(np.array([row], DRAW))
