"""Jupyter notebooks. The code cells are one module, and only their changed strings are written again."""

from __future__ import annotations

import ast
import bisect
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.migrate.places import Edit, Goal, Place, apply
from trainprobe.migrate.python.examining import examine_python
from trainprobe.migrate.shell import examine_shell

_MAGIC = re.compile(r"(?m)^([ \t]*)((?:\w+ *= *)?(?:!(?!=)|%{1,2}(?=[a-z]))(?:.*\\\n)*.*|[\w.]+\?\??$)")
_SHELL = re.compile(r"(?m)^[ \t]*(?:!(?!=)|%env +|%set_env +|%(?=pip ))((?:.*\\\n)*.*)")
_PYTHON_MAGICS = ("time", "timeit", "capture", "prun", "writefile")


class Cell(NamedTuple):
    number: int  # from 1, among all cells
    code: str
    start: int  # of its source, in the file
    end: int


class Notebook:
    def __init__(self, text: str) -> None:
        self._text = text
        try:
            self._cells = list(_code_cells(text))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SyntaxError("it is not a notebook of format 4") from error
        self._starts = [0]
        for cell in self._cells:
            self._starts.append(self._starts[-1] + len(cell.code) + 1)
        self.code = "".join(f"{cell.code}\n" for cell in self._cells)

    def examine(self, goal: Goal) -> list[Place]:
        python, places = [], []
        for cell, start in zip(self._cells, self._starts, strict=False):
            magic = re.match(r"\s*%%(\w+).*", cell.code)
            code = _MAGIC.sub(lambda line: line[1] + "0" + _blank(line[2][1:]), cell.code)
            if magic and magic[1] not in _PYTHON_MAGICS:
                code = _blank(cell.code)
            elif problem := _syntax_error(code):
                places.append(
                    Place(start, "error", "unreadable", f"the cell is not valid Python: {problem}", "Fix the cell.")
                )
                code = _blank(cell.code)
            python.append(code + "\n")
            if magic and magic[1] in ("bash", "sh"):
                places += self._shell(start + magic.end(), cell.code[magic.end() :], goal)
            for line in _SHELL.finditer(cell.code):
                found = self._shell(start + line.start(1), line[1], goal)
                if goal.to == "any" and "env" in cell.code[line.start() : line.start(1)]:
                    for place in found:  # it sets one variable
                        place.edits = [edit._replace(text=f"\n%env{edit.text}") for edit in place.edits]
                places += found
        return places + examine_python("".join(python), goal)

    def _shell(self, start: int, script: str, goal: Goal) -> list[Place]:
        # The comment lets the rules see which variables the other cells set.
        places = examine_shell(f"{script}\n# {' '.join(set(re.findall(r'[A-Z_]{8,}', self.code)))}", goal)
        for place in places:
            place.offset += start
            place.edits = [edit.shifted(start) for edit in place.edits]
        return places

    def locate(self, offset: int) -> tuple[int, int]:
        """The cell's number, and the line in it."""
        index = bisect.bisect_right(self._starts, offset) - 1
        return self._cells[index].number, self.code.count("\n", self._starts[index], offset) + 1

    def edited(self, edits: list[Edit]) -> str:
        changes = []
        for cell, start in zip(self._cells, self._starts, strict=False):
            own = [edit for edit in edits if start <= edit.start <= start + len(cell.code)]
            if own:
                code = apply(cell.code, (edit.shifted(-start) for edit in own))
                changes.append(Edit(cell.start, cell.end, 0, _written_like(self._text[cell.start : cell.end], code)))
        return apply(self._text, changes)


def _code_cells(text: str) -> Iterator[Cell]:
    notebook, decoder = json.loads(text), json.JSONDecoder()
    if notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python").lower() != "python":
        return
    keys = re.finditer(r'"source"\s*:\s*', text)
    for number, cell in enumerate(notebook["cells"], 1):
        for key in keys if "source" in cell else ():  # an output may have such a key too
            value, end = decoder.raw_decode(text, key.end())
            if value == cell["source"]:
                if cell["cell_type"] == "code":
                    yield Cell(number, "".join(value), key.end(), end)
                break


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _syntax_error(code: str) -> str:
    try:
        ast.parse(code)
    except SyntaxError as error:
        return error.msg
    return ""


def _written_like(old: str, code: str) -> str:
    def string(text: str) -> str:
        return json.dumps(text, ensure_ascii=old.isascii())

    if not old.startswith("["):
        return string(code)
    kept = {json.loads(found): found for found in re.findall(r'"(?:[^"\\]|\\.)*"', old)}
    opening, closing = old[: old.index('"')], old[old.rindex('"') + 1 :]
    separator = "," + (opening[1:] or " " * ('", "' in old))
    lines = re.findall(r"[^\n]*\n|[^\n]+", code)
    return opening + separator.join(kept.get(line) or string(line) for line in lines) + closing
