"""The `model` section, under Hugging Face's names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, model_validator

from trainprobe.store.checkpoint import Values
from trainprobe.train.config.rotary import RopeScaling
from trainprobe.train.config.section import Amount, Count, Integer, Positive, PositiveAmount, Section, SettingError

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}
MAX_LAYERS = 4096
_SIZES_OF_EXPERTS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
_OF_EXPERTS = (*_SIZES_OF_EXPERTS, "norm_topk_prob", "router_aux_loss_coef")
# The published model's, which are the defaults of transformers and MindSpore Transformers too.
_DEEPSEEK: dict[str, Any] = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.001,
    "num_nextn_predict_layers": 1,
    "mtp_loss_scaling_factor": 0.3,
}
_OWN_KEYS = {"qwen3_moe": (*_OF_EXPERTS, "decoder_sparse_step", "mlp_only_layers"), "deepseek_v3": tuple(_DEEPSEEK)}
# They may be stated, and `model_type` decides them.
_STATED = ("qk_layernorm", "multi_latent_attention", "scoring_func")
_YARN_OF_MINDFORMERS = {"factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707}


class Model(Section):
    model_type: Literal["llama", "qwen3", "qwen3_moe", "deepseek_v3"]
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
    position_embedding_type: Literal["rope", "yarn"] = "rope"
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

    q_lora_rank: Count = 0  # 0: the queries come from the hidden states directly
    kv_lora_rank: Positive = 512
    qk_nope_head_dim: Positive = 128
    qk_rope_head_dim: Positive = 64
    v_head_dim: Positive = 128
    rope_interleave: bool = False
    first_k_dense_replace: Count = 0
    n_shared_experts: Count = Field(default=0, le=65536)
    n_group: Positive = 1
    topk_group: Positive = 1
    routed_scaling_factor: PositiveAmount = 1
    moe_router_enable_expert_bias: bool = False
    moe_router_bias_update_rate: Amount = 0.001
    num_nextn_predict_layers: Count = Field(default=0, le=64)
    mtp_loss_scaling_factor: Amount = 0.3

    qk_layernorm: bool | None = None
    multi_latent_attention: bool | None = None
    scoring_func: Literal["softmax", "sigmoid"] | None = None

    # These go into an exported config.json.
    bos_token_id: Integer | None = None
    eos_token_id: Integer | list[Integer] | None = None
    pad_token_id: Integer | None = None
    use_cache: bool = True

    @model_validator(mode="before")
    @classmethod
    def _with_defaults_of_its_type(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        named = str(values.get("architectures")).lower()
        if kind := next((kind for kind, name in ARCHITECTURES.items() if name.lower() in named), None):
            values = {"model_type": kind} | values
        return _DEEPSEEK | values if str(values.get("model_type")).strip().lower() == "deepseek_v3" else values

    def problems(self) -> Iterator[SettingError]:
        architecture = ARCHITECTURES[self.model_type]
        if self.architectures and architecture.lower() not in str(self.architectures).lower():
            yield SettingError("model.architectures", f"does not match `model_type`; write {architecture}")
        decided = (self.model_type != "llama", self.is_deepseek, "sigmoid" if self.is_deepseek else "softmax")
        for name, value in zip(_STATED, decided, strict=True):
            if getattr(self, name) not in (None, value):
                yield SettingError(f"model.{name}", f"is always {str(value).lower()} in {self.model_type}; remove it")
        for name in self._keys_of_other_types():
            if getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True):
                users = " or ".join(kind for kind, keys in _OWN_KEYS.items() if name in keys)
                remedy = f"remove it, or set `model_type` to {users}"
                yield SettingError(f"model.{name}", f"does not apply to {self.model_type}; {remedy}")
        if self.mlp_bias and self.model_type != "llama":
            yield SettingError("model.mlp_bias", "exists only in llama; remove it")
        yield from self._problems_of_attention()
        if self.model_type in _OWN_KEYS:
            yield from self._problems_of_experts()

    def _keys_of_other_types(self) -> list[str]:
        every = dict.fromkeys(name for keys in _OWN_KEYS.values() for name in keys)
        return [name for name in every if name not in _OWN_KEYS.get(self.model_type, ())]

    def _problems_of_attention(self) -> Iterator[SettingError]:
        heads = self.num_attention_heads
        if self.is_deepseek:
            if self.key_value_heads != heads:
                problem = f"differs from the {heads} heads, each of which has its own keys in latent attention"
                yield SettingError("model.num_key_value_heads", f"{problem}; remove it")
            if self.head_dim not in (None, self.qk_rope_head_dim):
                yield SettingError("model.head_dim", "differs from `qk_rope_head_dim`; remove it")
        elif heads % self.key_value_heads:
            yield SettingError("model.num_key_value_heads", f"does not divide the {heads} heads; choose a divisor")
        if self.head_dim is None and self.hidden_size % heads and not self.is_deepseek:
            yield SettingError(
                "model.hidden_size", f"is not a multiple of the {heads} heads; change it, or set `head_dim`"
            )
        elif self.rotary_size % 2:
            yield SettingError(
                "model.qk_rope_head_dim" if self.is_deepseek else "model.head_dim",
                f"is {self.rotary_size}, but the rotary embedding needs an even size; make it even",
            )
        if self.rope_scaling.rope_type == "yarn" and self.rope_theta <= 1:
            yield SettingError("model.rope_theta", "is too small for YaRN; set it above 1")
        if self.position_embedding_type == "yarn" != self.rope_scaling.rope_type:
            yield SettingError("model.position_embedding_type", "differs from `rope_type`; remove one of them")

    def _problems_of_experts(self) -> Iterator[SettingError]:
        missing = [name for name in _SIZES_OF_EXPERTS if name not in self.model_fields_set]
        for name in missing:
            yield SettingError(f"model.{name}", f"is needed for {self.model_type}; add it")
        if max(self.mlp_only_layers, default=0) >= self.num_hidden_layers:
            yield SettingError(
                "model.mlp_only_layers", "names a layer that the model does not have; count the layers from 0"
            )
        if missing:
            return
        experts, groups = self.num_experts, self.n_group
        if self.num_experts_per_tok > experts:
            yield SettingError("model.num_experts_per_tok", f"is more than the {experts} experts; lower it")
        elif self.topk_group > groups:
            yield SettingError("model.topk_group", f"is more than `n_group`, {groups}; lower it")
        elif self.limits_groups and (experts % groups or experts < 2 * groups):
            problem = f"is {groups}, and does not split the {experts} experts into equal groups of two or more"
            yield SettingError("model.n_group", f"{problem}; correct it")
        elif self.limits_groups and self.num_experts_per_tok > (eligible := experts // groups * self.topk_group):
            problem = f"leaves {eligible} experts to choose from, fewer than `num_experts_per_tok`"
            yield SettingError("model.topk_group", f"{problem}; increase it")

    @property
    def is_deepseek(self) -> bool:
        return self.model_type == "deepseek_v3"

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """Of queries and keys."""
        if self.is_deepseek:
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim if self.is_deepseek else self.head_size

    @property
    def rotary_rates(self) -> Values:
        return self.rope_scaling.rates(self.rope_theta, self.rotary_size)

    @property
    def attention_scale(self) -> float:
        """Latent attention rotates only a part of each head, so YaRN sharpens the whole head here."""
        sharpening = self.rope_scaling.sharpening(self.rope_scaling.mscale_all_dim * self.is_deepseek)
        return float(sharpening**2 / self.head_size**0.5)

    @property
    def normalizes_heads(self) -> bool:
        return self.model_type.startswith("qwen3")

    @property
    def limits_groups(self) -> bool:
        return self.topk_group < self.n_group

    @property
    def prediction_layers(self) -> range:
        """Those of multi-token prediction, which DeepSeek's files number after the others."""
        return range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)

    @property
    def expert_layers(self) -> list[int]:
        """A prediction layer is of the same kind as the last layer."""
        step, layers = self.decoder_sparse_step, self.num_hidden_layers if self.num_experts else 0
        every = range(max(step - 1, self.first_k_dense_replace), layers, step)
        own = [layer for layer in every if layer not in self.mlp_only_layers]
        return [*own, *self.prediction_layers] if layers - 1 in own else own

    @property
    def balance_weight(self) -> float:
        """Of the logged balancing loss, which is a mean over layers. DeepSeek adds its layers' losses up."""
        return float(self.router_aux_loss_coef) * (len(self.expert_layers) if self.is_deepseek else 1)

    @property
    def balance_scale(self) -> float:
        """Of one layer's part of it. DeepSeek's is 1 in balance, and Qwen3's is the experts that a token has."""
        return 1 / len(self.expert_layers) / (self.num_experts_per_tok if self.is_deepseek else 1)

    def to_hugging_face(self, seq_length: int) -> dict[str, Any]:
        """The content of config.json, in the form that transformers 4 and 5 both read."""
        left_out = {"seq_length", "compute_dtype", "position_embedding_type", *_STATED, *self._keys_of_other_types()}
        is_scaled = self.rope_scaling.rope_type != "default"
        described = self.model_dump(exclude=left_out) | {
            "architectures": [ARCHITECTURES[self.model_type]],
            "hidden_act": "silu",
            "num_key_value_heads": self.key_value_heads,
            "head_dim": self.rotary_size,
            "max_position_embeddings": self.max_position_embeddings or seq_length,
            "rope_scaling": self.rope_scaling.model_dump(exclude_unset=True) if is_scaled else None,
        }
        if self.is_deepseek:
            described |= {"n_routed_experts": described.pop("num_experts"), "q_lora_rank": self.q_lora_rank or None}
        return described


def yarn_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """By dotted key. MindSpore Transformers turns YaRN on with a key and defaults of its own."""
    is_theirs = str(values.get("model.position_embedding_type")).strip().lower() == "yarn"
    is_nested = str(values.get("model.rope_scaling.rope_type")).strip().lower() == "yarn"
    if not is_nested and (not is_theirs or "model.rope_scaling.rope_type" in values):
        return {}
    length = {"original_max_position_embeddings": values.get("model.max_position_embeddings", 4096)}
    defaults = length if is_nested else length | _YARN_OF_MINDFORMERS | {"rope_type": "yarn"}
    return {f"model.rope_scaling.{name}": value for name, value in defaults.items()}
