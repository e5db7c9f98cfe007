"""`.cuda()`, `.is_cuda` and `.pin_memory()`, and whose `cuda` it is: PyTorch's, or the user's own."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Literal

import libcst as cst

from trainprobe.migrate.places import Edit, Goal, Place
from trainprobe.migrate.python.preamble import Helpers
from trainprobe.migrate.python.tree import Node, Tree, dotted, last_word

_OPTIONS = {"", "device", "non_blocking", "memory_format"}

Owner = Literal["torch", "user", "unknown"]
_SETTINGS = re.compile(r"_?(\w+_)?(args|opts?|options|cfg|conf|config|flags|hparams|settings)", re.IGNORECASE)
_MAX_STEPS = 6


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    targets = [own.target for own in tree.all(cst.AssignTarget, cst.AnnAssign)]  # type: ignore[attr-defined]
    defined = {own.name.value for own in tree.all(cst.FunctionDef)} | set(map(last_word, targets))
    has_own_cuda = any(name.value in goal.own_classes for name in tree.all(cst.Name))
    has_own_cuda |= any(
        own.name.value == "cuda" and tree.enclosing(own, cst.ClassDef) for own in tree.all(cst.FunctionDef)
    )
    for node in tree.all(cst.Attribute):
        word, call = node.attr.value, tree.call_of(node)
        if word not in ("cuda", "is_cuda", "pin_memory") or bool(call) == (word == "is_cuda"):
            continue
        if tree.name(node).startswith("torch.") or (owner := owner_of(tree, goal, node.value)) == "user":
            continue
        if call and not {last_word(argument.keyword) for argument in call.args} <= _OPTIONS:
            continue
        start = tree.start(node.attr)
        if word == "pin_memory":
            if goal.to == "any" and call and not call.args and (word not in defined or owner == "torch"):
                yield pinning_place(start, _pinned(tree, node, call, helpers))
            continue
        name = ".cuda()" if call else ".is_cuda"
        place = Place(start, "error", "cuda-method", f"`{name}` needs CUDA", op=name, asks=not call)
        if owner == "unknown" and (has_own_cuda if call else word in defined):
            place.withhold(
                "warning",
                "unsure",
                "may be defined by PyTorch or by the project",
                "If it is PyTorch's, port it by hand.",
            )
        elif goal.to == "npu":
            new = word.replace("cuda", "npu")
            place.edits, place.advice = tree.replace(node.attr, new), f"Use `.{new}{'()' * bool(call)}`."
        elif call:
            place.edits, place.advice = _moved(tree, node, call, helpers), "Use `.to()` with the current device."
        else:
            place.edits, place.advice = _asked(tree, node, helpers), "Compare `.device.type` with the current device."
        yield place


def pinning_place(offset: int, edits: list[Edit]) -> Place:
    message = "pinned memory needs an accelerator"
    return Place(
        offset, "warning", "cuda-api", message, "Pin memory only if there is an accelerator.", "pin_memory", edits
    )


def _pinned(tree: Tree, method: cst.Attribute, call: cst.Call, helpers: Helpers) -> list[Edit]:
    start, end = tree.span(call)
    dot = tree.lines.text.rindex(".", start, tree.start(method.attr))
    return [Edit(start, start, start - end, f"{helpers['pinned']}("), Edit(dot, end, 0, ")")]


def _asked(tree: Tree, node: cst.Attribute, helpers: Helpers) -> list[Edit]:
    edits = tree.replace(node.attr, f"device.type == {helpers['DEVICE']}")
    is_loose = tree.is_free_standing(node) or isinstance(tree.parents[node], cst.BooleanOperation | cst.IfExp)
    return edits if is_loose else edits + tree.wrap(node, "(", ")")


def _moved(tree: Tree, method: cst.Attribute, call: cst.Call, helpers: Helpers) -> list[Edit]:
    """`.cuda(device, non_blocking)`. In `.to()` the second place is the dtype's."""
    if any(argument.star for argument in call.args) or sum(not argument.keyword for argument in call.args) > 2:
        return []
    edits, has_device = tree.replace(method.attr, "to"), False
    for number, argument in enumerate(call.args):
        name, value = last_word(argument.keyword) or ("device", "non_blocking")[number], argument.value
        if name == "device":
            has_device = True
            fallback = "" if isinstance(value, cst.Integer) else f" or {helpers['DEVICE']}"  # for None
            edits += tree.wrap(value, f"{helpers['device']}(", f"){fallback}")
        elif not argument.keyword:
            edits.append(Edit(tree.start(argument), tree.start(argument), -(1 << 20), "non_blocking="))
    if not has_device:
        start = tree.start(call.args[0]) if call.args else tree.span(call)[1] - 1
        edits.append(Edit(start, start, 0, helpers["DEVICE"] + ", " * bool(call.args)))
    return edits


