"""Turning a word into the arguments that bash would make of it."""

from __future__ import annotations

import codecs
import enum
import glob
import os
import re
from collections.abc import Callable

from trainprobe.formats.shell import patterns, words
from trainprobe.formats.shell.arithmetic import Arithmetic
from trainprobe.formats.shell.state import Shell
from trainprobe.formats.shell.values import MARKS, MAX_VALUE, POSITIONAL, TooLarge, elements_of

MAX_WORDS = 10_000
_NAME = r"[A-Za-z_]\w*"
_SIMPLE = re.compile(rf"\$({_NAME}|[\d@*#?$!-])", re.ASCII)
_BRACED = re.compile(
    rf"([#!](?=[\w@*]))?({_NAME}|\d+|[@*#?$!-])(?:\[((?:[^][]|\[[^][]*\])*)\])?"
    r"(:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|$)(.*)",
    re.DOTALL | re.ASCII,
)
_SET_BY_BASH = {
    "?", "$", "!", "-", "RANDOM", "SRANDOM", "SECONDS", "EPOCHSECONDS", "EPOCHREALTIME", "BASHPID", "PPID", "UID",
    "EUID", "LINENO", "HOSTNAME", "HOSTTYPE", "OSTYPE", "PIPESTATUS", "FUNCNAME", "BASH_VERSION", "BASH_REMATCH",
}  # fmt: skip


class Quoting(enum.Enum):
    LITERAL = enum.auto()
    QUOTED = enum.auto()
    EXPANDED = enum.auto()  # unquoted, so it is split into words
    BOUNDARY = enum.auto()  # between two elements of an array


Pieces = list[tuple[str, Quoting]]


class Vanishing(str):
    """An unquoted word made only of unset variables. Bash drops it."""


