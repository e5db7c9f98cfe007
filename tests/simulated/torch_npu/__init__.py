"""A simulated accelerator named `npu`, in the place of Ascend's plug-in. `tests/simulated` says how to use it."""

import torch
from torch_npu import distributed, npu, profiler, simulation
from torch_npu.operators import npu_fusion_attention

__all__ = ["distributed", "npu", "npu_fusion_attention", "profiler", "simulation"]

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
distributed.register()
torch.empty(0, device="npu")  # `torch.accelerator` does nothing until the device has been used
