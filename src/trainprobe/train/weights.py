"""The decoder's weights with no framework: their names, shapes and first values."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from trainprobe.store.checkpoint import Region, Values, shape_of
from trainprobe.train.config.model import Model

Shapes = dict[str, tuple[int, ...]]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ROUTER_BIAS = "e_score_correction_bias"
LATENT_EPS = 1e-6  # of the norms inside latent attention, whatever `rms_norm_eps` is, as in DeepSeek's own code
_BLOCK = 1 << 16  # values from one generator


class Weights(Protocol):
    def read(self, name: str, region: Region) -> Values: ...


def is_expert(name: str) -> bool:
    return ".experts." in name


def is_trained(name: str) -> bool:
    """A router's bias has no gradient: it follows the experts' load."""
    return not name.endswith(ROUTER_BIAS)


def split_axis(name: str) -> int | None:
    """Along which tensor parallelism cuts a weight. Experts are never cut, and neither are shared ones."""
    module, _, kind = name.rpartition(".")
    if "experts." in name:
        return None
    if module.endswith(("o_proj", "down_proj")):
        return 1 if kind == "weight" else None
    by_output = module.endswith(("q_proj", "k_proj", "v_proj", "_b_proj", "gate_proj", "up_proj"))
    return 0 if by_output or name in (EMBEDDING, HEAD) else None


def _linear(name: str, outputs: int, inputs: int, has_bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if has_bias else {})


def _attention_shapes(model: Model) -> Shapes:
    hidden, bias = model.hidden_size, model.attention_bias
    queries, keys = model.num_attention_heads * model.head_size, model.key_value_heads * model.head_size
    shapes = _linear("q_proj", queries, hidden, bias) | _linear("k_proj", keys, hidden, bias)
    shapes |= _linear("v_proj", keys, hidden, bias) | _linear("o_proj", hidden, queries, bias)
    return shapes | {f"{name}_norm.weight": (model.head_size,) for name in "qk" if model.normalizes_heads}


def _latent_attention_shapes(model: Model) -> Shapes:
    hidden, heads, bias, latent = model.hidden_size, model.num_attention_heads, model.attention_bias, model.kv_lora_rank
    shapes = _linear("q_proj", heads * model.head_size, hidden)
    if rank := model.q_lora_rank:
        shapes = _linear("q_a_proj", rank, hidden, bias) | {"q_a_layernorm.weight": (rank,)}
        shapes |= _linear("q_b_proj", heads * model.head_size, rank)
    shapes |= _linear("kv_a_proj_with_mqa", latent + model.rotary_size, hidden, bias)
    shapes |= {"kv_a_layernorm.weight": (latent,)}
    shapes |= _linear("kv_b_proj", heads * (model.qk_nope_head_dim + model.v_head_dim), latent)
    return shapes | _linear("o_proj", hidden, heads * model.v_head_dim, bias)


def _mlp_shapes(hidden: int, inner: int, has_bias: bool = False) -> Shapes:
    shapes = _linear("gate_proj", inner, hidden, has_bias) | _linear("up_proj", inner, hidden, has_bias)
    return shapes | _linear("down_proj", hidden, inner, has_bias)


def _mixture_shapes(model: Model) -> Shapes:
    hidden, inner, count = model.hidden_size, model.moe_intermediate_size, model.num_experts
    shapes = _linear("gate", count, hidden) | ({f"gate.{ROUTER_BIAS}": (count,)} if model.is_deepseek else {})
    shapes |= {f"experts.{name.removesuffix('.weight')}": (count, *s) for name, s in _mlp_shapes(hidden, inner).items()}
    if model.n_shared_experts:
        shapes |= _under("shared_experts", _mlp_shapes(hidden, inner * model.n_shared_experts))
    return shapes


def _under(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def layer_shapes(model: Model, layer: int, has_experts: bool) -> Shapes:
    hidden = model.hidden_size
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    shapes |= _under("self_attn", (_latent_attention_shapes if model.is_deepseek else _attention_shapes)(model))
    mlp = _mixture_shapes(model) if has_experts else _mlp_shapes(hidden, model.intermediate_size, model.mlp_bias)
    shapes |= _under("mlp", mlp)
    if layer in model.prediction_layers:
        shapes |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
        shapes |= _linear("eh_proj", hidden, 2 * hidden)
    return _under(f"model.layers.{layer}", shapes)


def weight_shapes(model: Model) -> Shapes:
    """Under Hugging Face's names, except that a layer's experts are stacked."""
    shapes: Shapes = {EMBEDDING: (model.vocab_size, model.hidden_size)}
    with_experts = set(model.expert_layers)
    for layer in range(model.prediction_layers.stop):
        shapes |= layer_shapes(model, layer, layer in with_experts)
    shapes["model.norm.weight"] = (model.hidden_size,)
    return shapes if model.tie_word_embeddings else shapes | {HEAD: shapes[EMBEDDING]}


def count_values(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


class RandomWeights:
    """A value depends on the seed, its name and its place alone, so every layout and device starts alike.

    Blocks of rows have generators of their own, so a rank draws little more than its shard.
    """

    def __init__(self, model: Model, seed: int) -> None:
        self._shapes, self._deviation, self._seed = weight_shapes(model), np.float32(model.initializer_range), seed

    def read(self, name: str, region: Region) -> Values:
        values = np.full(shape_of(region), name.endswith("norm.weight"), np.float32)
        if values.ndim == 1:
            return values
        row_shape, wanted = self._shapes[name][1:], region[0]
        rows = max(1, _BLOCK // math.prod(row_shape))
        for start in range(wanted.start - wanted.start % rows, wanted.stop, rows):
            generator = np.random.default_rng([self._seed, zlib.crc32(name.encode()), start])
            block = generator.standard_normal((rows, *row_shape), np.float32)
            first, stop = max(start, wanted.start), min(start + rows, wanted.stop)
            part = block[(slice(first - start, stop - start), *region[1:])]
            values[first - wanted.start : stop - wanted.start] = part * self._deviation
        return values
