"""The words that mean CUDA in any kind of file: devices, back ends and environment variables."""

from __future__ import annotations

import re

from trainprobe.migrate.places import Edit, Goal, Place

DEVICE_NAME = re.compile(r"(.*_)?(device|dev)s?(_(type|str|string|name|id|map))?|map_location")
BACKEND_NAME = re.compile(r"_?((default|dist|distributed|ddp|pg|process_group)_)*backend(_(str|name))?|get_backend")
VARIABLE = re.compile(r"(CUDA|NCCL|TORCH_NCCL|TORCH_CUDA|CUBLAS|CUDNN|NVTE|NVIDIA|PYTORCH(_NO)?_CUDA)_[A-Z0-9_]+")
_CANN_VARIABLES = {"NCCL_SOCKET_IFNAME": "HCCL_SOCKET_IFNAME"}
_RENAMED = {
    "CUDA_VISIBLE_DEVICES": "ASCEND_RT_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING": "ASCEND_LAUNCH_BLOCKING",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "PYTORCH_NO_NPU_MEMORY_CACHING",
    "PYTORCH_CUDA_ALLOC_CONF": "PYTORCH_NPU_ALLOC_CONF",
}
_ADVICE = {
    "NCCL_DEBUG": "`ASCEND_GLOBAL_LOG_LEVEL` sets how much HCCL logs.",
    "NCCL_BUFFSIZE": "Use `HCCL_BUFFSIZE`, which is in megabytes, not bytes.",
    "NCCL_ALGO": "Use `HCCL_ALGO`, which takes other values.",
    "NCCL_TIMEOUT": "See `HCCL_EXEC_TIMEOUT` and `HCCL_CONNECT_TIMEOUT`.",
    "CUBLAS_WORKSPACE_CONFIG": "Call `torch.use_deterministic_algorithms`, and set `HCCL_DETERMINISTIC`.",
}


def is_named(pattern: re.Pattern[str], name: str) -> bool:
    """A variable's, a key's or an option's name, in any of their spellings."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name.lstrip("-")).lower()
    return bool(pattern.fullmatch(words) or pattern.fullmatch(name.rpartition(".")[2].lower()))


def ascend_variable(name: str, goal: Goal) -> str | None:
    """The variable that takes the same values on Ascend."""
    if name in _CANN_VARIABLES:
        return _CANN_VARIABLES[name]
    candidates = [_RENAMED.get(name, "")]
    if name.startswith("TORCH_NCCL_") or name in ("NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT"):
        setting = name.partition("NCCL_")[2]
        candidates = [f"TORCH_HCCL_{setting}", f"HCCL_{setting}"]
    return next((candidate for candidate in candidates if goal.release.defines(candidate)), None)


def variable_place(name: str, offset: int, text: str, goal: Goal) -> Place | None:
    """With its new name for `--to npu`. None if the file sets Ascend's variable too."""
    twin = ascend_variable(name, goal)
    if twin is None:
        advice = _ADVICE.get(name, "Remove it once the job no longer runs on CUDA.")
        return Place(offset, "info", "cuda-variable", f"`{name}` has no effect on an NPU", advice, name)
    if re.search(rf"\b{twin}\b", text):
        return None
    edits = [Edit(offset, offset + len(name), 0, twin)] * (goal.to == "npu")
    return Place(offset, "warning", "cuda-variable", f"`{name}` has no effect on an NPU", f"Use `{twin}`.", name, edits)


def value_place(name: str, value: str, offset: int, goal: Goal) -> Place | None:
    """For `--device cuda` or `backend: nccl`, outside Python."""
    if re.fullmatch(r"cuda(:(\d+|\$.*))?", value.lower()) and is_named(DEVICE_NAME, name):
        code, kind, word = "cuda-device", "device", "npu"
    elif value.lower() == "nccl" and is_named(BACKEND_NAME, name):
        code, kind, word = "nccl-backend", "back end", "hccl"
    else:
        return None
    edits = [Edit(offset, offset + 4, 0, word)] * (goal.to == "npu")
    advice = (
        f"Use `{word}`." if edits else "No single value works on every device. Remove it, to use the program's default."
    )
    return Place(offset, "error", code, f"the {kind} is `{value[:4]}`", advice, value[:4], edits)
