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
_BLOCK = 1 << 16  # values from one generator


class Weights(Protocol):
    def read(self, name: str, region: Region) -> Values: ...


def is_expert(name: str) -> bool:
    return ".experts." in name


def layer_shapes(model: Model, has_experts: bool) -> Shapes:
    hidden, inner = model.hidden_size, model.intermediate_size
    queries, keys = model.num_attention_heads * model.head_size, model.key_value_heads * model.head_size
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}

    def linear(name: str, outputs: int, inputs: int, has_bias: bool) -> None:
        shapes.update({f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if has_bias else {}))

    for name, size in {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
    }.items():
        linear(f"self_attn.{name}_proj", *size, model.attention_bias)
    if model.normalizes_heads:
        shapes |= {f"self_attn.{name}_norm.weight": (model.head_size,) for name in "qk"}
    if has_experts:
        inner = model.moe_intermediate_size
        linear("mlp.gate", model.num_experts, hidden, False)
    for name, size in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
        if has_experts:
            shapes[f"mlp.experts.{name}_proj"] = (model.num_experts, *size)
        else:
            linear(f"mlp.{name}_proj", *size, model.mlp_bias)
    return shapes


def weight_shapes(model: Model) -> Shapes:
    """Under Hugging Face's names, except that a layer's experts are stacked."""
    shapes: Shapes = {EMBEDDING: (model.vocab_size, model.hidden_size)}
    with_experts = set(model.expert_layers)
    for layer in range(model.num_hidden_layers):
        shapes |= {f"model.layers.{layer}.{name}": s for name, s in layer_shapes(model, layer in with_experts).items()}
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
