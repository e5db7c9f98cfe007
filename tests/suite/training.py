"""One short training job, described by data. Nothing here knows which tool watches it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable

import torch

from tests.suite import models
from tests.suite.kernels import Kernel, OtherKernels
from trainprobe import devices


class NotPlanted(Exception):
    """The device never ran the kernel that was to be wrong."""


def adamw(parameters, **changes):
    return torch.optim.AdamW(parameters, **{"lr": 1e-3, "weight_decay": 0.1, "foreach": False, **changes})


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    precision: str = "float32"  # or "autocast", "bfloat16" (weights too), "float16" (with GradScaler)
    device: str = "cpu"
    tf32: bool = False  # or HF32, for an accelerator's products and convolutions
    attention: str = "sdpa"
    dropout: float = 0.0
    recompute: str | None = None  # "reentrant" or "hooks"
    preserve_rng: bool = True
    other_rounding: bool = False
    kernel: Kernel | None = None
    edit: Callable | None = None  # changes the model before training
    optimizer: Callable = adamw
    batch: Callable = models.batch
    clip: bool = False
    micro_steps: int = 1
    threads: int = 1
    steps: int = 3
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def prepare(job):
    model = models.build(job.model, attention=job.attention, dropout=job.dropout, seed=job.seed)
    if job.precision == "bfloat16":
        model.bfloat16()
    if job.recompute:
        options = {"use_reentrant": job.recompute == "reentrant", "preserve_rng_state": job.preserve_rng}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    if job.edit:
        job.edit(model)
    return model.to(job.device)


def train(job, model, around_step=contextlib.nullcontext):
    """Returns the losses."""
    torch.set_num_threads(job.threads)
    torch.manual_seed(job.seed + 1)
    if job.device != "cpu":
        devices.by_type(job.device).allow_reduced_precision(torch, job.tf32)
    optimizer = job.optimizer(model.parameters())
    scaler = torch.amp.GradScaler(job.device, init_scale=1024.0, enabled=job.precision == "float16")
    kernels = OtherKernels(model, job.kernel, rounds_differently=job.other_rounding)
    dtype = {"autocast": torch.bfloat16, "float16": torch.float16}.get(job.precision)
    losses = []
    for kernels.step in range(job.steps):
        with around_step(), kernels if job.other_rounding or job.kernel else contextlib.nullcontext():
            for micro_step in range(job.micro_steps):
                batch = job.batch(job.model, job.seed * 100 + kernels.step * job.micro_steps + micro_step)
                if job.precision == "bfloat16" and "pixel_values" in batch:
                    batch["pixel_values"] = batch["pixel_values"].bfloat16()
                if job.device != "cpu":
                    batch = {name: values.to(job.device) for name, values in batch.items()}
                with torch.autocast(job.device, dtype, enabled=dtype is not None):
                    loss = model(**batch).loss
                scaler.scale(loss).backward()
                losses.append(loss.item())
            if job.clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    if job.kernel and not kernels.has_corrupted:
        raise NotPlanted(f"`{job.kernel.op}` did not run in `{job.kernel.module}`")
    return losses
