"""Devices given by number. PyTorch takes a number for its accelerator's, so only the CPU needs an edit."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from trainprobe.migrate.places import Edit, Goal, Place
from trainprobe.migrate.python.preamble import Helpers
from trainprobe.migrate.python.tree import Node, Tree, dotted, keyword, last_word, string_of

_NUMBER = re.compile(r"(?i)(.*_)?(rank|gpu|(gpu|dev|device)_i(d|dx|ndex))")
_ONLY_FOR_ACCELERATORS = {
    "DistributedDataParallel": ("device_ids", "output_device"),
    "barrier": ("device_ids",),
    "init_process_group": ("device_id",),
}


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    def place(value: Node, op: str, edits: list[Edit]) -> Place:
        message = f"`{op}` is given the index of an accelerator"
        return Place(tree.start(value), "warning", "device-index", message, "Pass no index on a CPU.", op, edits)

    if goal.to != "any":
        return
    device = helpers["DEVICE"]
    for call in tree.all(cst.Call):
        name, method = tree.name(call.func), last_word(call.func)
        is_torch = name.startswith("torch.") and not name.startswith(("torch.cuda.", "torch.npu."))
        for option in _ONLY_FOR_ACCELERATORS.get(name.rpartition(".")[2], ()) if is_torch else ():
            value = keyword(call, option)
            if value and last_word(value) != "None" and f'{device} == "cpu"' not in tree.text(value):
                yield place(value, option, tree.wrap(value, f'None if {device} == "cpu" else ', ""))
        is_method = isinstance(call.func, cst.Attribute) and not name and re.fullmatch(r"to|to_empty|new_\w+", method)
        if not (is_torch or is_method):
            continue
        values = [keyword(call, "device"), keyword(call, "map_location")]
        is_first = (is_method and method == "to") or (name == "torch.device" and len(call.args) == 1)
        if is_first and call.args and not call.args[0].keyword and not call.args[0].star:
            values.append(call.args[0].value)
        for value in values:
            if value and _is_number(tree, value):
                yield place(value, name or f".{method}()", tree.wrap(value, f"{helpers['device']}(", ")"))


def _is_number(tree: Tree, value: Node, *, follows: bool = True) -> bool:
    """A likely one: the edit lets anything else pass."""
    if isinstance(value, cst.BinaryOperation):
        return not string_of(value.left) and _is_number(tree, value.left, follows=follows)
    if isinstance(value, cst.Call):
        return last_word(value.func) == "int" or bool(_NUMBER.fullmatch(last_word(value.func)))
    if isinstance(value, cst.Integer) or _NUMBER.fullmatch(last_word(value)):
        return True
    assigned: list[Node] = []
    if follows and isinstance(value, cst.Name):
        assigned = tree.values(value)
    elif follows and isinstance(value, cst.Attribute):
        assigned = [own.value for own in tree.all(cst.Assign) if dotted(own.targets[0].target) == dotted(value)]
    return any(_is_number(tree, own, follows=False) for own in assigned)
