"""The `env` item: environment variables."""

from __future__ import annotations

import difflib
import re
from typing import NamedTuple

from trainprobe.analysis.config.items.ascend import is_ascend, set_env_rows
from trainprobe.analysis.config.items.values import is_a_place, meaning, names_a_place
from trainprobe.analysis.config.rows import Level, Row, differs
from trainprobe.common.variables import ENVIRONMENT_VARIABLE
from trainprobe.formats.settings.hubs import is_on_a_hub
from trainprobe.store.config import UNRESOLVED, Config

COLUMNS = ("bench_env_name", "cmp_env_name", "bench_value", "cmp_value")


class Known(NamedTuple):
    why: str
    default: str | None = None
    level: Level = "error"
    is_portable: bool = False  # it means the same on a GPU and an NPU


_SUM_ORDER = "so the order in which gradients are summed"
# Under the Ascend name, where a variable has one.
_KNOWN = {
    "HCCL_DETERMINISTIC": Known("It makes reductions add in a fixed order.", "0", is_portable=True),
    "LCCL_DETERMINISTIC": Known("It makes all-reduce add in a fixed order.", "0"),
    "HCCL_ALGO": Known(f"It chooses the collective algorithm, and {_SUM_ORDER}."),
    "HCCL_PROTO": Known(f"It chooses how messages are cut up, and {_SUM_ORDER}."),
    "HCCL_NVLS_ENABLE": Known(f"It moves reductions into the NVSwitch, and changes {_SUM_ORDER[3:]}."),
    "HCCL_COLLNET_ENABLE": Known(f"It moves reductions into the network, and changes {_SUM_ORDER[3:]}.", "0"),
    "HCCL_INTRA_ROCE_ENABLE": Known(f"It chooses the links inside a server, and {_SUM_ORDER}.", "0"),
    "HCCL_INTRA_PCIE_ENABLE": Known(f"It chooses the links inside a server, and {_SUM_ORDER}.", "1"),
    "HCCL_OP_EXPANSION_MODE": Known("It chooses which unit runs collectives, and so their algorithm."),
    "ASCEND_LAUNCH_BLOCKING": Known(
        "It runs kernels one at a time, which hides races between streams.", "0", "error", True
    ),
    "CLOSE_MATMUL_K_SHIFT": Known("It fixes the order in which a matrix product is summed.", "0"),
    "CUSTOM_MATMUL_SHUFFLE": Known("It changes the order in which a matrix product is summed.", "1"),
    "INF_NAN_MODE_ENABLE": Known("With 0, an overflow gives the largest number and a NaN gives 0.", "1"),
    "INF_NAN_MODE_FORCE_DISABLE": Known("With 1, an overflow gives the largest number and a NaN gives 0.", "0"),
    "TORCH_NPU_USE_COMPATIBLE_IMPL": Known("It switches operators to kernels that follow PyTorch's own.", "0"),
    "TORCH_NPU_LEGACY_IMPL_LIST": Known("It selects older kernels, those for random numbers among them."),
    "TORCH_NPU_LAZY_FUSION": Known("It fuses small operators, which changes their rounding.", "0"),
    "NVIDIA_TF32_OVERRIDE": Known("With 0, cuBLAS and cuDNN never round float32 to TF32."),
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": Known("With 1, float32 matrix products keep only 10 bits.", "0"),
    "CUBLAS_WORKSPACE_CONFIG": Known("cuBLAS repeats its results only with a fixed workspace."),
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": Known("With 0, Transformer Engine uses only repeatable kernels.", "1"),
    "NVTE_APPLY_QK_LAYER_SCALING": Known("It rescales attention scores by the layer's number.", "0"),
    "NVTE_FLASH_ATTN": Known("It chooses Transformer Engine's attention kernel.", "1"),
    "NVTE_FUSED_ATTN": Known("It chooses Transformer Engine's attention kernel.", "1"),
    "NVTE_UNFUSED_ATTN": Known("It chooses Transformer Engine's attention kernel.", "1"),
    "FLASH_ATTENTION_DETERMINISTIC": Known("It makes flash attention's backward pass repeatable.", "0"),
    "VLLM_ATTENTION_BACKEND": Known("It chooses the attention kernel of rollouts."),
    "ACCELERATE_MIXED_PRECISION": Known("It sets the dtype that Accelerate trains in.", "no", is_portable=True),
    "TORCH_COMPILE_DISABLE": Known("Compiled kernels round differently from eager ones.", "0", is_portable=True),
    "TORCHDYNAMO_DISABLE": Known("Compiled kernels round differently from eager ones.", "0", is_portable=True),
    "ONEDNN_DEFAULT_FPMATH_MODE": Known("It lets the CPU compute float32 in a narrower type.", "strict"),
    "DNNL_DEFAULT_FPMATH_MODE": Known("It lets the CPU compute float32 in a narrower type.", "strict"),
    "PYTHONHASHSEED": Known("It sets the order of sets, from which some loaders take their order.", is_portable=True),
    "WORLD_SIZE": Known("The number of ranks sets the global batch and how it is split.", "1", is_portable=True),
    "OMP_NUM_THREADS": Known("On the CPU, the number of threads sets the order of sums.", level="warning"),
    "MKL_NUM_THREADS": Known("On the CPU, the number of threads sets the order of sums.", level="warning"),
    "TASK_QUEUE_ENABLE": Known("It sets how far launches run ahead, which can expose races.", "1", "warning"),
    "CUDA_DEVICE_MAX_CONNECTIONS": Known("It sets how kernels overlap, which can expose races.", "8", "warning"),
    "LD_PRELOAD": Known("It can replace the libraries that do the arithmetic.", level="warning"),
}
_COUNTERPARTS = {
    "CUDA_LAUNCH_BLOCKING": "ASCEND_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES": "ASCEND_RT_VISIBLE_DEVICES",
    "PYTORCH_CUDA_ALLOC_CONF": "PYTORCH_NPU_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "PYTORCH_NO_NPU_MEMORY_CACHING",
}
_OF_THE_STACK = re.compile(
    r"(HCCL|LCCL|CUDA|CUDNN|CUBLAS|NVTE|ASCEND|ACL|ACLNN|ATB|NPU|(PY)?TORCH(INDUCTOR|DYNAMO)?|MS|MKL|ONEDNN|DNNL|OMP"
    r"|ATEN|TRITON|VLLM|DS|DEEPSPEED|ACCELERATE|FSDP)_"
)
_ONLY_REPORTS = re.compile(
    r"DEBUG|LOG(?!IT|_?PROB)|TIMEOUT|WARNING|VERBOS|VERSION|_ID$|_PID$|VISIBLE_DEVICES|SOCKET|_IB_|RDMA"
)
_NAMES_THE_JOB = re.compile(
    r"WANDB|SWANLAB|MLFLOW|(RUN|JOB|EXP\w*|PROJECT|HOST|USER|IF)_?NAME$|(^|(NODE|LOCAL|MACHINE|LOG)_)RANK$"
)
_SWITCH = {"true": "1", "on": "1", "yes": "1", "false": "0", "off": "0", "no": "0"}


