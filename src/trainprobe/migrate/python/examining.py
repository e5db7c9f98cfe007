"""The places in one module."""

from __future__ import annotations

import ast
import re

import libcst as cst

from trainprobe.migrate.places import Goal, Place, apply
from trainprobe.migrate.python.preamble import Helpers, import_torch_npu
from trainprobe.migrate.python.prefilter import prefilter, whole
from trainprobe.migrate.python.rules import (
    apis,
    branches,
    counterparts,
    hints,
    indices,
    methods,
    options,
    strings,
    variables,
)
from trainprobe.migrate.python.tree import Tree
from trainprobe.migrate.text import LINE_END, Lines

_RULES = (counterparts, methods, strings, indices, variables, apis, options, hints)
_MAX_BRACKETS = 200  # Python's own limit; LibCST's parser has none, and would overflow its stack


def examine_python(text: str, goal: Goal, *, prefilters: bool = True) -> list[Place]:
    """Raises SyntaxError. A place without a code only carries the imports that the other edits need."""
    code = LINE_END.sub("\n", text)
    module = _parsed(code)
    prefiltered = prefilter(code, module, goal) if module is not None and prefilters else whole(code)
    if prefiltered is None:
        return []
    try:
        tree = Tree(Lines(text), prefiltered)
    except cst.ParserSyntaxError as error:
        raise SyntaxError(
            "LibCST cannot parse it", (None, prefiltered.numbers[error.raw_line - 1] + 1, 0, "")
        ) from error
    helpers = Helpers(tree)
    places = [place for rule in _RULES for place in rule.places(tree, goal, helpers) if not helpers.holds(place.offset)]
    of_options = {place.offset for place in places if place.code == "cuda-option"}
    places = [place for place in places if place.code != "unsure" or place.offset not in of_options]
    branches.leave_what_is_meant_for_cuda(tree, places, goal)
    if edits := [edit for place in places for edit in place.edits]:
        needed = helpers.definitions(edits) if goal.to == "any" else import_torch_npu(tree, edits)
        places.append(Place(0, "info", "", "", edits=needed))
        try:
            _parsed(apply(text, edits + needed), is_old_syntax=module is not None)
        except (SyntaxError, ValueError):
            for place in filter(lambda place: place.edits, places):
                place.edits, place.advice = [], f"{place.advice} This file could not be rewritten safely."
    return places


def _parsed(code: str, *, is_old_syntax: bool = False) -> ast.Module | None:
    """None for syntax that is newer than this interpreter, which only LibCST reads."""
    try:
        return ast.parse(code)
    except ValueError as error:
        raise SyntaxError("it is not text") from error
    except SyntaxError as error:
        is_newer = re.search(r"""(?m)^\s*(type \w|(async def|def|class) \w+\[|except ?\*)|\b[ft]r?["']""", code)
        if is_old_syntax or not is_newer or "too many" in error.msg or _may_be_deep(code):
            raise
        try:
            cst.parse_module(code)
        except (cst.ParserSyntaxError, cst.CSTValidationError):
            raise error from None
        return None


def _may_be_deep(code: str) -> bool:
    depth = deepest = 0
    for bracket in re.findall(r"[()\[\]{}]", code):
        depth = depth + 1 if bracket in "([{" else max(depth - 1, 0)
        deepest = max(deepest, depth)
    return deepest > _MAX_BRACKETS or max(map(len, code.split("\n"))) > 2000
