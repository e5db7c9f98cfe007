"""Dropping the statements in which no rule could find anything: LibCST resolves only a few thousand lines a second.

It decides nothing, and errs towards keeping. The tests check that the rules find the same without it.
"""

from __future__ import annotations

import ast
import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.migrate.cuda_names import COUNTERPARTS, library_of
from trainprobe.migrate.cuda_options import MENTIONS_IN_PYTHON
from trainprobe.migrate.places import Goal
from trainprobe.migrate.text import Lines
from trainprobe.migrate.verdicts import DTYPE_ALIASES, api_verdict, dtype_verdict

# The patterns are for lower case. What may be edited, or decides whether something is:
_MOVING = r"cuda|nccl|cublas_|cudnn_|nvte_|nvidia_|nvtx|profiler|pin_memory"
_BESIDE_MOVING = (
    r"key_averages|\.events\(|kernel\w*\[|\bglobal |hccl|rocm|nvidia|cudnn\."
    r"|(?<![a-z])(?:npu|xpu|hpu|mlu|musa|xla|hip)(?![a-z])"
)
_INDEX = r"(?:rank|gpu|(?:gpu|dev|device)_i(?:d|dx|ndex))\b"
_NUMBERED = (
    rf"device_ids?\b|output_device|(?:\.to\(|device\(|device ?=|map_location ?=)\s*[\w.]*(?:{_INDEX}|\b\d|\bint\()"
)
# What is judged by following values through its function:
_FOLLOWED = r"""["'](?:cuda|nccl|torch\.cuda|cpu:gloo)|\.cuda\s*\(|\.is_cuda|\.pin_memory\(|get_device_properties"""
_HINTS = (
    r"rsqrt|silu\(|softmax\(|\bsin\b|_sin\b|\bsin_|\.double\(|nonzero\(|unique\(|masked_select\(|argwhere\(|where\("
    r"|pad_sequence|padding ?= ?(?:true|.longest)|dataloader\(|optim\.(?:adamw?|sgd)\("
    r"|[\w)\]]\[[^\]\n]*(?:[<>]|[=!]=| in | is )"
)
_DOTTED = re.compile(r"(?<![\w.])(\w+)((?:\s*\.\s*\w+)*)(\s*\()?")
_DTYPE = re.compile(r"dtype\s*=\s*\w+\.(\w+)")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Import = ast.Import | ast.ImportFrom


class Prefiltered(NamedTuple):
    code: str
    numbers: list[int]  # of each of its lines in the whole file, from 0
    roots: set[str]  # the names that can be of imported things


def whole(code: str) -> Prefiltered:
    return Prefiltered(code, list(range(code.count("\n") + 2)), set(re.findall(r"\w+", code)))


def prefilter(code: str, module: ast.Module, goal: Goal) -> Prefiltered | None:
    """None if nothing in the file can matter."""
    if any(word in code for word in ("def cuda", *goal.own_classes)) and ".cuda" in code:
        return whole(code)  # any statement may tell whose method it is
    return _Prefilter(code, module, goal).result()


