"""Seeds, deterministic kernels, dropout, and noticing that a call drew random numbers."""

from __future__ import annotations

import zlib
from typing import Any

import torch
import torch.nn.functional as functional

from trainprobe.collect.patches import Patches
from trainprobe.collect.pytorch.fingerprints import to_numpy, undisturbed

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def generator_state(device: torch.device | None) -> int:
    """A hash, never 0, of the host's generator and the device's. Both states live on the host."""
    with undisturbed():
        state = zlib.crc32(to_numpy(torch.get_rng_state()).data)
        backend = getattr(torch, device.type, None) if device is not None and device.type != "cpu" else None
        if backend is not None and hasattr(backend, "get_rng_state"):
            state = zlib.crc32(to_numpy(backend.get_rng_state(device)).data, state)
    return state + 1


def make_deterministic(seed: int) -> None:
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


# Typed like the originals, so that TorchScript still compiles their callers.
def _functional_identity(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    return input


def _identity(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return input


def disable_dropout(patches: Patches) -> None:
    for name in _DROPOUTS:
        patches.set(functional, name, _functional_identity)
    for name in ("dropout", "dropout_", "feature_dropout", "alpha_dropout"):
        patches.set(torch, name, _identity)
    attention = functional.scaled_dot_product_attention
    recurrent = torch.nn.RNNBase.__init__

    def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **{**kwargs, "dropout_p": 0.0})

    def initialise_recurrent(self: Any, *args: Any, **kwargs: Any) -> None:
        recurrent(self, *args, **kwargs)
        self.dropout = 0.0

    torch.jit._builtins._register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    patches.set(functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    patches.set(torch.nn.RNNBase, "__init__", initialise_recurrent)
