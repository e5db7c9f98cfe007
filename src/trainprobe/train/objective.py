"""The parts of a step that are the same arithmetic in either back end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from trainprobe.train.config.model import Model


def objective(losses: Sequence[Any], model: Model) -> Any:
    """What a micro-batch's gradients are taken of: the model's loss, and the mean of its prediction layers'."""
    loss, *later = losses
    return loss + sum(later) * (model.mtp_loss_scaling_factor / len(later)) if later else loss


class Mixtures:
    """A rank's layers with experts. Each has a row among those of the whole model."""

    def __init__(self, decoders: Iterable[Any], model: Model) -> None:
        mlps = {int(number): layer.mlp for decoder in decoders for number, layer in decoder.model.layers.items()}
        self._by_row = {row: mlps[layer] for row, layer in enumerate(model.expert_layers) if layer in mlps}
        self._rate = model.moe_router_bias_update_rate
        self.shape = len(model.expert_layers), model.num_experts
        self.have_biases = bool(model.moe_router_enable_expert_bias and model.expert_layers)

    def take_balance(self) -> Any:
        return sum(mixture.balance.take_total() for mixture in self._by_row.values())

    def loads(self, zeros: Any) -> Any:
        """A recomputed layer counts every token twice, which does not change who is above the mean."""
        for row, mixture in self._by_row.items():
            zeros[row] = mixture.load
        return zeros

    def bias_changes(self, loads: Any) -> list[tuple[Any, Any]]:
        """Each bias and its change, from all ranks' loads as integers: against an expert's excess over the mean."""
        changes = (loads.sum(-1, keepdims=True) - loads * loads.shape[-1]).clip(-1, 1) * self._rate
        return [(mixture.gate.e_score_correction_bias, changes[row]) for row, mixture in self._by_row.items()]

    def forget_loads(self) -> None:
        for mixture in self._by_row.values():
            mixture.load = 0
