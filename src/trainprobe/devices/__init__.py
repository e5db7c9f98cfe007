"""All that differs between kinds of device when a job runs. It imports no framework."""

from __future__ import annotations

import sys
from typing import Any

from trainprobe.devices.ascend import Ascend
from trainprobe.devices.cpu import Cpu
from trainprobe.devices.cuda import Cuda
from trainprobe.devices.device import Device

CPU = Cpu("cpu")
# Ascend comes first, because `transfer_to_npu` makes `torch.cuda` answer for the NPU too.
ACCELERATORS: list[Device] = [
    Ascend("npu"),
    Cuda("cuda"),
    Device("xpu"),
    Device("mps"),
]


def by_type(name: str) -> Device:
    """The device that PyTorch calls `name`. One that is not registered gets the defaults."""
    return next((device for device in (CPU, *ACCELERATORS) if device.type == name), None) or Device(name)


def by_target(target: str) -> Device:
    """The device that MindSpore calls `target`, in any letter case. PyTorch's word for it will do too."""
    named = (device for device in ACCELERATORS if device.mindspore_target.lower() == target.lower() != "")
    return next(named, None) or by_type(target.lower())


def started() -> dict[str, Any]:
    """PyTorch's module of each accelerator that the job has initialised, by type."""
    modules = {device.type: device.torch_module() for device in ACCELERATORS}
    return {name: module for name, module in modules.items() if getattr(module, "is_initialized", bool)()}


def from_plugin() -> Device | None:
    """The accelerator whose PyTorch plug-in the job has imported, if the machine has one."""
    loaded = (device for device in ACCELERATORS if device.plugin in sys.modules)
    return next((device for device in loaded if device.torch_module().is_available()), None)


def plugins() -> list[str]:
    return [device.plugin for device in ACCELERATORS if device.plugin]


def loopback_variables() -> dict[str, str]:
    """Each communication library would otherwise listen on the address of the machine's first network card."""
    names = (name for device in (CPU, *ACCELERATORS) for name in device.interface_variables)
    return dict.fromkeys(names, "lo" if sys.platform == "linux" else "lo0")
