"""A rank's part of the model: built without memory, cut up by each kind of parallelism, and only then filled."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

from trainprobe.train.config.schema import Config, Parallelism
from trainprobe.train.pytorch.attention import CausalMask, DotProductAttention, LatentAttention, visible
from trainprobe.train.pytorch.decoder import Decoder
from trainprobe.train.pytorch.experts import Experts, MixtureOfExperts, reordered, run_experts
from trainprobe.train.pytorch.layers import MLP
from trainprobe.train.pytorch.loss import SummedLoss, summed_cross_entropy
from trainprobe.train.pytorch.world import World
from trainprobe.train.weights import is_expert, split_axis


def build_stages(config: Config, world: World) -> list[Decoder]:
    """Their weights are not set yet."""
    layout, options = world.layout, config.parallelism
    # Making a mesh takes all ranks, also those of a stage with no experts.
    spread = world.sparse["ep"] if layout.has_experts and layout.ep * layout.tp > 1 else None
    sequence = world.sequence if layout.has_experts and layout.cp * layout.tp > 1 else None
    recomputed = config.recomputed
    stages = []
    for layers in layout.stages_of(layout.pipeline_rank(world.rank)):
        with torch.device("meta"):
            decoder = Decoder(config.model, layers)
        if layout.tp > 1:
            apply_tensor_parallel(decoder, world.dense["tp"], options)
        if layout.cp > 1:
            apply_context_parallel(decoder, world.context, options.context_parallel_method, config.source.seq_length)
        for number, layer in decoder.model.layers.items():
            if isinstance(layer.mlp, MixtureOfExperts):
                layer.mlp.balance.scale /= layout.global_batch
                if layout.ep > 1:
                    layer.mlp.experts = _SpreadExperts(layer.mlp.experts, spread)
                if sequence is not None:
                    balance_whole_sequences(layer.mlp, sequence)
            for module in map(layer.get_submodule, recomputed.get(int(number), ())):
                # In place of a wrapper, so that names stay. The model draws no random numbers.
                module.forward = functools.partial(
                    checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
                )
            if config.training.compile:
                _compile(layer)
        if config.training.compile and layout.tp > 1 and decoder.model.embed_tokens is not None:
            # Compiled code would take the result of a collective that is still under way, and lose its history.
            decoder.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output.clone())
        if layout.uses_fsdp:
            apply_data_parallel(decoder, world, config)
        decoder.to_empty(device=world.device).tie_weights()
        stages.append(decoder)
    return stages


def _compile(layer: nn.Module) -> None:
    """In place, so that names stay. Layers share their code, so each kind is compiled once."""
    if isinstance(layer.mlp, MixtureOfExperts):  # their sizes change with each batch, and they keep totals
        for module in (layer.mlp.balance, layer.mlp.experts):
            module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
    layer.compile(dynamic=False)


class _SplitLoss(SummedLoss):
    """Under `loss_parallel`, each rank works on its part of the vocabulary."""

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        weights = None if weights is None else DTensor.from_local(weights.flatten(), logits.device_mesh)
        summed = summed_cross_entropy(logits.flatten(0, 1), labels.flatten(), weights)
        return summed.to_local().clone()  # FSDP warns of a model that returns a view


def apply_tensor_parallel(decoder: Decoder, mesh: DeviceMesh, options: Parallelism) -> None:
    """Megatron's tensor parallelism. Weights become DTensors; between modules, activations stay plain."""
    between = Shard(1) if options.sequence_parallel else Replicate()
    plan: dict[str, ParallelStyle] = {}
    if decoder.model.embed_tokens is not None:
        plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
    for number, layer in decoder.model.layers.items():
        name = f"model.layers.{number}"
        if isinstance(layer.self_attn, LatentAttention):  # ranks gather the latent vectors, which are narrower
            for part in ("q_b" if decoder.model.settings.q_lora_rank else "q", "kv_b"):
                plan[f"{name}.self_attn.{part}_proj"] = ColwiseParallel(input_layouts=between)
            layer.self_attn.for_all_heads = functools.partial(_on_all_ranks, mesh=mesh, placement=between)  # type: ignore[method-assign]
        else:
            plan[f"{name}.self_attn"] = PrepareModuleInput(
                input_layouts=(between, None, None), desired_input_layouts=(Replicate(), None, None)
            )
            plan |= {f"{name}.self_attn.{part}_proj": ColwiseParallel() for part in "qkv"}
        plan[f"{name}.self_attn.o_proj"] = RowwiseParallel(output_layouts=between)
        if isinstance(layer.mlp, MLP):
            plan[f"{name}.mlp"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
            plan |= {f"{name}.mlp.{part}_proj": ColwiseParallel() for part in ("gate", "up")}
            plan[f"{name}.mlp.down_proj"] = RowwiseParallel(output_layouts=between)
        elif not options.sequence_parallel:  # experts are never cut, so each rank routes its share of the tokens
            plan[f"{name}.mlp"] = PrepareModuleInputOutput(
                input_layouts=Replicate(),
                desired_input_layouts=Shard(1),
                use_local_input=True,
                output_layouts=Shard(1),
                desired_output_layouts=Replicate(),
            )
    if decoder.lm_head is not None:
        logits = Shard(-1) if options.enable_loss_parallel else Replicate()
        plan["lm_head"] = ColwiseParallel(
            input_layouts=between, output_layouts=logits, use_local_output=not options.enable_loss_parallel
        )
        if options.enable_loss_parallel:
            decoder.loss = _SplitLoss()
    parallelize_module(decoder, mesh, plan, src_data_rank=None)
    decoder.tie_weights()


def _on_all_ranks(x: Tensor, mesh: DeviceMesh, placement: Placement) -> Tensor:
    """Each rank uses the whole, and so has a part of its gradient."""
    return DTensor.from_local(x, mesh, [placement]).full_tensor(grad_placements=[Partial()])


def has_partial_gradient(name: str, options: Parallelism) -> bool:
    """Whether a weight is whole on every rank, but meets only that rank's heads or tokens."""
    if name.endswith(("q_norm.weight", "k_norm.weight", "mlp.gate.weight")) or ".shared_experts." in name:
        return True
    is_plain = split_axis(name) is None and not is_expert(name) and not name.endswith(("o_proj.bias", "down_proj.bias"))
    return options.sequence_parallel and is_plain


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=mesh.get_group())
    return result


