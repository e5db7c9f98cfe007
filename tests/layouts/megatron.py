"""A GPT in Megatron's style, written by hand: plain tensors, explicit collectives, and bugs to switch on.

On one process with no options, it is the reference.
"""

import contextlib
import dataclasses
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import trainprobe

WIDTH, HEADS, INNER, VOCABULARY, LENGTH, BATCH = 32, 4, 48, 40, 12, 4


@dataclasses.dataclass
class Job:
    tp: int = 1
    dp: int = 1
    pp: int = 1
    micro_batches: int = 1
    sequence_parallel: bool = False
    fused: bool = False  # one QKV matrix, in groups by head
    marked: bool = True  # with Megatron's attributes on its parameters
    main_grad: bool = False
    skips_bias: bool = False  # the MLP adds its second layer's
    strided: bool = False  # as DistributedSampler deals the samples
    dtype: torch.dtype = torch.float32
    max_norm: float = 0.5
    bug: str = ""
    where: str = ""

    def has(self, bug, path=None):
        return self.bug == bug and path in (None, self.where)


class Ranks:
    def __init__(self, job):
        self.job, self.rank = job, dist.get_rank() if dist.is_initialized() else 0
        self.tp_rank, self.dp_rank = self.rank % job.tp, self.rank // job.tp % job.dp
        self.stage = self.rank // (job.tp * job.dp)
        grid = torch.arange(job.pp * job.dp * job.tp).view(job.pp, job.dp, job.tp)
        self.tp_group, self.dp_group = (
            dist.new_subgroups_by_enumeration(rows.flatten(0, 1).tolist())[0] if rows.shape[-1] > 1 else None
            for rows in (grid, grid.transpose(1, 2))
        )

    def keep(self, x):
        return x.clone()

    def add_up(self, x):
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=self.tp_group)
        return x

    def average(self, x):
        return self.add_up(x) / self.job.tp

    def gather(self, x, axis=1):
        parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(self.job.tp)]
        dist.all_gather(parts, x.contiguous(), group=self.tp_group)
        return torch.cat(parts, axis)

    def split(self, x, axis=1):
        return x.chunk(self.job.tp, axis)[self.tp_rank].contiguous()

    def scatter_sum(self, x):
        return self.split(self.add_up(x))

    def cross(self, x, forward, backward):
        return x if self.job.tp == 1 else Crossing.apply(x, forward, backward)


class Crossing(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward, backward):
        context.way_back = backward
        return forward(x)

    @staticmethod
    def backward(context, gradient):
        return context.way_back(gradient), None, None


def drawn(path, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(map(ord, path)) * 31 + len(path))) * 0.2


def shard(ranks, path, whole, axis):
    index = 0 if ranks.job.has("shard offset", path) else ranks.tp_rank
    parameter = nn.Parameter(whole.chunk(ranks.job.tp, axis)[index].clone())
    parameter.is_cut = True
    if ranks.job.marked:
        parameter.tensor_model_parallel, parameter.partition_dim, parameter.partition_stride = True, axis, 1
    return parameter


class ColumnParallel(nn.Module):
    def __init__(self, ranks, path, whole):
        super().__init__()
        self.ranks, self.path = ranks, path
        self.weight, self.bias = shard(ranks, path, whole, 0), shard(ranks, path, torch.zeros(len(whole)), 0)

    def forward(self, x):
        ranks = self.ranks
        if ranks.job.sequence_parallel:
            x = ranks.cross(x, ranks.gather, ranks.scatter_sum)
        elif not ranks.job.has("no backward all-reduce", self.path):
            x = ranks.cross(x, ranks.keep, ranks.add_up)
        x = F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))
        return x * 1.001 if ranks.job.has("corrupt", self.path) and ranks.rank == 1 else x


class RowParallel(nn.Module):
    def __init__(self, ranks, path, whole):
        super().__init__()
        self.ranks, self.path = ranks, path
        self.weight, self.bias = shard(ranks, path, whole, 1), nn.Parameter(drawn(f"{path}.bias", len(whole)))

    def forward(self, x):
        ranks, job, bias = self.ranks, self.ranks.job, self.bias.to(x.dtype)
        x = F.linear(x, self.weight.to(x.dtype))
        if job.has("bias on each rank", self.path):
            return ranks.cross(x + bias, ranks.add_up, ranks.keep)
        if job.sequence_parallel:
            x = ranks.cross(x, ranks.scatter_sum, ranks.gather)
        elif not job.has("no all-reduce", self.path):
            x = ranks.cross(x, ranks.average if job.has("mean for sum", self.path) else ranks.add_up, ranks.keep)
        return (x, bias) if job.skips_bias and self.path.endswith("fc2") else x + bias


