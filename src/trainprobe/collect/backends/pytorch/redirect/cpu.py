"""The CPU in the place of `torch.cuda`.

`migrate --to any` copies members of this class into the user's files, so each may use only `torch` and `Cpu`.
"""

from __future__ import annotations

from typing import Any

import torch


class Cpu:
    is_available = is_initialized = is_bf16_supported = staticmethod(lambda *args, **kwargs: True)
    is_current_stream_capturing = staticmethod(lambda: False)
    init = set_device = set_stream = synchronize = empty_cache = ipc_collect = staticmethod(
        lambda *args, **kwargs: None
    )
    reset_peak_memory_stats = reset_max_memory_allocated = staticmethod(lambda *args, **kwargs: None)
    reset_max_memory_cached = reset_accumulated_memory_stats = staticmethod(lambda *args, **kwargs: None)
    set_per_process_memory_fraction = staticmethod(lambda *args, **kwargs: None)
    memory_allocated = max_memory_allocated = memory_cached = utilization = staticmethod(lambda *args, **kwargs: 0)
    memory_reserved = max_memory_reserved = max_memory_cached = staticmethod(lambda *args, **kwargs: 0)
    memory_summary = staticmethod(lambda *args, **kwargs: "")
    get_device_name = staticmethod(lambda *args, **kwargs: "cpu")
    current_device = staticmethod(lambda: "cpu")
    # The CPU has one generator. To seed it again here would repeat the numbers that it has given.
    manual_seed = manual_seed_all = seed = seed_all = staticmethod(lambda *args: None)
    initial_seed = staticmethod(torch.initial_seed)
    get_rng_state = staticmethod(lambda *args, **kwargs: torch.get_rng_state())
    set_rng_state = staticmethod(lambda new_state, *args, **kwargs: torch.set_rng_state(new_state))
    get_rng_state_all = staticmethod(lambda: [torch.get_rng_state()])
    set_rng_state_all = staticmethod(lambda new_states: torch.set_rng_state(new_states[0]))
    current_stream = default_stream = staticmethod(lambda *args, **kwargs: Cpu.Stream())
    stream = device = device_of = staticmethod(lambda *args, **kwargs: torch.cpu.stream(None))
    BFloat16Tensor = torch.BFloat16Tensor
    BoolTensor = torch.BoolTensor
    ByteTensor = torch.ByteTensor
    CharTensor = torch.CharTensor
    DoubleTensor = torch.DoubleTensor
    FloatTensor = torch.FloatTensor
    HalfTensor = torch.HalfTensor
    IntTensor = torch.IntTensor
    LongTensor = torch.LongTensor
    ShortTensor = torch.ShortTensor

    @staticmethod
    def device_count() -> int:
        import os

        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    @staticmethod
    def memory_stats(device: Any = None) -> dict[str, int]:
        import collections

        return collections.defaultdict(int)

    @staticmethod
    def mem_get_info(device: Any = None) -> tuple[int, int]:
        import os

        page = os.sysconf("SC_PAGE_SIZE")
        return page * os.sysconf("SC_AVPHYS_PAGES"), page * os.sysconf("SC_PHYS_PAGES")

    @staticmethod
    def get_device_properties(device: Any = None) -> Any:
        import types

        return types.SimpleNamespace(name="cpu", total_memory=Cpu.mem_get_info()[1])

    class Event:
        wait = synchronize = staticmethod(lambda *args, **kwargs: None)
        query = staticmethod(lambda: True)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.seconds = 0.0

        def record(self, stream: Any = None) -> Any:
            import time

            self.seconds = time.perf_counter()
            return self

        def elapsed_time(self, end_event: Any) -> float:
            return 1000 * (end_event.seconds - self.seconds)

    class Stream:
        wait_stream = wait_event = synchronize = staticmethod(lambda *args, **kwargs: None)
        query = staticmethod(lambda: True)
        record_event = staticmethod(lambda event=None: (event or Cpu.Event()).record())

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            pass

    class amp:
        class autocast(torch.autocast):
            def __init__(self, enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> None:
                super().__init__("cpu", dtype, enabled, cache_enabled)

        class GradScaler(getattr(torch.amp, "GradScaler", object)):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__("cpu", *args, **kwargs)

        custom_fwd = staticmethod(lambda fwd=None, **kwargs: torch.amp.custom_fwd(fwd, device_type="cpu", **kwargs))
        custom_bwd = staticmethod(lambda bwd: torch.amp.custom_bwd(bwd, device_type="cpu"))

    class nvtx:
        range_push = range_pop = range_start = range_end = mark = staticmethod(lambda *args, **kwargs: 0)
        range = staticmethod(lambda msg, *args, **kwargs: torch.profiler.record_function(msg))
