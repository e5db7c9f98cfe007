"""Seeds, deterministic kernels, dropout, and noticing that a call drew random numbers."""

from __future__ import annotations

import zlib
from typing import Any, ClassVar

import torch
import torch.nn.functional as functional

from trainprobe.collect.backends.pytorch.fingerprints.arrays import to_numpy
from trainprobe.collect.backends.pytorch.internals import is_compiling, register_for_torchscript, undisturbed
from trainprobe.collect.patches import Patches

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_MAX_RATES = 16


def _generator_module(device: torch.device | None) -> Any:
    """Such as `torch.cuda`. None for a device that draws from the host's generator."""
    module = getattr(torch, device.type, None) if device is not None and device.type != "cpu" else None
    return module if hasattr(module, "get_rng_state") else None


def rng_state(device: torch.device) -> torch.Tensor:
    """Of the generator that the device draws from."""
    module = _generator_module(device)
    return torch.get_rng_state() if module is None else module.get_rng_state(device)


def set_rng_state(state: torch.Tensor, device: torch.device) -> None:
    if (module := _generator_module(device)) is None:
        torch.set_rng_state(state)
    else:
        module.set_rng_state(state, device)


def generator_state(device: torch.device | None) -> int:
    """A hash, never 0, of the host's generator and the device's. Both states live on the host."""
    with undisturbed():
        state = zlib.crc32(to_numpy(torch.get_rng_state()).data)
        if (backend := _generator_module(device)) is not None:
            state = zlib.crc32(to_numpy(backend.get_rng_state(device)).data, state)
    return state + 1


def make_deterministic(seed: int) -> None:
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


class TurnedOff:
    """The rates that `disable_dropout` has kept from taking effect. Two runs must still agree on them."""

    is_active = False
    rates: ClassVar[set[float]] = set()

    @classmethod
    def take(cls) -> set[float]:
        taken, cls.rates = cls.rates, set()
        return taken


def _note(rate: Any, training: bool) -> None:
    if not is_compiling() and training and isinstance(rate, float) and rate and len(TurnedOff.rates) < _MAX_RATES:
        TurnedOff.rates.add(rate)


# Typed like the originals, so that TorchScript still compiles their callers.
def _functional_identity(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if not torch.jit.is_scripting():
        _note(p, training)
    return input


def _identity(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    if not torch.jit.is_scripting():
        _note(p, train)
    return input


def disable_dropout(patches: Patches) -> None:
    patches.set(TurnedOff, "is_active", True)
    for name in _DROPOUTS:
        patches.set(functional, name, _functional_identity)
    for name in ("dropout", "dropout_", "feature_dropout", "alpha_dropout"):
        patches.set(torch, name, _identity)
    attention = functional.scaled_dot_product_attention
    recurrent = torch.nn.RNNBase.__init__

    def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
        _note(args[4] if len(args) > 4 else kwargs.get("dropout_p"), True)
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **{**kwargs, "dropout_p": 0.0})

    def initialise_recurrent(self: Any, *args: Any, **kwargs: Any) -> None:
        recurrent(self, *args, **kwargs)
        self.dropout, self.requested_dropout = 0.0, self.dropout

    register_for_torchscript(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    patches.set(functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    patches.set(torch.nn.RNNBase, "__init__", initialise_recurrent)
