"""Libraries that need CUDA, and what takes their place on Ascend."""

from __future__ import annotations

import re

from trainprobe.migrate.places import Place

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
