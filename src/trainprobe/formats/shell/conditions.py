"""`test`, `[` and `[[`. A result of None means that only running the script would tell."""

from __future__ import annotations

import operator
import os
import re

from trainprobe.formats.shell import patterns
from trainprobe.formats.shell.expansion import Expander
from trainprobe.formats.shell.state import Truth

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}
_FILE_TESTS = {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir, "-r": os.path.isfile}
# Python's matcher can take exponential time on a repeated group.
_RISKY_REGEX = re.compile(r"\)[*+{]|([*+].*){4}")


def negate(truth: Truth) -> Truth:
    return None if truth is None else not truth


class Condition:
    """Inside `[[`, words come unexpanded; for `[`, they have been expanded and split."""

    def __init__(self, expander: Expander, words: list[str], *, double: bool) -> None:
        self._shell, self._expander, self._words, self._double = expander.shell, expander, words[::-1], double

    def evaluate(self) -> Truth:
        try:
            truth = self._joined("||" if self._double else "-o") if self._words else False
            if not self._words:
                return truth
        except (IndexError, ValueError):
            pass
        return None if self._double else False  # `[` fails on what it cannot parse

    def _joined(self, joiner: str) -> Truth:
        is_or = joiner in ("||", "-o")
        truths = []
        while True:
            truths.append(self._joined("&&" if self._double else "-a") if is_or else self._primary())
            if self._words[-1:] != [joiner]:
                return is_or if is_or in truths else None if None in truths else not is_or
            self._words.pop()

    def _primary(self) -> Truth:
        words = self._words
        first = words.pop()
        if len(words) > 1 and words[-1] in _BINARY:
            return self._compare(first, words.pop(), words.pop())
        if first == "!" and words:
            return negate(self._primary())
        if first == "(" and words:
            truth = self._joined("||" if self._double else "-o")
            words.pop()
            return truth
        if re.fullmatch(r"-[a-zA-Z]", first) and words:
            return self._check(first, words.pop())
        return self._check("-n", first)

    def _value(self, word: str) -> str | None:
        return self._shell.unknowns.known(self._expander.text(word) if self._double else word)

    def _check(self, test: str, word: str) -> Truth:
        value = self._value(word)
        if value is None:
            return None
        if test in ("-n", "-z"):
            return bool(value) == (test == "-n")
        if test == "-v":
            return value in self._shell.variables.values
        # A file that is missing now may be there when the job starts.
        path = self._shell.locate(value) if value else None
        return _FILE_TESTS[test](path) if path and test in _FILE_TESTS else None if value else False

    def _compare(self, first: str, symbol: str, second: str) -> Truth:
        expander, left = self._expander, self._value(first)
        if self._double and symbol in ("=", "==", "!="):
            pattern = expander.pattern(second)
            if left is None or pattern is None or patterns.is_extended(pattern):
                return None
            return patterns.matches(left, pattern) == (symbol != "!=")
        if symbol == "=~":
            return self._search(left, expander.pattern(second, re.escape))
        right = self._value(second)
        if left is None or right is None:
            return None
        if symbol in ("=", "==", "!="):
            return (left == right) == (symbol != "!=")
        if symbol not in _NUMERIC:
            return None  # by locale, or by the files' dates
        numbers = [self._value(expander.arithmetic(side)) if self._double else side for side in (left, right)]
        return None if numbers[0] is None or numbers[1] is None else _NUMERIC[symbol](int(numbers[0]), int(numbers[1]))

    def _search(self, text: str | None, regex: str | None) -> Truth:
        shell = self._shell
        shell.variables.set("BASH_REMATCH", None)
        if text is None or regex is None or _RISKY_REGEX.search(regex) or len(text) > 200:
            return None
        try:
            match = re.search(patterns.without_classes(regex), text)
        except re.error:
            return None
        groups = [match[0], *match.groups("")] if match else []
        shell.variables.set("BASH_REMATCH", {str(number): group for number, group in enumerate(groups)})
        return bool(match)
