"""A training step in PyTorch. The loop around it is train/loop.py."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor.parallel import loss_parallel

from trainprobe.collect.backends.pytorch.randomness import make_deterministic
from trainprobe.train.checkpoints.saving import Pieces
from trainprobe.train.config.schema import Config
from trainprobe.train.data.batches import Batch, counted_tokens, model_inputs
from trainprobe.train.heap import keeping_freed_memory
from trainprobe.train.layout import shape_between_stages
from trainprobe.train.loop import run_steps
from trainprobe.train.objective import Mixtures, objective
from trainprobe.train.plan import Plan
from trainprobe.train.progress import Step
from trainprobe.train.pytorch.decoder import Decoder
from trainprobe.train.pytorch.optimizers import make_optimizer
from trainprobe.train.pytorch.parallelism import build_stages, prepare_micro_batch, reshard, stretch_of
from trainprobe.train.pytorch.shards import (
    Gradients,
    find_shards,
    load_state,
    optimizer_pieces,
    weight_pieces,
)
from trainprobe.train.pytorch.world import World, joined
from trainprobe.train.weights import is_trained


def train(plan: Plan, batches: Iterator[Batch]) -> list[Step]:
    torch.manual_seed(plan.config.training.seed)
    if plan.config.training.deterministic:
        make_deterministic(plan.config.training.seed)
        torch.use_deterministic_algorithms(True)  # where it may only warn, attention keeps its unordered sums
    with joined(plan) as world, torch.enable_grad(), contextlib.ExitStack() as stack:
        if world.device.type == "cpu":
            stack.enter_context(keeping_freed_memory())
        return run_steps(plan, batches, world.device.type, world, lambda: _Learner(plan, world))


class _Learner:
    def __init__(self, plan: Plan, world: World) -> None:
        config = plan.config
        self._world, self._max_norm = world, config.training.max_norm
        stages = build_stages(config, world)
        self._shards = find_shards(stages, config, world)
        trained = [shard for shard in self._shards if is_trained(shard.name)]
        self._optimizer = make_optimizer(trained, config)
        load_state(self._shards, self._optimizer, config.optimizer, plan.start)
        self._passes, self._gradients = Passes(stages, config, world), Gradients(trained, config, world)
        self._mixtures = Mixtures(stages, config.model)

    def step(self, batch: Batch, rate: float) -> list[float]:
        world, passes, gradients, optimizer = self._world, self._passes, self._gradients, self._optimizer
        inputs = passes.inputs(batch)
        # The mean is over the whole step's tokens, however they are spread over ranks and micro-batches.
        own_losses = passes.run(inputs, world.add_up_later(passes.counted_tokens(inputs)))
        pieces = gradients.completed()
        own_balance = self._mixtures.take_balance()
        loss, squared, *others = world.add_up(
            own_losses[0], gradients.squared_norm(pieces), own_balance, *own_losses[1:]
        )
        norm = squared.sqrt()
        if self._max_norm:
            torch._foreach_mul_(pieces, (self._max_norm / (norm + 1e-6)).clamp(max=1))
        for group in optimizer.param_groups:
            group["lr"] = rate
        if self._mixtures.have_biases:
            self._move_biases()
        self._mixtures.forget_loads()
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack([loss, norm, *others]).tolist()

    def _move_biases(self) -> None:
        loads = self._mixtures.loads(torch.zeros(self._mixtures.shape, dtype=torch.long, device=self._world.device))
        for bias, change in self._mixtures.bias_changes(self._world.summed(loads)):
            bias += change

    def evaluate(self, batch: Batch) -> list[float]:
        inputs = self._passes.inputs(batch)
        counts = self._passes.counted_tokens(inputs)
        with torch.no_grad():
            losses = self._passes.run(inputs, torch.ones(len(counts), device=self._world.device))
        self._mixtures.forget_loads()
        return self._world.add_up(losses[0], counts[0]).tolist()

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
        self._losses: list[Tensor] = []

    def inputs(self, batch: Batch) -> Batch:
        return model_inputs(batch, self._config.model.num_nextn_predict_layers, self._stretch)

    def counted_tokens(self, inputs: Batch) -> list[float]:
        """This rank's part of the tokens that carry each loss. Like its part of a loss, it adds up over all ranks."""
        return [count * self._gives_loss for count in counted_tokens(inputs)]

    def run(self, inputs: Batch, counts: Tensor) -> Tensor:
        """Returns this rank's part of each summed loss over its count: the model's, and each prediction layer's."""
        columns = {name: torch.from_numpy(array).to(self._world.device) for name, array in inputs.items()}
        is_split = self._world.layout.tp > 1 and self._config.parallelism.enable_loss_parallel
        self._losses.clear()
        with loss_parallel() if is_split else contextlib.nullcontext():
            (self._in_turn if self._schedule is None else self._pipelined)(columns.pop("x"), columns, counts)
        if not torch.is_grad_enabled():
            for stage in self._stages:
                reshard(stage)
        return torch.stack(self._losses).sum(0) if self._gives_loss else torch.zeros(len(counts), device=counts.device)

    def _objective(self, sums: Tensor | tuple[Tensor, ...], counts: Tensor) -> Tensor:
        sums = (sums,) if isinstance(sums, Tensor) else sums
        losses = [summed / count for summed, count in zip(sums, counts.where(counts > 0, 1), strict=True)]
        self._losses.append(torch.stack(losses).detach())
        return objective(losses, self._config.model)

    def _in_turn(self, tokens: Tensor, columns: dict[str, Tensor], counts: Tensor) -> None:
        decoder, size = self._stages[0], self._world.layout.local_batch
        for start in range(0, len(tokens), size):
            rows = slice(start, start + size)
            if len(tokens) > size:
                prepare_micro_batch(decoder, self._config.parallelism, is_last=rows.stop == len(tokens))
            sums = decoder(tokens[rows], **{name: column[rows] for name, column in columns.items()})
            loss = self._objective(sums, counts)
            if torch.is_grad_enabled():
                loss.backward()

    def _pipelined(self, tokens: Tensor, columns: dict[str, Tensor], counts: Tensor) -> None:
        schedule: Any = self._schedule
        inputs = [tokens] if self._stages[0].is_first else []
        ends = {} if self._stages[-1].lm_head is None else {"target": counts.repeat(self._world.layout.micro_batches)}
        (schedule.step if torch.is_grad_enabled() else schedule.eval)(*inputs, **columns, **ends, return_outputs=False)

    def _make_schedule(self) -> Any:
        from torch.distributed import pipelining  # slow to import, and only pipelines need it

        layout, model, options = self._world.layout, self._config.model, self._config.parallelism
        rows, length = layout.local_batch, self._config.source.seq_length // layout.cp
        # With the shapes given, no stage makes a trial pass to find them.
        tokens = torch.empty(rows, length, dtype=torch.long, device="meta")
        sums = tuple(
            torch.empty((), device="meta", requires_grad=True) for _ in range(1 + len(model.prediction_layers))
        )
        shape = shape_between_stages(self._config, layout)
        hidden = torch.empty(shape, dtype=getattr(torch, model.compute_dtype), device="meta", requires_grad=True)
        numbers = range(layout.pipeline_rank(self._world.rank), len(layout.stages), layout.pp)
        stages = [
            pipelining.PipelineStage(
                decoder,
                number,
                len(layout.stages),
                self._world.device,
                input_args=tokens if decoder.is_first else hidden,
                output_args=hidden if decoder.lm_head is None else sums,
                group=self._world.dense["pp"].get_group(),
            )
            for number, decoder in zip(numbers, self._stages, strict=True)
        ]
        settings = {"loss_fn": self._objective, "scale_grads": False}
        if len(stages) > 1:
            return pipelining.ScheduleInterleaved1F1B(stages, layout.micro_batches, **settings)
        # With fewer micro-batches than stages there is nothing to alternate, and PyTorch's 1F1B refuses.
        alternates = options.pipeline_parallel_schedule != "gpipe" and layout.micro_batches >= layout.pp
        return (pipelining.Schedule1F1B if alternates else pipelining.ScheduleGPipe)(
            stages[0], layout.micro_batches, **settings
        )
