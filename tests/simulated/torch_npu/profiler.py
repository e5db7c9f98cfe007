"""`torch_npu.profiler`, over PyTorch's own."""

import types

import torch

profile, schedule = torch.profiler.profile, torch.profiler.schedule
ProfilerActivity = types.SimpleNamespace(
    CPU=torch.profiler.ProfilerActivity.CPU, NPU=torch.profiler.ProfilerActivity.PrivateUse1
)