def _ascend_name(name: str) -> str:
    return _COUNTERPARTS.get(name) or re.sub(r"(^|_)NCCL_", r"\1HCCL_", name)


def compare_variables(bench: Config, cmp: Config) -> list[Row]:
    ours, theirs = bench.variables or {}, cmp.variables or {}
    counterparts = {_ascend_name(name): name for name in theirs.keys() - ours.keys()}
    pairs = [(name, name if name in theirs else counterparts.pop(_ascend_name(name), "")) for name in ours]
    pairs += [("", name) for name in sorted(theirs.keys() - {name for _, name in pairs})]
    rows = [*set_env_rows(bench, "bench"), *set_env_rows(cmp, "cmp")]
    other_device, passed_on = is_ascend(bench) != is_ascend(cmp), {*bench.passed_on, *cmp.passed_on}
    for names in pairs:
        values = ours.get(names[0]), theirs.get(names[1])
        name = names[0] or names[1]
        if (values[0] != values[1] or names[0] != names[1] or UNRESOLVED in values) and name != ENVIRONMENT_VARIABLE:
            level, why = _judge(_ascend_name(name), values, other_device=other_device, is_passed_on=name in passed_on)
            label = " / ".join(dict.fromkeys(filter(None, names)))
            cells = dict(zip(COLUMNS, (*names, *values), strict=True))
            rows.append(Row(level, "variable-differs", differs(label, *values), why, cells))
    return rows


def _judge(
    name: str, values: tuple[str | None, str | None], *, other_device: bool, is_passed_on: bool
) -> tuple[Level, str]:
    if (known := _KNOWN.get(name)) is not None:
        if UNRESOLVED in values:
            return "warning", f"The script computes it as it runs. {known.why}"
        spelled = [(value or known.default or "").strip().lower() for value in values]
        if meaning(_SWITCH.get(spelled[0], spelled[0])) == meaning(_SWITCH.get(spelled[1], spelled[1])):
            return "pass", "Both mean the same."
        if name == "HCCL_ALGO" and any(one and f"level1:{one}" in other for one, other in (spelled, spelled[::-1])):
            return "pass", "Both name the same algorithm."
        if name == "WORLD_SIZE" and None in values:
            return "warning", f"The launcher sets it, so a static pack lacks it. {known.why}"
        return "warning" if other_device and not known.is_portable else known.level, known.why
    given = [value for value in values if value]
    if "VISIBLE_DEVICES" in name and len(given) == 2 and given[0].count(",") != given[1].count(","):
        return "warning", "The job sees another number of devices, which may change its global batch."
    if values[0] == values[1] != UNRESOLVED:
        return "pass", "Both mean the same."
    if is_passed_on and len(given) == 2 and all(is_on_a_hub(name, value) for value in given):
        return "warning", "It names another model or data set on a hub."
    is_rate = is_passed_on and any(re.fullmatch(r"\d*\.\d+", value) for value in given)  # as DROP_PATH
    if not is_rate and (names_a_place(name) or name.endswith("PATH") or all(map(is_a_place, given))):
        return "pass", "It says where something is."
    if is_passed_on and re.search(r"(MODEL|DATASET|TOKENIZER)_(ID|VERSION)$", name):
        return "warning", "It names another model or data set."
    if not _ONLY_REPORTS.search(name):
        if _OF_THE_STACK.match(name) and (close := difflib.get_close_matches(name, _KNOWN, 1, 0.93)):
            return "warning", f"It looks like a misspelling of {close[0]}, and then has no effect."
        if _OF_THE_STACK.match(name):
            return "warning", "The framework or the device's software reads it; it is not known to change results."
        if is_passed_on and not _NAMES_THE_JOB.search(name):
            return "warning", "The launch script sets it for the job, or a config reads it."
    return "pass", "It is not known to change results."
