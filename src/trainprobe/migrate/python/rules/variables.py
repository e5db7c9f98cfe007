"""Environment variables that Python code sets or reads."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from trainprobe.migrate.cuda_names import VARIABLE, ascend_variable, variable_place
from trainprobe.migrate.places import Edit, Goal, Place
from trainprobe.migrate.python.preamble import Helpers
from trainprobe.migrate.python.tree import Node, Tree, last_word, string_of


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    named = [node for node in tree.all(cst.SimpleString) if VARIABLE.fullmatch(string_of(node))]
    # To rename only some of a variable's mentions would separate a reader from its writer.
    unsure = {string_of(node) for node in named if not _is_variable(tree, node)}
    for node in named:
        name = string_of(node)
        place = variable_place(name, tree.start(node) + len(node.prefix + node.quote), tree.lines.text, goal)
        if place is None or not _is_variable(tree, node):
            continue
        if name in unsure:
            place.edits = []
        if goal.to == "any" and (twin := ascend_variable(name, goal)):
            target = tree.enclosing(node, cst.AssignTarget)
            if target is not None and isinstance(tree.parents[node], cst.Index):
                end = tree.span(target.target)[1]
                place.edits = [Edit(end, end, 0, f" = {tree.text(target.target).replace(name, twin)}")]
        yield place


def _is_environment(tree: Tree, node: Node) -> bool:
    is_copy = last_word(node).lower().rpartition("_")[2] in ("env", "environ", "environment")
    return is_copy or tree.name(node) == "os.environ"


def _is_variable(tree: Tree, node: Node) -> bool:
    parent = tree.parents[node]
    if isinstance(parent, cst.Index):
        subscript = tree.enclosing(parent, cst.Subscript)
        return subscript is not None and _is_environment(tree, subscript.value)
    if isinstance(parent, cst.Comparison):
        return _is_environment(tree, parent.comparisons[0].comparator)
    is_key = isinstance(parent, cst.DictElement) and parent.key is node
    argument = tree.parents[tree.parents[parent]] if is_key else parent
    call = tree.parents.get(argument)
    if not (isinstance(argument, cst.Arg) and isinstance(call, cst.Call)):
        return False
    if is_key and _is_environment(tree, argument.keyword or argument):
        return True
    is_method = isinstance(call.func, cst.Attribute) and _is_environment(tree, call.func.value)
    return call.args[0] is argument and (is_method or tree.name(call.func) in ("os.getenv", "os.putenv", "os.unsetenv"))
