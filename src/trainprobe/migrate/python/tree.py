"""A module's syntax tree, and what each of its names refers to."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import libcst as cst
from libcst import metadata

from trainprobe.migrate.places import Edit
from trainprobe.migrate.python.prefilter import Prefiltered
from trainprobe.migrate.text import Lines

Node = cst.CSTNode
N = TypeVar("N", bound=Node)
_LAYOUT = ("whitespace", "lpar", "rpar", "comma", "leading_lines", "trailing_", "lines_after", "header", "footer")
_MAX_ALIASES = 8
_NEVER_BIND = (
    *(cst.Attribute, cst.Call, cst.Arg, cst.Subscript, cst.Index, cst.Annotation, cst.Decorator, cst.BinaryOperation),
    *(cst.ImportAlias, cst.ImportFrom, cst.Comparison, cst.ComparisonTarget, cst.Return, cst.If, cst.Assign),
)


class Link(NamedTuple):
    """A start of a dotted name, and its full name: in `F.gelu`, first `F` and `torch.nn.functional`."""

    node: cst.BaseExpression
    name: str


class Tree:
    def __init__(self, lines: Lines, prefiltered: Prefiltered) -> None:
        self.lines = lines
        self.module = cst.parse_module(prefiltered.code)
        self._metadata = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._roots = prefiltered.roots
        starts = [*lines.starts, len(lines.text)]
        self._starts = [starts[number] for number in prefiltered.numbers]
        self._names: dict[Node, str] = {}
        self.parents: dict[Node, Node] = {}
        self._by_type: dict[type[Node], list[Any]] = {}
        stack: list[Node] = [self.module]
        while stack:
            node = stack.pop()
            self._by_type.setdefault(type(node), []).append(node)
            for child in reversed(_children(node)):
                self.parents[child] = node
                stack.append(child)

    def all(self, *kinds: type[N]) -> list[N]:
        return [node for kind in kinds for node in self._by_type.get(kind, ())]

    @property
    def imports(self) -> list[cst.Import | cst.ImportFrom]:
        return [*self.all(cst.Import), *self.all(cst.ImportFrom)]

    def ancestors(self, node: Node) -> Iterator[Node]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def enclosing(self, node: Node, kind: type[N]) -> N | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, kind)), None)

    def call_of(self, node: Node) -> cst.Call | None:
        parent = self.parents[node]
        return parent if isinstance(parent, cst.Call) and parent.func is node else None

    @functools.cached_property
    def _positions(self) -> Any:
        return self._metadata.resolve(metadata.PositionProvider)

    @functools.cached_property
    def _scopes(self) -> Any:
        return self._metadata.resolve(metadata.ScopeProvider)

    def span(self, node: Node) -> tuple[int, int]:
        """Without the node's own parentheses."""
        place, starts = self._positions[node], self._starts
        return starts[place.start.line - 1] + place.start.column, starts[place.end.line - 1] + place.end.column

    def start(self, node: Node) -> int:
        return self.span(node)[0]

    def text(self, node: Node) -> str:
        return self.lines.text[slice(*self.span(node))]

    def code_of(self, function: cst.FunctionDef) -> str:
        """All of it, though the tree has only what the prefilter kept: up to the next line that is no deeper."""
        text, start = self.lines.text, self.start(function)
        depth = start - self.lines.start_of(start)
        end = re.compile(rf"[\r\n][ \t]{{0,{depth}}}[\w@]").search(text, start)
        return text[start : end.start() if end else None]

    def replace(self, node: Node, text: str) -> list[Edit]:
        return [Edit(*self.span(node), 0, text)]

    def wrap(self, node: Node, before: str, after: str) -> list[Edit]:
        start, end = self.span(node)
        return [Edit(start, start, start - end, before), Edit(end, end, end - start, after)]

    def is_free_standing(self, node: Any) -> bool:
        """Whether any expression can take its place without parentheses."""
        holders = cst.Arg | cst.Assign | cst.AnnAssign | cst.Return | cst.If | cst.Assert | cst.Element | cst.Expr
        return bool(node.lpar) or isinstance(self.parents[node], holders)

    def bindings(self, name: cst.Name) -> list[Any]:
        scope = self._scopes.get(name)
        found = [] if scope is None else scope[name.value]
        return [binding for binding in found if isinstance(binding, metadata.Assignment)]

    def values(self, name: cst.Name) -> list[Node]:
        """What it is bound to: an assigned expression, or else the statement, parameter or target itself."""
        found = []
        for binding in self.bindings(name):
            holder = self.parents.get(binding.node)
            holder = self.parents[holder] if isinstance(holder, cst.AssignTarget) else holder
            value = holder.value if isinstance(holder, cst.Assign | cst.AnnAssign) else None
            found.append(value or binding.node)
        return found

    def uses(self, name: cst.Name) -> list[Node]:
        return [access.node for binding in self.bindings(name) for access in binding.references]

    def name(self, node: Node, depth: int = 0) -> str:
        """The full name of an imported thing, through aliases; empty for anything else."""
        if isinstance(node, cst.Attribute):
            owner = self.name(node.value, depth)
            return owner and f"{owner}.{node.attr.value}"
        if not isinstance(node, cst.Name) or node.value not in self._roots or depth > _MAX_ALIASES:
            return ""
        if node.value in self._only_imported:
            return self._only_imported[node.value]
        if node not in self._names:
            self._names[node] = self._resolve(node, depth)
        return self._names[node]

    @functools.cached_property
    def _only_imported(self) -> dict[str, str]:
        """Names that nothing else binds. Most files have no others, and their scopes need not be worked out."""
        meanings: dict[str, set[str]] = {}
        for bound, name in (pair for statement in self.imports for pair in imported(statement)):
            meanings.setdefault(bound, set()).add(name)
        for node in self.all(cst.Name):
            holder = self.parents[node]
            is_alias = isinstance(holder, cst.AsName) and isinstance(self.parents[holder], cst.ImportAlias)
            if node.value in meanings and not is_alias and not isinstance(holder, _NEVER_BIND):
                del meanings[node.value]
        return {bound: names.pop() for bound, names in meanings.items() if len(names) == 1}

    def _resolve(self, node: cst.Name, depth: int) -> str:
        values = [value for value in self.values(node) if not (isinstance(value, cst.Name) and value.value == "None")]
        if not values:
            return "torch" * (node.value == "torch")  # from a star import
        names = set()
        for value in values:
            if isinstance(value, cst.Import | cst.ImportFrom):
                names |= {name for bound, name in imported(value) if bound == node.value}
            else:
                is_target = isinstance(value, cst.Name) and value.value == node.value
                names.add("" if is_target else self.name(value, depth + 1))
        return names.pop() if len(names) == 1 else ""

    @functools.cached_property
    def chains(self) -> list[list[Link]]:
        """Each use of an imported name, from its first word to its last."""
        chains = []
        for root in self.all(cst.Name):
            if root.value in self._roots and self._is_read(root) and (name := self.name(root)):
                chain = [Link(root, name)]
                while isinstance(outer := self.parents[chain[-1].node], cst.Attribute):
                    chain.append(Link(outer, f"{chain[-1].name}.{outer.attr.value}"))
                chains.append(chain)
        return chains

    def _is_read(self, name: cst.Name) -> bool:
        parent = self.parents[name]
        if any(getattr(parent, field, None) is name for field in ("attr", "keyword", "name", "target")):
            return False
        return not any(isinstance(outer, cst.Import | cst.ImportFrom | cst.Global) for outer in self.ancestors(name))


