"""The sequences in a language model's arguments: padded, packed, or continued from a cache."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import re
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from trainprobe.collect.backends.pytorch.names import unwrapped
from trainprobe.collect.backends.pytorch.record.tensor_registry import readable
from trainprobe.collect.record.sequences import Segment

_TOKENS = re.compile(r"(input_)?(ids|tokens)")
_POSITIONS = re.compile(r"position_ids|positions?|input_pos|pos")
_OFFSET = re.compile(r"start(_pos)?|offset|pos|position|past_len(gth)?")
_BOUNDS = re.compile(r"cu_seq_?lens(_q)?|query_start_loc")
_MASK = re.compile(r"((attention|attn)_)?mask")
_CACHE = re.compile(r"past(_key_values?)?|(\w+_)?caches?(_params)?|kv")
_LOGIT_PLACES = re.compile(r"logits_(to_keep|indices)")


def is_integer(value: Any) -> bool:
    return type(value) is Tensor and value.dtype in (torch.int64, torch.int32) and readable(value)


@dataclasses.dataclass
class Batch:
    tokens: Tensor  # by row and column
    mask: Tensor | None  # it may cover the cache too
    positions: Tensor | None
    bounds: Tensor | None  # of packed sequences
    logit_places: Tensor | None  # the tokens for which logits are wanted
    cached: int | None  # the tokens that each row has in a cache, if that is told
    has_cache: bool
    cache: object  # a weak reference, which is the same object for the same cache

    @classmethod
    def of(cls, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch | None:
        """None unless the model is given tokens. It reads no tensor's values."""
        first = args[0] if args else None
        tokens = next((value for name, value in kwargs.items() if _TOKENS.fullmatch(name)), first)
        if tokens is None or not is_integer(tokens) or tokens.dim() not in (1, 2) or not tokens.numel():
            return None
        names = inspect.signature(unwrapped(model).forward).parameters if len(args) > 1 else ()
        given = dict(list(zip(names, args, strict=False))[1:]) | kwargs
        if "decoder_input_ids" in given:
            return None
        tokens = tokens.reshape(-1, tokens.shape[-1])

        def named(pattern: re.Pattern[str]) -> list[Any]:
            return [value for name, value in given.items() if value is not None and pattern.fullmatch(name)]

        def integers(pattern: re.Pattern[str]) -> Tensor | None:
            return next(filter(is_integer, named(pattern)), None)

        masks = (own for own in named(_MASK) if type(own) is Tensor and own.dim() == 2 and not own.is_floating_point())
        mask = next((own for own in masks if len(own) == len(tokens) and own.shape[1] >= tokens.shape[1]), None)
        positions = integers(_POSITIONS)
        if positions is not None and (
            positions.dim() > 2 or positions.numel() not in (tokens.numel(), tokens.shape[1])
        ):
            positions = None
        caches = [cache for cache in named(_CACHE) if cache is not False]
        lengths = [cache.get_seq_length() for cache in caches if hasattr(cache, "get_seq_length")]
        cached = next((own for own in [*lengths, *named(_OFFSET)] if type(own) is int), None)
        cache = weakref.ref(caches[0]) if caches and hasattr(caches[0], "__weakref__") else None
        return cls(tokens, mask, positions, integers(_BOUNDS), integers(_LOGIT_PLACES), cached, bool(caches), cache)

    def copy(self) -> Batch:
        return dataclasses.replace(self, **{k: v.clone() for k, v in vars(self).items() if isinstance(v, Tensor)})

    @property
    def may_be_joined(self) -> bool:
        """Only positions tell its sequences apart, and those of two sequences may follow each other."""
        return len(self.tokens) == 1 and self.positions is not None and self.bounds is None and not self.cached

    def padding(self) -> set[int]:
        """The tokens that the mask hides at the start of a row."""
        if self.mask is None or self.mask.shape != self.tokens.shape:
            return set()
        return {
            token for token, seen in zip(self.tokens[:, 0].tolist(), self.mask[:, 0].tolist(), strict=True) if not seen
        }

    def segments(self, padding: Collection[int], *, may_continue: bool) -> list[Segment]:
        """`padding` is left out at the start of a row that has no mask, since the lost mask may be the fault."""
        height, width = self.tokens.shape
        masks = None if self.mask is None else self.mask.tolist()
        told = None if self.positions is None else self.positions.reshape(-1, width).expand(height, width).tolist()
        bounds = [] if self.bounds is None else self.bounds.reshape(-1).tolist()
        found = []
        for row, tokens in enumerate(self.tokens.tolist()):
            columns = [n for n in range(width) if masks is None or masks[row][n - width]]
            if masks is None and not may_continue:
                columns = list(itertools.dropwhile(lambda n: tokens[n] in padding, columns))  # noqa: B023
            columns = [n for n in columns if not bounds or row * width + n < bounds[-1]]
            runs = _runs(columns, told and told[row], {bound - row * width for bound in bounds})
            for run in runs:
                positions = [told[row][n] for n in run] if told else None
                if not may_continue or (height > 1 and len(runs) > 1):
                    start: int | None = 0
                elif masks is not None and len(masks[row]) > width:
                    start = sum(map(bool, masks[row][:-width]))
                elif self.cached == 0 and len(runs) == 1:
                    start = 0
                elif positions and (positions[0] or not self.cached):
                    start = positions[0]
                else:
                    start = self.cached if self.cached is not None else None if width == 1 else 0
                places, own = [row * width + n for n in run], [tokens[n] for n in run]
                found.append(Segment(places, own, positions, row, start, run[0], start == self.cached))
        return found


def _runs(columns: list[int], positions: list[int] | None, bounds: set[int]) -> list[list[int]]:
    """A sequence begins at a stated bound. If none is stated, it begins where the positions do not go on."""
    runs: list[list[int]] = []
    for column in columns:
        if not runs:
            is_new = True
        elif bounds or not positions:
            is_new = column in bounds
        else:
            is_new = positions[column] - positions[runs[-1][-1]] not in (1, column - runs[-1][-1])
        if is_new:
            runs.append([])
        runs[-1].append(column)
    return runs
