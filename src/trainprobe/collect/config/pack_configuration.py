"""What `ConfigChecker` does in any framework: it collects the first forward passes, and keeps the pack up to date."""

from __future__ import annotations

import os
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from trainprobe.collect.config.configuration import MAX_MICRO_STEPS, BaseConfiguration, Call
from trainprobe.collect.hooks import Subscriptions
from trainprobe.collect.shutdown import Shutdown
from trainprobe.errors import TrainprobeError, notify
from trainprobe.store.config import Setting
from trainprobe.store.config_tokens import concealed
from trainprobe.store.pack import PackWriter

_WEIGHT_STEPS = 8
_RANK_STEPS, _RANK_WEIGHTS = 1024, 64  # over all ranks, since they share one file


class BasePackConfiguration:
    """A framework adds the hooks that call `_collect_pass` and `_optimizer_starting`."""

    model_name: str

    def __init__(self, collector: BaseConfiguration) -> None:
        self.collector = collector
        self.is_open = True
        self.writer: PackWriter | None = None
        self._thread = threading.get_ident()
        self._models: list[weakref.ref[Any]] = []
        self._settings: list[Setting] = []
        self._subscriptions = Subscriptions()  # these last for as long as passes are collected
        self._shutdown = Shutdown(lambda failed: self._at_exit())
        self._is_in_pass = False
        os.register_at_fork(after_in_child=self.close)

    @property
    def _passes(self) -> int:
        return len(self.collector.config.micro_steps)

    def start(self, model: Any, settings: list[Setting], writer: PackWriter) -> None:
        models = [] if model is None else list(model) if isinstance(model, list | tuple) else [model]
        if wrong := [type(found).__name__ for found in models if not isinstance(found, self.collector.model_type)]:
            raise TrainprobeError(f"model is a {wrong[0]}; pass a {self.model_name}, or a list of them")
        self._models, self._settings, self.writer = [weakref.ref(model) for model in models], settings, writer
        self._safely(self._write_first, models)

    def close(self) -> None:
        self._stop_passes()
        self.is_open = False
        self._shutdown.cancel()

    def _stop_passes(self) -> None:
        self.collector.close()
        self._subscriptions.close()

    def _safely(self, method: Callable[..., None], *args: Any) -> None:
        try:
            method(*args)
            if self.writer is not None:
                self.writer.write(concealed(self.collector.config))
        except Exception as error:
            self._stop_passes()
            self.is_open = False
            notify(f"the configuration check stopped ({type(error).__name__}: {error}); training goes on")
            if os.environ.get("TRAINPROBE_DEBUG"):
                traceback.print_exc()

    def _write_first(self, models: list[Any]) -> None:
        """So that there is a pack even if the model never runs."""
        self.collector.watch_draws()
        self.collector.describe_process(self._settings, models)
        if not models:
            self.collector.add_pass([], None, weights=False)
            self._stop_passes()

    def _collect_pass(self, call: Call) -> None:
        models = [model for reference in self._models if (model := reference()) is not None]
        world_size = self.collector.rank_and_world_size()[1]
        if not self._passes:
            self.collector.describe_process(self._settings, models, call)
        self.collector.add_pass(
            models, call, weights=self._passes < max(1, min(_WEIGHT_STEPS, _RANK_WEIGHTS // world_size))
        )
        if self._passes >= min(MAX_MICRO_STEPS, _RANK_STEPS // world_size):
            self._stop_passes()
        else:
            self.collector.watch_draws()

    def _optimizer_starting(self, optimizer: Any) -> None:
        if self.is_open and self.writer is not None and self.collector.is_new(optimizer):
            self._safely(self.collector.add_optimizer, optimizer)

    def _at_exit(self) -> None:
        if self.is_open and not self._passes and (models := [m for ref in self._models if (m := ref()) is not None]):
            notify("the model was never called as `model(...)` outside compiled code, so the pack has no batch")
            self._safely(lambda: self.collector.add_pass(models, None, weights=True))
        self.close()
