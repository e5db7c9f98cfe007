"""Options that need CUDA, as Python gives them: keywords, assignments and a dict's entries."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from trainprobe.migrate.cuda_names import library_of
from trainprobe.migrate.cuda_options import option_place
from trainprobe.migrate.places import Goal, Place
from trainprobe.migrate.python.preamble import Helpers
from trainprobe.migrate.python.tree import Node, Tree, keyword, last_word, string_of
from trainprobe.migrate.shell import listed_in_script

_COUNTS = ("num_gpus", "use_gpu", "GPU", "gpus")  # these ask for something only as a library's argument


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    yield from _commands(tree, goal)
    for call in tree.all(cst.Call):  # an optimizer's class, from a library that is not listed as CUDA's
        name = tree.name(call.func)
        if (
            name
            and not library_of(name)
            and (place := option_place("", last_word(call.func), tree.start(call), "", goal))
        ):
            yield place
    for name, holder, value in _pairs(tree):
        for node in (value.body, value.orelse) if isinstance(value, cst.IfExp) else (value,):
            is_count = name.rpartition(".")[2].lstrip("-").replace("-", "_").startswith(_COUNTS)
            if is_count and not _reaches_a_library(tree, holder):
                continue
            is_literal = isinstance(node, cst.Integer | cst.Float) or last_word(node) in ("True", "False", "None")
            spelled = string_of(node) or (tree.text(node) if is_literal or is_count else "")
            is_a_member = spelled == name.lower()  # of an enumeration
            if (
                spelled
                and not is_a_member
                and (place := option_place(name, spelled, tree.start(node), tree.lines.text, goal))
            ):
                if any(
                    isinstance(outer, cst.If | cst.IfExp | cst.Try) and not _is_main(outer)
                    for outer in tree.ancestors(node)
                ):
                    place.severity, place.message = "warning", f"{place.message} (it may be optional here)"
                yield place


def _commands(tree: Tree, goal: Goal) -> Iterator[Place]:
    """Launches that the code starts through a shell."""
    for node in tree.all(cst.SimpleString, cst.FormattedString):
        call = tree.enclosing(node, cst.Call)
        if call and re.match(r"subprocess\.|os\.(system|popen)", tree.name(call.func)) and " --" in tree.text(node):
            start, end = tree.span(node)
            yield from listed_in_script(
                tree.lines.text, start + len(node.prefix + node.quote), end - len(node.quote), goal
            )


def _is_main(node: Node) -> bool:
    return last_word(getattr(getattr(node, "test", None), "left", None)) == "__name__"


def _reaches_a_library(tree: Tree, holder: Node) -> bool:
    call = tree.enclosing(holder, cst.Call)
    if isinstance(holder, cst.DictElement):
        return string_of(holder.key) in ("GPU", "num_gpus") or (call is not None and last_word(call.func) == "run")
    if not isinstance(holder, cst.Arg) or call is None:
        return False
    return tree.name(call.func).startswith("ray.") or last_word(call.func) in (
        "options",
        "Trainer",
        "update_parameters",
    )


def _pairs(tree: Tree) -> Iterator[tuple[str, Node, Node]]:
    for argument in tree.all(cst.Arg):
        call = tree.parents[argument]
        if not isinstance(call, cst.Call) or not argument.keyword:
            continue
        name = argument.keyword.value
        if name == "default" and argument is not call.args[0]:
            name = string_of(keyword(call, "dest") or call.args[0].value) or name
        yield name, argument, argument.value
    for entry in tree.all(cst.DictElement):
        yield string_of(entry.key), entry, entry.value
    for assignment in tree.all(cst.Assign):
        target = assignment.targets[0].target
        index = getattr(target.slice[0].slice, "value", None) if isinstance(target, cst.Subscript) else None
        yield string_of(index) or last_word(target), assignment, assignment.value
    for annotated in tree.all(cst.AnnAssign):
        if annotated.value:
            yield last_word(annotated.target), annotated, annotated.value
    for parameter in tree.all(cst.Param):
        if parameter.default:
            yield parameter.name.value, parameter, parameter.default
