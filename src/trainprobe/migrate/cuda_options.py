"""Libraries' options that only CUDA can honour, and requests for GPUs, in any kind of file. No edit fixes them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.migrate.places import Goal, Place

# In lower case, a text without any of these has no such option.
MENTIONS = (
    r"gpu|flash|fa[23]\b|[48]_?bit|paged_|bnb|bitsandbytes|apex|tf32|xformers|liger|unsloth|qlora|fp8|quantization_bit"
    r"|transformer.engine|accelerators|nvcr\.io"
)
# The same for Python, where `gpu` and `flash` are parts of many names.
MENTIONS_IN_PYTHON = (
    r"flash_att\w*['\"]|flash_att\w* ?[=:] ?(?:true|bool|['\"1])|-attn|-attention|[48]_?bit|paged_(?:ad|li)|bnb['\"]"
    r"|bitsandbytes\.|apex\w*['\"]|tf32|xformers|_liger|-liger|unsloth|qlora['\"]|['\"]fp8['\"]|quantization.bit"
    r"|['\"]transformer.engine|num.gpus|use.gpu|gpus_per_\w+=|gpus ?=|gpus?['\"]|accelerators|nvcr\.io"
)


class _Option(NamedTuple):
    name: str
    value: str
    advice: str
    code: str = "cuda-option"
    context: str = ""  # what the file must mention, where other programs use the name for any device


_ON = r"true|yes|on|1"
_SOME = r"(?!0*\.?0*$|none$|null$|false$).+"
_SMALL_OPTIMIZER = r"paged_(adam|lion|adem)\w*|\w*(adam|lion|mix|prop)\w*([48]_?bit|bnb)\w*"
_SDPA = "Use `sdpa`. Only some releases of Transformers map this option to Ascend's own kernel."
_BITSANDBYTES = "It comes from bitsandbytes. Use a build with an Ascend back end, or"
_RAY = 'Ray does not count an NPU as a GPU. Ask for `resources={"NPU": N}`.'
_BY_NAME = "Ask for NPUs by their resource name on the new cluster, as in `--gres=npu:8`."
_REQUEST = "gpu-request"
_OPTIONS = (
    _Option(r".*", r"flash_attention_[234]|kernels-community/.*flash-attn.*", _SDPA),
    _Option(r"(use_)?flash_att(n|ention)(_2)?", rf"{_ON}|fa[23]", _SDPA),
    _Option(r"(enable_|use_)?xformers(_\w*attention)?", _ON, _SDPA),
    _Option(r"attn_impl\w*", r"xformers", _SDPA),
    _Option(r".*", _SMALL_OPTIMIZER, f"{_BITSANDBYTES} use `adamw_torch`."),
    _Option(r"(use_)?8bit_adam", _ON, f"{_BITSANDBYTES} use `adamw_torch`."),
    _Option(
        r"(load_in_|use_)[48]bit|quantization_bit|adapter",
        rf"{_ON}|4|8|qlora",
        f"{_BITSANDBYTES} load the model in bfloat16.",
    ),
    _Option(r"_target_|class_path|_component_", r"bitsandbytes\..*", f"{_BITSANDBYTES} use a class of PyTorch."),
    _Option(
        r"optim\w*|half_precision_backend|amp_backend",
        r"\w*apex\w*",
        "Use PyTorch's implementation, or `torch_npu.optim`.",
    ),
    _Option(r"tf32", _ON, "Turn it off. The equivalent on Ascend is `torch.npu.matmul.allow_hf32`."),
    _Option(r"(use|enable)_(liger(_kernel)?|unsloth)", _ON, "Its kernels are written for GPUs. Turn it off."),
    _Option(
        r"(mixed_)?precision|transformer_impl",
        r"fp8|transformer.engine.*",
        "Use bfloat16, and layers that are not Transformer Engine's.",
    ),
    _Option(r"accelerator", r"gpu|cuda", "Lightning has no built-in NPU support. Pass an `Accelerator` for the NPU."),
    _Option(r"distributed_type", r"multi_gpu", "Use `MULTI_NPU`, or run `accelerate config` on the new machine."),
    _Option(r"gpus", r"-?[1-9]\d*", "Pass an `Accelerator` for the NPU, and set `devices`.", context=r"lightning"),
    _Option(r"(entrypoint_)?num_gpus(_per_\w+)?|use_gpu", _SOME, _RAY, _REQUEST, r"\bray\b|rayStartParams"),
    _Option(r"(slurm_)?gpus_per_(node|task)", _SOME, _BY_NAME, _REQUEST, r"submitit"),
    _Option(r"gpu", r"[\d.]*[1-9][\d.]*", _RAY, _REQUEST, r"\bray\b|available_node_types"),
    _Option(r"(nvidia|amd)\.com/(gpu|mig_.*)", _SOME, "Ask for NPUs, as with `huawei.com/Ascend910`.", _REQUEST),
    _Option(r"accelerators", r"[abhltv]\d{1,3}.*", "Choose a machine type with NPUs.", _REQUEST),
    _Option(r"driver|runtime(_?class_?name)?", r"nvidia", "Use Ascend's container runtime.", _REQUEST),
    _Option(
        r"(container_)?image|from", r".*(nvcr\.io|nvidia/|[-:]cuda).*", "Use an image that contains CANN.", _REQUEST
    ),
)
_WORD = r"""[^\s"'\\;)]+"""
_IN_COMMAND = re.compile(
    rf"""(?<![\w.-])(?:--(?P<long>[\w.-]+)(?:(?:=|(?:[ \t]|\\\r?\n)+)["']?(?P<value>(?!--){_WORD}))?"""
    rf"""|(?P<key>[\w.]+)=(?=["']?(?P<given>{_WORD})))"""
)
_SUBMITS = r"srun|sbatch|salloc|qsub|bsub|docker run|podman run"
# Up to the program, whose own options are not the scheduler's.
_SCHEDULED = re.compile(
    rf"(?m)(?:^[ \t]*#(?:SBATCH|PBS|BSUB)|^(?![ \t]*echo )[^#\n]*?\b(?:{_SUBMITS}))\b"
    r"(?:(?!python|torchrun|deepspeed|\.py\b|\.sh\b| #)(?:\\\r?\n|.)){0,2000}"
)
_ASKS_FOR_GPUS = re.compile(
    r"""(?<![\w-])(?:--gres[= ]+["']?(?:\S*,)?gpu(?!\S*:0\b)|(?:--gpus(?:-per-\w+)?[= ]|-G ?|-gpu )(?!0\b))"""
    r"|(?:\bngpus|:gpus)=(?!0\b)"
)


def option_place(name: str, value: str, offset: int, text: str, goal: Goal) -> Place | None:
    """`text` is the whole file. A flag has the value `true`."""
    if not re.search(MENTIONS + "|cuda|nvidia", f"{name} {value}".lower()) or len(value) > 200:
        return None
    shown = name.lstrip("-") if "/" in name else name.lstrip("-").rpartition(".")[2]
    for option in _OPTIONS:
        is_named = re.fullmatch(option.name, shown.lower().replace("-", "_"))
        if is_named and re.fullmatch(option.value, value.lower()) and _mentions(option.context, text):
            what = value if option.name == ".*" else f"{shown}={value}"
            return _place(option.code, what, option.advice, offset, goal)
    return None


def _mentions(context: str, text: str) -> bool:
    """Not as a word of a vocabulary, which has a number."""
    return not context or bool(re.search(rf'(?:{context})(?!": ?\d)', text))


def _place(code: str, what: str, advice: str, offset: int, goal: Goal) -> Place:
    if code != _REQUEST:
        return Place(offset, "error", code, f"`{what}` needs CUDA", advice, what)
    # With `--to any`, a job file is still written for one kind of machine.
    return Place(offset, "error" if goal.to == "npu" else "warning", code, f"`{what}` asks for GPUs", advice, what)


def command_places(text: str, start: int, end: int, goal: Goal) -> Iterator[Place]:
    """In the commands of `text[start:end]`."""
    for found in _IN_COMMAND.finditer(text, start, end):
        name, value = found["long"] or found["key"], found["value"] or found["given"] or "true"
        is_of_deepspeed = "num_gpus" in name  # Ray's command spells it with a hyphen
        if not is_of_deepspeed and (place := option_place(name, value, found.start(), text, goal)):
            yield place


def scheduler_places(text: str, goal: Goal) -> Iterator[Place]:
    for command in _SCHEDULED.finditer(text) if re.search("gpu|-G", text) else ():
        if found := _ASKS_FOR_GPUS.search(text, *command.span()):
            yield _place(_REQUEST, found[0].strip(" =:"), _BY_NAME, found.start(), goal)
