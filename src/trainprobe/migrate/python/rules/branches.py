"""Code that means CUDA and nothing else. To rewrite it would send another device down CUDA's path."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator
from typing import Any

import libcst as cst

from trainprobe.migrate.places import Edit, Goal, Place
from trainprobe.migrate.python.roles import receiver
from trainprobe.migrate.python.tree import Node, Tree, descendants, dotted, last_word, string_of

Span = tuple[int, int]
_ABOUT_CUDA = re.compile(r"(?i)(?!test)(.*_)?(cuda|nccl|nvidia|rocm)(_.*)?")
_OTHERS = "npu|hccl|xpu|hpu|mlu|musa|xla|rocm|hip"
_ASKS_FOR_OTHER = re.compile(rf"(?i)_?(is_(\w+_)?({_OTHERS})(_\w+)?|(\w+_)?({_OTHERS})_available)")
_KNOWS_ITS_DEVICES = re.compile(r"\bis_\w*npu_available\(|[\"']CUDAExecutionProvider|(import|from) executorch")
_KERNELS = re.compile(
    r"(?i)triton|helion|cublas|cusolver|cutlass|cudart|nvshmem|nixl|tensorrt|torch\.numa|nvml|gesvd|deep_?gemm"
    r"|(cuda|custom|fused|get|load)[_ ]\w*kernel|_cuda_(obj|ext)|cpp_extension|\bkernels\b"
)
_NPU = re.compile(r"(?i)(?<![a-z])(npu|hccl|ascend)(?![a-z])")
_MOVES_A_MODEL = re.compile(r"(?i)(model|net|module)\w*(\(.*\))?\.(cuda|to)\(")
_PROBE = re.compile(r"version\.cuda|cuda\.is_built|cudnn\.(is_available|version)|nvidia-smi|/dev/nvidia|\bCUDA_HOME")
_ASKING = cst.Call | cst.Attribute
_FALLS_BACK = "On an NPU the job would run on the CPU. Add a branch for the NPU."
_CONDITIONAL = cst.If | cst.IfExp | cst.Try | cst.BooleanOperation | cst.Lambda | cst.Match
_TRANSPARENT = cst.Element | cst.Tuple | cst.List | cst.Set | cst.ComparisonTarget | cst.BooleanOperation


def leave_what_is_meant_for_cuda(tree: Tree, places: list[Place], goal: Goal) -> None:
    if not any(place.edits for place in places):
        return

    def inside(spans: list[Span]) -> list[Place]:
        return [place for place in places if place.edits and any(start <= place.offset < end for start, end in spans)]

    nodes = {tree.start(node): node for node in tree.all(cst.Name, cst.SimpleString, cst.FormattedString)}
    for place in inside([*_behind_questions(tree, places, goal, nodes), *_behind_own_checks(tree)]):
        if _passes_over_an_npu(tree, place, nodes.get(place.offset)):
            place.withhold("error", "cuda-branch", "is chosen in a branch that only CUDA can run", _FALLS_BACK)
        else:
            advice = "Another device skips this branch. Port it by hand, if the job needs it."
            place.withhold("warning", "cuda-branch", "belongs to a branch that only CUDA can run", advice)
    for place in inside(list(_choices_of_device(tree))):
        node = nodes.get(place.offset)
        if _passes_over_an_npu(tree, place, node):
            place.withhold(
                "error",
                "cuda-branch",
                "is one of several accelerators that this code chooses from, and an NPU is not among them",
                _FALLS_BACK,
            )
        elif node and _always_runs(tree, place, node):
            place.withhold(
                "error", "cuda-branch", "is called no matter which accelerator is chosen", "Port it by hand."
            )
        else:
            advice = "Check that the code can also choose an NPU."
            place.withhold("warning", "cuda-branch", "is in code that chooses among kinds of accelerator", advice)
    for place in inside(list(_behind_probes(tree))):
        if place.code == "cuda-method" or _passes_over_an_npu(tree, place, nodes.get(place.offset)):
            place.withhold("error", "cuda-branch", "is chosen by a condition that is true only on CUDA", _FALLS_BACK)
    options = sorted(place.offset for place in places if place.needs_cuda and "NCCL" in (place.op or ""))
    for place in inside([span for span in map(tree.span, tree.all(cst.FunctionDef)) if _any_inside(options, [span])]):
        if place.code == "nccl-backend":
            place.withhold(
                "error",
                place.code,
                "is used here with options that only NCCL has",
                "Port the back end and its options to `hccl` by hand.",
            )


def _passes_over_an_npu(tree: Tree, place: Place, node: Node | None) -> bool:
    """`device = "cuda"` or `model.cuda()`, unlike a kernel's scratch tensor, with no NPU beside it."""
    if node is None or place.asks:
        return False
    function = tree.enclosing(node, cst.FunctionDef)
    if _NPU.search(tree.code_of(function) if function else tree.lines.text):
        return False
    if place.code == "cuda-device" and receiver(tree, node):
        return not isinstance(tree.parents[node], cst.Element)
    statement = tree.enclosing(node, cst.SimpleStatementLine)
    return place.code in ("cuda-device", "cuda-method") and bool(
        statement and _MOVES_A_MODEL.search(tree.text(statement))
    )


