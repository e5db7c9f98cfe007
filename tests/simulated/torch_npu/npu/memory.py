"""The allocator's figures. It caches nothing, so reserved and allocated memory are the same."""

import ctypes

import torch
from torch.accelerator import (
    empty_cache,
    get_memory_info,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
)
from torch_npu._library import library

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
]

mem_get_info = get_memory_info


def memory_stats_as_nested_dict(device=None):
    return torch._C._accelerator_getDeviceStats(0)


def _record_memory_history(enabled="all", context="all", stacks="all", max_entries=None, device=None):
    library.simulated_keep_history(enabled is not None)


def _snapshot(device=None):
    entries = (ctypes.c_int64 * 3 * library.simulated_read_history(None, 0))()
    library.simulated_read_history(entries, len(entries))
    trace = [
        {"action": action, "addr": address, "size": size, "stream": 0, "frames": []}
        for is_allocation, address, size in entries
        for action in (["alloc"] if is_allocation else ["free_requested", "free_completed"])
    ]
    return {"segments": [], "device_traces": [trace]}
