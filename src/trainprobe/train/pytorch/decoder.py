"""The Llama, Qwen3 and DeepSeek-V3 decoder, under Hugging Face's module names. Parallelism is applied from outside."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from trainprobe.train.config.model import Model
from trainprobe.train.pytorch.attention import Attention, CausalMask, LatentAttention, Rotation, rotation
from trainprobe.train.pytorch.experts import MixtureOfExperts
from trainprobe.train.pytorch.layers import MLP, Linear, RMSNorm
from trainprobe.train.pytorch.loss import SummedLoss


class Layer(nn.Module):
    def __init__(self, model: Model, has_experts: bool) -> None:
        super().__init__()
        hidden = model.hidden_size
        self.input_layernorm = RMSNorm(hidden, model.rms_norm_eps)
        self.self_attn = LatentAttention(model) if model.is_deepseek else Attention(model)
        self.post_attention_layernorm = RMSNorm(hidden, model.rms_norm_eps)
        self.mlp = MixtureOfExperts(model) if has_experts else MLP(hidden, model.intermediate_size, model.mlp_bias)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class PredictionLayer(Layer):
    """Multi-token prediction: given the next token too, it predicts the one after that."""

    def __init__(self, model: Model, has_experts: bool) -> None:
        super().__init__(model, has_experts)
        hidden, eps = model.hidden_size, model.rms_norm_eps
        self.enorm, self.hnorm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.eh_proj = Linear(2 * hidden, hidden, False)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(hidden, eps)})

    def forward(self, x: Tensor, embedded: Tensor, rotation: Rotation, mask: Tensor | None) -> Tensor:  # type: ignore[override]
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(x)], -1))
        return self.shared_head.norm(super().forward(x, rotation, mask))


class Backbone(nn.Module):
    def __init__(self, model: Model, layers: range) -> None:
        super().__init__()
        self.settings, self.own, with_experts = model, layers, set(model.expert_layers)
        is_last = layers.stop == model.num_hidden_layers
        table, predicting = torch.empty(model.vocab_size, model.hidden_size), model.prediction_layers if is_last else ()
        self.embed_tokens = nn.Embedding(*table.shape, _weight=table) if layers.start == 0 or predicting else None
        self.mask = CausalMask()
        self.layers = nn.ModuleDict({str(layer): Layer(model, layer in with_experts) for layer in layers})
        self.layers.update({str(layer): PredictionLayer(model, layer in with_experts) for layer in predicting})
        self.norm = RMSNorm(model.hidden_size, model.rms_norm_eps) if is_last else None

    def forward(
        self, x: Tensor, position_ids: Tensor, documents: Tensor | None, later_ids: Tensor | None
    ) -> tuple[Tensor, ...]:
        """The hidden states and, given later tokens, those of each prediction layer."""
        if self.own.start == 0:
            x = self._embedded(x)
        turn, mask = rotation(self.settings, position_ids), self.mask(position_ids, documents)
        for layer in self.own:
            x = self.layers[str(layer)](x, turn, mask)
        if self.norm is None:
            return (x,)
        states = [self.norm(x)]
        for layer, ids in enumerate(() if later_ids is None else later_ids.unbind(1), self.own.stop):
            states.append(self.layers[str(layer)](states[-1], self._embedded(ids), turn, mask))
        return tuple(states)

    def _embedded(self, ids: Tensor) -> Tensor:
        assert self.embed_tokens is not None
        return self.embed_tokens(ids).to(getattr(torch, self.settings.compute_dtype))


class Decoder(nn.Module):
    """A range of the layers, with the embedding if they are the first, and all that follows if they are the last."""

    def __init__(self, model: Model, layers: range) -> None:
        super().__init__()
        self.model = Backbone(model, layers)
        self.lm_head = None if self.model.norm is None else Linear(model.hidden_size, model.vocab_size, False)
        self.loss = SummedLoss()
        self.tie_weights()

    @property
    def is_first(self) -> bool:
        return self.model.own.start == 0

    def tie_weights(self) -> None:
        if self.model.settings.tie_word_embeddings and self.lm_head is not None and self.model.embed_tokens is not None:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self,
        x: Tensor,
        position_ids: Tensor,
        documents: Tensor | None = None,
        labels: Tensor | None = None,
        later_ids: Tensor | None = None,
        later_labels: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """From token ids or hidden states; to hidden states, logits or, given labels, the sum of their losses.

        The later tokens are [batch, prediction layer, sequence]. With them, each such layer adds a sum of its own.
        The tokens' weights are [batch, sum, sequence].
        """
        x, *later = self.model(x, position_ids, documents, later_ids)
        if self.lm_head is None:
            return x
        if labels is None:
            return self.lm_head(x)
        targets = [labels, *(() if later_labels is None else later_labels.unbind(1))]
        sums = tuple(
            self.loss(self.lm_head(state), ids, None if weights is None else weights[:, depth])
            for depth, (state, ids) in enumerate(zip([x, *later], targets, strict=True))
        )
        return sums if later else sums[0]
