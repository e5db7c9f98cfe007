"""Pairs of runs that differ only as two correct runs may."""

import functools

import torch

from tests.suite.training import Job, adamw


def log_activations(model):
    """The kind of statistics that people add while they hunt a bug."""

    def log(module, inputs, output):
        if isinstance(output, torch.Tensor):
            module.logged = output.detach().float().abs().max().item(), output.pow(2).mean(-1, keepdim=True)

    for module in model.modules():
        module.register_forward_hook(log)


def sgd(parameters, **changes):
    return torch.optim.SGD(parameters, **{"lr": 0.05, "momentum": 0.9, **changes})


def _pair(bench, **changes):
    return bench, bench.but(**changes)


HEALTHY = {
    **{
        f"summation-order-{model}-{precision}": _pair(Job(model, precision), other_rounding=True)
        for model, precision in [
            ("llama", "float32"),
            ("gpt2", "float32"),
            ("bert", "float32"),
            ("t5", "float32"),
            ("mixtral", "float32"),
            ("resnet", "float32"),
            ("convnext", "float32"),
            ("llama", "autocast"),
            ("bert", "autocast"),
            ("gpt2", "bfloat16"),
            ("resnet", "autocast"),
        ]
    },
    "thread-count": _pair(Job("resnet", optimizer=sgd), threads=2),
    "eager-attention-llama": _pair(Job("llama"), attention="eager"),
    "eager-attention-bert": _pair(Job("bert"), attention="eager", other_rounding=True),
    "eager-attention-t5": _pair(Job("t5"), attention="eager"),
    "sdpa-attention-gpt2-autocast": _pair(Job("gpt2", "autocast", attention="eager"), attention="sdpa"),
    "logging": _pair(Job("llama"), edit=log_activations, other_rounding=True),
    "recomputation": _pair(Job("gpt2", dropout=0.1), recompute="hooks", other_rounding=True),
    "reentrant-recomputation": _pair(Job("llama", dropout=0.1), recompute="reentrant", other_rounding=True),
    "foreach-optimizer": _pair(
        Job("bert", clip=True), optimizer=functools.partial(adamw, foreach=True), other_rounding=True
    ),
    "fused-optimizer": _pair(Job("gpt2", clip=True), optimizer=functools.partial(adamw, fused=True, foreach=None)),
    "accumulation": _pair(Job("vit", micro_steps=2, optimizer=sgd), other_rounding=True),
    "autocast-llama": _pair(Job("llama"), precision="autocast"),
    "autocast-bert": _pair(Job("bert", clip=True), precision="autocast"),
    "autocast-convnext": _pair(Job("convnext"), precision="autocast"),
    "bfloat16-weights": _pair(Job("gpt2"), precision="bfloat16"),
    "float16-with-loss-scale": _pair(Job("gpt2", clip=True), precision="float16"),
    "twelve-steps": _pair(Job("bert", steps=12), other_rounding=True),
}
