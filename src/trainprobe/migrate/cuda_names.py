"""The names that mean CUDA in any kind of file, and what takes their place on Ascend.

They are devices, back ends, environment variables and libraries.
"""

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

_ATTENTION = "Use `torch_npu.npu_fusion_attention`, or `torch.nn.functional.scaled_dot_product_attention`."
_MINDSPEED = "MindSpeed (Ascend/MindSpeed) supplies these layers for Megatron-LM."
_KERNELS = "Write the kernel in Ascend C or for triton-ascend, or use PyTorch's operators."
_APEX = "Use `torch.amp` and the fused optimizers in `torch_npu.optim`, or Ascend's build of apex (Ascend/apex)."
COUNTERPARTS = {
    "flash_attn": _ATTENTION,
    "flash_attn_3": _ATTENTION,
    "flash_attn_interface": _ATTENTION,
    "flashinfer": _ATTENTION,
    "xformers": _ATTENTION,
    "apex": _APEX,
    "amp_C": _APEX,
    "bitsandbytes": "Use a build of bitsandbytes with an Ascend back end, or quantize with msModelSlim.",
    "transformer_engine": _MINDSPEED,
    "transformer_engine_torch": _MINDSPEED,
    "grouped_gemm": "Use `torch_npu.npu_grouped_matmul`.",
    "deep_gemm": "Use `torch_npu.npu_grouped_matmul`.",
    "deep_ep": "Exchange the tokens with `torch.distributed.all_to_all_single`, or use MindSpeed's dispatchers.",
    "triton": "Install triton-ascend, and check each kernel with `trainprobe precheck`.",
    "vllm": "Also install vllm-ascend.",
    "mamba_ssm": _KERNELS,
    "causal_conv1d": _KERNELS,
    "cupy": _KERNELS,
    "pycuda": _KERNELS,
    "cutlass": _KERNELS,
    "numba.cuda": _KERNELS,
    "nvidia.dali": "Decode and augment on the host, with torchvision.",
    "tensorrt": "Export to ONNX and convert with CANN's ATC, or serve with MindIE.",
    "pynvml": "Use `torch.npu.utilization` and `torch.npu.mem_get_info`, or `npu-smi`.",
    "nvtx": "Use `torch.npu.mstx`.",
}
_DISTRIBUTIONS = {"nvidia_ml_py": "pynvml", "nvidia_dali": "nvidia.dali"}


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


def library_of(dotted: str) -> str | None:
    parts = dotted.split(".")
    return next((name for name in (parts[0], ".".join(parts[:2])) if name in COUNTERPARTS), None)


def library_of_package(package: str) -> str | None:
    name = re.sub(r"_cuda\d\w*", "", package.lower().replace("-", "_"))
    return library_of(_DISTRIBUTIONS.get(name, name))


def library_place(library: str, offset: int, *, is_optional: bool) -> Place:
    message = f"`{library}` is built for CUDA" + " (it may be optional here)" * is_optional
    severity = "warning" if is_optional else "error"
    return Place(offset, severity, "cuda-library", message, COUNTERPARTS[library], library)  # type: ignore[arg-type]
