"""A training step in MindSpore, and its optimizer. The loop around it is train/loop.py."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops
from mindspore.experimental.optim import Optimizer

from trainprobe.train.checkpoints.saving import MOMENTS, Pieces
from trainprobe.train.data.batches import Batch, masked_labels
from trainprobe.train.loop import run_steps
from trainprobe.train.mindspore.decoder import Balance
from trainprobe.train.mindspore.parallelism import Gatherer, WeightShard, build_decoder
from trainprobe.train.mindspore.world import World, join
from trainprobe.train.plan import Plan
from trainprobe.train.progress import Step


def train(plan: Plan, batches: Iterator[Batch]) -> list[Step]:
    ms.set_seed(plan.config.training.seed)
    if plan.config.training.deterministic:
        ms.set_deterministic(True)
    if (world := join(plan)) is None:
        return []
    return run_steps(plan, batches, f"{world.device.lower()} with MindSpore", world, lambda: _Learner(plan, world))


class _Learner:
    def __init__(self, plan: Plan, world: World) -> None:
        config, options = plan.config, plan.config.optimizer
        self._world, self._max_norm, self._gatherer = world, config.training.max_norm, Gatherer(world.shard)
        self._stretch = world.context.own(config.source.seq_length)
        self._decoder, shards = build_decoder(config, world, plan.start.weights, self._gatherer)
        self._balances = [cell for _, cell in self._decoder.cells_and_names() if isinstance(cell, Balance)]

        by_decay: dict[float, list[WeightShard]] = {}
        for shard in shards:
            by_decay.setdefault(float(options.decay_of(shard.name, shard.parameter.ndim)), []).append(shard)
        self._shards = [shard for alike in by_decay.values() for shard in alike]  # in the optimizer's order
        groups = [{"params": [s.parameter for s in alike], "weight_decay": decay} for decay, alike in by_decay.items()]
        self._optimizer = AdamW(groups, options.betas, options.eps)
        if resumed := plan.start.resumed:
            self._optimizer.steps = plan.start.step
            for moment in MOMENTS:
                for shard, state in zip(self._shards, getattr(self._optimizer, moment), strict=True):
                    state.set_data(Tensor(resumed.read(f"{shard.name}:{moment}", shard.region)))
        self._loss_and_gradients = ms.value_and_grad(self._loss, None, self._optimizer.parameters)

    def step(self, batch: Batch, rate: float) -> list[float]:
        # The mean is over the whole step's tokens, however they are spread over ranks and micro-batches.
        tokens = max(float(self._world.add_up(self._counted_tokens(batch))[0]), 1.0)
        own_loss = Tensor(0.0)
        gradients: list[Tensor] = []
        for columns in self._micro_batches(batch):
            loss, parts = self._loss_and_gradients(*columns, tokens)
            own_loss = own_loss + loss
            gradients = [total + part for total, part in zip(gradients, parts, strict=True)] if gradients else [*parts]
        self._gatherer.forget()
        gradients = self._completed(gradients)
        own_balance = sum(balance.take_total() for balance in self._balances)
        totals = self._world.add_up(own_loss, self._squared_norm(gradients), own_balance)
        norm = mint.sqrt(totals[1])
        if self._max_norm:
            scale = ops.minimum(self._max_norm / (norm + 1e-6), 1.0)
            gradients = [gradient * scale for gradient in gradients]
        for group in self._optimizer.param_groups:
            group["lr"] = float(rate)
        self._optimizer(tuple(gradients))
        return [float(totals[0]), float(norm), float(totals[2])]

    def evaluate(self, batch: Batch) -> list[float]:
        loss = sum(self._loss(*columns, 1.0) for columns in self._micro_batches(batch))
        return self._world.add_up(loss, self._counted_tokens(batch)).asnumpy().tolist()

    def _loss(self, ids: Tensor, positions: Tensor, documents: Tensor | None, labels: Tensor, tokens: float) -> Tensor:
        """This rank's part. Like its part of the tokens, it adds up over all ranks."""
        return self._decoder(ids, positions, documents, labels) / (tokens * self._world.layout.tp)

    def _counted_tokens(self, batch: Batch) -> int:
        return int(batch["loss_mask"][:, self._stretch].sum()) if self._world.tensor.place == 0 else 0

    def _micro_batches(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor | None, Tensor]]:
        labels, size = masked_labels(batch), self._world.layout.local_batch
        for start in range(0, len(labels), size):
            rows = slice(start, start + size)
            ids, positions, own_labels = (
                Tensor(np.ascontiguousarray(column[rows, self._stretch]))
                for column in (batch["input_ids"], batch["position_ids"], labels)
            )
            # Whole: the mask reaches back into other ranks' stretches.
            yield ids, positions, Tensor(batch["documents"][rows]) if "documents" in batch else None, own_labels

    def _completed(self, gradients: list[Tensor]) -> list[Tensor]:
        """Each added up over its weight's replicas, in one collective for each group of ranks."""
        for replicas in dict.fromkeys(shard.replicas for shard in self._shards if shard.replicas.size > 1):
            own = [number for number, shard in enumerate(self._shards) if shard.replicas is replicas]
            joined = replicas.add_up(mint.cat([gradients[number].reshape(-1) for number in own]))
            for number, summed in zip(own, ops.split(joined, [gradients[n].size for n in own]), strict=True):
                gradients[number] = summed.reshape(gradients[number].shape)
        return gradients

    def _squared_norm(self, gradients: list[Tensor]) -> Tensor | float:
        """This rank's part. By rows first: one long sum in float32 loses digits, and differently in each layout."""
        counted = (gradient for gradient, shard in zip(gradients, self._shards, strict=True) if shard.is_original)
        sums = [mint.square(gradient).sum(-1).sum() for gradient in counted]
        return ops.stack(sums).sum() if sums else 0.0

    def weights(self) -> Pieces:
        return {shard.name: (shard.region, shard.parameter.asnumpy()) for shard in self._shards if shard.is_original}

    def moments(self) -> Pieces:
        return {
            f"{shard.name}:{moment}": (shard.region, state.asnumpy())
            for moment in MOMENTS
            for shard, state in zip(self._shards, getattr(self._optimizer, moment), strict=True)
            if shard.is_original
        }


class AdamW(Optimizer):
    """PyTorch's. Of MindSpore's, one has no CPU kernel, one no bias correction, and one compiles at every step."""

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
