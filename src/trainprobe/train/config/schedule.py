"""The `lr_scheduler` section, with the curves that MindSpore Transformers gives these names."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from trainprobe.train.config.section import Amount, Count, Fraction, Integer, Positive, Section, SettingError

_OWN_KEYS = {
    "ConstantWarmUpLR": set(),
    "LinearWithWarmUpLR": set(),
    "CosineWithWarmUpLR": {"lr_end", "num_cycles"},
    "PolynomialWithWarmUpLR": {"lr_end", "power", "decay_steps"},
    "WarmUpStableDecayLR": {"lr_end", "decay_start_steps", "decay_start_ratio"},
}


class Schedule(Section):
    type: Literal[
        "ConstantWarmUpLR", "LinearWithWarmUpLR", "CosineWithWarmUpLR", "PolynomialWithWarmUpLR", "WarmUpStableDecayLR"
    ] = "ConstantWarmUpLR"
    learning_rate: Amount = 1e-5
    warmup_steps: Count = 0
    warmup_ratio: Fraction = 0
    warmup_lr_init: Amount = 0
    total_steps: Integer = Field(default=-1, ge=-1)
    lr_end: Amount | None = None
    num_cycles: Amount = 0.5
    power: Amount = 1
    decay_steps: Positive | None = None
    decay_start_steps: Count = 0
    decay_start_ratio: Fraction = 0

    def problems(self) -> Iterator[SettingError]:
        for name in sorted(self.model_fields_set & set().union(*_OWN_KEYS.values()) - _OWN_KEYS[self.type]):
            users = " or ".join(kind for kind, keys in _OWN_KEYS.items() if name in keys)
            yield SettingError(f"lr_scheduler.{name}", f"does not apply to {self.type}; remove it, or use {users}")
        for phase in ("warmup", "decay_start"):
            if getattr(self, f"{phase}_steps") and getattr(self, f"{phase}_ratio"):
                yield SettingError(f"lr_scheduler.{phase}_ratio", f"and `{phase}_steps` are both set; set one to 0")

    def total(self, steps: int) -> int:
        return self.total_steps if self.total_steps > 0 else steps

    def rate(self, step: int, steps: int) -> float:
        """For the update that follows `step` finished ones, in a training of `steps`."""
        total = self.total(steps)
        warmup = self.warmup_steps or int(total * self.warmup_ratio)
        if step < warmup:
            return self.warmup_lr_init + (self.learning_rate - self.warmup_lr_init) * step / warmup
        start, end = warmup, self.lr_end
        if end is None:
            end = 1e-7 if self.type in ("PolynomialWithWarmUpLR", "WarmUpStableDecayLR") else 0
        if self.type == "WarmUpStableDecayLR":
            start = self.decay_start_steps or int(total * self.decay_start_ratio)
        if self.type == "ConstantWarmUpLR" or step < start:
            return self.learning_rate
        progress = (step - start) / (self.decay_steps or max(1, total - start))
        if progress >= 1:
            return end
        if self.type == "CosineWithWarmUpLR":
            return end + (self.learning_rate - end) * (1 + math.cos(2 * math.pi * self.num_cycles * progress)) / 2
        return end + (self.learning_rate - end) * math.pow(1 - progress, self.power)
