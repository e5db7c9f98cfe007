"""NVIDIA's GPUs, and AMD's, which PyTorch also calls `cuda`."""

from __future__ import annotations

import glob
import os
import re
from typing import Any

from trainprobe.devices.device import Device, Installation, Worker, search_files


def narrower_type(backend: Any, family: str) -> str | None:
    precision = getattr(backend, family).fp32_precision
    return precision if precision in ("tf32", "bf16") else None


class Cuda(Device):
    mindspore_target = "GPU"
    has_foreach_norm = True
    files = "/dev/nvidia[0-9]*"
    visible_variable = "CUDA_VISIBLE_DEVICES"
    interface_variables = ("NCCL_SOCKET_IFNAME",)
    deterministic_variables = (("CUBLAS_WORKSPACE_CONFIG", ":4096:8"),)

    def has_grouped_mm(self, torch: Any, dtype: Any) -> bool:
        is_offered = hasattr(torch.nn.functional, "grouped_mm") and dtype == torch.bfloat16
        return is_offered and bool(torch.cuda.get_device_capability() >= (9, 0))

    def reduced_precision(self, torch: Any, family: str) -> str | None:
        # NVIDIA's libraries obey this variable whatever PyTorch asks for. PyTorch's own is in its settings.
        if (override := os.environ.get("NVIDIA_TF32_OVERRIDE")) in ("0", "1") and not torch.version.hip:
            return "tf32" if override == "1" else None
        backend = torch.backends.cuda if family == "matmul" else torch.backends.cudnn
        if hasattr(torch.backends, "fp32_precision"):  # once a job has used these, reading the older ones raises
            return narrower_type(backend, family)
        return "tf32" if (backend.matmul if family == "matmul" else backend).allow_tf32 else None

    def allow_reduced_precision(self, torch: Any, allowed: bool) -> None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed

    def switches(self, torch: Any) -> dict[str, Any]:
        values, backend = super().switches(torch), torch.backends.cuda
        for kind in ("fp16", "bf16"):
            switch = f"allow_{kind}_reduced_precision_reduction"
            values[f"matmul.{switch}"] = getattr(backend.matmul, switch)
        for kernel in ("flash", "mem_efficient", "math", "cudnn"):
            if enabled := getattr(backend, f"{kernel}_sdp_enabled", None):
                values[f"attention.{kernel}_sdp"] = enabled()
        return values

    def launch_variables(self, is_quiet: bool, worker: Worker | None) -> dict[str, str]:
        variables = {"NCCL_DEBUG": "WARN" if is_quiet else "INFO"}  # it has no level for errors alone
        if worker is not None and "hang" in worker.failures and worker.uses_pytorch:
            variables["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "1"
        return variables

    def versions(self, installation: Installation) -> dict[str, str]:
        root, variables, packages = installation
        home = glob.escape(
            variables.get("CUDA_HOME") or variables.get("CUDA_PATH") or os.path.join(root, "usr/local/cuda")
        )
        includes = [f"{home}/include", os.path.join(root, "usr/include"), os.path.join(root, "usr/include/*-linux-gnu")]

        def defined(header: str, *macros: str) -> str:
            pattern = r"[\s\S]*?".join(rf"#define {macro}\s+(\d+)" for macro in macros)
            return search_files(pattern, *(f"{folder}/{header}" for folder in includes))

        def wheel(library: str) -> str:
            """PyTorch loads the library of its wheel, not the system's."""
            versions = (
                version for name, version in packages.items() if re.fullmatch(rf"nvidia-{library}(-cu\d+)?", name)
            )
            return ".".join(next(versions, "").split(".")[:3])

        return {
            "NVIDIA driver": search_files(
                r"Module.*?\s(\d+\.[\d.]+)\s", os.path.join(root, "proc/driver/nvidia/version")
            ),
            "CUDA": wheel("cuda-runtime")
            or search_files(r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"([\d.]+)', f"{home}/version.json")
            or next((path.partition(".so.")[2] for path in glob.glob(f"{home}/lib64/libcudart.so.*.*")), ""),
            "cuDNN": wheel("cudnn") or defined("cudnn_version*.h", "CUDNN_MAJOR", "CUDNN_MINOR", "CUDNN_PATCHLEVEL"),
            "NCCL": wheel("nccl") or defined("nccl.h", "NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"),
        }