def _always_runs(tree: Tree, place: Place, node: Node) -> bool:
    is_call = (
        place.code in ("cuda-api", "cuda-method")
        and not place.asks
        and not re.search("is_|device_count|seed|empty_cache", place.op or "")
    )
    if not is_call or any(isinstance(outer, _CONDITIONAL) for outer in tree.ancestors(node)):
        return False
    function = tree.enclosing(node, cst.FunctionDef)
    before = tree.lines.text[tree.start(function) : place.offset] if function else ""
    is_for_cuda = function and (function.decorators or _ABOUT_CUDA.fullmatch(function.name.value))
    return (
        tree.enclosing(node, cst.Call) is not None
        and not is_for_cuda
        and not re.search(r"\b(return|continue|raise)\b.*\n", before)
    )


def _behind_questions(tree: Tree, places: list[Place], goal: Goal, nodes: dict[int, Any]) -> Iterator[Span]:
    """Where a yes to "is this CUDA?" leads to something that stays CUDA's."""
    stuck = sorted(place.offset for place in places if place.needs_cuda or place.code == "unsure")
    moved = sorted(place.offset for place in places if place.edits and not place.asks)
    has_kernels = any(place.code == "cuda-library" for place in places) or _KERNELS.search(tree.lines.text)
    for question in [place for place in places if place.asks and place.offset in nodes]:
        test, is_positive = _whole_test(tree, nodes[question.offset])
        spans, holder = [tree.span(test), *_guarded(tree, test, is_positive)], tree.parents[test]
        function = tree.enclosing(test, cst.FunctionDef)
        is_answer = isinstance(holder, cst.Return) and function and _ABOUT_CUDA.fullmatch(function.name.value)
        is_of_tensor = question.op == ".is_cuda" or bool(re.search(r"\.device\.type\b", tree.text(test)))
        if is_of_tensor or "device.type" in tree.text(test):
            is_one_of_many = isinstance(test, cst.BooleanOperation) and isinstance(test.left, cst.BooleanOperation)
            may_choose_kernel = (has_kernels or is_one_of_many) and not isinstance(holder, cst.Assert)
        elif not moved and tree.enclosing(test, cst.ClassDef):  # it asks on behalf of something out of sight
            may_choose_kernel = isinstance(holder, cst.If)
        else:
            may_choose_kernel = isinstance(holder, cst.If) and bool(
                function and _KERNELS.search(tree.code_of(function))
            )
        if is_answer or _any_inside(stuck, spans) or (may_choose_kernel and not _any_inside(moved, spans[1:])):
            yield from spans
        elif goal.to == "any" and not _fails_on(tree, test, not is_positive):
            is_skip = bool(re.match(r"skip", last_word(getattr(tree.parents.get(holder), "func", None))))
            guards_other_code = isinstance(holder, cst.If) and not _any_inside(moved, spans[1:])
            is_compared = question.code == "nccl-backend" or (question.code == "cuda-device" and guards_other_code)
            if is_of_tensor or is_skip or is_compared or _fails_on(tree, test, is_positive):
                question.edits = list(map(_false_on_cpu, question.edits))


def _false_on_cpu(edit: Edit) -> Edit:
    """The code has a path for the answer no, and that is the one that a CPU can run."""
    text = re.sub(r"(_DEVICE|_BACKEND)\b", r"\1_UNLESS_CPU", edit.text)
    return edit._replace(text=re.sub(r"\w+_accelerator\.|\b_accelerator\.", "torch.accelerator.", text))


def _any_inside(offsets: list[int], spans: list[Span]) -> bool:
    return any(bisect.bisect_left(offsets, start) < bisect.bisect_left(offsets, end) for start, end in spans)


