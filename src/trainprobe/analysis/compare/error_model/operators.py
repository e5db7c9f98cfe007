"""Operators by the way that they pass an error on."""

from __future__ import annotations

import enum
import functools
import re

from trainprobe.analysis.compare.align.mindspore_names import pytorch_name

_SYNONYMS = {
    "true_divide": "div", "truediv": "div", "divide": "div", "multiply": "mul", "subtract": "sub",
    "concat": "cat", "concatenate": "cat", "view": "reshape", "clip": "clamp", "swish": "silu",
    "log_sigmoid": "logsigmoid",
    "vector_norm": "norm", "radd": "add", "rmul": "mul", "iadd": "add", "imul": "mul", "isub": "sub",
    "itruediv": "div", "mm": "matmul", "bmm": "matmul", "cuda": "to", "npu": "to", "cpu": "to", "xpu": "to",
    "float": "to", "half": "to", "bfloat16": "to", "double": "to", "type": "to", "type_as": "to", "bool": "to",
    # Modules, which stand for their operator when only modules are recorded.
    "layernorm": "layer_norm", "groupnorm": "group_norm", "rmsnorm": "rms_norm", "logsoftmax": "log_softmax",
    "batchnorm1d": "batch_norm", "batchnorm2d": "batch_norm", "batchnorm3d": "batch_norm",
    "crossentropyloss": "cross_entropy", "leakyrelu": "leaky_relu",
    **{f"{kind}{gap}pool{axes}d": f"{kind}_pool" for kind in ("max", "avg") for gap in ("", "_") for axes in "123"},
}  # fmt: skip


class Family(enum.Enum):
    """Each value matches the canonical names of the family's operators."""

    MOVE = (
        "reshape(_as)?|view_as|transpose|swapaxes|permute|movedim|m?t|(un)?squeeze|expand(_as)?|broadcast_to"
        "|(un)?flatten|contiguous|clone|copy|to|detach|data|split|chunk|unbind|narrow|select|roll|flip|neg|pixel_(un)?shuffle|unfold|diagonal|rearrange"
        "|repeat(_interleave)?|tile|where|masked_fill|tri[lu]|identity|zero|fill|.*_like|new_.*"
    )
    JOIN = "cat|[hv]?stack|pad|setitem|scatter|index_put|index_copy|masked_scatter|memory written in place"
    GATHER = "getitem|embedding|gather|index_select|take(_along_dim)?|masked_select"
    KINK = (
        "relu6?|leaky_relu|hardtanh|threshold|abs|clamp(_min|_max)?|a?max|a?min|maximum|minimum|.*max_pool.*|topk|sort"
    )
    ADD = "add|r?sub"
    SCATTER_ADD = "index_add|scatter_add"
    SUM = "sum|cumsum|norm|logsumexp"
    MEAN = "mean|.*avg_?pool.*|nll_loss"
    MULTIPLY = "mul|outer|dropout.?d?|square|pow"
    DIVIDE = "r?div|reciprocal|r?sqrt|log|log2|log10|log1p"
    SMOOTH = "gelu|silu|mish|tanh|sigmoid|softplus|logsigmoid|elu|erf|sin|cos"
    EXP = "exp"
    PRODUCT = "linear|r?matmul|addmm|baddbmm|conv(_transpose)?[123]d|einsum|dot|mv|grouped_mm"
    SOFTMAX = "softmax"
    LOG_SOFTMAX = "log_softmax"
    CROSS_ENTROPY = "cross_entropy"
    LOG_SPACE = "ctc_loss|rnnt_loss|logcumsumexp"
    DISTANCE = "(mse|l1|smooth_l1|huber)_loss"
    NORMALISE = "(layer|rms|group|batch|instance)_norm|normalize"
    ATTENTION = "scaled_dot_product_attention"
    OTHER = ".*"


@functools.cache
def canonical(op: str) -> str:
    """One name for torch.add, Tensor.add_, Tensor.__iadd__ and torch._foreach_add, and for MindSpore's."""
    if op.startswith("mindspore.") and not op.startswith("mindspore.jit("):
        name = pytorch_name(op)
        return _SYNONYMS.get(name, name)
    if not op.startswith("torch.") or op.startswith(("torch.ops.", "torch.compile")):
        return op.split(".")[3].strip("_") if op.startswith("torch.ops.aten.") else op
    name = op.rpartition(".")[2].lower().removeprefix("_foreach_").strip("_")
    return _SYNONYMS.get(name, name)


@functools.cache
def family(op: str) -> Family:
    name = canonical(op)
    return next(member for member in Family if re.fullmatch(member.value, name, re.DOTALL))


def may_reorder_ties(op: str) -> bool:
    """Equal values have no one right order, so these may differ even on identical inputs."""
    return bool(re.fullmatch("topk|sort|argsort|max|min|median|mode|kthvalue|.*max_pool.*", canonical(op)))


@functools.cache
def is_ill_conditioned(op: str) -> bool:
    """These can amplify an error without limit, by values that no fingerprint shows."""
    pattern = (
        "[cp]dist|p?inv(erse|_ex)?|solve(_ex)?|cholesky.*|eig.*|svd.*|qr|(s?log)?det|lstsq|lu.*|matrix_(exp|power)"
        "|a(rc)?(cos|sin|cosh|tanh|tan2)|tan|logit|erfinv|remainder|fmod|frac|angle"
    )
    return bool(re.fullmatch(pattern, canonical(op)))


def has_kink(nodes: list[str]) -> bool | None:
    """Whether autograd nodes include one whose derivative jumps. None if one hides what it does."""
    text = " ".join(map(str, nodes))
    if re.search("Relu|Threshold|Hardtanh|Hard|Abs|Clamp|Max|Min|Amax|Amin|Topk|Sort|Where", text):
        return True
    return None if re.search("Compiled|Differentiable", text) else False
