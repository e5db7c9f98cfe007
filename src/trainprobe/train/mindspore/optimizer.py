"""PyTorch's AdamW. Of MindSpore's, one has no CPU kernel, one no bias correction, and one compiles at every step."""

from __future__ import annotations

import math
from typing import Any

from mindspore import Tensor, mint, ops
from mindspore.experimental.optim import Optimizer


class AdamW(Optimizer):
    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self.exp_avg = self.parameters.clone(prefix="exp_avg", init="zeros")
        self.exp_avg_sq = self.parameters.clone(prefix="exp_avg_sq", init="zeros")
        self.steps = 0

    def construct(self, gradients: tuple[Tensor, ...]) -> None:
        self.steps += 1
        groups = [group for group in self.param_groups for _ in group["params"]]
        for group, weight, gradient, mean, square in zip(
            groups, self.parameters, gradients, self.exp_avg, self.exp_avg_sq, strict=True
        ):
            rate, (first, second) = float(group["lr"]), group["betas"]
            ops.assign(mean, mean + (gradient - mean) * (1 - first))
            ops.assign(square, square * second + mint.square(gradient) * (1 - second))
            spread = mint.sqrt(square) / math.sqrt(1 - second**self.steps) + group["eps"]
            update = mean / spread * (rate / (1 - first**self.steps))
            ops.assign(weight, weight * (1 - rate * group["weight_decay"]) - update)
