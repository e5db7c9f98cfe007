"""One short training job, described by data. Nothing here knows which tool watches it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable

import torch

from tests.suite import models
from tests.suite.device import Kernel, OtherDevice


def adamw(parameters, **changes):
    return torch.optim.AdamW(parameters, **{"lr": 1e-3, "weight_decay": 0.1, "foreach": False, **changes})


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    precision: str = "float32"  # or "autocast", "bfloat16" (weights too), "float16" (with GradScaler)
    attention: str = "sdpa"
    dropout: float = 0.0
    recompute: str | None = None  # "reentrant" or "hooks"
    preserve_rng: bool = True
    other_device: bool = False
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
    return model


def train(job, model, around_step=contextlib.nullcontext):
    """Returns the losses."""
    torch.set_num_threads(job.threads)
    torch.manual_seed(job.seed + 1)
    optimizer = job.optimizer(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=job.precision == "float16")
    device = OtherDevice(model, job.kernel, rounds_differently=job.other_device)
    dtype = {"autocast": torch.bfloat16, "float16": torch.float16}.get(job.precision)
    losses = []
    for device.step in range(job.steps):
        with around_step(), device if job.other_device or job.kernel else contextlib.nullcontext():
            for micro_step in range(job.micro_steps):
                batch = job.batch(job.model, job.seed * 100 + device.step * job.micro_steps + micro_step)
                if job.precision == "bfloat16" and "pixel_values" in batch:
                    batch["pixel_values"] = batch["pixel_values"].bfloat16()
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    loss = model(**batch).loss
                scaler.scale(loss).backward()
                losses.append(loss.item())
            if job.clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return losses
