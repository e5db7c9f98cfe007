"""What rank 0 tells of a training, in the terminal and to TensorBoard."""

from __future__ import annotations

import os
import shlex
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainprobe.errors import TrainprobeError, notify
from trainprobe.numerics.degrees import arithmetic
from trainprobe.report.terminal import Screen, short_path
from trainprobe.train.config.schema import Config
from trainprobe.train.extras import optional_module
from trainprobe.train.layout import Layout
from trainprobe.train.plan import Plan
from trainprobe.train.weights import count_values, weight_shapes


@dataclass(frozen=True)
class Step:
    step: int  # the number of finished steps, so the first is 1
    loss: float
    grad_norm: float  # before clipping
    learning_rate: float
    tokens_per_second: float  # of the whole job
    memory: int  # bytes, at this rank's peak so far
    balance_loss: float | None = None
    mtp_loss: float | None = None  # the mean of the prediction layers', before `mtp_loss_scaling_factor`


def in_units(size: float) -> str:
    return f"{size / (1 << 30):.2f} GiB" if size >= 1 << 30 else f"{size / (1 << 20):.1f} MiB"


def describe_job(screen: Screen, config: Config, layout: Layout) -> None:
    model, parallelism = config.model, config.parallelism
    screen.field(
        "model", f"{model.model_type}, {count_values(weight_shapes(model).values()):,} weights, {model.compute_dtype}"
    )
    details = [f"ep {layout.ep}"] * (layout.ep > 1) + [parallelism.context_parallel_method] * (layout.cp > 1)
    details += [parallelism.data_parallel_shard_strategy] * layout.uses_fsdp
    details += ["use_parallel is false"] * (config.use_parallel is False)
    screen.field("layout", ", ".join([arithmetic(layout.degrees), *details]))
    factors = {"dp": layout.dp, "local": layout.local_batch, "accumulation": layout.micro_batches}
    screen.field("batch", f"{arithmetic(factors)} samples of {config.source.seq_length} tokens")


class Progress:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._options = plan, plan.config.monitor.tensorboard
        self._screen = Screen(stderr=False) if plan.rank == 0 else None
        self._board: Any = None

    def begin(self, device: str) -> None:
        plan = self._plan
        if self._screen is None:
            return
        self._screen.line(("TRAINING", "bold green"), f"  {plan.config.training.steps} steps on {device}")
        describe_job(self._screen, plan.config, plan.layout)
        origin = short_path(plan.start.resumed.folder if plan.start.resumed else plan.start.load_path)
        self._screen.field(
            "resumes" if plan.start.resumed else "weights", origin or f"random, seed {plan.config.training.seed}"
        )
        for remark in plan.remarks():
            self._screen.field("warning", remark, style="yellow")
        try:
            self._open_board()
        except (TrainprobeError, OSError) as error:
            notify(f"training continues without TensorBoard: {error}")

    def _open_board(self) -> None:
        folder = self._plan.config.folder(self._options.output_dir, "tensorboard")
        writers = optional_module("tensorboard.summary.writer.event_file_writer")
        self._events = optional_module("tensorboard.compat.proto.event_pb2")
        os.makedirs(folder, exist_ok=True)
        self._board = writers.EventFileWriter(folder, self._options.queue_size, flush_secs=5)
        # It hides what an earlier attempt logged past the checkpoint.
        restart = self._events.SessionLog(status=self._events.SessionLog.START)
        self._board.add_event(
            self._events.Event(wall_time=time.time(), step=self._plan.start.step + 1, session_log=restart)
        )

    def step(self, step: Step) -> None:
        if self._screen is None:
            return
        steps, further = (
            str(self._plan.config.training.steps),
            {"balance_loss": step.balance_loss, "mtp_loss": step.mtp_loss},
        )
        # Nine digits tell any two float32 values apart.
        print(
            f"step {step.step:>{len(steps)}}/{steps}  loss {step.loss:#.9g}  grad_norm {step.grad_norm:#.9g}  "
            f"lr {step.learning_rate:.3e}  tokens/s {step.tokens_per_second:.0f}  memory {in_units(step.memory)}"
            + "".join(f"  {name} {value:.6g}" for name, value in further.items() if value is not None),
            flush=True,
        )
        if step.step % self._options.log_interval == 0:
            self._log(step.step, {name: v for name, v in vars(step).items() if name != "step" and v is not None})

    def evaluated(self, step: int, part: str, loss: float) -> None:
        if self._screen is not None:
            self._screen.field(part, f"loss {np.float32(loss):#.9g} after step {step}")
            self._log(step, {f"{part}_loss": loss})

    def saved(self, path: str) -> None:
        if self._screen is not None:
            self._screen.field("saved", short_path(path))

    def stopped(self, step: int, path: str) -> None:
        if self._screen is not None:
            notify(f"stopped after step {step}, which is saved in {short_path(path)}; run the same command to resume")

    def finished(self) -> None:
        if self._screen is not None and self._plan.config.checkpoint.enable_save:
            self._screen.field(
                "next", f"trainprobe export {shlex.quote(short_path(self._plan.config.save_path))} -o MODEL_DIR"
            )

    def _log(self, step: int, values: dict[str, float]) -> None:
        if self._board is not None:
            summary = {"value": [{"tag": name, "simple_value": value} for name, value in values.items()]}
            self._on_board("add_event", self._events.Event(wall_time=time.time(), step=step, summary=summary))

    def flush(self) -> None:
        self._on_board("flush")

    def close(self) -> None:
        self._on_board("close")

    def _on_board(self, method: str, *arguments: Any) -> None:
        try:
            if self._board is not None:
                getattr(self._board, method)(*arguments)
        except Exception as error:  # its thread passes on whatever went wrong, and a log is not worth the job
            self._board = None
            notify(f"training continues without TensorBoard: {error}")
