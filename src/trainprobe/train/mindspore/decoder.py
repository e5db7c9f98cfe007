"""The decoder of pytorch/decoder.py, under the same names. Parallelism is applied from outside."""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from trainprobe.train.config.model import Model
from trainprobe.train.mindspore.attention import Attention, CausalMask, LatentAttention, rotation
from trainprobe.train.mindspore.experts import MixtureOfExperts
from trainprobe.train.mindspore.layers import MLP, Embedding, Linear, RMSNorm, SummedLoss, cast


class Layer(nn.Cell):
    def __init__(self, model: Model, has_experts: bool) -> None:
        super().__init__()
        hidden = model.hidden_size
        self.input_layernorm = RMSNorm(hidden, model.rms_norm_eps)
        self.self_attn = LatentAttention(model) if model.is_deepseek else Attention(model)
        self.post_attention_layernorm = RMSNorm(hidden, model.rms_norm_eps)
        self.mlp = MixtureOfExperts(model) if has_experts else MLP(hidden, model.intermediate_size, model.mlp_bias)

    def construct(self, x: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cosines, sines, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class PredictionLayer(Layer):
    """Multi-token prediction: given the next token too, it predicts the one after that."""

    def __init__(self, model: Model, has_experts: bool) -> None:
        super().__init__(model, has_experts)
        hidden, eps = model.hidden_size, model.rms_norm_eps
        self.enorm, self.hnorm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.eh_proj = Linear(2 * hidden, hidden, False)
        self.shared_head = nn.CellDict({"norm": RMSNorm(hidden, eps)})

    def construct(self, x: Tensor, embedded: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        x = self.eh_proj(mint.cat([self.enorm(embedded), self.hnorm(x)], -1))
        return self.shared_head["norm"](super().construct(x, cosines, sines, mask))


class Backbone(nn.Cell):
    def __init__(self, model: Model, layers: range) -> None:
        super().__init__()
        self.settings, self.own, with_experts = model, layers, set(model.expert_layers)
        is_last = layers.stop == model.num_hidden_layers
        predicting = model.prediction_layers if is_last else ()
        self.embed_tokens = Embedding(model.vocab_size, model.hidden_size) if layers.start == 0 or predicting else None
        self.mask = CausalMask()
        self.layers = nn.CellDict(
            {str(layer): Layer(model, layer in with_experts) for layer in layers}
            | {str(layer): PredictionLayer(model, layer in with_experts) for layer in predicting}
        )
        self.norm = RMSNorm(model.hidden_size, model.rms_norm_eps) if is_last else None

    def construct(
        self, x: Tensor, position_ids: Tensor, documents: Tensor | None, later_ids: Tensor | None
    ) -> tuple[Tensor, ...]:
        """The hidden states and, given later tokens, those of each prediction layer."""
        if self.own.start == 0:
            x = self._embedded(x)
        turn, mask = rotation(self.settings, position_ids), self.mask(position_ids, documents)
        for layer in self.own:
            x = self.layers[str(layer)](x, *turn, mask)
        if self.norm is None:
            return (x,)
        states = [self.norm(x)]
        for layer, ids in enumerate(() if later_ids is None else ops.unstack(later_ids, 1), self.own.stop):
            states.append(self.layers[str(layer)](states[-1], self._embedded(ids), *turn, mask))
        return tuple(states)

    def _embedded(self, ids: Tensor) -> Tensor:
        assert self.embed_tokens is not None
        return cast(self.embed_tokens(ids), getattr(ms, self.settings.compute_dtype))


class Decoder(nn.Cell):
    """A range of the layers, with the embedding if they are the first, and all that follows if they are the last."""

    def __init__(self, model: Model, layers: range) -> None:
        super().__init__()
        self.model = Backbone(model, layers)
        self.lm_head = None if self.model.norm is None else Linear(model.hidden_size, model.vocab_size, False)
        self.loss = SummedLoss()
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.model.settings.tie_word_embeddings and self.lm_head is not None and self.model.embed_tokens is not None:
            self.lm_head.weight = self.model.embed_tokens.weight

    def construct(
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
        targets = [labels, *(() if later_labels is None else ops.unstack(later_labels, 1))]
        sums = tuple(
            self.loss(self.lm_head(state), ids, None if weights is None else weights[:, depth])
            for depth, (state, ids) in enumerate(zip([x, *later], targets, strict=True))
        )
        return sums if later else sums[0]
