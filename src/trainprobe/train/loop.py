"""The training loop, for either back end."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import psutil

from trainprobe.train.data.batches import Batch, Batches, Position
from trainprobe.train.plan import Plan
from trainprobe.train.progress import Progress, Step
from trainprobe.train.saving import Pieces, Saver


class Learner(Protocol):
    """A rank's part of the model and its optimizer. The numbers that it returns are those of the whole job."""

    def step(self, batch: Batch, rate: float) -> list[float]:
        """The loss, the gradient's norm before clipping, and the experts' balancing loss."""

    def evaluate(self, batch: Batch) -> list[float]:
        """The summed loss, and the tokens that carry it."""

    def weights(self) -> Pieces: ...

    def moments(self) -> Pieces: ...

    def peak_memory(self) -> int: ...


def run_steps(
    plan: Plan, batches: Iterator[Batch], device: str, gather: Callable[[Any], list[Any]], build: Callable[[], Learner]
) -> list[Step]:
    """`gather` gives each rank the values of all."""
    config, training = plan.config, plan.config.training
    with contextlib.closing(Progress(plan)) as progress:
        saver = Saver(plan, gather)
        progress.begin(device)
        learner = build()
        positions = plan.batches["training"].positions(plan.start.position)
        history = []
        for step in range(plan.start.step + 1, training.steps + 1):
            began = time.perf_counter()
            batch, position = next(batches), next(positions)
            rate = config.lr_scheduler.rate(step - 1, training.steps)
            loss, grad_norm, balance = learner.step(batch, rate)
            speed = plan.layout.global_batch * config.source.seq_length / (time.perf_counter() - began)
            balance_loss = balance if plan.layout.has_experts else None
            history.append(Step(step, loss, grad_norm, rate, speed, learner.peak_memory(), balance_loss))
            progress.step(history[-1])
            if not math.isfinite(loss + grad_norm):
                raise FloatingPointError(
                    f"step {step} has loss {loss:g} and gradient norm {grad_norm:g}; it is not saved"
                )

            if saver.is_due(step):
                progress.flush()
                following = Position(position.epoch, position.sample + plan.layout.global_batch)
                moments = {} if config.checkpoint.no_save_optim else learner.moments()
                progress.saved(saver.save(step, following, learner.weights(), moments))
            is_last = step == training.steps
            for part, held_out in plan.batches.items():
                is_due = part == "validation" and training.eval_interval and step % training.eval_interval == 0
                if part != "training" and (is_due or is_last):
                    progress.evaluated(step, part, _evaluate(held_out, learner))
        progress.finished()
    return history


def _evaluate(batches: Batches, learner: Learner) -> float:
    totals = np.zeros(2)
    for sample in range(0, batches.size, batches.layout.global_batch):
        totals += learner.evaluate(batches.read(Position(0, sample)))
    return float(totals[0] / max(totals[1], 1))


def peak_process_memory() -> int:
    if sys.platform != "linux":
        return int(psutil.Process().memory_info().rss)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
