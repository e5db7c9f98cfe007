"""`torch.npu`."""

# ruff: noqa: F401  (it gathers the names of its modules)
import contextlib
import types

import torch
from torch_npu._library import state
from torch_npu.npu import amp, mstx
from torch_npu.npu.graphs import NPUGraph, graph, is_current_stream_capturing
from torch_npu.npu.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    reset_peak_memory_stats,
)
from torch_npu.npu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import Event, Stream, current_stream, default_stream, set_stream, stream, synchronize


class _Precision:
    def __init__(self, field, allowed):
        self._field = field
        self.allow_hf32 = allowed

    @property
    def allow_hf32(self):
        return bool(getattr(state, self._field))

    @allow_hf32.setter
    def allow_hf32(self, allowed):
        setattr(state, self._field, bool(allowed))


# The defaults are torch_npu's.
matmul, conv = _Precision("matmul_hf32", False), _Precision("conv_hf32", True)
_initialized = True  # `checkpoint` keeps the random state only of a device that has this


def is_available():
    return True


def is_initialized():
    return True


def is_bf16_supported():
    return True


def _is_in_bad_fork():
    return False


def _lazy_init():
    pass


init = _lazy_init


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    """Every rank of a job has the one device to itself."""


def device(device):
    return contextlib.nullcontext()


def get_device_name(device=None):
    return "Simulated"


def get_device_properties(device=None):
    return types.SimpleNamespace(name=get_device_name(), total_memory=mem_get_info()[1])


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def FloatTensor(*args):
    return torch.FloatTensor(*args).npu()
