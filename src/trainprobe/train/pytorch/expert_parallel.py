"""Each rank holds some of the experts. Tokens travel to theirs, and back."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from trainprobe.train.pytorch.exchange import exchange
from trainprobe.train.pytorch.experts import Experts, MixtureOfExperts, run_experts, unsorted


class _SpreadExperts(nn.Module):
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
        results = run_experts(rows.index_select(0, order), arriving.sum(0).tolist(), *stacks)
        return exchange(unsorted(results, order), received, sent, self._mesh)


def apply_expert_parallel(mixture: MixtureOfExperts, mesh: DeviceMesh) -> None:
    mixture.experts = _SpreadExperts(mixture.experts, mesh)


def balance_whole_sequences(mixture: MixtureOfExperts, mesh: DeviceMesh) -> None:
    """Where ranks share a sequence, each one's part of the balancing loss needs the counts of all."""

    def add_up(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        counts = inputs[-1].clone()
        dist.all_reduce(counts, group=mesh.get_group())
        return *inputs[:-1], counts

    mixture.balance.register_forward_pre_hook(add_up)
