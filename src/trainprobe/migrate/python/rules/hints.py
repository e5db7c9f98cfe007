"""What works on an NPU, but slowly: patterns that have a fused operator, and shapes that depend on data."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from trainprobe.migrate.places import Goal, Place
from trainprobe.migrate.python.preamble import Helpers
from trainprobe.migrate.python.tree import Node, Tree, descendants, keyword, last_word, string_of

FUSED = {
    "RMS norm": "torch_npu.npu_rms_norm",
    "SwiGLU": "torch_npu.npu_swiglu",
    "rotary embedding": "torch_npu.npu_rotary_mul",
    "attention": "torch_npu.npu_fusion_attention",
    "torch.optim.AdamW": "torch_npu.optim.NpuFusedAdamW",
    "torch.optim.Adam": "torch_npu.optim.NpuFusedAdam",
    "torch.optim.SGD": "torch_npu.optim.NpuFusedSGD",
}
_SIZED_BY_DATA = ("nonzero", "unique", "masked_select", "argwhere")
_MATRIX_PRODUCT = re.compile(r"\b(matmul|bmm|baddbmm|einsum)\(|[\w)] @ ")
_FIXED_SIZE = "Each new shape costs time on an NPU. Keep the size fixed, with a mask or with padding."
_MEAN_SQUARE = re.compile(
    r"(pow\((\w+, *)?2(\.0)?\)|\*\* ?2\)|square\(\w*\))\.mean\(|mean\([^\n]*(\*\* ?2|pow\(|square)"
)


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    for node, pattern in _patterns(tree):
        message = f"{pattern} has a fused operator on Ascend"
        yield Place(tree.start(node), "info", "fused-operator", message, f"Try `{FUSED[pattern]}`.", pattern)
    for node, cause in _dynamic_shapes(tree):
        yield Place(tree.start(node), "info", "dynamic-shape", f"{cause} makes tensor shapes vary", _FIXED_SIZE, cause)


def _is_product(node: Node) -> bool:
    return isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Multiply)


def _words(node: Node) -> set[str]:
    return {word for own in descendants(node) if isinstance(own, cst.Name) for word in own.value.split("_")}


def _patterns(tree: Tree) -> Iterator[tuple[Node, str]]:
    for call in tree.all(cst.Call):
        name, word = tree.name(call.func), last_word(call.func)
        function = tree.enclosing(call, cst.FunctionDef) if word in ("rsqrt", "softmax") else None
        if name in FUSED:
            yield call, name
        elif name == "torch.nn.functional.silu" and _is_product(tree.parents[call]):
            yield call, "SwiGLU"
        elif function and word == "rsqrt":
            code = tree.code_of(function)
            if _MEAN_SQUARE.search(code) and code.count("mean(") == 1:  # a layer norm takes two
                yield call, "RMS norm"
        elif function:
            code = tree.code_of(function)
            if len(_MATRIX_PRODUCT.findall(code)) > 1 and re.search(r"transpose|\.m?T\b|einsum", code):
                yield call, "attention"
    for node in tree.all(cst.BinaryOperation):
        if isinstance(node.operator, cst.Add) and _is_product(node.left) and _is_product(node.right):
            left, right = _words(node.left), _words(node.right)
            if "cos" in left and "sin" in right and right & {"rotate", "rotated", "rot"}:
                yield node, "rotary embedding"


def _dynamic_shapes(tree: Tree) -> Iterator[tuple[Node, str]]:
    uses_torch = bool(re.search(r"\btorch\b", tree.lines.text))
    for call in tree.all(cst.Call):
        name, word, padding = tree.name(call.func), last_word(call.func), keyword(call, "padding")
        is_method = uses_torch and isinstance(call.func, cst.Attribute) and not name
        if word in _SIZED_BY_DATA and (is_method or name.startswith("torch.")):
            yield call, word
        elif name == "torch.where" and len(call.args) == 1:
            yield call, "where with one argument"
        elif (
            name == "torch.nn.utils.rnn.pad_sequence" or "longest" in string_of(padding) or last_word(padding) == "True"
        ):
            yield call, "padding to the longest sample"
        elif re.fullmatch(r"torch\.utils\.data.*\.DataLoader", name):
            settled = (own.star or last_word(own.keyword) in ("drop_last", "batch_sampler") for own in call.args)
            if not any(settled):
                yield call, "a loader's short last batch"
    for index in tree.all(cst.Index) if uses_torch else ():
        if isinstance(index.value, cst.Comparison) and not tree.enclosing(index, cst.AssignTarget):
            yield index.value, "indexing with a mask"
