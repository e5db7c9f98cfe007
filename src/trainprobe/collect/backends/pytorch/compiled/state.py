"""The state of the thread that a graph's results depend on: gradients, autocast and the generators."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.program import Modes
from trainprobe.collect.backends.pytorch.randomness import rng_state, set_rng_state


@dataclasses.dataclass(frozen=True)
class State:
    modes: Modes
    generators: dict[torch.device, torch.Tensor]

    @classmethod
    def now(cls, devices: Iterable[torch.device]) -> State:
        own = dict.fromkeys((torch.device("cpu"), *devices))
        kinds = filter(torch.amp.is_autocast_available, dict.fromkeys(device.type for device in own))
        generators = {device: rng_state(device) for device in own}
        return cls(Modes(torch.is_grad_enabled(), tuple(map(_autocast, kinds))), generators)

    def has_same_draws(self, other: State) -> bool:
        return all(torch.equal(state, other.generators[device]) for device, state in self.generators.items())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For one stretch, which leaves no trace in the job's generators or in autocast's cache."""
        earlier, caches = State.now(self.generators), torch.is_autocast_cache_enabled()
        try:
            self.set_generators()
            torch.set_autocast_cache_enabled(False)
            with in_modes(self.modes):
                yield
        finally:
            torch.set_autocast_cache_enabled(caches)
            earlier.set_generators()

    def set_generators(self) -> None:
        for device, state in self.generators.items():
            set_rng_state(state, device)


def _autocast(device: str) -> tuple[str, Any, bool]:
    return device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)


def _set_autocast(device: str, dtype: torch.dtype | None, is_enabled: bool) -> None:
    torch.set_autocast_enabled(device, is_enabled)
    if dtype is not None:
        torch.set_autocast_dtype(device, dtype)


@contextlib.contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    """Not through `torch.autocast`, whose end may empty the cache that the job's own casts are in."""
    with contextlib.ExitStack() as stack:
        if modes.grad is not None:
            stack.callback(internals.set_grad_enabled, torch.is_grad_enabled())
            internals.set_grad_enabled(modes.grad)
        for setting in modes.autocasts:
            stack.callback(_set_autocast, *_autocast(setting[0]))
            _set_autocast(*setting)
        if modes.attention is not None:
            attention = torch.nn.attention
            stack.enter_context(attention.sdpa_kernel([getattr(attention.SDPBackend, n) for n in modes.attention]))
        yield


@contextlib.contextmanager
def out_of_sight() -> Iterator[None]:
    """The job's modes see none of our calls, and its checkpoints and offloading none of our saved tensors."""
    modes = internals.function_modes()
    internals.set_function_modes([])
    try:
        with internals.undisturbed(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
            yield
    finally:
        internals.set_function_modes(modes)
