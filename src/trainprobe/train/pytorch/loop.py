"""The training loop."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator

import numpy as np
import torch

from trainprobe.collect.pytorch.randomness import make_deterministic
from trainprobe.train.data.batches import Batch, Batches, Position
from trainprobe.train.plan import Plan
from trainprobe.train.progress import Progress, Step
from trainprobe.train.pytorch.assembly import build_stages
from trainprobe.train.pytorch.experts import Balance
from trainprobe.train.pytorch.passes import Passes
from trainprobe.train.pytorch.shards import Gradients, find_shards
from trainprobe.train.pytorch.state import load_state, make_optimizer, optimizer_pieces, weight_pieces
from trainprobe.train.pytorch.world import World, joined
from trainprobe.train.saving import Saver


def train(plan: Plan, batches: Iterator[Batch]) -> list[Step]:
    torch.manual_seed(plan.config.training.seed)
    if plan.config.training.deterministic:
        make_deterministic(plan.config.training.seed)
        torch.use_deterministic_algorithms(True)  # where it may only warn, attention keeps its unordered sums
    with joined(plan) as world, contextlib.closing(Progress(plan)) as progress, torch.enable_grad():
        return _train(plan, batches, world, progress)


def _train(plan: Plan, batches: Iterator[Batch], world: World, progress: Progress) -> list[Step]:
    config, training = plan.config, plan.config.training
    saver = Saver(plan, world.gather)
    progress.begin(world.device.type)
    stages = build_stages(config, world)
    shards = find_shards(stages, config, world)
    optimizer = make_optimizer(shards, config.optimizer)
    load_state(shards, optimizer, plan.start)
    passes, gradients = Passes(stages, config, world), Gradients(shards, config, world)
    balances = [module for stage in stages for module in stage.modules() if isinstance(module, Balance)]
    positions = plan.batches["training"].positions(plan.start.position)

    history = []
    for step in range(plan.start.step + 1, training.steps + 1):
        began = time.perf_counter()
        batch, position = next(batches), next(positions)
        # The mean is over the whole step's tokens, however they are spread over ranks and micro-batches.
        own_loss = passes.run(batch, world.add_up_later(passes.counted_tokens(batch)))
        pieces = gradients.completed()

        own_balance = sum(balance.take_total() for balance in balances)
        totals = world.add_up(own_loss, gradients.squared_norm(pieces), own_balance)
        norm = totals[1].sqrt()
        if training.max_norm:
            torch._foreach_mul_(pieces, (training.max_norm / (norm + 1e-6)).clamp(max=1))
        rate = config.lr_scheduler.rate(step - 1, training.steps)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        del pieces

        loss, grad_norm, balance_loss = torch.stack([totals[0], norm, totals[2]]).tolist()
        speed = plan.layout.global_batch * config.source.seq_length / (time.perf_counter() - began)
        balance_loss = balance_loss if plan.layout.has_experts else None
        history.append(Step(step, loss, grad_norm, rate, speed, world.peak_memory(), balance_loss))
        progress.step(history[-1])
        if not math.isfinite(loss + grad_norm):
            raise FloatingPointError(f"step {step} has loss {loss:g} and gradient norm {grad_norm:g}; it is not saved")

        if saver.is_due(step):
            progress.flush()
            following = Position(position.epoch, position.sample + plan.layout.global_batch)
            moments = {} if config.checkpoint.no_save_optim else optimizer_pieces(shards, optimizer)
            progress.saved(saver.save(step, following, weight_pieces(shards), moments))
        is_last = step == training.steps
        for part, held_out in plan.batches.items():
            is_due = part == "validation" and training.eval_interval and step % training.eval_interval == 0
            if part != "training" and (is_due or is_last):
                progress.evaluated(step, part, _evaluate(held_out, passes, world))
    progress.finished()
    return history


def _evaluate(batches: Batches, passes: Passes, world: World) -> float:
    totals, one = np.zeros(2), torch.ones((), device=world.device)
    for sample in range(0, batches.size, batches.layout.global_batch):
        batch = batches.read(Position(0, sample))
        with torch.no_grad():
            totals += world.add_up(passes.run(batch, one), passes.counted_tokens(batch)).tolist()
    return float(totals[0] / max(totals[1], 1))
