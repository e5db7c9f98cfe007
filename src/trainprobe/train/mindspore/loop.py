"""A training step in MindSpore. The loop around it is train/loop.py."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from trainprobe.train.checkpoints.saving import Pieces
from trainprobe.train.config.schema import Config
from trainprobe.train.data.batches import Batch, counted_tokens, model_inputs
from trainprobe.train.layout import shape_between_stages
from trainprobe.train.loop import run_steps
from trainprobe.train.mindspore.optimizers import AdamW, Muon
from trainprobe.train.mindspore.parallelism import Stage, build_stage
from trainprobe.train.mindspore.world import World, join
from trainprobe.train.objective import Mixtures, objective
from trainprobe.train.pipeline import Pass, Transfer, schedule
from trainprobe.train.plan import Plan
from trainprobe.train.progress import Step
from trainprobe.train.weights import EMBEDDING, is_trained

_ARGUMENTS = ("x", "position_ids", "documents", "labels", "later_ids", "later_labels", "weights")  # of the decoder


def train(plan: Plan, batches: Iterator[Batch]) -> list[Step]:
    ms.set_seed(plan.config.training.seed)
    if plan.config.training.deterministic:
        ms.set_deterministic(True)
    if (world := join(plan)) is None:
        return []
    return run_steps(plan, batches, f"{world.device.lower()} with MindSpore", world, lambda: _Learner(plan, world))


class _Learner:
    def __init__(self, plan: Plan, world: World) -> None:
        config = plan.config
        self._world, self._model, self._max_norm = world, config.model, config.training.max_norm
        stages = [
            build_stage(config, own, world, plan.start.weights) for own in world.layout.stages_of(world.pipeline_rank)
        ]
        self._shards = [shard for stage in stages for shard in stage.shards]
        self._passes = Passes(stages, config, world)
        trained = [shard for shard in self._shards if is_trained(shard.name)]
        self._optimizer = (Muon if config.optimizer.type == "Muon" else AdamW)(trained, config)
        if resumed := plan.start.resumed:
            self._optimizer.steps = plan.start.step
            for shard in trained:
                for name, state in self._optimizer.moments[shard.name].items():
                    state.set_data(Tensor(resumed.read(f"{shard.name}:{name}", shard.region)))
        self._mixtures = Mixtures((stage.decoder for stage in stages), config.model)

    def step(self, batch: Batch, rate: float) -> list[float]:
        world, inputs = self._world, self._passes.inputs(batch)
        # The mean is over the whole step's tokens, however they are spread over ranks and micro-batches.
        counts = [count or 1.0 for count in world.add_up(*self._passes.counted_tokens(inputs)).asnumpy().tolist()]
        own_losses, by_name = self._passes.run(inputs, counts, trains=True)
        gradients = self._completed([by_name[shard.name] for shard in self._optimizer.shards])
        own_balance = self._mixtures.take_balance()
        loss, squared, *others = world.add_up(
            own_losses[0], self._squared_norm(gradients), own_balance, *own_losses[1:]
        )
        norm = mint.sqrt(squared)
        if self._max_norm:
            scale = ops.minimum(self._max_norm / (norm + 1e-6), 1.0)
            gradients = [gradient * scale for gradient in gradients]
        for group in self._optimizer.param_groups:
            group["lr"] = float(rate)
        if self._mixtures.have_biases:
            self._move_biases()
        self._mixtures.forget_loads()
        self._optimizer(tuple(gradients))
        return list(map(float, (loss, norm, *others)))

    def _move_biases(self) -> None:
        loads = self._world.everyone.add_up(Tensor(self._mixtures.loads(np.zeros(self._mixtures.shape, np.float32))))
        for bias, change in self._mixtures.bias_changes(loads.asnumpy().astype(np.int64)):
            ops.assign(bias, bias + Tensor(change.astype(np.float32)))

    def evaluate(self, batch: Batch) -> list[float]:
        inputs = self._passes.inputs(batch)
        counts = self._passes.counted_tokens(inputs)
        losses, _ = self._passes.run(inputs, [1.0] * len(counts), trains=False)
        self._mixtures.forget_loads()
        return self._world.add_up(losses[0], counts[0]).asnumpy().tolist()

    def _completed(self, gradients: list[Tensor]) -> list[Tensor]:
        """Each added up over its weight's replicas, in one collective for each group of ranks."""
        shards, world = self._optimizer.shards, self._world
        for replicas in dict.fromkeys(shard.replicas for shard in shards if shard.replicas.size > 1):
            own = [number for number, shard in enumerate(shards) if shard.replicas is replicas]
            joined = replicas.add_up(mint.cat([gradients[number].reshape(-1) for number in own]))
            for number, summed in zip(own, ops.split(joined, [gradients[n].size for n in own]), strict=True):
                gradients[number] = summed.reshape(gradients[number].shape)
        if world.layout.pp > 1 and (self._model.tie_word_embeddings or self._model.prediction_layers):
            for number in (number for number, shard in enumerate(shards) if shard.name == EMBEDDING):
                gradients[number] = world.pairs[world.layout.pp - 1 - world.pipeline_rank].add_up(gradients[number])
        return gradients

    def _squared_norm(self, gradients: list[Tensor]) -> Tensor | float:
        """This rank's part. By rows first: one long sum in float32 loses digits, and differently in each layout."""
        counted = (
            gradient for gradient, shard in zip(gradients, self._optimizer.shards, strict=True) if shard.is_original
        )
        sums = [mint.square(gradient).sum(-1).sum() for gradient in counted]
        return ops.stack(sums).sum() if sums else 0.0

    def weights(self) -> Pieces:
        return {shard.name: (shard.region, shard.parameter.asnumpy()) for shard in self._shards if shard.is_original}

    def moments(self) -> Pieces:
        return {
            f"{shard.name}:{name}": (shard.region, state.asnumpy())
            for shard in self._optimizer.shards
            if shard.is_original
            for name, state in self._optimizer.moments[shard.name].items()
        }