class VocabularyParallel(nn.Module):
    def __init__(self, ranks, path):
        super().__init__()
        self.ranks, self.weight = ranks, shard(ranks, path, drawn(path, VOCABULARY, WIDTH), 0)

    def forward(self, tokens):
        ranks = self.ranks
        own = tokens - (len(self.weight) + ranks.job.has("vocabulary offset")) * ranks.tp_rank
        is_own = (own >= 0) & (own < len(self.weight))
        x = (F.embedding(own * is_own, self.weight) * is_own[..., None]).to(ranks.job.dtype)
        if ranks.job.sequence_parallel:
            return ranks.cross(x, ranks.scatter_sum, ranks.gather)
        return ranks.cross(x, ranks.add_up, ranks.keep)


class Norm(nn.LayerNorm):
    def __init__(self, ranks, path):
        super().__init__(WIDTH, eps=1e-2 if ranks.job.has("epsilon", path) else 1e-5)
        self.is_corrupt = ranks.job.has("corrupt", path) and ranks.rank == 1

    def forward(self, x):
        x = F.layer_norm(x, (WIDTH,), self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)
        if self.is_corrupt:
            with torch.no_grad():
                x.data[0, 1, 2] += 0.01  # behind autograd's back, as a flipped bit would be
        return x


class Attention(nn.Module):
    def __init__(self, ranks, path):
        super().__init__()
        self.is_fused = ranks.job.fused
        wholes = {name: drawn(f"{path}.{name}", WIDTH, WIDTH) for name in ("query", "key", "value")}
        if self.is_fused:
            by_head = torch.stack([whole.view(HEADS, -1, WIDTH) for whole in wholes.values()], 1)
            wholes = {"qkv": by_head.reshape(-1, WIDTH)}
        for name, whole in wholes.items():
            self.add_module(name, ColumnParallel(ranks, f"{path}.{name}", whole))
        self.dense = RowParallel(ranks, f"{path}.dense", drawn(f"{path}.dense", WIDTH, WIDTH))

    def forward(self, x):
        size = WIDTH // HEADS
        if self.is_fused:
            parts = self.qkv(x).unflatten(-1, (-1, 3, size)).unbind(-2)
        else:
            parts = [module(x).unflatten(-1, (-1, size)) for module in (self.query, self.key, self.value)]
        heads = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), is_causal=True)
        return self.dense(heads.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, ranks, path):
        super().__init__()
        self.fc1 = ColumnParallel(ranks, f"{path}.fc1", drawn(f"{path}.fc1", INNER, WIDTH))
        self.act = nn.GELU()
        self.fc2 = RowParallel(ranks, f"{path}.fc2", drawn(f"{path}.fc2", WIDTH, INNER))

    def forward(self, x):
        x = self.fc2(self.act(self.fc1(x)))
        return x[0] + x[1] if isinstance(x, tuple) else x


class Layer(nn.Module):
    def __init__(self, ranks, path):
        super().__init__()
        self.norm1, self.attention = Norm(ranks, f"{path}.norm1"), Attention(ranks, f"{path}.attention")
        self.norm2, self.mlp = Norm(ranks, f"{path}.norm2"), MLP(ranks, f"{path}.mlp")

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, ranks):
        super().__init__()
        self.ranks, job = ranks, ranks.job
        self.embedding = VocabularyParallel(ranks, "embedding") if ranks.stage == 0 else None
        numbers = range(ranks.stage * 2 // job.pp, (ranks.stage + 1) * 2 // job.pp)
        self.layers = nn.ModuleList(Layer(ranks, f"layers.{number}") for number in numbers)  # from 0 on each stage
        is_last = ranks.stage == job.pp - 1
        self.norm = Norm(ranks, "norm") if is_last else None
        self.head = ColumnParallel(ranks, "head", drawn("head", VOCABULARY, WIDTH)) if is_last else None

    def forward(self, x):
        ranks = self.ranks
        x = self.embedding(x) if self.embedding else x
        for layer in self.layers:
            x = layer(x)
        if self.head is None:
            return x
        return ranks.cross(self.head(self.norm(x)), lambda x: ranks.gather(x, -1), lambda x: ranks.split(x, -1))


def batch(step):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))
    labels = tokens[:, 1:].clone()
    for row in range(BATCH):
        labels[row, LENGTH - 2 * (row % 4) :] = -100  # unequal numbers of tokens
    return tokens[:, :-1], labels


def move_to_main_grad(parameter):
    parameter.main_grad += parameter.grad
    parameter.grad = torch.zeros_like(parameter)  # Megatron leaves a placeholder


