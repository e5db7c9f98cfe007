"""Whether a value is used as a device, or as a distributed back end."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import libcst as cst

from trainprobe.migrate.cuda_names import BACKEND_NAME, DEVICE_NAME, is_named
from trainprobe.migrate.python.tree import Node, Tree, descendants, keyword, last_word, string_of

_MAX_HOPS = 2
# Their "cuda" is not PyTorch's, or names a kernel's device.
_FOREIGN = re.compile(
    r"(torch\.library|torch\.utils\.cpp_extension|xgboost|lightgbm|catboost|faiss|cupy|numba|jax|onnxruntime|tensorflow"
    r"|paddle|mindspore|ctranslate2|faster_whisper|warp|tvm|triton|torchcodec|ray|kernels)\."
)


_AS_A_DEVICE = re.compile(r"\.to\(([\w.]+)|device(?:_type)?(?: ?= ?|\()([\w.]+)|autocast\(([\w.]+)")
_ASSIGNED = re.compile(r"(?m)^[ \t]*([\w.]+) = ([\w.]+)")
_IMPORTED = re.compile(r"import (\([^)]*\)|.*)")
LABEL = re.compile(r"(.*_)?(label|tag|title|text|msg|message|suffix|prefix|key|desc\w*|dir|folder|path|ext\w*)s?")


class Role(NamedTuple):
    names: re.Pattern[str]
    functions: re.Pattern[str]  # PyTorch's, that take it without a keyword
    methods: tuple[str, ...]


DEVICE = Role(
    DEVICE_NAME,
    re.compile(
        r"torch\.(cuda\..*|(.*\.)?(device|\w*autocast\w*|GradScaler|Generator|init_device_mesh|DeviceMesh"
        r"|set_default_device|load|get_device_module|Stream|Event))"
    ),
    ("to", "to_empty"),
)
BACKEND = Role(BACKEND_NAME, re.compile(r"torch\.distributed\.(.*\.)?(init_process_group|new_group|Backend)"), ())
TENSOR_TYPE = Role(re.compile(r"(.*_)?(tensor_?|d)?type"), re.compile(r"torch\.set_default_tensor_type"), ("type",))


def imported_devices(code: str) -> Iterator[str]:
    """The imported functions and constants that a module uses as a device. A search of its text, for speed."""
    used = {name for found in _AS_A_DEVICE.findall(code) for name in found if name}
    if used:
        used |= {value for name, value in _ASSIGNED.findall(code) if name in used}
        imports = set(re.findall(r"\w+", " ".join(_IMPORTED.findall(code))))
        yield from (name.rpartition(".")[2] for name in used if name.partition(".")[0] in imports)


def is_foreign(tree: Tree, node: Node) -> bool:
    """Whether it goes to a library that has a "cuda" of its own."""
    parent = tree.parents[_whole_value(tree, node)]
    target = parent.targets[0].target if isinstance(parent, cst.Assign) else None
    uses = [use for use in tree.uses(target) if use in tree.parents] if isinstance(target, cst.Name) else []
    calls = (tree.enclosing(use, cst.Call) for use in (node, *uses))
    return any(call and _FOREIGN.match(tree.name(call.func)) for call in calls)


def receiver(tree: Tree, node: Node) -> tuple[str, Node] | None:
    """The name that the value is assigned to, or of the function that returns it; and that statement."""
    whole = _whole_value(tree, node)
    call = tree.parents.get(tree.parents[whole])
    if isinstance(call, cst.Call) and tree.name(call.func) == "torch.device":
        whole = _whole_value(tree, call)
    parent = tree.parents[whole]
    if isinstance(parent, cst.Return):
        return last_word(getattr(tree.enclosing(parent, cst.FunctionDef), "name", None)), parent
    if isinstance(parent, cst.Assign):
        return last_word(parent.targets[0].target), parent
    return (last_word(parent.target), parent) if isinstance(parent, cst.AnnAssign) else None


def is_chosen_as(tree: Tree, node: Node, role: Role, device_names: Collection[str]) -> bool:
    """Where the use is out of sight: another file uses it so, or its alternative is the CPU's."""
    received = receiver(tree, node)
    if is_foreign(tree, node) or role is TENSOR_TYPE or (received and is_named(LABEL, received[0])):
        return False
    other = "cpu" if role is DEVICE else "gloo"
    choice = tree.parents[node]
    if isinstance(choice, cst.Element) and isinstance(tree.parents[tree.parents[choice]], cst.Subscript):
        choice = tree.parents[choice]  # as in `["cpu", "cuda"][is_available]`
    if isinstance(choice, cst.List | cst.Tuple) or (isinstance(choice, cst.IfExp) and choice.test is not node):
        holder = tree.parents[_whole_value(tree, node)]
        if any(string_of(own) == other for own in descendants(choice)) and not isinstance(
            holder, cst.FormattedStringExpression
        ):
            return True
    if received is None:
        return False
    name, statement = received
    scope = tree.enclosing(statement, cst.FunctionDef)
    if role is DEVICE and name in device_names and (scope is None or isinstance(statement, cst.Return)):
        return True
    others = (own for own in tree.all(cst.SimpleString) if string_of(own) == other)
    return any(
        tree.enclosing(own, cst.FunctionDef) is scope and (receiver(tree, own) or ("",))[0] == name != ""
        for own in others
    )