def classes_with_cuda(text: str) -> list[str]:
    try:
        classes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ClassDef)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return [own.name for own in classes if any(getattr(member, "name", "") == "cuda" for member in own.body)]


def owner_of(tree: Tree, goal: Goal, receiver: Node, steps: int = 0) -> Owner:
    if steps > _MAX_STEPS:
        return "unknown"
    if _SETTINGS.fullmatch(last_word(receiver)):
        return "user"
    if isinstance(receiver, cst.Call):
        function = receiver.func
        if last_word(function) == "super":
            return _class_owner(tree, goal, tree.enclosing(receiver, cst.ClassDef), steps)
        if isinstance(function, cst.Attribute) and not tree.name(function):
            return "torch" if owner_of(tree, goal, function.value, steps + 1) == "torch" else "unknown"
        return _type_owner(tree, goal, function, steps)
    if isinstance(receiver, cst.Attribute):
        assigned = [own for own in tree.all(cst.Assign) if dotted(own.targets[0].target) == dotted(receiver)]
        return _agreed([owner_of(tree, goal, own.value, steps + 1) for own in assigned])
    if not isinstance(receiver, cst.Name):
        return "unknown"
    if receiver.value in ("self", "cls"):
        return _class_owner(tree, goal, tree.enclosing(receiver, cst.ClassDef), steps)
    if receiver.value in goal.own_classes:
        return "user"
    owners: list[Owner] = []
    for value in tree.values(receiver):
        if isinstance(value, cst.Import | cst.ClassDef):
            owners.append("user")
        elif isinstance(value, cst.Param) and value.annotation:
            owners.append(_type_owner(tree, goal, value.annotation.annotation, steps))
        elif isinstance(value, cst.Call | cst.Attribute):
            owners.append(owner_of(tree, goal, value, steps + 1))
    return _agreed(owners)


def _agreed(owners: list[Owner]) -> Owner:
    known = set(owners) - {"unknown"}
    return known.pop() if len(known) == 1 else "unknown"


def _type_owner(tree: Tree, goal: Goal, kind: Node, steps: int) -> Owner:
    if tree.name(kind).startswith("torch."):
        return "torch"
    if {last_word(kind), tree.name(kind).rpartition(".")[2]} & goal.own_classes:
        return "user"
    classes = [own for own in tree.values(kind) if isinstance(own, cst.ClassDef)] if isinstance(kind, cst.Name) else []
    return _agreed([_class_owner(tree, goal, own, steps + 1) for own in classes])


def _class_owner(tree: Tree, goal: Goal, definition: cst.ClassDef | None, steps: int) -> Owner:
    if definition is None or steps > _MAX_STEPS:
        return "unknown"
    members = (own.name.value for own in definition.body.body if isinstance(own, cst.FunctionDef))
    if not definition.bases or "cuda" in members:
        return "user"
    return _agreed([_type_owner(tree, goal, base.value, steps + 1) for base in definition.bases])