class Passes:
    """A step's micro-batches through the model: one after another, or on a pipeline schedule."""

    def __init__(self, stages: list[Stage], config: Config, world: World) -> None:
        self._stages, self._config, self._world = stages, config, world
        self._trained = [[shard for shard in stage.shards if is_trained(shard.name)] for stage in stages]
        self._stretch = world.context.own(config.source.seq_length)
        self._is_last = stages[-1].decoder.lm_head is not None
        kind = config.parallelism.pipeline_parallel_schedule
        self._schedules = {
            trains: schedule(world.layout, kind, world.pipeline_rank, trains=trains) for trains in (False, True)
        }
        self._losses: list[Tensor] = []
        self._gradients: dict[str, Tensor] = {}

    def inputs(self, batch: Batch) -> Batch:
        return model_inputs(batch, self._config.model.num_nextn_predict_layers, self._stretch)

    def counted_tokens(self, inputs: Batch) -> list[float]:
        """This rank's part of the tokens that carry each loss. Like its part of a loss, it adds up over all ranks."""
        return [count * (self._is_last and self._world.tensor.place == 0) for count in counted_tokens(inputs)]

    def run(self, inputs: Batch, counts: list[float], *, trains: bool) -> tuple[Sequence[Any], dict[str, Tensor]]:
        """This rank's part of each summed loss over its count, and of the gradients by name."""
        size = self._world.layout.local_batch
        micro_batches = [
            [Tensor(inputs[name][start : start + size]) if name in inputs else None for name in _ARGUMENTS]
            for start in range(0, len(inputs["x"]), size)
        ]
        if self._world.layout.pp > 1:
            self._pipelined(micro_batches, counts, trains)
        else:
            for arguments in micro_batches:
                self._run_last(arguments, counts, trains)
        for stage in self._stages:
            for gatherer in stage.gatherers:
                gatherer.forget()
        losses = ops.unstack(ops.stack(self._losses).sum(0)) if self._is_last else [0.0] * len(counts)
        gradients, self._losses, self._gradients = self._gradients, [], {}
        return losses, gradients

    def _objective(self, sums: Tensor | tuple[Tensor, ...], counts: list[float]) -> Tensor:
        each = zip((sums,) if isinstance(sums, Tensor) else sums, counts, strict=True)
        losses = [summed / (count * self._world.layout.tp) for summed, count in each]
        self._losses.append(ops.stop_gradient(ops.stack(losses)))
        return objective(losses, self._config.model)

    def _weights(self, chunk: int) -> list[Tensor]:
        return [shard.parameter for shard in self._trained[chunk]]

    def _accumulate(self, chunk: int, gradients: Sequence[Tensor]) -> None:
        for shard, gradient in zip(self._trained[chunk], gradients, strict=True):
            total = self._gradients.get(shard.name)
            self._gradients[shard.name] = gradient if total is None else total + gradient

    def _run_last(self, arguments: list[Any], counts: list[float], trains: bool) -> Tensor | None:
        """The last stage, forward and backward at once. Returns the gradient of its input."""

        def forward(*inputs: Any) -> Tensor:
            return self._objective(self._stages[-1].decoder(*inputs), counts)

        if not trains:
            forward(*arguments)
            return None
        is_first = self._world.layout.pp == 1
        gradients = ms.value_and_grad(forward, None if is_first else 0, self._weights(-1))(*arguments)[1]
        self._accumulate(-1, gradients if is_first else gradients[1])
        return None if is_first else gradients[0]

    def _pipelined(self, micro_batches: list[list[Any]], counts: list[float], trains: bool) -> None:
        layout = self._world.layout
        # What each pass starts from, and what it has left for the next stage.
        arrived = {Pass(0, number, False): arguments[0] for number, arguments in enumerate(micro_batches)}
        results: dict[Pass, Tensor] = {}
        for action in self._schedules[trains]:
            if isinstance(action, Transfer):
                self._transfer(action.source, results, arrived)
                continue
            chunk, forward = action.stage // layout.pp, action._replace(is_backward=False)
            decoder, others = self._stages[chunk].decoder, micro_batches[action.micro_batch][1:]
            if decoder.lm_head is not None:
                if not action.is_backward:
                    gradient = self._run_last([arrived.pop(action), *others], counts, trains)
                    results[action._replace(is_backward=True)] = gradient
            elif action.is_backward:
                # It finds the forward pass by its inputs. `ms.vjp` can take only the latest one.
                differentiate = ops.GradOperation(get_all=True, get_by_list=True, sens_param=True)
                weights = ms.ParameterTuple(self._weights(chunk))
                of_inputs, gradients = differentiate(decoder, weights)(
                    arrived.pop(forward), *others, arrived.pop(action)
                )
                results[action] = of_inputs[0]
                self._accumulate(chunk, gradients)
            else:
                results[action] = decoder.set_grad(trains)(arrived[action] if trains else arrived.pop(action), *others)

    def _transfer(self, source: Pass, results: dict[Pass, Tensor], arrived: dict[Pass, Tensor]) -> None:
        layout, model, pairs = self._world.layout, self._config.model, self._world.pairs
        if source in results:
            pairs[source.next.stage % layout.pp].send(ops.stop_gradient(results.pop(source)))
            return
        shape, dtype = shape_between_stages(self._config, layout), getattr(ms, model.compute_dtype)
        arrived[source.next] = pairs[source.stage % layout.pp].receive(shape, dtype)