class Expander:
    def __init__(self, shell: Shell) -> None:
        self.shell = shell
        self._unknowns = shell.unknowns

    def fields(self, raw: list[str]) -> list[str]:
        found: list[str] = []
        for word in raw:
            for choice in words.expand_braces(word, MAX_WORDS):
                found += self._split(self._word(choice))
            if len(found) > MAX_WORDS:
                raise TooLarge(f"a command has over {MAX_WORDS:,} words")
        return found

    def text(self, word: str) -> str:
        """As the right side of an assignment: never split."""
        return _joined(self._word(word))

    def document(self, body: str) -> str:
        return _joined(self._scan(body, quoted=True, is_document=True))

    def pattern(self, word: str, escape: Callable[[str], str] = glob.escape) -> str | None:
        pieces = self._scan(word, quoted=False)
        return self._unknowns.known("".join(escape(t) if how is Quoting.QUOTED else t for t, how in pieces))

    def arithmetic(self, expression: str) -> str:
        shell, text = self.shell, _joined(self._scan(expression, quoted=True))
        doubts = [text]

        def read(name: str) -> str:
            base, _, index = name.rstrip("]").partition("[")
            value = self._elements(base, index or None)
            doubts.append(value[0] if value else self._unset(base))
            return doubts[-1]

        try:
            if not MARKS.search(text):
                return str(Arithmetic(text, read, lambda name, value: shell.assign(name, str(value))).evaluate())
        except (ValueError, RecursionError) as error:
            problem = "a variable refers to itself" if isinstance(error, RecursionError) else error
            doubts.append(self._unknowns.mark("", f"bash cannot compute it: {problem}"))
        mark = self._unknowns.derived(f"$(({expression}))", *doubts)
        for names in re.findall(rf"({_NAME})\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)({_NAME})", text):
            shell.assign("".join(names), mark)
        return mark

    def holds(self, expression: str) -> bool | None:
        value = self._unknowns.known(self.arithmetic(expression))
        return None if value is None else value != "0"

    def key(self, name: str, subscript: str) -> str | None:
        variables = self.shell.variables
        if name in variables.associative:
            return self._unknowns.known(self.text(subscript))
        index = self._unknowns.known(self.arithmetic(subscript))
        return index and (str(len(elements_of(variables.values.get(name))) + int(index)) if index[0] == "-" else index)

    def _word(self, word: str) -> Pieces:
        home = self.shell.variables.scalar("HOME")
        if home is not None and (tilde := re.match(rf"({_NAME}=)?~(?=/|$)", word)):
            return [((tilde[1] or "") + home, Quoting.QUOTED), *self._scan(word[tilde.end() :], quoted=False)]
        return self._scan(word, quoted=False)

    def _split(self, pieces: Pieces) -> list[str]:
        separators = self._separators()
        blanks = "".join(character for character in separators if character.isspace())
        fields: list[Pieces] = [[]]
        for text, how in pieces:
            if how is Quoting.BOUNDARY:
                fields.append([])
            elif how is not Quoting.EXPANDED or not separators:
                fields[-1] += [(text, how)] if text or how is Quoting.QUOTED else []
            else:
                for number, part in enumerate(re.split(f"([{re.escape(separators)}]+)", text)):
                    if number % 2 == 0:
                        fields[-1] += [(part, how)] if part else []
                        continue
                    # Each separator that is not a blank ends a word, even an empty one.
                    for _ in range(sum(character not in blanks for character in part)):
                        fields[-1].append(("", Quoting.QUOTED))
                        fields.append([])
                    fields.append([])
        return [self._field(field) for field in fields if field]

    def _field(self, pieces: Pieces) -> str:
        text = _joined(pieces)
        bare = "".join(part for part, how in pieces if how is not Quoting.QUOTED)
        if re.search(r"[*?]", bare) and not re.match(r"[^/]*=", text):
            folder = self.shell.variables.scalar("PWD") or "."
            if "/" in text or next(glob.iglob(os.path.join(glob.escape(folder), text)), None):
                return self._unknowns.mark(text, "it depends on which files exist")
        is_bare = all(how is not Quoting.QUOTED for _, how in pieces)
        return Vanishing(text) if is_bare and not self._unknowns.as_bash_sees(text) else text

    def _separators(self) -> str:
        separators = self.shell.variables.scalar("IFS")
        return " \t\n" if separators is None else separators

    def _scan(self, text: str, *, quoted: bool, is_document: bool = False) -> Pieces:
        pieces: Pieces = []
        plain, expanded = (Quoting.QUOTED,) * 2 if quoted else (Quoting.LITERAL, Quoting.EXPANDED)
        ordinary = re.compile(r"[^\\$`]+" if is_document else r"[^\\$`'\"]+")
        place = size = 0
        while place < len(text):
            match = ordinary.match(text, place) or _SIMPLE.match(text, place)
            end = match.end() if match else words.skip(text, place, quoted=quoted)
            part, place, before = text[place:end], end, len(pieces)
            if match and part[0] == "$":
                pieces += self._parameter(part, part[1:], quoted)
            elif match or part in ("$", "'", "\\"):
                pieces += [] if part == "$" and not quoted and text.startswith('"', place) else [(part, plain)]
            elif part[0] == "\\":
                is_escape = not quoted or part[1] in ("$`\\" if is_document else '$`"\\')
                pieces += [] if part[1] == "\n" else [(part[1] if is_escape else part, Quoting.QUOTED)]
            elif part[0] == "'":
                pieces.append((part[1:-1], Quoting.QUOTED))
            elif part[0] == '"':
                inner = self._scan(part[1:-1], quoted=True)
                pieces += inner if inner or "@" in part else [("", Quoting.QUOTED)]
            elif part[1:2] == "'" and part[0] == "$":
                pieces.append((unescape(part[2:-1]), Quoting.QUOTED))
            elif part.startswith("${"):
                pieces += self._parameter(part, part[2:-1], quoted)
            elif part.startswith("$[") or (part.startswith("$((") and words.skip_brackets(part, 2) == len(part) - 1):
                pieces.append((self.arithmetic(part[2:-1] if part[1] == "[" else part[3:-2]), expanded))
            else:
                pieces.append((self.shell.output_of(part[1:-1] if part[0] == "`" else part[2:-1], part), expanded))
            size += sum(len(piece) + 1 for piece, _ in pieces[before:])
            if size > 4 * MAX_VALUE:
                raise TooLarge(f"a word grows past {MAX_VALUE:,} characters")
        self.shell.spend(size // 1000)
        return pieces

    def _unset(self, name: str) -> str:
        reason = f"the script's argument {name} is not known" if name.isdecimal() else f"{name} is not set"
        return self._unknowns.mark(f"${{{name}}}", reason, unset=True)

    def _elements(self, name: str, subscript: str | None) -> list[str]:
        """Empty if the parameter is unset."""
        variables = self.shell.variables
        self.shell.read_names.add(name)
        given = elements_of(variables.values.get(POSITIONAL))
        if name in ("@", "*"):
            return given
        if name == "#":
            return [str(len(given))]
        if name.isdecimal() and int(name):
            return given[int(name) - 1 : int(name)]
        value = variables.values.get(name)
        if value is None and name in _SET_BY_BASH:
            return [self._unknowns.mark(f"${name}", "bash sets it as the script runs")]
        if subscript in ("@", "*"):
            return elements_of(value)
        key = "0" if subscript is None else self.key(name, subscript)
        # One unknown may stand for several elements, and so move the rest.
        moved = (
            name not in variables.associative
            and subscript
            and self._unknowns.known("".join(elements_of(value))) is None
        )
        if key is None or moved:
            return [self._unknowns.derived(f"${{{name}[{subscript}]}}", *elements_of(value))]
        return elements_of(value.get(key) if isinstance(value, dict) else value if key == "0" else None)

    def _parameter(self, spelled: str, inside: str, quoted: bool) -> Pieces:
        unknowns, how = self._unknowns, Quoting.QUOTED if quoted else Quoting.EXPANDED
        match = _BRACED.fullmatch(inside)
        if match is None:
            return [(unknowns.derived(spelled), how)]
        prefix, name, subscript, symbol, operand = match.groups()
        values = self._elements(name, subscript)
        each = name if name in ("@", "*") else subscript if subscript in ("@", "*") else None
        known = unknowns.known("".join(values))
        if prefix and known is None:
            return [(unknowns.derived(spelled, *values), how)]
        if prefix == "#":
            return [(str(len(values) if each else len(known or "")), how)]
        if prefix == "!" and each:
            array = self.shell.variables.values.get(name)
            is_ordered = isinstance(array, dict) and name not in self.shell.variables.associative
            values = list(array or ()) if is_ordered else [unknowns.mark(spelled, "bash chooses the order of keys")]
        elif prefix == "!":
            return self._parameter(spelled, f"{known}{symbol}{operand}", quoted)
        if symbol.lstrip(":") in ("-", "=", "+"):
            if known is None and not re.sub(r"\s", "", MARKS.sub("", "".join(values))):
                return [(unknowns.derived(spelled, *values), how)]
            is_missing = known == "" if symbol[0] == ":" else not values
            if is_missing != (symbol[-1] == "+"):
                pieces = self._scan(operand, quoted=True) if quoted else self._word(operand)
                if symbol[-1] == "=":
                    self.shell.assign(name, _joined(pieces))
                return [(text, how if was is Quoting.LITERAL else was) for text, was in pieces] or [("", how)]
            values = [""] if symbol[-1] == "+" and not each else values
        elif symbol and symbol[-1] != "?" and values:
            changed = None if MARKS.search("".join(values)) else self._edit(name, values, each, symbol, operand)
            values = [unknowns.derived(spelled, *values)] if changed is None else changed
        if not each:
            return [(values[0] if values else self._unset(name), how)]
        if each == "*" and quoted:
            return [(self._separators()[:1].join(values), how)]
        return [piece for value in values for piece in ((" ", Quoting.BOUNDARY), (value, how))][1:]

    def _edit(self, name: str, values: list[str], each: str | None, symbol: str, operand: str) -> list[str] | None:
        if symbol == ":":
            cut = words.find(operand, ":")
            numbers = [self.arithmetic(part) for part in (operand[:cut], operand[cut + 1 :])]
            if MARKS.search("".join(numbers)):
                return None
            start, count = map(int, numbers)
            window = slice(None if cut == len(operand) else count)
            if name in ("@", "*"):
                return [self.shell.variables.scalar("0") or "", *values][start:][window]
            return values[start:][window] if each else [values[0][start:][window]]
        if symbol[0] in "^,":
            change, reach = str.upper if symbol[0] == "^" else str.lower, MAX_VALUE if len(symbol) == 2 else 1
            return None if operand else [change(value[:reach]) + value[reach:] for value in values]
        cut = words.find(operand, "/") if symbol[0] == "/" else len(operand)
        pattern, replacement = self.pattern(operand[:cut]), self.text(operand[cut + 1 :])
        is_slow = "*" in (pattern or "") and max(map(len, values)) > patterns.MAX_SUBJECT
        # Since bash 5.2 an ampersand stands for the match.
        if pattern is None or patterns.is_extended(pattern) or is_slow or "&" in replacement:
            return None
        self.shell.spend(
            sum(len(value) ** (2 if "*" in pattern and symbol[0] == "/" else 1) for value in values) // 200
        )
        if symbol[0] == "/":
            return [patterns.replace(value, symbol, pattern, replacement) for value in values]
        return [patterns.trim(value, symbol, pattern) for value in values]


def unescape(text: str) -> str:
    escape = r"\\([abfnrtv\\'\"]|[0-7]{1,3}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})"
    return re.sub(escape, lambda match: codecs.decode(match[0], "unicode_escape"), text)


def _joined(pieces: Pieces) -> str:
    return "".join(text for text, _ in pieces)
