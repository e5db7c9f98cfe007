"""Bash's arithmetic: C's operators on 64-bit integers."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

_TOKEN = re.compile(r"\s*(\d[\w#]*|[A-Za-z_]\w*(?:\[\w+\])?|\+\+|--|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S)")
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^=")


def _divide(left: int, right: int) -> int:
    if not right:
        raise ValueError("division by 0")
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("a negative exponent")
    return pow(base, exponent, 1 << 64)


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "||": lambda a, b: bool(a or b), "&&": lambda a, b: bool(a and b),
    "|": operator.or_, "^": operator.xor, "&": operator.and_, "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge,
    "<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63),
    "+": operator.add, "-": operator.sub, "*": operator.mul,
    "/": _divide, "%": lambda a, b: a - b * _divide(a, b), "**": _power,
}  # fmt: skip
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


def _wrapped(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _is_name(token: str) -> bool:
    return bool(re.match(r"[A-Za-z_]", token))


class Arithmetic:
    """`read` gives a variable's text. Raises ValueError where bash reports an error."""

    def __init__(self, text: str, read: Callable[[str], str], write: Callable[[str, int], None]) -> None:
        self._tokens: list[str] = _TOKEN.findall(text)[::-1]
        self._read, self._write = read, write

    def evaluate(self) -> int:
        value = self._sequence(True) if self._tokens else 0
        if self._tokens:
            raise ValueError(f"an unexpected {self._tokens[-1]}")
        return value

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[-1 - ahead] if len(self._tokens) > ahead else ""

    def _take(self, expected: str | None = None) -> str:
        if not self._tokens or expected not in (None, self._peek()):
            raise ValueError("an unfinished expression")
        return self._tokens.pop()

    # `live` is false in the arm that a condition passes over: it is parsed, but has no effect and cannot fail.
    def _sequence(self, live: bool) -> int:
        value = self._assignment(live)
        while self._peek() == ",":
            self._take()
            value = self._assignment(live)
        return value

    def _assignment(self, live: bool) -> int:
        if _is_name(self._peek()) and self._peek(1) in _ASSIGNMENTS:
            name, symbol = self._take(), self._take()[:-1]
            value = self._assignment(live)
            if symbol and live:
                value = _OPERATIONS[symbol](self._variable(name, live), value)
            return self._store(name, value, live)
        condition = self._binary(0, live)
        if self._peek() != "?":
            return condition
        self._take()
        chosen = self._sequence(live and bool(condition))
        self._take(":")
        otherwise = self._assignment(live and not condition)
        return chosen if condition else otherwise

    def _binary(self, lowest: int, live: bool) -> int:
        left = self._operand(live)
        while True:
            self._split_double_sign()
            if _PRECEDENCE.get(self._peek(), -1) < lowest:
                return left
            symbol = self._take()
            is_decided = (symbol == "&&" and not left) or (symbol == "||" and bool(left))
            right = self._binary(_PRECEDENCE[symbol] + (symbol != "**"), live and not is_decided)
            left = _wrapped(_OPERATIONS[symbol](left, right)) if live else 0

    def _split_double_sign(self) -> None:
        if self._peek() in ("++", "--"):
            self._tokens += self._take()

    def _operand(self, live: bool) -> int:
        if self._peek() in ("++", "--") and _is_name(self._peek(1)):
            step, name = int(self._take()[0] + "1"), self._take()
            return self._store(name, self._variable(name, live) + step, live)
        self._split_double_sign()
        token = self._take()
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._operand(live)))
        if token == "(":
            value = self._sequence(live)
            self._take(")")
            return value
        if _is_name(token):
            value = self._variable(token, live)
            if self._peek() in ("++", "--"):
                self._store(token, value + int(self._take()[0] + "1"), live)
            return value
        base, _, digits = token.rpartition("#")
        try:
            return _wrapped(
                int(digits, int(base or (16 if digits[:2] in ("0x", "0X") else 8 if digits[0] == "0" else 10)))
            )
        except (ValueError, IndexError):
            raise ValueError(f"{token} is not an integer") from None

    def _variable(self, name: str, live: bool) -> int:
        return Arithmetic(self._read(name), self._read, self._write).evaluate() if live else 0

    def _store(self, name: str, value: int, live: bool) -> int:
        if live:
            self._write(name, _wrapped(value))
        return _wrapped(value)
