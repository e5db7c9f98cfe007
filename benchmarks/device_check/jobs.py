"""A small training on any device, and the collectors to run it under."""

import contextlib
import functools

import torch
import torch.nn.functional as F

import trainprobe
from benchmarks.device_check.target import NotRun, expect
from tests.health.jobs import Decoder, adam, text

COLLECTORS = {
    "record": functools.partial(trainprobe.record, steps="all"),
    "monitor": functools.partial(trainprobe.monitor, interval=1, save_batch=True),
    "profile": functools.partial(trainprobe.profile, steps="1-3"),
    "memory": trainprobe.memory,
}


def train(device, steps=3, *, at=None, build=Decoder, optimizer=adam, dtype=None, around=contextlib.nullcontext):
    """Returns the weights. `at` has, by step, a function of the model and the optimizer. `dtype` is autocast's."""
    torch.manual_seed(0)
    model = build().to(device)
    optimizer = optimizer(model)
    scaler = _scaler(device) if dtype is torch.float16 else None
    for step in range(steps):
        if at and step in at:
            at[step](model, optimizer)
        tokens, labels = (part.to(device) for part in text(step))
        with around(), torch.autocast(device, dtype) if dtype else contextlib.nullcontext():
            logits = model(tokens)
        loss = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def _scaler(device):
    """The device's own class, which torch_npu overrides."""
    return getattr(torch, device).amp.GradScaler(init_scale=1024.0)


def weights_of(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def recorded(target, job, *args, **options):
    with trainprobe.record(run := target.path()):
        job(*args, **options)
    return run


def expect_match(bench, run):
    comparison = trainprobe.compare(bench, run)
    expect(comparison.verdict == "match", [comparison.verdict, *comparison.findings])


def expect_unchanged(target, job, collector):
    """The job returns its weights, which must be the same bits under the collector. Returns the run."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    plain = target.unobserved(job)
    if not target.unobserved(job).equal(plain):
        raise NotRun("two runs without trainprobe give different weights")
    with collector(run := target.path()):
        observed = job()
    expect(observed.equal(plain), f"The weights differ by up to {(observed - plain).abs().max():.1e}.")
    return run
