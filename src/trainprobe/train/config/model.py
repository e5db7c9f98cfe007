"""The `model` section, under Hugging Face's names."""

from __future__ import annotations

import math
from typing import Any, Literal

from pydantic import Field, model_validator

from trainprobe.train.config.section import Amount, Count, Integer, Positive, PositiveAmount, Section, SettingError

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
MAX_LAYERS = 4096
_OF_EXPERTS = (
    "num_experts num_experts_per_tok moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers "
    "router_aux_loss_coef"
).split()
_ROPE_NEEDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


class RopeScaling(Section):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    factor: PositiveAmount = 1
    low_freq_factor: PositiveAmount = 1
    high_freq_factor: PositiveAmount = 4
    original_max_position_embeddings: Positive = 8192

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> RopeScaling:
        for name in sorted((self.model_fields_set - {"rope_type"}) ^ _ROPE_NEEDS[self.rope_type]):
            problem = "does not apply to" if name in self.model_fields_set else "is needed for"
            remedy = "remove it" if name in self.model_fields_set else "add it"
            raise SettingError(f"model.rope_scaling.{name}", f"{problem} `rope_type` {self.rope_type}; {remedy}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise SettingError("model.rope_scaling.high_freq_factor", "is not above `low_freq_factor`; increase it")
        return self

    def applied_to(self, rates: Any) -> Any:
        """The rotary rates, as a tensor or a NumPy array."""
        if self.rope_type != "llama3":
            return rates / self.factor if self.rope_type == "linear" else rates
        turns = self.original_max_position_embeddings * rates / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
        return (1 - kept) * rates / self.factor + kept * rates


class Model(Section):
    model_type: Literal["llama", "qwen3", "qwen3_moe"]
    architectures: str | list[str] | None = None
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive = Field(le=MAX_LAYERS)
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    seq_length: Positive | None = None
    max_position_embeddings: Positive | None = None
    rms_norm_eps: PositiveAmount = 1e-6
    rope_theta: PositiveAmount = 10000
    rope_scaling: RopeScaling = RopeScaling()
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    initializer_range: PositiveAmount = 0.02
    compute_dtype: Literal["float32", "bfloat16"] = "float32"

    num_experts: Count = Field(default=0, le=65536)
    num_experts_per_tok: Positive = 1
    moe_intermediate_size: Positive = 1
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[Count] = Field(default_factory=list)
    router_aux_loss_coef: Amount = 0.001

    # These go into an exported config.json.
    bos_token_id: Integer | None = None
    eos_token_id: Integer | list[Integer] | None = None
    pad_token_id: Integer | None = None
    use_cache: bool = True

    @model_validator(mode="before")
    @classmethod
    def _type_from_architecture(cls, values: Any) -> Any:
        if isinstance(values, dict) and "model_type" not in values:
            named = str(values.get("architectures")).lower()
            for kind, architecture in ARCHITECTURES.items():
                if architecture.lower() in named:
                    return values | {"model_type": kind}
        return values

    @model_validator(mode="after")
    def _is_consistent(self) -> Model:
        architecture, heads = ARCHITECTURES[self.model_type], self.num_attention_heads
        if self.architectures and architecture.lower() not in str(self.architectures).lower():
            raise SettingError("model.architectures", f"does not match `model_type`; write {architecture}")
        if heads % self.key_value_heads:
            raise SettingError("model.num_key_value_heads", f"does not divide the {heads} heads; choose a divisor")
        if self.head_dim is None and self.hidden_size % heads:
            raise SettingError(
                "model.hidden_size", f"is not a multiple of the {heads} heads; change it, or set `head_dim`"
            )
        if self.head_size % 2:
            raise SettingError(
                "model.head_dim", f"is {self.head_size}, but the rotary embedding needs an even size; make it even"
            )
        if self.mlp_bias and self.model_type != "llama":
            raise SettingError("model.mlp_bias", "exists only in llama; remove it")
        self._check_experts()
        return self

    def _check_experts(self) -> None:
        if self.model_type != "qwen3_moe":
            for name in filter(self.model_fields_set.__contains__, _OF_EXPERTS):
                raise SettingError(
                    f"model.{name}", "applies only to a model with experts; remove it, or set `model_type` to qwen3_moe"
                )
            return
        for name in _OF_EXPERTS[:3]:
            if name not in self.model_fields_set:
                raise SettingError(f"model.{name}", "is needed for qwen3_moe; add it")
        if self.num_experts_per_tok > self.num_experts:
            raise SettingError("model.num_experts_per_tok", f"is more than the {self.num_experts} experts; lower it")
        if max(self.mlp_only_layers, default=0) >= self.num_hidden_layers:
            raise SettingError(
                "model.mlp_only_layers", "names a layer that the model does not have; count the layers from 0"
            )

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def normalizes_heads(self) -> bool:
        return self.model_type != "llama"

    @property
    def expert_layers(self) -> list[int]:
        step = self.decoder_sparse_step
        every = range(step - 1, self.num_hidden_layers if self.num_experts else 0, step)
        return [layer for layer in every if layer not in self.mlp_only_layers]

    def to_hugging_face(self, seq_length: int) -> dict[str, Any]:
        """The content of config.json, in the form that transformers 4 and 5 both read."""
        left_out = {"seq_length", "compute_dtype", *(() if self.num_experts else _OF_EXPERTS)}
        is_scaled = self.rope_scaling.rope_type != "default"
        return self.model_dump(exclude=left_out) | {
            "architectures": [ARCHITECTURES[self.model_type]],
            "hidden_act": "silu",
            "num_key_value_heads": self.key_value_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.max_position_embeddings or seq_length,
            "rope_scaling": self.rope_scaling.model_dump(exclude_unset=True) if is_scaled else None,
        }
