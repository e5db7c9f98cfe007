"""The CPU."""

from __future__ import annotations

from typing import Any

from trainprobe.devices.cuda import Cuda, narrower_type
from trainprobe.devices.device import Device


class Cpu(Device):
    mindspore_target = "CPU"
    has_foreach_norm = True
    interface_variables = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")

    def reduced_precision(self, torch: Any, family: str) -> str | None:
        if hasattr(torch.backends, "fp32_precision"):
            return narrower_type(torch.backends.mkldnn, family)
        return "bf16" if family == "matmul" and torch.get_float32_matmul_precision() == "medium" else None

    def switches(self, torch: Any) -> dict[str, Any]:
        """CUDA's are read too: the host may be only where the check runs."""
        precision = self.reduced_precision(torch, "matmul") or "float32"
        return {**Cuda("cuda").switches(torch), "matmul.cpu_precision": precision}
