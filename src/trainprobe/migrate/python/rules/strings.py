"""Strings that are a device, a back end or a tensor type. Their use tells them from those that only mention CUDA."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from trainprobe.findings import Severity
from trainprobe.migrate.cuda_names import is_named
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
_OF_TEXT = ("join", "format", "replace", "split", "find", "count", "endswith", "append", "Path", "glob")
_String = cst.SimpleString | cst.FormattedString


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    strings: list[_String] = [*tree.all(cst.SimpleString), *tree.all(cst.FormattedString)]
    for node in strings:
        value = _template(node)
        if named := _by_name(tree, node, value):
            yield named
            continue
        if _DEVICE.fullmatch(value):
            role, code, message, word = roles.DEVICE, "cuda-device", "the device is `cuda`", "cuda"
        elif _BACKENDS.fullmatch(value):
            role, code, message, word = roles.BACKEND, "nccl-backend", "the back end is `nccl`", "nccl"
        elif _TENSOR_TYPE.fullmatch(value):
            role, code, message, word = roles.TENSOR_TYPE, "cuda-device", f"`{value}` needs CUDA", value
        else:
            continue
        place = Place(tree.start(node), "error", code, message, op=word, asks=_is_compared(tree, node))
        if _is_a_key(tree, node):
            yield from _missing_entry(tree, node, role)
            continue
        is_only_a_word = _is_only_a_word(tree, node)
        is_chosen = not is_only_a_word and roles.is_chosen_as(tree, node, role, goal.device_names)
        if not (is_chosen or roles.has_role(tree, node, role)):
            if not is_only_a_word:
                advice = "If PyTorch receives it as a device or a back end, port it by hand."
                severity: Severity = "error" if _may_decide(tree, node) else "warning"
                place.withhold(severity, "unsure", "may name a device or a back end here", advice)
                yield place
            continue
        if goal.to == "npu":
            place.edits, place.advice = _for_npu(tree, node), f"Use `{_on_npu(word)}`."
        else:
            place.edits, place.advice = _for_any(tree, node, value, helpers), "Use the value for the current device."
        yield place


def _by_name(tree: Tree, node: Node, value: str) -> Place | None:
    """CUDA's module or ONNX Runtime's provider, asked for by a string."""
    call = tree.enclosing(node, cst.Call) if value in ("cuda", "CUDAExecutionProvider") else None
    if call and re.match(r"getattr\(torch, ?.cuda.[,)]", tree.text(call)) and "npu" not in tree.lines.text:
        return Place(tree.start(node), "error", "cuda-api", "`torch.cuda` needs CUDA", "Port it by hand.", "torch.cuda")
    is_listed = value == "CUDAExecutionProvider" and isinstance(tree.parents[node], cst.Element)
    if is_listed and not _is_compared(tree, node) and "CANNExecutionProvider" not in tree.lines.text:
        advice = "Add `CANNExecutionProvider`. Without it, the model runs on the CPU."
        return Place(tree.start(node), "error", "cuda-option", f"`{value}` needs CUDA", advice, value)
    return None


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


def _is_a_key(tree: Tree, node: Node) -> bool:
    """As in `state["cuda"]`, which may keep its name on any device."""
    parent = tree.parents[node]
    if isinstance(parent, cst.Arg) and isinstance(call := tree.parents[parent], cst.Call):
        is_method = isinstance(call.func, cst.Attribute) and last_word(call.func) in ("get", "pop", "setdefault")
        return is_method and call.args[0] is parent
    if isinstance(parent, cst.Comparison) and isinstance(parent.comparisons[0].operator, cst.In | cst.NotIn):
        return bool(re.search(rf"\[{re.escape(tree.text(node))}\]", tree.lines.text)) and not roles.has_role(
            tree, node, roles.DEVICE
        )
    return isinstance(parent, cst.Index) or (isinstance(parent, cst.DictElement) and parent.key is node)


def _missing_entry(tree: Tree, node: Node, role: roles.Role) -> Iterator[Place]:
    """A table that is looked up by the device's type fails on a device that it lacks."""
    entry = tree.parents[node]
    table = tree.parents[entry]
    if not isinstance(table, cst.Dict) or {"npu", "hccl"} & {
        string_of(getattr(own, "key", None)) for own in table.elements
    }:
        return
    name = (roles.receiver(tree, table) or ("",))[0]
    lookups = re.findall(rf"\b{name}(?:\[|\.get\()([\w.]+)", tree.lines.text) if name else []
    lookups += re.findall(r"^(?:\[|\.get\()([\w.]+)", tree.lines.text[(end := tree.span(table)[1]) : end + 200])
    if any(is_named(role.names, word) for lookup in lookups for word in lookup.split(".")):
        message = f"this dict is indexed by device, and has an entry for `{string_of(node)}` but none for an NPU"
        yield Place(tree.start(node), "error", "cuda-branch", message, "Add an entry for the NPU.", string_of(node))


def _may_decide(tree: Tree, node: Node) -> bool:
    """Whether the port may be wrong with it. A label, an item of a list and another library's device may stay."""
    received = roles.receiver(tree, node)
    if roles.is_foreign(tree, node) or (received and is_named(roles.LABEL, received[0])):
        return False
    if _is_compared(tree, node):
        return True
    parent = tree.parents[node]
    if isinstance(parent, cst.DictElement):
        return string_of(parent.key) != "cuda"  # that entry is CUDA's own
    if isinstance(parent, cst.Arg):
        is_text = last_word(getattr(tree.parents[parent], "func", None)) in _OF_TEXT
        return not (is_text or is_named(roles.LABEL, last_word(parent.keyword)))
    return not isinstance(parent, cst.Element | cst.BinaryOperation)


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
