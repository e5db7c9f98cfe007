"""`torch.npu` of the test device."""

import functools
import types

import torch

is_available = is_initialized = is_bf16_supported = lambda: True
set_device = synchronize = empty_cache = manual_seed = manual_seed_all = lambda *args: None
current_device = max_memory_allocated = lambda *args: 0
amp = types.SimpleNamespace(
    autocast=lambda enabled=True, **options: torch.autocast("npu", enabled=enabled, **options),
    GradScaler=functools.partial(torch.amp.GradScaler, "npu"),
)
mstx = types.SimpleNamespace(range_push=lambda message: 0, range_pop=lambda: 0)


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def FloatTensor(*args):
    return torch.FloatTensor(*args).npu()
