"""Whose `cuda` it is: PyTorch's, or the user's own."""

from __future__ import annotations

import ast
import re
from typing import Literal

import libcst as cst

from trainprobe.migrate.places import Goal
from trainprobe.migrate.python.tree import Node, Tree, dotted, last_word

Owner = Literal["torch", "user", "unknown"]
_SETTINGS = re.compile(r"_?(\w+_)?(args|opts?|options|cfg|conf|config|flags|hparams|settings)", re.IGNORECASE)
_MAX_STEPS = 6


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
