"""Collecting the configuration of a running job, for a pack or for a run."""

from __future__ import annotations

import abc
import enum
import numbers
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from trainprobe.collect.config.draws import DrawLog
from trainprobe.collect.config.environment import describe_environment
from trainprobe.common.redaction import Redactor
from trainprobe.formats.settings.files import without_secrets
from trainprobe.store.config import Config, MicroStep, Setting, Source, TensorSummary
from trainprobe.store.run.schema import Role

MAX_MICRO_STEPS = 100
_MAX_OPTIMIZERS = 16
_MAX_ITEMS = 1000
Call = dict[str, Any]  # a forward pass's `args` and `kwargs`


class BaseConfiguration(abc.ABC):
    """Follows random calls from its creation. Its owner tells it of forward passes and optimizer steps."""

    model_type: type

    def __init__(self, draws: DrawLog) -> None:
        self.config = Config()
        self.redactor = Redactor()
        self.draws = draws
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizer_count = 0

    @abc.abstractmethod
    def rank_and_world_size(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def watch_draws(self) -> None: ...

    @abc.abstractmethod
    def end_set_up(self) -> None:
        """From here on, the recorder's own hooks pass on the framework's random calls."""

    @abc.abstractmethod
    def _switches(self, models: Sequence[Any], call: Call | None) -> list[Setting]: ...

    @abc.abstractmethod
    def _optimizer_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        """Each group's settings as plain values, and its count of `tensors`."""

    @abc.abstractmethod
    def _weights(self, model: Any) -> Iterable[tuple[Role, str, Any]]: ...

    @abc.abstractmethod
    def _summarise(self, tensors: Any, buffers: Collection[str] = ()) -> dict[str, TensorSummary]:
        """`tensors` is any nest of them."""

    def describe_process(self, settings: list[Setting], models: Sequence[Any] = (), call: Call | None = None) -> None:
        described, config = describe_environment(os.environ, self.redactor), self.config
        config.rank, config.world_size = self.rank_and_world_size()
        config.variables, config.packages, config.stack = described.variables, described.packages, described.stack
        optimizers = [setting for setting in config.settings if setting.source == Source.OPTIMIZER]
        config.settings = [*settings, *without_secrets(self._switches(models, call), self.redactor), *optimizers]

    def add_pass(self, models: Sequence[Any], call: Call | None, *, weights: bool, sees_draws: bool = True) -> None:
        draws, states = self.draws.take(self.redactor)
        step = MicroStep(draws=draws if sees_draws else None, generators=states)
        if call is not None:
            step.batch = self._summarise(call)
        self.config.micro_steps.append(step)
        for model in models if weights else ():
            self.add_weights(model)

    def add_weights(self, model: Any) -> None:
        step = self.config.micro_steps[-1]
        known = step.weights = step.weights or {}
        weights = list(self._weights(model))
        number = 1  # another model, or another chunk of a pipeline, may use the same names
        while any(_numbered(name, number) in known for _, name, _ in weights):
            number += 1
        tensors = {_numbered(name, number): tensor for _, name, tensor in weights}
        known |= self._summarise(tensors, {_numbered(name, number) for role, name, _ in weights if role is Role.BUFFER})

    def is_new(self, optimizer: Any) -> bool:
        return optimizer not in self._optimizers and self._optimizer_count < _MAX_OPTIMIZERS

    def add_optimizer(self, optimizer: Any) -> None:
        """Its settings as it first steps."""
        self._optimizers.add(optimizer)
        self._optimizer_count += 1
        groups = {f"group{index}": group for index, group in enumerate(self._optimizer_groups(optimizer))}
        label = f"optimizer{self._optimizer_count if self._optimizer_count > 1 else ''}."
        settings = settings_of({"class": type(optimizer).__name__, **groups}, Source.OPTIMIZER, prefix=label)
        self.config.settings += without_secrets(settings, self.redactor)

    def close(self) -> None:
        self.draws.close()
        self.end_set_up()


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}#{number}"


def type_name(value: Any) -> Any:
    return str(value) if hasattr(value, "__fspath__") else f"<{type(value).__name__}>"


def plain_setting(value: Any, other: Callable[[Any], Any] = type_name, depth: int = 0) -> Any:
    """A value as JSON can hold it. `other` converts what only a framework knows."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple) and depth < 4:
        return [plain_setting(item, other, depth + 1) for item in value[:_MAX_ITEMS]]
    return other(value)


def settings_of(
    values: Mapping[str, Any], source: str, other: Callable[[Any], Any] = type_name, prefix: str = "", depth: int = 0
) -> list[Setting]:
    settings = []
    for name, value in list(values.items())[: _MAX_ITEMS * 10]:
        if isinstance(value, Mapping) and depth < 4:
            settings += settings_of(value, source, other, f"{prefix}{name}.", depth + 1)
        else:
            settings.append(Setting(f"{prefix}{name}", plain_setting(value, other), source, source))
    return settings