class _Prefilter:
    def __init__(self, code: str, module: ast.Module, goal: Goal) -> None:
        self._module, self._goal, self._index = module, goal, Lines(code)
        self._lines: list[str | None] = list(code.split("\n"))
        self._lower = code.encode("ascii", "replace").decode().lower()
        self._meanings: dict[str, set[str]] = {"torch": {"torch"}}
        self._carriers: set[str] = set()  # names that may take a device from one statement into another
        for statement in _statements(module):
            self._learn(statement)
        followed = _FOLLOWED + f"|{_NUMBERED}" * (goal.to == "any")
        self._followed = sorted({*self._found(followed), *self._mentions(self._carriers)})
        moving = {*self._followed, *self._found(_MOVING)}
        beside = self._found(_BESIDE_MOVING) if moving else ()
        self._notable = sorted(
            {*moving, *beside, *self._found(_HINTS), *self._found(MENTIONS_IN_PYTHON), *self._judged()}
        )
        self._may_move = bool(moving)

    def _found(self, pattern: str) -> Iterator[int]:
        return (self._index.number(found.start()) for found in re.finditer(pattern, self._lower))

    def _mentions(self, names: set[str]) -> Iterator[int]:
        """Where a carrier can become a device: not each `x.device`."""
        if names:
            words = "|".join(re.escape(name.lower()) for name in names)
            yield from self._found(rf"(?:\bself\.|\bargs\.|(?<![\w.]))(?:{words})\b")

    def _learn(self, statement: ast.AST) -> None:
        if isinstance(statement, _Import):
            prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            for alias in statement.names:
                first = alias.name.partition(".")[0]
                meaning = prefix + alias.name if prefix or alias.asname else first
                self._meanings.setdefault(alias.asname or first, set()).add(meaning)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            value: ast.expr = statement.value
            tail = ""
            while isinstance(value, ast.Attribute):
                tail = f".{value.attr}{tail}"
                value = value.value
            known = self._meanings.get(value.id, ()) if isinstance(value, ast.Name) else ()
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                if known and isinstance(target, ast.Name):
                    self._meanings[target.id] = {name + tail for name in known} | self._meanings.get(target.id, set())
                if (name := getattr(target, "attr", None) or getattr(target, "id", "")) and self._carries(
                    statement, name
                ):
                    self._carriers.add(name)

    def _carries(self, statement: ast.Assign | ast.AnnAssign, name: str) -> bool:
        starts = self._index.starts
        line = self._lower[starts[statement.lineno - 1] : starts[min(statement.end_lineno or 0, len(starts) - 1)]]
        if statement.col_offset < 5 and re.search(r"""["'](cuda|nccl)""", line):
            return True
        is_number = (
            self._goal.to == "any" and "dev" in name.lower() and re.search(rf"=\s*[\w.]*({_INDEX}|\b\d|\bint\()", line)
        )
        return bool(is_number)

    def _judged(self) -> Iterator[int]:
        """Where a name of PyTorch's or of a CUDA library's is bound, or has something to report."""
        release = self._goal.release
        roots = {
            root: meanings
            for root, meanings in self._meanings.items()
            if any(name.partition(".")[0] in ("torch", "numba", "nvidia") or library_of(name) for name in meanings)
        }
        text = self._index.text
        for word in re.finditer(rf"(?<![\w.])(?:{'|'.join(map(re.escape, roots))})\b", text):
            root, tail, call = _DOTTED.match(text, word.start()).groups()  # type: ignore[union-attr]
            for name in (meaning + "".join(tail.split()) for meaning in roots[root]):
                is_bound = not call and (not tail or text[max(word.start() - 2, 0) : word.start()] == "= ")
                is_listed = library_of(name) or re.search(f"{_MOVING}|{_HINTS}", f"{name.lower()}(")
                is_doubtful = call and (api_verdict(name, release) or self._has_doubtful_dtype(name, word.start()))
                if is_bound or is_listed or is_doubtful:
                    yield self._index.number(word.start())
        yield from self._found(r"dtype\s*=\s*\w+\.(float64|double)")
        yield from self._found(
            rf"(?:from |import |import_\w+\(.)(?:{'|'.join(map(re.escape, map(str.lower, COUNTERPARTS)))})\b"
        )

    def _has_doubtful_dtype(self, name: str, start: int) -> bool:
        near = _DTYPE.findall(self._index.text, start, start + 2000)
        return any(dtype_verdict(name, DTYPE_ALIASES.get(dtype, dtype), self._goal.release) for dtype in near)

    def result(self) -> Prefiltered | None:
        if not self._notable or not self._sift(self._module.body):
            return None
        heading = _first_line(self._module.body[0]) - 1
        self._lines[:heading] = [None] * heading
        numbers = [number for number, line in enumerate(self._lines) if line is not None]
        code = "\n".join(line for line in self._lines if line is not None)
        return Prefiltered(code, [*numbers, len(self._lines)], set(self._meanings))

    def _sift(self, body: list[ast.stmt]) -> bool:
        """Whether anything of it is kept. A run of dropped statements leaves one line in its place."""
        spans = [(_first_line(statement), statement.end_lineno or 0) for statement in body]
        kept = [self._keeps(statement, *span) for statement, span in zip(body, spans, strict=True)]
        is_dropping = False
        for statement, (first, last), keeps, following in zip(body, spans, kept, [*spans[1:], None], strict=False):
            indent = (self._lines[first - 1] or "")[: statement.col_offset]
            if following:  # comments and empty lines
                self._lines[last : following[0] - 1] = [None] * max(following[0] - 1 - last, 0)
            if keeps or indent.strip() or (following and following[0] == last):  # or it shares a line
                is_dropping = False
                continue
            self._lines[first - 1 : last] = [None] * (last - first + 1)
            if isinstance(statement, ast.Return | ast.Raise):
                self._lines[first - 1] = indent + type(statement).__name__.lower()
            elif not is_dropping:
                self._lines[first - 1] = f"{indent}0"
            is_dropping = True
        return any(kept)

    def _keeps(self, statement: ast.stmt, first: int, last: int) -> bool:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            return self._may_move and statement is self._module.body[0]
        if isinstance(statement, _Import):
            is_own = isinstance(statement, ast.ImportFrom) and statement.level > 0
            return self._may_move or not is_own
        is_definition = isinstance(statement, _Function | ast.ClassDef)
        if not is_definition and any(isinstance(inner, _Import) for inner in _statements(statement)):
            if self._may_move:
                return True  # new definitions may go after its end
        elif not _any_between(self._notable, first, last):
            return False
        elif not isinstance(statement, ast.ClassDef) and _any_between(self._followed, first, last):
            return True
        blocks = list(_blocks(statement))
        inner = sum(_count_between(self._notable, _first_line(own[0]), own[-1].end_lineno or 0) for own in blocks)
        has_notable_heading = _count_between(self._notable, first, last) > inner
        kept = [self._sift(block) for block in blocks]
        return any(kept) or has_notable_heading or not blocks


def _count_between(numbers: list[int], first: int, last: int) -> int:
    return bisect.bisect_right(numbers, last) - bisect.bisect_left(numbers, first)


def _any_between(numbers: list[int], first: int, last: int) -> bool:
    return _count_between(numbers, first, last) > 0


def _first_line(statement: ast.stmt) -> int:
    decorators = getattr(statement, "decorator_list", None)
    return int(decorators[0].lineno) if decorators else statement.lineno


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for field in ("body", "orelse", "finalbody"):
        block = getattr(node, field, None)
        if (
            block
            and field == "orelse"
            and isinstance(block[0], ast.If)
            and block[0].col_offset == getattr(node, "col_offset", -1)
        ):
            yield from _blocks(block[0])  # an elif
        elif block:
            yield block
    for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield part.body


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for block in _blocks(node):
        for statement in block:
            yield statement
            if hasattr(statement, "body") or hasattr(statement, "cases"):
                yield from _statements(statement)
