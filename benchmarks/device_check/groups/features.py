"""What jobs on an accelerator do, and jobs on the CPU do not."""

import contextlib
import functools
import importlib.util
import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import trainprobe
from benchmarks.device_check.jobs import COLLECTORS, expect_match, expect_unchanged, recorded, train, weights_of
from benchmarks.device_check.target import NotRun, expect
from tests.health.jobs import WIDTH, Decoder, findings


class Attention(nn.Module):
    """With the four dimensions that fused kernels need."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * 2 * 64), nn.Linear(2 * 64, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return x + self.out(attended.transpose(1, 2).flatten(2))


def with_attention():
    model = Decoder()
    model.blocks = nn.Sequential(Attention(), Attention())
    return model.bfloat16()


def attention_matches(name, target):
    around = contextlib.nullcontext
    if name is not None:
        if name != "MATH" and target.device != "cuda":
            raise NotRun("only CUDA has this kernel")
        attention = target.unobserved(importlib.import_module, "torch.nn.attention")
        around = functools.partial(attention.sdpa_kernel, target.unobserved(getattr, attention.SDPBackend, name))
    job = functools.partial(train, target.device, build=with_attention, around=around)
    target.unobserved(job)
    expect_match(recorded(target, train, "cpu", build=with_attention), recorded(target, job))


def optimizer_matches(kind, switch, target):
    def job(device, **options):
        return train(device, optimizer=lambda model: kind(model.parameters(), lr=3e-3, **options))

    target.unobserved(functools.partial(job, target.device, **{switch: True}))
    expect_match(recorded(target, job, "cpu", foreach=False), recorded(target, job, target.device, **{switch: True}))


def triton_kernel(error, target):
    if not importlib.util.find_spec("triton"):
        raise NotRun("Triton is not installed")
    with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if target.is_simulated else {}):
        kernels = target.unobserved(importlib.import_module, "benchmarks.device_check.triton_silu")

        def job(device, activation):
            return train(device, at={0: lambda model, _: model.blocks[1].mlp.__setitem__(1, activation)})

        target.unobserved(job, target.device, kernels.Silu(error))
        runs = recorded(target, job, "cpu", nn.SiLU()), recorded(target, job, target.device, kernels.Silu(error))
    if not error:
        return expect_match(*runs)
    comparison = trainprobe.compare(*runs)
    origin = comparison.origin or {}
    return expect((origin.get("phase"), origin.get("module")) == ("backward", "blocks.1.mlp.1"), comparison.findings)


@contextlib.contextmanager
def on_side_stream(target):
    main, side = target.module.current_stream(), target.module.Stream()
    side.wait_stream(main)
    with target.module.stream(side):
        yield
    main.wait_stream(side)


def side_stream_matches(target):
    def job():
        with on_side_stream(target):
            train(target.device)

    target.unobserved(job)
    expect_match(recorded(target, train, "cpu"), recorded(target, job))


def captured_training(target):
    """Three steps, as PyTorch's manual asks before a capture; then the capture of a whole step, and its replays."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).to(target.device)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), torch.randn(32, 64).to(target.device)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    with on_side_stream(target):
        for _ in range(3):
            step()
    graph = getattr(target.module, f"{target.device.upper()}Graph")()
    with target.module.graph(graph):
        step()
    for _ in range(3):
        graph.replay()
    return weights_of(model)


def capture_survives(collector, target):
    expect_unchanged(target, functools.partial(captured_training, target), collector)


@contextlib.contextmanager
def one_rank(target):
    def join():
        backend = {"cuda": "nccl", "npu": "hccl"}[target.device]
        dist.init_process_group(backend, init_method=f"file://{target.path()}", rank=0, world_size=1)
        dist.all_reduce(torch.ones(1, device=target.device))

    target.unobserved(join)
    try:
        yield
    finally:
        dist.destroy_process_group()


def data_parallel(name, target):
    def build():
        return nn.parallel.DistributedDataParallel(Decoder().to(target.device))

    with one_rank(target):
        run = expect_unchanged(target, functools.partial(train, target.device, 3, build=build), COLLECTORS[name])
    if name == "record":
        expect_match(recorded(target, train, "cpu"), run)
    if name == "monitor":
        expect(not findings(run), findings(run))


_with = functools.partial
CHECKS = {
    "attention-default": _with(attention_matches, None),
    "attention-math": _with(attention_matches, "MATH"),
    "attention-flash": _with(attention_matches, "FLASH_ATTENTION"),
    "attention-efficient": _with(attention_matches, "EFFICIENT_ATTENTION"),
    "attention-cudnn": _with(attention_matches, "CUDNN_ATTENTION"),
    "adamw-foreach": _with(optimizer_matches, torch.optim.AdamW, "foreach"),
    "adamw-fused": _with(optimizer_matches, torch.optim.AdamW, "fused"),
    "sgd-fused": _with(optimizer_matches, torch.optim.SGD, "fused"),
    "triton-kernel-matches": _with(triton_kernel, 0.0),
    "triton-kernel-with-a-wrong-backward": _with(triton_kernel, 0.05),
    "side-stream": side_stream_matches,
    **{f"one-rank-group-{name}": _with(data_parallel, name) for name in COLLECTORS},
    **{f"graph-capture-{name}": _with(capture_survives, collector) for name, collector in COLLECTORS.items()},
}