def gradient(parameter):
    return getattr(parameter, "main_grad", parameter.grad)


class MainGradSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * gradient(parameter)


def run_pass(ranks, model, tokens, labels, counted):
    job, peers = ranks.job, ranks.job.tp * ranks.job.dp
    x = tokens
    if ranks.stage:
        x = torch.empty(len(tokens), LENGTH, WIDTH)
        dist.recv(x, ranks.rank - peers)
        x.requires_grad_()
    result = model(x)
    if ranks.stage < job.pp - 1:
        dist.send(result.detach(), ranks.rank + peers)
        arriving = torch.empty_like(result)
        dist.recv(arriving, ranks.rank + peers)
        result.backward(arriving)
        return 0.0
    summed = F.cross_entropy(result.float().flatten(0, 1), labels.flatten(), reduction="sum")
    is_own_mean = job.has("mean of means")
    loss = summed / ((labels >= 0).sum() * job.micro_batches if is_own_mean else counted / job.dp)
    loss.backward()
    if ranks.stage:
        dist.send(x.grad, ranks.rank - peers)
    return loss.item()


def complete_gradients(ranks, model):
    job, squares = ranks.job, torch.zeros(())
    for name, parameter in model.named_parameters():
        owner, is_cut = name.rpartition(".")[0], hasattr(parameter, "is_cut")
        if job.sequence_parallel and not is_cut and not job.has("unsynchronised", owner):
            dist.all_reduce(gradient(parameter), group=ranks.tp_group)
        if job.dp > 1 and not job.has("unreduced", owner):
            dist.all_reduce(gradient(parameter), group=ranks.dp_group)
            gradient(parameter).div_(1 if job.has("sum for mean") else job.dp)
        if job.has("local norm") or (ranks.dp_rank == 0 and (is_cut or ranks.tp_rank == 0)):
            squares = squares + gradient(parameter).square().sum()
    if dist.is_initialized() and not job.has("local norm"):
        dist.all_reduce(squares)
    if job.max_norm < math.inf:
        for parameter in model.parameters():
            gradient(parameter).mul_((job.max_norm / squares.sqrt()).clamp(max=1))


def train(job, optimizer_of=None, steps=2):
    ranks = Ranks(job)
    model = GPT(ranks)
    if job.has("scaled start") and ranks.rank == 1:
        model.get_submodule(job.where).weight.data *= 0.5
    if job.has("own start") and ranks.rank == 1:
        nn.init.normal_(model.get_submodule(job.where).weight, std=0.2)
    for parameter in model.parameters() if job.has("rounding") else ():
        parameter.data.mul_(1 + 1.2e-7)
    rate = 2e-3 if job.has("learning rate") and ranks.rank == 1 else 1e-3
    optimizer = optimizer_of(model.parameters()) if optimizer_of else torch.optim.AdamW(model.parameters(), rate)
    for parameter in model.parameters() if job.main_grad else ():
        parameter.main_grad = torch.zeros_like(parameter)
        parameter.register_post_accumulate_grad_hook(move_to_main_grad)
    losses = []
    for step in range(steps):
        tokens, labels = batch(step)
        index = 0 if job.has("same samples") else ranks.dp_rank
        own = torch.arange(BATCH)[index :: job.dp] if job.strided else torch.arange(BATCH).chunk(job.dp)[index]
        for rows in own.chunk(job.micro_batches):
            losses.append(run_pass(ranks, model, tokens[rows], labels[rows], int((labels >= 0).sum())))
        complete_gradients(ranks, model)
        optimizer.step()
        optimizer.zero_grad()
        for parameter in model.parameters() if job.main_grad else ():
            parameter.main_grad.zero_()
        if job.has("drifting") and ranks.rank == job.dp - 1:
            model.get_submodule(job.where).weight.data[3] += 1e-4
    return losses


def record_all(folder, jobs, steps=2):
    """`jobs` maps a run's name to its Job and record's options. Returns whether recording left the losses alone."""
    world = max(job.tp * job.dp * job.pp for job, _ in jobs.values())
    with contextlib.ExitStack() as stack:
        if world > 1:
            dist.init_process_group("gloo")
            stack.callback(dist.destroy_process_group)
        same = True
        for name, (job, options) in jobs.items():
            optimizer_of = MainGradSGD if name.startswith("sgd") else None
            with trainprobe.record(folder / name, **options):
                losses = train(job, optimizer_of, steps)
            same &= (
                not (job.sequence_parallel or job.pp > 1) or bool(job.bug) or losses == train(job, optimizer_of, steps)
            )
        return same