def _behind_own_checks(tree: Tree) -> Iterator[Span]:
    """What follows `if has_cuda():`, and a table's entry for "cuda"."""
    for call in tree.all(cst.Call):
        word = last_word(call.func)
        if _ABOUT_CUDA.fullmatch(word) and word != "cuda" and not tree.name(call.func).startswith("torch."):
            yield from _guarded(tree, *_whole_test(tree, call))
    for entry in (entry for entry in tree.all(cst.DictElement) if string_of(entry.key) == "cuda"):
        calls = (own for own in descendants(entry.value) if isinstance(own, cst.Call))
        # A call is made as the table is built, on every device.
        if isinstance(entry.value, cst.Lambda) or not any(calls):
            yield tree.span(entry.value)


def _behind_probes(tree: Tree) -> Iterator[Span]:
    """What follows a test for CUDA's own software, which no edit makes true on another device."""
    for holder in tree.all(cst.If, cst.IfExp) if _PROBE.search(tree.lines.text) else ():
        assert isinstance(holder, cst.If | cst.IfExp)
        for node in (holder.test, *descendants(holder.test)):
            sources = tree.values(node) if isinstance(node, cst.Name) else [node] * isinstance(node, _ASKING)
            if any(isinstance(own, cst.BaseExpression) and _PROBE.search(tree.text(own)) for own in sources):
                test, is_positive = _whole_test(tree, node)
                yield from _guarded(tree, test, is_positive != bool(re.search(r"(is|==) None", tree.text(test))))


def _whole_test(tree: Tree, node: Node) -> tuple[Node, bool]:
    """The condition that a question is part of, and whether a yes makes that true."""
    is_positive = True
    while True:
        parent = tree.parents[node]
        if isinstance(parent, cst.UnaryOperation):
            is_positive = not is_positive
        elif isinstance(parent, cst.Comparison):
            is_positive ^= isinstance(parent.comparisons[0].operator, cst.NotEqual | cst.NotIn)
        elif isinstance(parent, cst.Arg):
            if last_word(getattr(tree.parents[parent], "func", None)) != "startswith":
                return node, is_positive
        elif not isinstance(parent, _TRANSPARENT | cst.Attribute | cst.Call):
            return node, is_positive
        node = parent


def _guarded(tree: Tree, test: Node, is_positive: bool) -> list[Span]:
    """What runs only after a yes."""
    holder = tree.parents[test]
    if not isinstance(holder, cst.If | cst.IfExp) or holder.test is not test:
        return []
    if branch := holder.body if is_positive else holder.orelse:
        return [tree.span(branch)]
    if isinstance(_last_statement(holder), cst.Return):
        return [(tree.span(holder)[1], tree.span(tree.parents[holder])[1])]
    return []


def _last_statement(branch: Node) -> Node:
    while body := getattr(branch, "body", None):
        branch = body if isinstance(body, Node) else body[-1]
    return branch


def _fails_on(tree: Tree, test: Node, outcome: bool) -> bool:
    holder = tree.parents[test]
    if isinstance(holder, cst.Arg):
        call = last_word(getattr(tree.parents[holder], "func", None))
        return call == "assertFalse" if outcome else call in ("assertTrue", "assertEqual")
    if isinstance(holder, cst.If):
        branch = holder if outcome else holder.orelse
        return isinstance(branch, cst.If | cst.Else) and isinstance(_last_statement(branch), cst.Raise)
    return isinstance(holder, cst.Assert) and not outcome


def _choices_of_device(tree: Tree) -> Iterator[Span]:
    """Functions, and statements outside any, that also name another maker's device."""
    if _KNOWS_ITS_DEVICES.search(tree.lines.text):
        yield 0, len(tree.lines.text)
    others = _OTHERS.split("|")
    signs: list[Node] = [node for node in tree.all(cst.SimpleString) if string_of(node) in others]
    signs += [node for node in tree.all(cst.Name) if _ASKS_FOR_OTHER.fullmatch(node.value) and node.value != "is_npu"]
    for node in tree.all(cst.Attribute):
        is_asked = last_word(node.value) in others and node.attr.value == "is_available"
        signs += [node] * (is_asked or dotted(node).endswith("version.hip"))
    for sign in signs:
        outwards = [own for own in tree.ancestors(sign) if not isinstance(own, cst.ClassDef)]
        statements = [own for own in outwards if isinstance(own, cst.BaseStatement)]
        if statements and not isinstance(outwards[0], cst.ImportAlias):
            yield tree.span(statements[-1])
