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

from trainprobe.train.checkpoints.saving import Pieces, Saver
from trainprobe.train.data.batches import Batch, Batches, Position
from trainprobe.train.plan import Plan
from trainprobe.train.progress import Progress, Step
from trainprobe.train.stopping import Stopped, StopRequest

_SAVE_SECONDS = 360  # what a large checkpoint may take, so that a signal does not cut its save short


class Ranks(Protocol):
    """What the loop needs of a back end's `World`."""

    def gather(self, value: Any) -> list[Any]:
        """Gives each rank the values of all."""

    def add_up(self, *numbers: float) -> Any: ...

    def peak_memory(self) -> int: ...


class Learner(Protocol):
    """A rank's part of the model and its optimizer. The numbers that it returns are those of the whole job."""

    def step(self, batch: Batch, rate: float) -> list[float]:
        """The loss, the gradient's norm before clipping, the balancing loss, and each prediction layer's loss."""

    def evaluate(self, batch: Batch) -> list[float]:
        """The summed loss, and the tokens that carry it."""

    def weights(self) -> Pieces: ...

    def moments(self) -> Pieces: ...


def run_steps(
    plan: Plan, batches: Iterator[Batch], device: str, ranks: Ranks, build: Callable[[], Learner]
) -> list[Step]:
    training, stop = plan.config.training, StopRequest(is_shown=plan.rank == 0)
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(contextlib.closing(Progress(plan)))
        plan.check_agreement(ranks.gather)
        saver = stack.enter_context(Saver(plan, ranks.gather))
        progress.begin(device)
        learner = build()
        if can_save := plan.config.checkpoint.enable_save:
            stack.enter_context(stop.listening(has_peers=plan.layout.world > 1))

        def must_stop() -> bool:
            """All ranks get the same answer, whichever of them has had a signal."""
            if can_save and plan.layout.world > 1:
                return float(ranks.add_up(float(bool(stop.number)))[0]) > 0
            return can_save and bool(stop.number)

        def save(step: int, position: Position) -> str:
            stop.expect(_SAVE_SECONDS)
            progress.flush()
            following = Position(position.epoch, position.sample + plan.layout.global_batch)
            moments = {} if plan.config.checkpoint.no_save_optim else learner.moments()
            return saver.save(step, following, learner.weights(), moments)

        positions = plan.batches["training"].positions(plan.start.position)
        history: list[Step] = []
        slowest = 0.0
        for step in range(plan.start.step + 1, training.steps + 1):
            began = time.perf_counter()
            stop.expect(slowest)
            batch, position = next(batches), next(positions)
            rate = plan.config.lr_scheduler.rate(step - 1, training.steps)
            loss, grad_norm, balance, *later = learner.step(batch, rate)
            slowest = max(slowest, seconds := time.perf_counter() - began)
            speed = plan.layout.global_batch * plan.config.source.seq_length / seconds
            balance_loss = balance if plan.layout.has_experts else None
            mtp_loss = sum(later) / len(later) if later else None
            history.append(Step(step, loss, grad_norm, rate, speed, ranks.peak_memory(), balance_loss, mtp_loss))
            with stop.tolerating_lost_output():
                progress.step(history[-1])
            if not math.isfinite(loss + grad_norm):
                raise FloatingPointError(
                    f"step {step} has loss {loss:g} and gradient norm {grad_norm:g}; it is not saved"
                )

            if saved := saver.is_due(step) and save(step, position):
                with stop.tolerating_lost_output():
                    progress.saved(saved)
            for part, held_out in plan.batches.items():
                is_due = part == "validation" and training.eval_interval and step % training.eval_interval == 0
                is_due = part != "training" and (is_due or step == training.steps)
                if is_due and (mean := _evaluate(held_out, learner, must_stop)) is not None:
                    with stop.tolerating_lost_output():
                        progress.evaluated(step, part, mean)
            if must_stop():
                progress.stopped(step, saved or save(step, position))
                raise Stopped(max(ranks.gather(stop.number)), history)
        progress.finished()
    return history


def _evaluate(batches: Batches, learner: Learner, must_stop: Callable[[], bool]) -> float | None:
    totals = np.zeros(2)
    for sample in range(0, batches.size, batches.layout.global_batch):
        if must_stop():
            return None
        totals += learner.evaluate(batches.read(Position(0, sample)))
    return float(totals[0] / (totals[1] or 1))


def peak_process_memory() -> int:
    if sys.platform != "linux":
        return int(psutil.Process().memory_info().rss)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
