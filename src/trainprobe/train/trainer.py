"""The one way into a training, for the command, the root script and Python."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from trainprobe.errors import TrainprobeError, notify
from trainprobe.report.terminal import short_path
from trainprobe.store.checkpoint import checkpoints_in
from trainprobe.train.config.loading import Settings
from trainprobe.train.data.batches import Batch, prefetched
from trainprobe.train.extras import optional_module
from trainprobe.train.plan import Plan, make_plan, place_in_job, read_config
from trainprobe.train.progress import Step
from trainprobe.train.stopping import Stopped


class Trainer:
    """Pretrains a model. Invalid settings raise `TrainprobeError`.

    Args:
        config: The path of a YAML file, or a dict of the same form.
        overrides: Values that replace those in `config`, as in {"training.steps": 10}.
    """

    def __init__(
        self, config: str | os.PathLike[str] | Mapping[str, Any], *, overrides: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(config, str | os.PathLike | Mapping):
            raise TrainprobeError(
                f"`config` has the type {type(config).__name__}; give the path of a YAML file, or a dict"
            )
        if not isinstance(overrides, Mapping | None):
            raise TrainprobeError('`overrides` is not a dict; write it as in {"training.steps": 10}')
        self._settings = Settings(config, overrides or {})
        self._config = read_config(self._settings)

    def train(self) -> list[Step]:
        """Returns the steps that it ran: none, if its checkpoint has finished them all."""
        place = place_in_job(self._config.framework)
        with self._settings.placing_errors():
            plan = make_plan(self._config, self._settings.folder, *place, self._settings.remarks)
            if plan.start.resumed and plan.start.step >= self._config.training.steps:
                finished = f"{short_path(plan.start.resumed.folder)} has finished {plan.start.step} steps already"
                if not plan.start.is_own:
                    raise TrainprobeError(f"{finished}; increase `training.steps`, or set `checkpoint.no_load_optim`")
                if plan.rank == 0:
                    notify(
                        f"{finished}; increase `training.steps` to continue, or choose another `--output_dir` to "
                        "start again"
                    )
                return []
            data = self._config.train_dataset
            reading = prefetched(
                plan.batches["training"], plan.start.position, data.num_parallel_workers, data.prefetch_size
            )
            try:
                with reading as batches:
                    return self._run(plan, batches)
            except Stopped as stop:
                stopped = stop
        stopped.deliver()
        return stopped.steps

    def _run(self, plan: Plan, batches: Iterator[Batch]) -> list[Step]:
        if self._config.framework == "mindspore":
            optional_module("mindspore")
            from trainprobe.train.mindspore.loop import train
        else:
            optional_module("torch")
            from trainprobe.train.pytorch.loop import train

        try:
            return train(plan, batches)
        except KeyboardInterrupt:
            if plan.rank == 0:
                saved = checkpoints_in(self._config.save_path, self._config.checkpoint.prefix)
                kept = f"the last checkpoint is {short_path(saved[-1])}" if saved else "nothing is saved yet"
                notify(f"stopped; {kept}")
            raise
