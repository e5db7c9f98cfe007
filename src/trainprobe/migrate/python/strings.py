"""Strings that are a device, a back end or a tensor type. Their use tells them from those that only mention CUDA."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from trainprobe.migrate.places import Edit, Goal, Place
from trainprobe.migrate.python import roles
from trainprobe.migrate.python.preamble import Helpers
from trainprobe.migrate.python.tree import Node, Tree, last_word, string_of

_DEVICE = re.compile(r"cuda(:(\d*|%[dis]|\{\w*\}))?")
_BACKENDS = re.compile(r"(?i)nccl|(cpu:gloo,)?cuda:nccl(,cpu:gloo)?")
_TENSOR_TYPE = re.compile(r"torch\.cuda\.(\w+Tensor)")
_ONLY_WORDS = re.compile(
    r"print|debug|info|warn|warning|error|log|write|(has|get|set)attr|add_argument|\w*(Error|Exception)|skip\w*"
)
_String = cst.SimpleString | cst.FormattedString


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    strings: list[_String] = [*tree.all(cst.SimpleString), *tree.all(cst.FormattedString)]
    for node in strings:
        value = _template(node)
        if _DEVICE.fullmatch(value):
            role, code, message, word = roles.DEVICE, "cuda-device", "the device is cuda", "cuda"
        elif _BACKENDS.fullmatch(value):
            role, code, message, word = roles.BACKEND, "nccl-backend", "the back end is nccl", "nccl"
        elif _TENSOR_TYPE.fullmatch(value):
            role, code, message, word = roles.TENSOR_TYPE, "cuda-device", f"{value} needs CUDA", value
        else:
            continue
        place = Place(tree.start(node), "error", code, message, op=word, asks=_is_compared(tree, node))
        if not roles.has_role(tree, node, role):
            if not _is_only_a_word(tree, node):
                advice = "If it reaches PyTorch as one, port it by hand."
                place.withhold("warning", "unsure", "may name a device or a back end here", advice)
                yield place
            continue
        if goal.to == "npu":
            place.edits, place.advice = _for_npu(tree, node), f"Use {_on_npu(word)}."
        else:
            place.edits, place.advice = _for_any(tree, node, value, helpers), "Use that of the device at hand."
        yield place


def _template(node: _String) -> str:
    if isinstance(node, cst.SimpleString):
        return string_of(node)
    return "".join(part.value if isinstance(part, cst.FormattedStringText) else "{}" for part in node.parts)


def _is_compared(tree: Tree, node: Node) -> bool:
    for outer in tree.ancestors(node):
        if not isinstance(outer, cst.Element | cst.Tuple | cst.List | cst.Set | cst.Arg):
            is_prefix = isinstance(outer, cst.Call) and last_word(outer.func) == "startswith"
            return is_prefix or isinstance(outer, cst.Comparison | cst.ComparisonTarget)
    return False


def _is_only_a_word(tree: Tree, node: Node) -> bool:
    call = tree.enclosing(node, cst.Call)
    is_said = call is not None and bool(_ONLY_WORDS.fullmatch(last_word(call.func)))
    return is_said or isinstance(tree.parents[node], cst.Expr | cst.ConcatenatedString)


def _on_npu(text: str) -> str:
    return re.sub(r"(?i)nccl", "hccl", text.replace("cuda", "npu"))


def _for_npu(tree: Tree, node: _String) -> list[Edit]:
    start, words = tree.start(node), tree.text(node).partition("{")[0]
    return [Edit(start, start + len(words), 0, _on_npu(words))]


def _for_any(tree: Tree, node: _String, value: str, helpers: Helpers) -> list[Edit]:
    device, parent = helpers["DEVICE"], tree.parents[node]
    is_nested = tree.enclosing(node, cst.FormattedString) is not None  # where quotes cannot be added
    if isinstance(parent, cst.MatchValue):
        return []
    if value.lower() == "nccl":
        return tree.replace(node, helpers["BACKEND"])
    if value == "cuda":
        return _with_index(tree, node, helpers) or tree.replace(node, device)
    if value[5:].isdigit():
        return tree.replace(node, f"{helpers['device']}({int(value[5:])})")
    if index := _index_of(tree, node, value):
        (start, end), (first, last) = tree.span(index[0]), tree.span(index[1])
        return [Edit(start, first, 0, f"{helpers['device']}("), Edit(last, end, 0, ")")]
    if is_nested:
        return []
    if kind := _TENSOR_TYPE.fullmatch(value):
        return tree.replace(node, f'{helpers["tensor_type"]}("{kind[1]}")')
    if _BACKENDS.fullmatch(value):
        both = f'f"{"cpu:gloo," * ("gloo" in value)}{{{device}}}:{{{helpers["BACKEND"]}}}"'
        return tree.replace(node, f'("gloo" if {device} == "cpu" else {both})')
    return tree.replace(node, f'f"{{{device}}}:"') if value == "cuda:" and _is_compared(tree, node) else []


def _with_index(tree: Tree, node: _String, helpers: Helpers) -> list[Edit]:
    """`torch.device("cuda", rank)`: the CPU takes no index."""
    call = tree.parents.get(tree.parents[node])
    if not (isinstance(call, cst.Call) and tree.name(call.func) == "torch.device" and len(call.args) == 2):
        return []
    index = call.args[1].value
    if call.args[0].value is not node or call.args[0].keyword or index.lpar:
        return []
    end = tree.span(index)[1]
    fallback = "" if isinstance(index, cst.Integer) else f" or {helpers['DEVICE']}"
    opening = Edit(tree.start(node), tree.start(index), 0, f"{helpers['device']}(")
    return [opening, Edit(end, end, 1 << 20, f"){fallback}")]


def _index_of(tree: Tree, node: _String, value: str) -> tuple[Node, Node] | None:
    """The expression that makes "cuda:N", and its N."""
    parent = tree.parents[node]
    if isinstance(node, cst.FormattedString):
        field = node.parts[-1]
        return (node, field.expression) if isinstance(field, cst.FormattedStringExpression) else None
    if isinstance(parent, cst.BinaryOperation) and parent.left is node:
        operator = cst.Add if value == "cuda:" else cst.Modulo
        is_plain = isinstance(parent.operator, operator) and not isinstance(parent.right, cst.Tuple)
        return (parent, parent.right) if is_plain else None
    call = tree.call_of(parent) if last_word(parent) == "format" else None
    return (call, call.args[0].value) if call and len(call.args) == 1 and not call.args[0].star else None
