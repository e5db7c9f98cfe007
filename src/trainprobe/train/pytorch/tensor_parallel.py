"""Megatron's tensor parallelism. Weights become DTensors; between modules, activations stay plain."""

from __future__ import annotations

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    RowwiseParallel,
    parallelize_module,
)

from trainprobe.train.config.schema import Parallelism
from trainprobe.train.pytorch.decoder import MLP, Decoder
from trainprobe.train.pytorch.loss import SummedLoss, summed_cross_entropy


class _SplitLoss(SummedLoss):
    """Under `loss_parallel`, each rank works on its part of the vocabulary."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return summed_cross_entropy(logits.flatten(0, 1), labels.flatten()).to_local()


def apply_tensor_parallel(decoder: Decoder, mesh: DeviceMesh, options: Parallelism) -> None:
    between = Shard(1) if options.sequence_parallel else Replicate()
    plan: dict[str, ParallelStyle] = {}
    if decoder.model.embed_tokens is not None:
        plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
    for number, layer in decoder.model.layers.items():
        name = f"model.layers.{number}"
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


def has_partial_gradient(name: str, options: Parallelism) -> bool:
    """Whether a weight is whole on every rank, but meets only that rank's heads or tokens."""
    if name.endswith(("q_norm.weight", "k_norm.weight", "mlp.gate.weight")):
        return True
    return options.sequence_parallel and name.endswith("norm.weight")
