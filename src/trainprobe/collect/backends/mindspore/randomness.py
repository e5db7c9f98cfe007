"""Seeds, deterministic kernels and dropout."""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from typing import Any

import mindspore
import numpy as np
from mindspore import nn, ops

from trainprobe.collect.backends.mindspore.internals import generator_state, seed_generator
from trainprobe.collect.config.draws import Generators, host_generators
from trainprobe.collect.patches import Patches
from trainprobe.store.config import Generator

_DROPOUT_HOMES = ("ops", "ops.functional", "ops.function.nn_func", "mint.nn.functional")


def generators() -> Generators:
    """`ops` draw from the global seed, and `mint` from the default generator."""
    state = generator_state().values()
    return host_generators() | {"mindspore": Generator("{}+{}".format(*state), str(mindspore.get_seed()))}


def seed_hash() -> int:
    """Never 0. Each kernel keeps a state of its own, which cannot be read; with no seed, each process has another."""
    seed = mindspore.get_seed()
    return zlib.crc32(f"process {os.getpid()}".encode() if seed is None else b"%d" % seed) + 1


def set_seed(seed: int) -> None:
    state = np.random.get_state()
    mindspore.set_seed(seed)
    np.random.set_state(state)  # NumPy is seeded once, whichever framework comes first
    seed_generator(seed)


def use_deterministic_kernels() -> None:
    """It can be set only once, so this waits until the script has had its turn."""
    with contextlib.suppress(RuntimeError):
        mindspore.set_deterministic(True)


# The graph compiler reads these, so they are as plain as can be.
def _identity(input: Any, p: float = 0.5, training: bool = True, seed: Any = None, inplace: bool = False) -> Any:
    return input


def _construct(self: Any, x: Any) -> Any:
    return x


def disable_dropout(patches: Patches) -> None:
    for home in filter(None, (sys.modules.get(f"mindspore.{name}") for name in _DROPOUT_HOMES)):
        for name in ("dropout", "dropout_ext", "dropout1d", "dropout2d", "dropout3d"):
            if hasattr(home, name):
                patches.set(home, name, _identity)
    for home in (nn, mindspore.mint.nn):
        for name in ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d"):
            if hasattr(home, name):
                patches.set(getattr(home, name), "construct", _construct)

    def keep_all(original: Any) -> Any:
        def __init__(self: Any, keep_prob: float = 0.5, *args: Any, **kwargs: Any) -> None:
            original(self, 1.0, *args, **kwargs)

        return __init__

    for name in ("Dropout", "Dropout2D", "Dropout3D"):
        patches.set(cls := getattr(ops, name), "__init__", keep_all(cls.__init__))


def is_dropout_off() -> bool:
    return bool(nn.Dropout.construct is _construct or getattr(nn.Dropout.construct, "__wrapped__", None) is _construct)