def has_role(tree: Tree, node: Node, role: Role, hops: int = 0) -> bool:
    node = _whole_value(tree, node)
    parent = tree.parents.get(node)
    if isinstance(parent, cst.Arg):
        return _is_argument(tree, parent, role, hops)
    if isinstance(parent, cst.Comparison | cst.ComparisonTarget):
        comparison = parent if isinstance(parent, cst.Comparison) else tree.parents[parent]
        assert isinstance(comparison, cst.Comparison)
        others = [comparison.left, *(target.comparator for target in comparison.comparisons)]
        return hops == 0 and any(_holds(tree, other, role) for other in others if other is not node)
    if isinstance(parent, cst.MatchValue):
        match = tree.enclosing(parent, cst.Match)
        return match is not None and _holds(tree, match.subject, role)
    if isinstance(parent, cst.DictElement):
        return parent.value is node and is_named(role.names, string_of(parent.key))
    if isinstance(parent, cst.Return):
        function = tree.enclosing(parent, cst.FunctionDef)
        return function is not None and is_named(role.names, function.name.value)
    targets: list[Node] = []
    if isinstance(parent, cst.Assign):
        targets = [own.target for own in parent.targets]
    elif isinstance(parent, cst.AnnAssign | cst.For | cst.CompFor | cst.NamedExpr):
        targets = [parent.target]
    elif isinstance(parent, cst.Param):
        targets = [parent.name]
    return any(_receives(tree, target, role, hops) for target in targets)


def _whole_value(tree: Tree, node: Node) -> Node:
    """Outwards, through whatever passes the value on."""
    while True:
        parent = tree.parents[node]
        if isinstance(parent, cst.Attribute) and parent.attr.value == "format" and (call := tree.call_of(parent)):
            node = call
        elif (
            isinstance(parent, cst.BooleanOperation | cst.Element | cst.Tuple | cst.List | cst.Set)
            or (isinstance(parent, cst.IfExp) and parent.test is not node)
            or (isinstance(parent, cst.BinaryOperation) and parent.left is node)
            or (isinstance(parent, cst.ListComp) and parent.elt is node)
        ):
            node = parent
        else:
            return node


def _receives(tree: Tree, target: Node, role: Role, hops: int) -> bool:
    name = last_word(target)
    if isinstance(target, cst.Subscript):
        name = string_of(getattr(target.slice[0].slice, "value", None))
    return is_named(role.names, name) or _flows(tree, target, role, hops)


def _flows(tree: Tree, name: Node, role: Role, hops: int) -> bool:
    if not isinstance(name, cst.Name) or hops >= _MAX_HOPS:
        return False
    holder = tree.parents[name]
    uses = tree.uses(name)
    if isinstance(holder, cst.Param):  # its name lies in the function's scope
        uses = [use for binding in tree.bindings(name) if binding.node is holder for use in tree.uses(name)]
    return any(use in tree.parents and has_role(tree, use, role, hops + 1) for use in uses)


def _holds(tree: Tree, expression: Node, role: Role) -> bool:
    """As `x.device.type`, `str(device)` and `config["device"]` do."""
    words = (own.value if isinstance(own, cst.Name) else string_of(own) for own in descendants(expression))
    return any(is_named(role.names, word) for word in words if word) or _flows(tree, expression, role, 0)


def _is_argument(tree: Tree, argument: cst.Arg, role: Role, hops: int) -> bool:
    call = tree.parents[argument]
    if not isinstance(call, cst.Call) or _FOREIGN.match(tree.name(call.func)):
        return False
    name, method = last_word(argument.keyword), last_word(call.func)
    labels = [string_of(own.value) for own in call.args if not own.keyword and own is not argument]
    if name in ("default", "choices", "const"):
        labels.append(string_of(keyword(call, "dest")))
        return any(is_named(role.names, label) for label in labels) or has_role(tree, call, role, hops)
    if name:
        return is_named(role.names, name)
    if role.functions.fullmatch(tree.name(call.func)):
        return not (method == "load" and call.args[0] is argument)
    if isinstance(call.func, cst.Attribute):
        if method in role.methods:
            return True
        if method == "startswith":
            return hops == 0 and _holds(tree, call.func.value, role)
    if method in ("get", "getenv", "getattr", "setdefault", "pop", "parametrize"):
        is_default = call.args[-1] is argument and len(call.args) > 1 + (method == "getattr")
        return is_default and (any(is_named(role.names, label) for label in labels) or has_role(tree, call, role, hops))
    if method in ("assertEqual", "assertNotEqual"):
        return hops == 0 and any(_holds(tree, own.value, role) for own in call.args[:2] if own is not argument)
    place = next(number for number, own in enumerate(call.args) if own is argument)
    functions = tree.values(call.func) if isinstance(call.func, cst.Name) else []
    parameters = (own.params.params[place : place + 1] for own in functions if isinstance(own, cst.FunctionDef))
    return any(is_named(role.names, parameter.name.value) for own in parameters for parameter in own)
