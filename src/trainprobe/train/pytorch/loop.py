"""A training step in PyTorch. The loop around it is train/loop.py."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from trainprobe.collect.backends.pytorch.randomness import make_deterministic
from trainprobe.train.checkpoints.saving import Pieces
from trainprobe.train.data.batches import Batch
from trainprobe.train.loop import run_steps
from trainprobe.train.plan import Plan
from trainprobe.train.progress import Step
from trainprobe.train.pytorch.assembly import build_stages
from trainprobe.train.pytorch.experts import Balance
from trainprobe.train.pytorch.passes import Passes
from trainprobe.train.pytorch.shards import (
    Gradients,
    find_shards,
    load_state,
    make_optimizer,
    optimizer_pieces,
    weight_pieces,
)
from trainprobe.train.pytorch.world import World, joined


def train(plan: Plan, batches: Iterator[Batch]) -> list[Step]:
    torch.manual_seed(plan.config.training.seed)
    if plan.config.training.deterministic:
        make_deterministic(plan.config.training.seed)
        torch.use_deterministic_algorithms(True)  # where it may only warn, attention keeps its unordered sums
    with joined(plan) as world, torch.enable_grad():
        return run_steps(plan, batches, world.device.type, world.gather, lambda: _Learner(plan, world))


class _Learner:
    def __init__(self, plan: Plan, world: World) -> None:
        config = plan.config
        self._world, self._max_norm = world, config.training.max_norm
        stages = build_stages(config, world)
        self._shards = find_shards(stages, config, world)
        self._optimizer = make_optimizer(self._shards, config.optimizer)
        load_state(self._shards, self._optimizer, plan.start)
        self._passes, self._gradients = Passes(stages, config, world), Gradients(self._shards, config, world)
        self._balances = [module for stage in stages for module in stage.modules() if isinstance(module, Balance)]

    def step(self, batch: Batch, rate: float) -> list[float]:
        world, passes, gradients, optimizer = self._world, self._passes, self._gradients, self._optimizer
        # The mean is over the whole step's tokens, however they are spread over ranks and micro-batches.
        own_loss = passes.run(batch, world.add_up_later(passes.counted_tokens(batch)))
        pieces = gradients.completed()
        own_balance = sum(balance.take_total() for balance in self._balances)
        totals = world.add_up(own_loss, gradients.squared_norm(pieces), own_balance)
        norm = totals[1].sqrt()
        if self._max_norm:
            torch._foreach_mul_(pieces, (self._max_norm / (norm + 1e-6)).clamp(max=1))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack([totals[0], norm, totals[2]]).tolist()

    def evaluate(self, batch: Batch) -> list[float]:
        with torch.no_grad():
            loss = self._passes.run(batch, torch.ones((), device=self._world.device))
            return self._world.add_up(loss, self._passes.counted_tokens(batch)).tolist()

    def holds_anywhere(self, condition: bool) -> bool:
        return float(self._world.add_up(float(condition))[0]) > 0

    def weights(self) -> Pieces:
        return weight_pieces(self._shards)

    def moments(self) -> Pieces:
        return optimizer_pieces(self._shards, self._optimizer)

    def peak_memory(self) -> int:
        return self._world.peak_memory()