def dotted(node: Node | None) -> str:
    if isinstance(node, cst.Attribute):
        return f"{dotted(node.value)}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def last_word(node: Node | None) -> str:
    return dotted(node).rpartition(".")[2]


def string_of(node: Node | None) -> str:
    return node.raw_value if isinstance(node, cst.SimpleString) and "b" not in node.prefix else ""


def keyword(call: cst.Call, name: str) -> cst.BaseExpression | None:
    return next((argument.value for argument in call.args if last_word(argument.keyword) == name), None)


def module_of(statement: cst.ImportFrom) -> str:
    return "." * len(statement.relative) + dotted(statement.module)


def imported(statement: cst.Import | cst.ImportFrom) -> list[tuple[str, str]]:
    """Each name that it binds, and that name's meaning."""
    if isinstance(statement.names, cst.ImportStar):
        return []
    names = [(alias.evaluated_alias, alias.evaluated_name) for alias in statement.names]
    if isinstance(statement, cst.ImportFrom):
        return [(alias or name, f"{module_of(statement)}.{name}") for alias, name in names]
    return [(alias, name) if alias else (name.partition(".")[0],) * 2 for alias, name in names]


def descendants(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        yield (inner := stack.pop())
        stack += _children(inner)


def _children(node: Node) -> list[Node]:
    """LibCST's own `children` rebuilds the node, and includes the white space."""
    found: list[Node] = []
    for field in _fields(type(node)):
        value = getattr(node, field)
        if isinstance(value, tuple | list):
            found += value
        elif isinstance(value, Node):
            found.append(value)
    return found


@functools.cache
def _fields(kind: type[Node]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if not field.name.startswith(_LAYOUT)]
