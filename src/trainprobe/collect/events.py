"""What happens in a job, as both frameworks' back ends tell it, and the base class of those who listen."""

from __future__ import annotations

import dataclasses
from typing import Any, Protocol

from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.settings import Settings
from trainprobe.store.folder import Folder


@dataclasses.dataclass(slots=True)
class ModuleCall:
    module: Any  # None for a compiled function
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_outermost: bool
    is_pass: bool  # an outermost call of a model: a forward pass
    is_compiled: bool = False
    is_sealed: bool = False  # no event comes from inside it


@dataclasses.dataclass(slots=True)
class BackwardCall:
    roots: Any
    seeds: Any  # the roots' gradients, if the job gives them
    trains: bool  # it computes the weights' gradients, and is not part of another backward pass
    weights: list[Any] = dataclasses.field(default_factory=list)  # in MindSpore, which returns their gradients
    freed_roots: Any = ()  # in place of `roots`, if only their graphs are left, and no values


@dataclasses.dataclass(slots=True)
class Collective:
    op: str  # as in `torch.distributed`
    group: Any
    inputs: Any  # a tensor, a nest of them, or None
    outputs: Any
    call: Call


class Job(Protocol):
    """What a collector may ask of its session."""

    @property
    def step(self) -> int: ...

    @property
    def is_training(self) -> bool:
        """It has an optimizer, or has run a backward pass."""

    def is_profiled(self, step: int) -> bool: ...

    def safely(self, method: Any, *args: Any) -> Any:
        """Call it. An error ends the collecting, and not the job."""

    def fail(self, error: Exception) -> None: ...

    def start(self) -> None: ...

    def refresh_hooks(self) -> None:
        """Call it when what the collector sees has changed inside a step."""

    def close(self, *, failed: bool) -> None: ...

    def block_ended(self, error: BaseException | None) -> None:
        """As if the job had ended with this."""


class Collector:
    """Override the events that you need, and register the class in `collectors.py`.

    An `around_` method must call `run` once and return its result. An error in any method ends the collecting, and
    the job goes on.
    """

    follows_every_step = False  # it is told of backward passes also while it sees no modules

    def __init__(self, settings: Settings, job: Job) -> None:
        self._settings, self._job = settings, job

    @property
    def sees_modules(self) -> bool:
        """Asked as each step begins. With no collector that does, the framework runs without these hooks."""
        return self._settings.wants_step(self._job.step)

    @property
    def sees_operators(self) -> bool:
        """While it sees modules."""
        return False

    @property
    def sees_collectives(self) -> bool:
        return False

    def subscribe(self, subscriptions: Subscriptions) -> None:
        """To further entry points of one framework, for as long as it sees modules."""

    def open(self, folder: Folder, rank: int, world_size: int) -> None:
        """Before the first step. `folder` is the rank's own in this collector's run."""

    def begin_step(self, step: int, is_under_way: bool) -> None:
        """A step is under way if it turns out to be the first of the training only at its backward pass."""

    def end_step(self) -> None:
        pass

    def flush(self, failed: bool) -> None:
        """The job has ended."""

    def close(self) -> None:
        """It may be called more than once."""

    def around_module(self, call: ModuleCall, run: Run) -> Any:
        return run()

    def around_operator(self, call: Call, run: Run) -> Any:
        return run()

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        return run()

    def around_collective(self, collective: Collective, run: Run) -> Any:
        return run()

    def optimizer_created(self, optimizer: Any) -> None:
        pass

    def update_starts(self, optimizer: Any, gradients: Any) -> None:
        """`gradients` are those that MindSpore's optimizer is given, outside a graph."""

    def update_ended(self, optimizer: Any) -> None:
        pass

    def update_skipped(self) -> None:
        """A loss scaler has found an overflow."""

    def around_scaling(self, call: Call, run: Run) -> Any:
        """A call of a loss scaler's `scale` or `unscale`, by that name."""
        return run()

    # PyTorch only.

    def optimizer_code_runs(self, is_inside: bool) -> None:
        """It does not while `step` calls the script's closure."""

    def module_missed(self) -> None:
        """Another thread has called a module."""

    def around_missed_module(self, call: Call, run: Run) -> Any:
        """That call, on that thread. Its first argument is the module."""
        return run()

    # MindSpore only.

    def around_phase(self, name: str, run: Run) -> Any:
        """The framework's own work: `backward`, `optimizer` or `compile`."""
        return run()

    def around_graph(self, call: Any, run: Run) -> Any:
        return run()

    def around_reduction(self, call: Call, run: Run) -> Any:
        return run()

    def tracing_starts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A function that will be differentiated is called with these."""

    def tracing_ended(self) -> None:
        pass

    def seeds_are_loss_scale(self) -> None:
        """A cell that wraps the step scales the loss through the gradient of its result."""
