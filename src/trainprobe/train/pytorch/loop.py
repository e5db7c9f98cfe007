"""A training step in PyTorch. The loop around it is train/loop.py."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor.parallel import loss_parallel

from trainprobe.collect.backends.pytorch.randomness import make_deterministic
from trainprobe.train.checkpoints.saving import Pieces
from trainprobe.train.config.schema import Config
from trainprobe.train.data.batches import Batch, masked_labels
from trainprobe.train.loop import run_steps
from trainprobe.train.plan import Plan
from trainprobe.train.progress import Step
from trainprobe.train.pytorch.decoder import Balance, Decoder
from trainprobe.train.pytorch.parallelism import build_stages, prepare_micro_batch, reshard, stretch_of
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
        return run_steps(plan, batches, world.device.type, world, lambda: _Learner(plan, world))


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

    def weights(self) -> Pieces:
        return weight_pieces(self._shards)

    def moments(self) -> Pieces:
        return optimizer_pieces(self._shards, self._optimizer)


class Passes:
    """A step's micro-batches through the model: one after another, or on a pipeline schedule."""

    def __init__(self, stages: list[Decoder], config: Config, world: World) -> None:
        self._stages, self._config, self._world = stages, config, world
        self._stretch = stretch_of(config.source.seq_length, world.layout.cp, world.cp_rank)
        self._schedule = self._make_schedule() if world.layout.pp > 1 else None
        self._gives_loss = stages[-1].lm_head is not None and world.tp_rank == 0

    def counted_tokens(self, batch: Batch) -> int:
        """This rank's part of the tokens that carry a loss. Like its part of the loss, it adds up over all ranks."""
        return int(batch["loss_mask"][:, self._stretch].sum()) if self._gives_loss else 0

    def run(self, batch: Batch, divisor: Tensor) -> Tensor | float:
        """Returns this rank's part of the summed loss over `divisor`. The gradients are those of that quotient."""
        tokens, columns = self._on_device(batch)
        is_split = self._world.layout.tp > 1 and self._config.parallelism.enable_loss_parallel
        with loss_parallel() if is_split else contextlib.nullcontext():
            losses = (self._in_turn if self._schedule is None else self._pipelined)(tokens, columns, divisor)
        if not torch.is_grad_enabled():
            for stage in self._stages:
                reshard(stage)
        return torch.stack(losses).detach().sum() if self._gives_loss else 0.0

    def _on_device(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        own = {"input_ids": batch["input_ids"], "position_ids": batch["position_ids"], "labels": masked_labels(batch)}
        arrays = {name: np.ascontiguousarray(array[:, self._stretch]) for name, array in own.items()}
        if "documents" in batch:
            arrays["documents"] = batch["documents"]  # whole: the mask reaches back into other ranks' stretches
        columns = {name: torch.from_numpy(array).to(self._world.device) for name, array in arrays.items()}
        return columns.pop("input_ids"), columns

    def _in_turn(self, tokens: Tensor, columns: dict[str, Tensor], divisor: Tensor) -> list[Tensor]:
        decoder, size, losses = self._stages[0], self._world.layout.local_batch, []
        for start in range(0, len(tokens), size):
            rows = slice(start, start + size)
            if len(tokens) > size:
                prepare_micro_batch(decoder, self._config.parallelism, is_last=rows.stop == len(tokens))
            loss = decoder(tokens[rows], **{name: column[rows] for name, column in columns.items()})
            loss = loss / divisor.clamp(min=1)
            if torch.is_grad_enabled():
                loss.backward()
            losses.append(loss.detach())
        return losses

    def _pipelined(self, tokens: Tensor, columns: dict[str, Tensor], divisor: Tensor) -> list[Tensor]:
        schedule: Any = self._schedule
        inputs = [] if self._stages[0].model.embed_tokens is None else [tokens]
        losses: list[Tensor] = []
        divisors = divisor.clamp(min=1).repeat(self._world.layout.micro_batches)
        ends = {} if self._stages[-1].lm_head is None else {"target": divisors, "losses": losses}
        (schedule.step if torch.is_grad_enabled() else schedule.eval)(*inputs, **columns, **ends, return_outputs=False)
        return losses

    def _make_schedule(self) -> Any:
        from torch.distributed import pipelining  # slow to import, and only pipelines need it

        layout, model, options = self._world.layout, self._config.model, self._config.parallelism
        rows, length = layout.local_batch, self._config.source.seq_length // layout.cp
        # With the shapes given, no stage makes a trial pass to find them.
        tokens, loss = torch.empty(rows, length, dtype=torch.long, device="meta"), torch.empty((), device="meta")
        shape = (rows, length // (layout.tp if options.sequence_parallel else 1), model.hidden_size)
        hidden = torch.empty(shape, dtype=getattr(torch, model.compute_dtype), device="meta", requires_grad=True)
        numbers = range(layout.pipeline_rank(self._world.rank), len(layout.stages), layout.pp)
        stages = [
            pipelining.PipelineStage(
                decoder,
                number,
                len(layout.stages),
                self._world.device,
                input_args=hidden if decoder.model.embed_tokens is None else tokens,
                output_args=hidden if decoder.lm_head is None else loss.requires_grad_(),
                group=self._world.dense["pp"].get_group(),
            )
            for number, decoder in zip(numbers, self._stages, strict=True)
        ]
        settings = {"loss_fn": lambda loss, divisor: loss / divisor[0], "scale_grads": False}
        if len(stages) > 1:
            return pipelining.ScheduleInterleaved1F1B(stages, layout.micro_batches, **settings)
        # With fewer micro-batches than stages there is nothing to alternate, and PyTorch's 1F1B refuses.
        alternates = options.pipeline_parallel_schedule != "gpipe" and layout.micro_batches >= layout.pp
        return (pipelining.Schedule1F1B if alternates else pipelining.ScheduleGPipe)(
            stages[0], layout.micro_batches, **settings
        )
