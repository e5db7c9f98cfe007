"""`torch.npu.amp`."""

import inspect

import torch
from torch.amp.grad_scaler import GradScaler as _Base


class autocast(torch.autocast):
    def __init__(self, enabled=True, dtype=torch.float16, cache_enabled=True):
        super().__init__("npu", enabled=enabled, dtype=dtype, cache_enabled=cache_enabled)


class GradScaler(_Base):
    """Like torch_npu's, it has methods of its own that never call the base class's, patched or not."""

    scale = inspect.unwrap(_Base.scale)
    unscale_ = inspect.unwrap(_Base.unscale_)
    step = inspect.unwrap(_Base.step)
    update = inspect.unwrap(_Base.update)

    def __init__(
        self,
        init_scale=2.0**16,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=2000,
        dynamic=True,
        enabled=True,
    ):
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
