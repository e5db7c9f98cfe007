"""Seeing PyTorch's random calls.

Through a mode, not by replacing the functions: PyTorch keeps tables of them, and with `torch.randn` replaced,
`torch.set_default_device` would no longer apply to it.
"""

from __future__ import annotations

import re
import zlib
from typing import Any

import torch

from trainprobe import devices
from trainprobe.collect.backends.pytorch.fingerprints.arrays import to_numpy
from trainprobe.collect.backends.pytorch.hooks.modes import FunctionMode
from trainprobe.collect.backends.pytorch.internals import undisturbed, without_function_modes
from trainprobe.collect.backends.pytorch.operators import describe
from trainprobe.collect.config.draws import DrawLog, Generators, host_generators
from trainprobe.store.config import Generator

_DRAWS = re.compile(
    r"rand(n|int|perm|om)?(_like|_)?|(bernoulli|(log_|trunc_|kaiming_|xavier_)?normal|(kaiming_|xavier_)?uniform)_?"
    r"|multinomial|poisson|binomial|(exponential|cauchy|geometric|orthogonal)_|gumbel_softmax|_standard_gamma"
    r"|(feature_)?(alpha_)?dropout([123]d|_)?"
)


def generators() -> Generators:
    """A device's generator is read only if the job has started that device."""

    def state(of: torch.Tensor) -> str:
        return f"{zlib.crc32(to_numpy(of).data):08x}"

    with without_function_modes(), undisturbed():
        default = torch.default_generator
        found = {"torch": Generator(state(default.get_state()), str(default.initial_seed()))}
        for name, module in devices.started().items():
            found[name] = Generator(state(module.get_rng_state()), str(module.initial_seed()))
    return host_generators() | found


def note_if_random(log: DrawLog, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = getattr(func, "__name__", "")
    if not (isinstance(name, str) and _DRAWS.fullmatch(name) and log.is_listening()):
        return
    if "dropout" in name:
        rate, training = (*args[1:3], None, None)[:2]
        if kwargs.get("p", rate) == 0 or kwargs.get("training", kwargs.get("train", training)) is False:
            return
    elif args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
        return
    log.note(describe(func).name)


def draw_mode(log: DrawLog) -> FunctionMode:
    def operator_called(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        note_if_random(log, func, args, kwargs)
        return func(*args, **kwargs)

    return FunctionMode(operator_called)
