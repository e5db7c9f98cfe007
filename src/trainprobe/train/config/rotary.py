"""The `model.rope_scaling` section, with the rates and scales that transformers gives these settings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from trainprobe.store.checkpoint import Values
from trainprobe.train.config.section import Amount, Positive, PositiveAmount, Section, SettingError

_NEEDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor"},
}
_MAY_HAVE = {
    "yarn": {
        *("original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
        *("mscale", "mscale_all_dim", "attention_factor"),
    }
}


class RopeScaling(Section):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: PositiveAmount = 1
    low_freq_factor: PositiveAmount = 1
    high_freq_factor: PositiveAmount = 4
    original_max_position_embeddings: Positive = 8192
    beta_fast: PositiveAmount = 32
    beta_slow: PositiveAmount = 1
    truncate: bool = True
    mscale: Amount = 0
    mscale_all_dim: Amount = 0
    attention_factor: PositiveAmount | None = None

    def problems(self) -> Iterator[SettingError]:
        given, kind = self.model_fields_set - {"rope_type"}, f"`rope_type` {self.rope_type}"
        for name in sorted(_NEEDS[self.rope_type] - given):
            yield SettingError(f"model.rope_scaling.{name}", f"is needed for {kind}; add it")
        for name in sorted(given - _NEEDS[self.rope_type] - _MAY_HAVE.get(self.rope_type, set())):
            yield SettingError(f"model.rope_scaling.{name}", f"does not apply to {kind}; remove it")
        for high, low in (("high_freq_factor", "low_freq_factor"), ("beta_fast", "beta_slow")):
            if getattr(self, high) <= getattr(self, low):
                yield SettingError(f"model.rope_scaling.{high}", f"is not above `{low}`; increase it")

    def rates(self, theta: float, size: int) -> Values:
        """The angle by which each pair of a head's `size` values turns from one position to the next."""
        rates = 1.0 / theta ** (np.arange(0, size, 2) / size)
        kept = np.full_like(rates, self.rope_type == "default")
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * rates / (2 * math.pi)
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        elif self.rope_type == "yarn":
            first, last = (self._pair_that_turns(turns, theta, size) for turns in (self.beta_fast, self.beta_slow))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, size - 1)
            kept = 1 - (np.arange(size // 2) - first) / ((last - first) or 0.001)
        kept = kept.clip(0, 1)
        return np.asarray((1 - kept) * rates / self.factor + kept * rates, np.float32)

    def _pair_that_turns(self, turns: float, theta: float, size: int) -> float:
        """So many times over the original length."""
        return size * math.log(self.original_max_position_embeddings / (2 * math.pi * turns)) / (2 * math.log(theta))

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)

    def sharpening(self, strength: float) -> float:
        """YaRN's factor on queries and keys, which makes up for the flatter attention of a longer sequence."""
        return 1 + 0.1 * strength * math.log(max(self.factor, 1)) if self.rope_type == "yarn" else 1.0
