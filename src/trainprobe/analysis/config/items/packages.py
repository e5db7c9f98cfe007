"""The `pip` item: installed packages, and the device's own software."""

from __future__ import annotations

import re

from trainprobe.analysis.config.items.ascend import is_ascend, version_rows
from trainprobe.analysis.config.rows import Level, Row, differs
from trainprobe.store.config import Config

COLUMNS = ("package", "bench version", "cmp version")

_WHY = {
    "torch mindspore torch-npu": "Its kernels, defaults and random numbers change between releases.",
    "numpy": "Its random numbers and type promotion reach the batches.",
    "transformers diffusers timm peft trl": "It defines the model, its initial weights and its loss.",
    "megatron megatron-core megatron-lm mindspeed mindspeed-llm mindformers deepspeed accelerate lightning "
    "pytorch-lightning verl llamafactory": "It defines the training step: scaling, clipping and reduction.",
    "datasets tokenizers sentencepiece tiktoken torchvision torchaudio pillow": "It decides what the batches hold.",
    "flash-attn transformer-engine apex xformers triton triton-ascend liger-kernel bitsandbytes torchao vllm "
    "vllm-ascend sglang": "It supplies fused kernels, which round in their own way.",
    "CANN CUDA cuDNN": "Its kernels change between releases.",
}
_KEY = {name: why for names, why in _WHY.items() for name in names.split()}
_KEY |= dict.fromkeys(("CANN operators", "CANN kernels"), _KEY["CANN"])
_COUNTERPARTS = {"CUDA": "CANN", "cuDNN": "CANN operators", "NCCL": "HCCL", "NVIDIA driver": "Ascend driver"}
_DEVICE_SOFTWARE = re.compile(
    r"nvidia-.*|cuda-.*|torch-npu|triton(-ascend)?|te|hccl|(CANN|Ascend|NVIDIA).*|CUDA|cuDNN|.CCL"
)
_FOR_ONE_DEVICE = re.compile(r"mindspeed.*|flash-attn|transformer-engine|apex|xformers|bitsandbytes|vllm-ascend")
_TOOLS = ("trainprobe", "mindstudio-probe")


def compare_packages(bench: Config, cmp: Config) -> list[Row]:
    has_stacks = not (bench.is_from_msprobe or cmp.is_from_msprobe)
    ours, theirs = ({**(c.packages or {}), **(c.stack or {} if has_stacks else {})} for c in (bench, cmp))
    rows = [*version_rows(bench, "bench"), *version_rows(cmp, "cmp")]
    other_device = is_ascend(bench) != is_ascend(cmp)
    for pair in _COUNTERPARTS.items() if other_device else ():
        first, second = pair[:: 1 if is_ascend(cmp) else -1]
        if first in ours and second in theirs and first not in theirs:
            rows.append(
                _row(f"{first} / {second}", ours.pop(first), theirs.pop(second), "pass", "They are counterparts.")
            )
    for name in sorted(ours.keys() | theirs.keys()):
        versions = ours.get(name), theirs.get(name)
        if versions[0] != versions[1]:
            rows.append(_row(name, *versions, *_judge(name, *versions, other_device=other_device)))
    return sorted(rows, key=lambda row: row.cells["package"] not in _KEY)


def _row(name: str, ours: str | None, theirs: str | None, level: Level, why: str) -> Row:
    cells = dict(zip(COLUMNS, (name, ours, theirs), strict=True))
    return Row(level, "package-differs", differs(name, ours, theirs, "not installed"), why, cells)


def _judge(name: str, ours: str | None, theirs: str | None, *, other_device: bool) -> tuple[Level, str]:
    if name in _TOOLS:
        return "pass", "It only observes."
    if ours and theirs and ours.partition("+")[0] == theirs.partition("+")[0]:
        return "pass" if other_device else "warning", "It is another build of the same release."
    if other_device and not (ours and theirs):
        if _DEVICE_SOFTWARE.fullmatch(name):
            return "pass", "It belongs to one kind of device."
        if _FOR_ONE_DEVICE.fullmatch(name):
            return "warning", f"{_KEY.get(name, '')} The other device has no such package.".strip()
    if name in ("NCCL", "HCCL"):
        return "warning", "Its choice of algorithm, and so the order of sums, can change between releases."
    return ("error", _KEY[name]) if name in _KEY else ("warning", "It is not known to change results.")
