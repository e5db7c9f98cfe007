"""Code that means CUDA and nothing else. To rewrite it would send another device down CUDA's path."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator

import libcst as cst

from trainprobe.migrate.places import Goal, Place
from trainprobe.migrate.python.tree import Node, Tree, descendants, last_word, string_of

Span = tuple[int, int]
_ABOUT_CUDA = re.compile(r"(?i)(?!test)(.*_)?(cuda|nccl|nvidia|rocm)(_.*)?")
_ASKS_FOR_NPU = re.compile(r"is_\w*npu\w*|\w*npu_available")
_TRANSPARENT = cst.Element | cst.Tuple | cst.List | cst.Set | cst.ComparisonTarget | cst.BooleanOperation


def leave_what_is_meant_for_cuda(tree: Tree, places: list[Place], goal: Goal) -> None:
    if not any(place.edits for place in places):
        return
    stuck = sorted(place.offset for place in places if place.needs_cuda)

    def is_stuck(span: Span) -> bool:
        return bisect.bisect_left(stuck, span[0]) < bisect.bisect_left(stuck, span[1])

    def inside(spans: list[Span]) -> list[Place]:
        return [place for place in places if place.edits and any(start <= place.offset < end for start, end in spans)]

    leaves = {tree.start(node): node for node in tree.all(cst.Name, cst.SimpleString, cst.FormattedString)}
    for_cuda: list[Span] = []
    for question in [place for place in places if place.asks and place.edits]:
        test, is_positive = _whole_test(tree, leaves[question.offset])
        spans, holder = [tree.span(test), *_guarded(tree, test, is_positive)], tree.parents[test]
        function = tree.enclosing(test, cst.FunctionDef)
        is_answer = isinstance(holder, cst.Return) and function and _ABOUT_CUDA.fullmatch(function.name.value)
        if is_answer or any(map(is_stuck, spans)):
            for_cuda += spans
        elif goal.to == "any" and _fails_if_true(tree, test, is_positive):
            question.withhold(
                "warning", "unsure", "must be false here, and the CPU would make it true", "Port it by hand."
            )
    for call in tree.all(cst.Call):
        if (
            _ABOUT_CUDA.fullmatch(word := last_word(call.func))
            and word != "cuda"
            and "torch." not in tree.name(call.func)[:6]
        ):
            for_cuda += _guarded(tree, *_whole_test(tree, call))
    for place in inside(for_cuda):
        advice = "Another device skips this branch. Port it by hand, if the job needs it."
        place.withhold("warning", "cuda-branch", "belongs to a branch that only CUDA can run", advice)
    for place in inside(list(_aware_of_npus(tree))):
        place.withhold("warning", "cuda-branch", "is in code that already provides for an NPU", "Check that it does.")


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


def _fails_if_true(tree: Tree, test: Node, is_positive: bool) -> bool:
    holder = tree.parents[test]
    if isinstance(holder, cst.Arg):
        return last_word(getattr(tree.parents[holder], "func", None)) == ("assertTrue", "assertFalse")[is_positive]
    if isinstance(holder, cst.If):
        is_alone = not isinstance(test, cst.BooleanOperation)
        return is_positive and is_alone and isinstance(_last_statement(holder), cst.Raise)
    return isinstance(holder, cst.Assert) and not is_positive


def _aware_of_npus(tree: Tree) -> Iterator[Span]:
    """Functions, and statements outside any, that choose between CUDA and an NPU."""
    signs: list[Node] = [node for node in tree.all(cst.SimpleString) if string_of(node) in ("npu", "hccl")]
    signs += [node for node in tree.all(cst.Name) if _ASKS_FOR_NPU.fullmatch(node.value)]
    signs += [node for node in tree.all(cst.Attribute) if last_word(node.value) == "npu" and "avail" in node.attr.value]
    for sign in signs:
        outwards = list(tree.ancestors(sign))
        statements = [
            own for own in outwards if isinstance(own, cst.BaseStatement) and not isinstance(own, cst.ClassDef)
        ]
        if statements and not any(isinstance(own, cst.ImportAlias) for own in descendants(outwards[0])):
            yield tree.span(statements[-1])
