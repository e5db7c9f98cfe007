"""The `optimizer` section."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from trainprobe.train.config.section import Amount, Positive, PositiveAmount, Section, SettingError, Texts

ADAMW_STATE = ("exp_avg", "exp_avg_sq")  # under PyTorch's names
MUON_STATE = ("momentum_buffer",)
MUON_EPS = 1e-7
RULES = ("weight_decay_include", "weight_decay_exclude", "adamw_include")

_Beta = Annotated[Amount, Field(lt=1)]
_Coefficients = tuple[float, float, float]
_Repeats = Annotated[Positive, Field(lt=100)]
_OF_MUON = (
    "momentum nesterov ns_steps ns_coefficients ns_dtype adjust_lr_fn matched_adamw_rms "
    "adamw_betas adamw_eps adamw_include"
).split()
_NAMES_IN_MINDFORMERS = {
    "model.embed_tokens.weight": "embedding.word_embeddings.weight",
    "lm_head.weight": "output_layer.weight",
}


class Optimizer(Section):
    type: Literal["AdamW", "Muon"] = "AdamW"
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    eps: PositiveAmount = 1e-8
    weight_decay: Amount = 0.01
    weight_decay_include: Texts = Field(default_factory=list)
    weight_decay_exclude: Texts = Field(default_factory=list)
    use_fused: bool = True

    momentum: _Beta = 0.95
    nesterov: bool = True
    ns_steps: _Repeats = 5
    ns_coefficients: _Coefficients | Annotated[list[tuple[_Coefficients, _Repeats]], Field(min_length=1)] = (
        3.4445,
        -4.775,
        2.0315,
    )
    ns_dtype: Literal["float32", "bfloat16"] | None = None
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    matched_adamw_rms: PositiveAmount = 0.2
    adamw_betas: tuple[_Beta, _Beta] = (0.95, 0.95)
    adamw_eps: PositiveAmount | None = None
    adamw_include: Texts = Field(default_factory=lambda: ["embed_tokens", "lm_head"])

    def problems(self) -> Iterator[SettingError]:
        for name in _OF_MUON if self.type != "Muon" else ():
            if name in self.model_fields_set:
                yield SettingError(f"optimizer.{name}", "applies only to Muon; remove it, or set `type` to Muon")

    def described(self) -> dict[str, Any]:
        """The settings that affect the result."""
        return self.model_dump(exclude={"use_fused", *(() if self.type == "Muon" else _OF_MUON)})

    @property
    def adamw(self) -> dict[str, Any]:
        """Under Muon, AdamW still updates the weights that are not matrices of the layers."""
        has_own = self.type == "Muon" and (
            "adamw_betas" in self.model_fields_set or "betas" not in self.model_fields_set
        )
        return {"betas": self.adamw_betas if has_own else self.betas, "eps": self.adamw_eps or self.eps}

    def decay_of(self, name: str, dimensions: int) -> float:
        is_excluded = dimensions == 1 or _is_named(name, self.weight_decay_exclude)
        return self.weight_decay if _is_named(name, self.weight_decay_include) or not is_excluded else 0.0

    def uses_muon(self, name: str, dimensions: int) -> bool:
        return self.type == "Muon" and dimensions > 1 and not _is_named(name, self.adamw_include)

    def state_of(self, name: str, dimensions: int) -> tuple[str, ...]:
        return MUON_STATE if self.uses_muon(name, dimensions) else ADAMW_STATE

    @property
    def newton_schulz(self) -> list[_Coefficients]:
        """The coefficients of each iteration."""
        if isinstance(self.ns_coefficients, tuple):
            return [self.ns_coefficients] * self.ns_steps
        return [coefficients for coefficients, count in self.ns_coefficients for _ in range(count)]

    def muon_scale(self, rows: int, columns: int) -> float:
        """The factor on the learning rate for a whole matrix of this shape."""
        if self.adjust_lr_fn == "original":
            return math.sqrt(max(1, rows / columns))
        return self.matched_adamw_rms * math.sqrt(max(rows, columns))


def rule_matches(rule: str, name: str) -> bool:
    return any(
        rule in each or fnmatch.fnmatchcase(each, rule) for each in {name, _NAMES_IN_MINDFORMERS.get(name, name)}
    )


def _is_named(name: str, rules: list[str]) -> bool:
    return any(rule_matches(rule, name) for rule in rules)