class _Exchange(torch.autograd.Function):
    """An all-to-all with a gradient. PyTorch's is private, and its backward pass returns memory not yet filled."""

    @staticmethod
    def forward(context: Any, rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
        context.way_back = received, sent, mesh
        return _all_to_all(rows, sent, received, mesh)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *context.way_back), None, None, None


def exchange(rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    """Rank r gets the next sent[r] rows, and gives received[r]."""
    return _Exchange.apply(rows, sent, received, mesh)


class _StretchMask(CausalMask):
    def __init__(self, queries: range) -> None:
        super().__init__()
        self._queries = queries

    def forward(self, positions: Tensor, documents: Tensor | None) -> Tensor | None:
        return visible(self._queries, documents, positions.device)


class _GatheredAttention(DotProductAttention):
    """colossal: a rank's own queries meet all the keys up to theirs."""

    def __init__(self, scale: float, mesh: DeviceMesh) -> None:
        super().__init__(scale)
        self._mesh = mesh

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        pairs = _on_all_ranks(torch.cat([keys, values], -1), self._mesh, Shard(1))
        seen = queries.shape[1] * (self._mesh.get_local_rank() + 1)
        keys, values = pairs[:, :seen].split([keys.shape[-1], values.shape[-1]], -1)
        return super().forward(queries, keys, values, mask)


class _ExchangedAttention(DotProductAttention):
    """ulysses: ranks trade their stretch of all heads for the whole sequence of some."""

    def __init__(self, scale: float, mesh: DeviceMesh) -> None:
        super().__init__(scale)
        self._mesh = mesh

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        if keys.shape[2] % self._mesh.size():
            keys, values = (x.repeat_interleave(queries.shape[2] // x.shape[2], 2) for x in (keys, values))
        queries, keys, values = (self._exchange(x, split=2, join=1) for x in (queries, keys, values))
        return self._exchange(super().forward(queries, keys, values, mask), split=1, join=2)

    def _exchange(self, x: Tensor, split: int, join: int) -> Tensor:
        one_each = [1] * self._mesh.size()
        parts = exchange(torch.stack(x.chunk(len(one_each), split)), one_each, one_each, self._mesh)
        return torch.cat(parts.unbind(), join)


def stretch_of(length: int, ranks: int, rank: int) -> slice:
    return slice(length // ranks * rank, length // ranks * (rank + 1))


def apply_context_parallel(decoder: Decoder, mesh: DeviceMesh, method: str, length: int) -> None:
    """Each rank holds one stretch of the sequence. Only attention needs the others.

    PyTorch's own context parallelism has kernels for CUDA alone, so this is built on its collectives.
    """
    gathers = method == "colossal"
    own = stretch_of(length, mesh.size(), mesh.get_local_rank())
    decoder.model.mask = _StretchMask(range(length)[own] if gathers else range(length))
    for layer in decoder.model.layers.values():
        layer.self_attn.attend = (_GatheredAttention if gathers else _ExchangedAttention)(
            layer.self_attn.attend.scale, mesh
        )


class _SpreadExperts(nn.Module):
    """Each rank holds some of the experts. Tokens travel to theirs, and back."""

    def __init__(self, experts: Experts, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = mesh
        for name, stack in experts.named_parameters():
            self.register_parameter(name, nn.Parameter(distribute_tensor(stack, mesh, [Shard(0)], src_data_rank=None)))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        ranks = self._mesh.size()
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self._mesh.get_group())
        # [rank, local expert], on the host because it sizes the exchange
        leaving, arriving = torch.stack([counts, arriving]).cpu().view(2, ranks, -1)
        sent, received = leaving.sum(1).tolist(), arriving.sum(1).tolist()
        rows = exchange(rows, sent, received, self._mesh)
        expert_of_row = torch.arange(arriving.shape[1]).repeat(ranks).repeat_interleave(arriving.flatten())
        order = expert_of_row.argsort(stable=True).to(rows.device)
        stacks = (stack.to_local() for stack in (self.gate_proj, self.up_proj, self.down_proj))
        inverse = order.argsort()
        results = run_experts(reordered(rows, order, inverse), arriving.sum(0), *stacks)
        return exchange(reordered(results, inverse, order), received, sent, self._mesh)


def balance_whole_sequences(mixture: MixtureOfExperts, mesh: DeviceMesh) -> None:
    """Where ranks share a sequence, each one's part of the balancing loss needs the counts of all."""

    def add_up(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        counts = inputs[-1].clone()
        dist.all_reduce(counts, group=mesh.get_group())
        return *inputs[:-1], counts

    mixture.balance.register_forward_pre_hook(add_up)


def _data_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


def apply_data_parallel(decoder: Decoder, world: World, config: Config) -> None:
    """FSDP2, for every shard strategy: plain data parallelism is HSDP with shards of one rank."""
    options, layout = config.parallelism, world.layout
    precision = MixedPrecisionPolicy(
        getattr(torch, config.model.compute_dtype), torch.float32, cast_forward_inputs=False
    )
    # A pipeline would gather again for every micro-batch.
    frees = options.frees_weights and (layout.pp == 1 or options.reshard_after_forward_policy == "always")

    axis = _expert_axis(config, world)

    def shard(module: nn.Module, mesh: DeviceMesh, reshards: bool) -> None:
        fully_shard(
            module,
            mesh=_data_mesh(mesh),
            mp_policy=precision,
            reshard_after_forward=reshards,
            shard_placement_fn=lambda weight: Shard(axis if weight.ndim == 3 else 0),
        )
        # The loss is divided by the step's tokens already, so gradients only add up.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

    for layer in decoder.model.layers.values():
        if isinstance(layer.mlp, MixtureOfExperts) and layout.ep * layout.tp > 1:  # else they share the layer's mesh
            shard(layer.mlp.experts, world.sparse, frees)
        shard(layer, world.dense, frees)
    shard(decoder, world.dense, options.reshard_after_forward_policy == "always")


def _expert_axis(config: Config, world: World) -> int:
    """With more shards than experts, cutting between experts would leave ranks empty."""
    model, shards = config.model, world.layout.expert_shards
    cuts_inside = model.moe_intermediate_size % shards == 0 and model.hidden_size % shards == 0
    return int(cuts_inside and model.num_experts // world.layout.ep % shards != 0)


def prepare_micro_batch(decoder: nn.Module, options: Parallelism, is_last: bool) -> None:
    """The strategies differ in what stays whole from one micro-batch to the next."""
    if isinstance(decoder, FSDPModule):
        decoder.set_requires_gradient_sync(is_last or options.reduces_each_micro_batch)
        decoder.set_requires_all_reduce(is_last)
        decoder.set_reshard_after_backward(is_last or options.data_parallel_shard_strategy == "optim_grads_params")


def reshard(decoder: nn.Module) -> None:
    """After a forward pass with no backward pass."""
    for module in decoder.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
