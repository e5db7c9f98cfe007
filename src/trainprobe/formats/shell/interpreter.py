"""Walking a script's syntax tree as bash would, with every effect on the outside left out."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from trainprobe.common.redaction import Redactor
from trainprobe.formats.settings.text import read_text
from trainprobe.formats.shell import patterns, words
from trainprobe.formats.shell.commands import Commands
from trainprobe.formats.shell.conditions import Condition, negate
from trainprobe.formats.shell.expansion import Expander, Vanishing
from trainprobe.formats.shell.state import Leaving, Shell, Truth
from trainprobe.formats.shell.values import MARKS, POSITIONAL, TooLarge, elements_of

MAX_ROUNDS = 2000
MAX_SUBSTITUTIONS = 32  # inside each other. Frameworks raise the recursion limit, so that cannot be the bound
_SIMPLE = ("command", "variable_assignment", "variable_assignments", "declaration_command", "unset_command")
_ESCAPED_BLANK = re.compile(rb"[ \t]*\\[ \t]")
# Examples ship with lines such as DATA=<Specify path>, which bash refuses.
_PLACEHOLDER = re.compile(r"(?m)^(\s*(?:export\s+)?\w+=)<[^<>\n(][^\n]*>[^\n]*")


def _text(node: Node | None) -> str:
    return (node.text or b"").decode("utf-8", "replace") if node is not None else ""


def _statements(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.is_named and node.type != "comment"]


def _split_at(node: Node, *keywords: str) -> tuple[list[Node], list[Node]]:
    cut = next((n for n, child in enumerate(node.children) if child.type in keywords), node.child_count)
    return _statements(node.children[:cut]), _statements(node.children[cut:])


class Interpreter(Shell):
    """The script is taken to run in this folder and environment, with no arguments."""

    def __init__(self, environment: Mapping[str, str], redactor: Redactor) -> None:
        super().__init__(environment, redactor)
        self.expander = Expander(self)
        self._commands = Commands(self, self.expander)
        self._parser = Parser(Language(tree_sitter_bash.language()))
        self._sources: dict[Node, bytes] = {}
        self._substitutions = 0
        self._keeps_line = False

    def source(self, path: str) -> Truth:
        if path not in self.texts:
            self.texts[path] = MARKS.sub("", read_text(path))
        text = _PLACEHOLDER.sub(
            lambda match: match[1] + self.unknowns.mark(match[0][len(match[1]) :], "it is a placeholder"),
            self.texts[path],
        )
        before = self.file, self._keeps_line, self.variables.values.get("BASH_SOURCE")
        self.file, self._keeps_line, self.variables.values["BASH_SOURCE"] = path, False, path
        try:
            return self.paths.until(Leaving.RETURN, lambda: self._run_text(text))
        finally:
            self.file, self._keeps_line = before[:2]
            self.variables.set("BASH_SOURCE", before[2])

    def evaluate(self, text: str) -> Truth:
        kept, self._keeps_line = self._keeps_line, True
        try:
            return self._run_text(text)
        finally:
            self._keeps_line = kept

    def output_of(self, commands: str, spelled: str) -> str:
        if self._substitutions >= MAX_SUBSTITUTIONS:
            raise TooLarge(f"it nests over {MAX_SUBSTITUTIONS} command substitutions")
        self._substitutions += 1
        outer, printed, forks = self.output, list[str](), self.paths.forks
        self.output, self.paths.forks = printed, 0
        waiting, self.paths.waiting = self.paths.waiting, []
        try:
            self.subshell(lambda: self.evaluate(commands))
        finally:
            self.output, self.paths.forks, self.paths.waiting = outer, forks, waiting
            self._substitutions -= 1
        text = "".join(printed).rstrip("\n")
        return self.unknowns.derived(spelled, text) if MARKS.search(text) or commands.lstrip()[:1] == "<" else text

    def _run_text(self, text: str) -> Truth:
        self.spend(len(text) // 200)
        # The last line may end in a backslash, which tree-sitter takes for an error.
        source = (text + "\n\n:\n").encode("utf-8", "replace")
        tree = self._parser.parse(source)
        self._sources[tree.root_node] = source
        if tree.root_node.type == "ERROR":
            return self._unparsed(tree.root_node)
        statements = _statements(tree.root_node.children)
        return self._sequence(statements[:-1] if _text(statements[-1] if statements else None) == ":" else statements)

    def _sequence(self, nodes: Sequence[Node]) -> Truth:
        truth: Truth = True
        for node in nodes:
            truth = self.run(node)
        return truth

    def run(self, node: Node, tail: str = "") -> Truth:
        """`tail` is the text of the redirections that follow the node's last command."""
        self.spend(1)
        if not self._keeps_line:
            self.line = node.start_point[0] + 1
        kind, text, children = node.type, _text(node), _statements(node.children)
        if text.startswith("((") and text.endswith("))") and kind not in ("list", "pipeline"):
            return self.expander.holds(text[2:-2])
        if kind == "test_command" and text.startswith("[["):
            return Condition(self.expander, words.split_test(text[2:-2]), double=True).evaluate()
        if kind in _SIMPLE or kind == "test_command":
            truths = [
                self._commands.run(command)
                for command in words.split_commands(text + (tail or self._escaped_blank(node)))
            ]
            return truths[-1] if truths else True
        if kind == "list":
            return self._list(node, children, tail)
        if kind == "pipeline":
            return self._pipeline(children, tail)
        if kind == "negated_command":
            return negate(self.run(children[0], tail))
        if kind in ("compound_statement", "do_group", "else_clause"):
            return self._sequence(children)
        if kind == "subshell":
            return self.subshell(lambda: self._sequence(children))
        if kind == "function_definition" and (body := node.child_by_field_name("body")) is not None:
            self.functions[_text(node.child_by_field_name("name"))] = body
            return True
        handlers: dict[str, Callable[[Node], Truth]] = {
            "redirected_statement": self._redirected,
            "if_statement": self._if,
            "case_statement": self._case,
            "for_statement": self._for,
            "c_style_for_statement": self._counted_for,
            "while_statement": self._while,
        }
        is_broken = any(child.is_missing or child.type == "ERROR" for child in node.children)
        return self._unparsed(node) if is_broken or kind not in handlers else handlers[kind](node)

    def _escaped_blank(self, node: Node) -> str:
        """A space after a line's last backslash is an argument to bash, and nothing to tree-sitter."""
        root = node
        while root.parent is not None:
            root = root.parent
        match = _ESCAPED_BLANK.match(self._sources[root], node.end_byte)
        return match[0].decode() if match else ""

    def _unparsed(self, node: Node) -> Truth:
        reason = f"{os.path.basename(self.file)}:{self.line} cannot be parsed"
        self.note(f"line {self.line}", "it cannot be parsed, so what it does is left out")
        for name in re.findall(r"(?<![\w.-])([A-Za-z_]\w*)\+?=", _text(node)):
            self.assign(name, self.unknowns.mark(f"${name}", reason))
        return None

    def _choose(self, truth: Truth, chosen: Callable[[], Truth], otherwise: Callable[[], Truth]) -> Truth:
        if truth is not None:
            return chosen() if truth else otherwise()
        self.paths.fork(chosen, otherwise)
        return None

    def _list(self, node: Node, children: list[Node], tail: str) -> Truth:
        left, is_and = self.run(children[0]), any(child.type == "&&" for child in node.children)
        return self._choose(left if is_and else negate(left), lambda: self.run(children[-1], tail), lambda: left)

    def _pipeline(self, stages: list[Node], tail: str) -> Truth:
        outer = self.output
        for stage in stages:
            self.output = outer if stage is stages[-1] else None
            self.subshell(functools.partial(self.run, stage, tail if stage is stages[-1] else ""))
        return None

    def _redirected(self, node: Node) -> Truth:
        body = node.child_by_field_name("body")
        if body is None:
            self.print(None, "a redirection")
            return True
        parts = [part for child in _statements(node.children)[1:] for part in _parts_of_redirection(child)]
        tail = "".join(f" {_text(part)}" for part in parts if part.type in ("file_redirect", "herestring_redirect"))
        found = {part.type: _text(part) for part in parts}
        program = re.sub(r"^(\w+=\S*\s+)*", "", _text(body)).split()[:1]
        if "heredoc_body" in found and program in (["cat"], ["tee"], ["read"]):
            is_literal = bool(re.search(r"['\"\\]", found["heredoc_start"]))
            document = found["heredoc_body"] if is_literal else self.expander.document(found["heredoc_body"])
            command = words.split_commands(_text(body) + tail)[0]
            target = command.words[-1] if program == ["tee"] else command.output
            if program == ["read"]:
                return self._read_document(command.words, document, body, tail)
            if target is None:
                self.print(document, "cat")
            else:
                self.write(self.expander.text(target), document, appends=">>" in tail or "-a" in command.words)
            return True
        if body.type not in (*_SIMPLE, "list", "pipeline") and re.search(r"(?<![02-9])>", tail):
            self.print(None, "a redirection")
        return self.run(body, tail)

    def _read_document(self, raw: list[str], document: str, body: Node, tail: str) -> Truth:
        """`read -r -d '' NAME` takes all of it. It fails, since it meets the end before its delimiter."""
        if not re.fullmatch(r"""(IFS=(''|"")? )?read (-r )?-r?d (''|""|\$'\\0') (-r )?\w+""", " ".join(raw)):
            return self.run(body, tail)
        if "-r" not in raw and "-rd" not in raw:
            document = re.sub(r"(?s)\\(.)", lambda match: match[1].strip("\n"), document)
        self.assign(raw[-1], document if raw[0] != "read" else document.strip(" \t\n"))
        return False

    def _if(self, node: Node, clauses: list[Node] | None = None) -> Truth:
        if node.type == "else_clause":
            return self.run(node)
        condition, rest = _split_at(node, "then")
        body = [child for child in rest if child.type not in ("elif_clause", "else_clause")]
        later = rest[len(body) :] if clauses is None else clauses
        return self._choose(
            self._sequence(condition),
            lambda: self._sequence(body),
            lambda: self._if(later[0], later[1:]) if later else True,
        )

    def _case(self, node: Node) -> Truth:
        subject = self.unknowns.known(self.expander.text(_text(node.child_by_field_name("value"))))
        items = [child for child in node.children if child.type == "case_item"]

        def fits(choice: Node) -> Truth:
            pattern = self.expander.pattern(_text(choice))
            if subject is None or pattern is None or patterns.is_extended(pattern):
                return True if pattern == "*" else None
            return patterns.matches(subject, pattern)

        def enter(index: int) -> Truth:
            truth, ending = self._sequence(_split_at(items[index], ")")[1]), items[index].children[-1].type
            if ending == ";&" and items[index + 1 :]:
                return enter(index + 1)
            return search(index + 1) if ending == ";;&" else truth

        def search(start: int) -> Truth:
            for index in range(start, len(items)):
                truths = [fits(choice) for choice in _split_at(items[index], ")")[0]]
                if truths.count(False) < len(truths):
                    truth = True if True in truths else None
                    return self._choose(truth, functools.partial(enter, index), functools.partial(search, index + 1))
            return True

        return search(0)

    def _for(self, node: Node) -> Truth:
        name, body = _text(node.child_by_field_name("variable")), node.children[-1]
        values = elements_of(self.variables.values.get(POSITIONAL))
        if keyword := next((child for child in node.children if child.type == "in"), None):
            header = (node.text or b"")[keyword.end_byte - node.start_byte : body.start_byte - node.start_byte]
            raw = [word for line in words.split_commands(header.decode("utf-8", "replace")) for word in line.words]
            values = [word for word in self.expander.fields(raw) if not isinstance(word, Vanishing)]
        if node.children[0].type == "select" or self.unknowns.known("".join(values)) is None:
            self.assign(name, self.unknowns.derived(f"${name}", *values))
            return self._loop(lambda: None, body)
        remaining = values[::-1]

        def advance() -> Truth:
            if not remaining:
                return False
            self.assign(name, remaining.pop())
            return True

        return self._loop(advance, body)

    def _counted_for(self, node: Node) -> Truth:
        header = _text(node).partition("((")[2]
        start, test, step, *_ = [*header[: words.skip_brackets("(" + header, 0) - 2].split(";"), "", ""]
        self.expander.arithmetic(start)
        holds = functools.partial(self.expander.holds, test.strip() or "1")
        return self._loop(holds, node.children[-1], lambda: self.expander.arithmetic(step))

    def _while(self, node: Node) -> Truth:
        *condition, body = _statements(node.children)
        is_until = node.children[0].type == "until"
        return self._loop(lambda: negate(self._sequence(condition)) if is_until else self._sequence(condition), body)

    def _loop(self, goes_on: Callable[[], Truth], body: Node, step: Callable[[], object] = lambda: None) -> Truth:
        def one_round() -> None:
            self.paths.until(Leaving.CONTINUE, lambda: self.run(body))
            step()

        def rounds() -> Truth:
            waiting = len(self.paths.waiting)
            for _ in range(MAX_ROUNDS):
                if (truth := goes_on()) is False:
                    return True
                if truth is None or len(self.paths.waiting) > waiting + 8:  # a retry loop
                    break
                one_round()
            # Any number of rounds may follow. A few show which variables they change.
            for _ in range(3):
                self.paths.fork(one_round, lambda: None)
            return None

        return self.paths.until(Leaving.BREAK, rounds)


def _parts_of_redirection(node: Node) -> list[Node]:
    return list(node.children) if node.type == "heredoc_redirect" else [node]
