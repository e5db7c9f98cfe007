"""Which kernels move data between devices, going by their names."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Sequence

from trainprobe.analysis.profile.trace import names

# In lower case. The first that fits gives the collective; an empty one leaves that to the name's own words.
_KNOWN = {
    # DeepEP, DeepSeek's own build of it, and their like: MORI, pplx-kernels, and Ascend's MC2 operators
    r"(deep_?ep|hybrid_ep|\bep::|(inter|intra)node(_ll)?::).*(dispatch|combine|notify)": "all_to_all",
    r"(?<![a-z])ep_?(dispatch|combine)|^(pplx::)?(dispatch|combine)kernel$": "all_to_all",
    r"moedistribute(dispatch|combine)|all2all|(?<![0-9])a2a(?![0-9])": "all_to_all",
    # The all-reduce of vLLM, SGLang and AITER
    r"cross_device_reduce|quick_?reduce": "all_reduce",
    # Transformer Engine
    r"userbuffers.*_rs(_|$)": "reduce_scatter",
    r"userbuffers.*_ag$": "all_gather",
    r"userbuffers.*_sum_": "all_reduce",
    # NVSHMEM's collectives have no prefix
    r"fcollect_on_stream": "all_gather",
    r"rdxn_on_stream": "all_reduce",
    r"_on_stream_kernel|(nv|roc)shmem|userbuffers|deep_?ep::|mscclpp|\b[nr]ccl|oneccl|(^|::)comm::": "",
    # PyTorch's symmetric memory
    r"multimem_|symm(etric)?_mem(ory)?::|(^|::)(barrier|put_signal|wait_signal)_kernel$": "",
    # TensorRT-LLM, FlashInfer, and any other that says what it does
    r"(?<![a-z])all_?(reduce|gather|to_?all)|(?<![a-z])reduce_?scatter|(shot|moe|custom)all_?(reduce|gather|toall)": "",
}
# Inductor names a kernel after the operators around it. A matmul that also sends is mostly a matmul. The rest only
# prepare, or finish, what another kernel sends.
_LOCAL = re.compile(
    r"^triton_(poi|red|per|tem|for|unk)_|gemm|matmul|layout|epilogue|prepare|sanitize|initiali[sz]e|copy_(in|out)"
    r"|(^|::)(rms_?(pre_post_)?norm|\w*computesendrecv|\w*cumsum|moelocal)[^:]*$"
)


def _function_of(kernel: str) -> str:
    """With its namespaces, and without its types and arguments."""
    if kernel.startswith("_Z"):
        parts, rest = [], kernel[2:].lstrip("NL")
        while length := re.match(r"\d{1,4}", rest):
            parts.append(rest[length.end() : (end := length.end() + int(length[0]))])
            rest = rest[end:].lstrip("L")
        return "::".join(part for part in parts if not part.startswith("_GLOBAL__N"))
    plain = names.operator_name(kernel).replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", plain, maxsplit=1)[0].strip().rpartition(" ")[2]


@functools.lru_cache(maxsize=4096)
def collective_of(kernel: str) -> str | None:
    """None for a kernel that computes. Empty where the name does not tell the collective."""
    function = _function_of(kernel).lower()
    if _LOCAL.search(function):
        return None
    known = next((op for pattern, op in _KNOWN.items() if re.search(pattern, function)), None)
    return None if known is None else known or names.collective_type(function)


def is_named(kernel: str, patterns: Sequence[str]) -> bool:
    """By the user, with a part of its name or a glob."""
    name = kernel.lower()
    return any(text in name or fnmatch.fnmatchcase(name, f"*{text}*") for text in map(str.lower, patterns))
