"""Emptying the functions in which no rule could find anything, since LibCST reads only a few thousand lines a second.

It decides nothing: it errs towards keeping, and lines and columns stay where they are.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from trainprobe.migrate.libraries import library_of
from trainprobe.migrate.places import Goal
from trainprobe.migrate.verdicts import api_verdict, dtype_verdict

_CUDA = r"cuda|nccl|cublas_|cudnn|nvte_|nvidia_|nvtx|profiler|key_averages|\.events\(|pin_memory"
_INDEX = r"(?:rank|gpu|(?:gpu|dev|device)_i(?:d|dx|ndex))\b"
_NEUTRAL = rf"device_ids?\b|output_device|(?:\.to\(|device\(|device ?=|map_location ?=)[^\n]*?(?:{_INDEX}|\b\d)"
_HINTS = (
    r"rsqrt|silu\(|softmax\(|sin\b.*cos\b|cos\b.*sin\b|\.double\(|nonzero\(|unique\(|masked_select\(|argwhere\(|where\("
    r"|pad_sequence|padding ?= ?(?:true|.longest)|dataloader|optim\.|\w\[[^\]\n]*(?:[<>]|[=!]=)"
)
_CALL = re.compile(r"(?<![\w.])(\w+)((?:\s*\.\s*\w+)*)(\s*\()?")
_DTYPE = re.compile(r"dtype\s*=\s*\w+\.(\w+)")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
DTYPE_ALIASES = {"double": "float64", "float": "float32", "half": "float16", "long": "int64", "int": "int32"}


class Sieve:
    def __init__(self, code: str, module: ast.Module, goal: Goal) -> None:
        self._lines, self._module, self._goal = code.split("\n"), module, goal
        self._meanings: dict[str, set[str]] = {"torch": {"torch"}}
        self._moving = re.compile(f"{_CUDA}|{_NEUTRAL}" if goal.to == "any" else _CUDA)
        self._hints = re.compile(_HINTS)
        self._carriers: set[str] = set()  # names that may take a device into another function
        self._has_imports = False
        for statement in _statements(module):
            self._learn(statement)

    @property
    def roots(self) -> set[str]:
        return set(self._meanings)

    def _learn(self, statement: ast.AST) -> None:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            for alias in statement.names:
                first = alias.name.partition(".")[0]
                meaning = prefix + alias.name if prefix or alias.asname else first
                self._meanings.setdefault(alias.asname or first, set()).add(meaning)
                self._has_imports |= library_of(prefix + alias.name) is not None
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            value, tail = statement.value, ""
            while isinstance(value, ast.Attribute):
                value, tail = value.value, f".{value.attr}{tail}"
            known = self._meanings.get(value.id, ()) if isinstance(value, ast.Name) else ()
            for target in targets:
                if known and isinstance(target, ast.Name):
                    self._meanings[target.id] = {name + tail for name in known} | self._meanings.get(target.id, set())
                if isinstance(target, ast.Attribute) or statement.col_offset < 5:
                    text = self._text(statement).lower()
                    if re.search(r"""["'](cuda|nccl)""", text) or (self._goal.to == "any" and re.search(_INDEX, text)):
                        self._carriers.add(getattr(target, "attr", None) or getattr(target, "id", ""))

    def _text(self, statement: ast.stmt) -> str:
        return "\n".join(self._lines[statement.lineno - 1 : statement.end_lineno])

    def kept(self) -> str | None:
        """None if nothing in the file can matter."""
        lines = list(self._lines)
        self._empty(self._module.body, lines)
        code = "\n".join(lines)
        return code if self._has_imports or self._may_matter(code) else None

    def _empty(self, body: list[ast.stmt], lines: list[str]) -> None:
        for statement in body:
            if isinstance(statement, ast.ClassDef):
                self._empty(statement.body, lines)
            elif isinstance(statement, _Function):
                first, last = statement.body[0], statement.end_lineno or 0
                number = min([first.lineno, *(mark.lineno for mark in getattr(first, "decorator_list", ()))])
                indent = lines[number - 1][: first.col_offset]
                has_docstring = isinstance(first, ast.Expr) and isinstance(first.value, ast.Constant)
                skipped = range(number - 1, first.end_lineno or 0) if has_docstring else range(0)
                text = "\n".join(lines[n] for n in range(statement.lineno - 1, last) if n not in skipped)
                if indent.isspace() and not self._may_matter(text):
                    lines[number - 1 : last] = [f"{indent}0", *[""] * (last - number)]

    def _may_matter(self, text: str) -> bool:
        lower = text.lower()
        if self._moving.search(lower) or self._hints.search(lower) or "global " in text:
            return True
        release, dtypes = self._goal.release, {DTYPE_ALIASES.get(name, name) for name in _DTYPE.findall(text)}
        for root, tail, call in set(_CALL.findall(text)):
            if root in self._carriers or (tail and not self._carriers.isdisjoint(tail.split("."))):
                return True
            for meaning in self._meanings.get(root, ()):
                name = meaning + "".join(tail.split())
                if library_of(name) or self._moving.search(name.lower()) or self._hints.search(f"{name.lower()}("):
                    return True
                is_judged = call and name.startswith("torch.")
                if is_judged and (api_verdict(name, release) or any(dtype_verdict(name, d, release) for d in dtypes)):
                    return True
        return False


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "orelse", "handlers", "finalbody", "cases"):
        for statement in getattr(node, field, ()):
            yield statement
            yield from _statements(statement)
