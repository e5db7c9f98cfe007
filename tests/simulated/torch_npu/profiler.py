"""`torch_npu.profiler`, over PyTorch's own. It traces the host's side only, in Kineto's format."""

import enum
import os
import types

import torch
from torch.profiler import ProfilerAction, schedule

__all__ = ["AiCMetrics", "ProfilerAction", "ProfilerActivity", "ProfilerLevel", "profile", "schedule"]

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level0 Level1 Level2")
AiCMetrics = enum.Enum("AiCMetrics", "AiCoreNone PipeUtilization ArithmeticUtilization Memory")
_ExperimentalConfig = types.SimpleNamespace


class profile(torch.profiler.profile):
    def __init__(self, *, activities=None, experimental_config=None, **options):
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)

    def start(self):
        super().start()


def tensorboard_trace_handler(dir_name):
    return lambda done: done.export_chrome_trace(os.path.join(dir_name, "simulated.pt.trace.json"))
