"""Shell scripts."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from trainprobe.migrate.cuda_names import (
    VARIABLE,
    ascend_variable,
    library_of_package,
    library_place,
    value_place,
    variable_place,
)
from trainprobe.migrate.cuda_options import command_places, scheduler_places
from trainprobe.migrate.places import Edit, Goal, Place

_PROGRAMS = {
    "nvidia-smi": "Use `npu-smi info`.",
    "nvcc": "Write the kernels in Ascend C, or use PyTorch's operators.",
    "nsys": "Use `trainprobe profile`, or `msprof`.",
    "ncu": "Use `msprof`.",
}
_OPTION = re.compile(
    r"(?m)(?<![\w.-])(--[\w.-]+(?:=|(?:\s|\\)+)|[\w.]+=|^\w+ *[?:]?= *)[\"']?"
    r"(?:\$\{\w+:?[-=][\"']?)?((?:cuda|nccl|NCCL)(?:\$\{\w+\}|[^\s\"'\\)}])*)"
)
_IN_PYTHON = re.compile(r"torch\.cuda\.\w+|\.cuda\(|(?:\.to\(|device ?[=(] ?)\\?[\"']cuda")
_PRINTERS = ("echo", "printf")


def examine_shell(text: str, goal: Goal) -> list[Place]:
    return list(filter(None, _Script(text, goal).places()))


def listed_in_script(text: str, start: int, end: int, goal: Goal) -> list[Place]:
    """For a script inside another file, which may as well be prose, and so is not edited."""
    places = examine_shell(text[start:end], goal)
    return [dataclasses.replace(place, offset=start + place.offset, edits=[]) for place in places]


@functools.cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


class _Script:
    def __init__(self, text: str, goal: Goal) -> None:
        self._text, self._goal = text, goal
        # One byte for each character, so that the tree's offsets are the text's.
        self._plain = re.sub(r"\\\r\n", r" \\\n", text).replace("\r", " ").encode("ascii", "replace")
        self._root = _parser().parse(self._plain).root_node

    def places(self) -> Iterator[Place | None]:
        stack = [self._root]
        while stack:
            node = stack.pop()
            stack += reversed(node.children)
            if node.type in ("variable_name", "word"):
                yield self._variable(node)
            elif node.type == "command":
                yield from self._command(node)
        for option in _OPTION.finditer(self._text):
            if self._is_code(option.start()):
                name = re.sub(r"[=\s\\?:]", "", option[1])
                # A variable also goes by the options that it is given to.
                uses = re.findall(rf"([\w.-]+)[= ]+\"?\$\{{?{re.escape(name)}\b", self._text)
                named = (value_place(own, option[2], option.start(2), self._goal) for own in (name, *uses))
                yield next(filter(None, named), None)
        yield from (own for own in command_places(self._text, 0, len(self._text), self._goal) if self._is_live(own))
        yield from scheduler_places(self._text, self._goal)

    def _is_live(self, place: Place) -> bool:
        """A here-document may hold the arguments of a launch."""
        node = self._root.descendant_for_byte_range(place.offset, place.offset + 1)
        return (node is not None and node.type.startswith("heredoc")) or self._is_code(place.offset)

    def _words(self, node: Node | None) -> str:
        return "" if node is None else self._text[node.start_byte : node.end_byte]

    def _is_code(self, offset: int) -> bool:
        node = self._root.descendant_for_byte_range(offset, offset + 1)
        while node is not None and node.type not in ("command", "comment", "heredoc_body"):
            node = node.parent
        return node is None or (node.type == "command" and self._program(node) not in _PRINTERS)

    def _program(self, command: Node) -> str:
        return self._words(command.child_by_field_name("name")).rpartition("/")[2]

    def _variable(self, node: Node) -> Place | None:
        name, equals, _ = self._words(node).partition("=")
        is_word = node.type == "word"  # as in `env NAME=1` and `mpirun -x NAME`
        if not VARIABLE.fullmatch(name) or (is_word and not self._is_code(node.start_byte)):
            return None
        place = variable_place(name, node.start_byte, self._text, self._goal)
        twin, parent = ascend_variable(name, self._goal), node.parent
        if place is None or parent is None:
            return None
        is_assigned = not is_word and parent.type == "variable_assignment"
        if twin and self._goal.to == "any":
            if not (is_assigned or equals):
                return None  # it is still set
            whole = parent if is_assigned else node
            value = self._words(whole).removeprefix(name)
            follows_option = is_word and self._words(node.prev_sibling).startswith("-")
            if value.startswith("=") and not re.search(r"\$\(|`", value) and not follows_option:
                place.edits = [Edit(whole.end_byte, whole.end_byte, 0, f" {twin}{value}")]
        return place if twin or is_assigned or equals else None

    def _inline_python(self, command: Node) -> Iterator[Place]:
        """After `-c`, or in a here-document. Code that only prints what it finds breaks nothing."""
        whole = command.parent if command.parent and command.parent.type == "redirected_statement" else command
        is_used = whole.parent is not None and whole.parent.type == "command_substitution"
        is_code = re.match(r"\S+( +-u)? +(-c|-? *<<)", self._words(whole))
        for found in _IN_PYTHON.finditer(self._text, whole.start_byte, whole.end_byte) if is_code else ():
            is_shown = not is_used and re.search(r"print\([^;\n]*\Z", self._text[whole.start_byte : found.start()])
            message, advice = "this Python code needs CUDA", "Port it by hand, or move it into a file."
            yield Place(found.start(), "warning" if is_shown else "error", "cuda-api", message, advice, found[0])

    def _command(self, node: Node) -> Iterator[Place]:
        program, arguments = self._program(node), node.children_by_field_name("argument")
        if program.startswith("python"):
            yield from self._inline_python(node)
        if program in _PROGRAMS:
            message = f"`{program}` works only with NVIDIA GPUs"
            yield Place(node.start_byte, "warning", "cuda-program", message, _PROGRAMS[program], program)
        if re.search(r"\bpip3? install\b", self._words(node)) and program not in _PRINTERS:
            for word in itertools.dropwhile(lambda word: self._words(word) != "install", arguments):
                if library := library_of_package(re.split(r"[^\w.-]", self._words(word).strip("\"'"))[0]):
                    yield library_place(library, word.start_byte, is_optional=True)
