"""Shell patterns, and the operators of `${…}` that use them."""

from __future__ import annotations

import fnmatch
import re

_CLASSES = {
    "alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z",
    "space": " \t\n\r", "blank": " \t", "xdigit": "0-9a-fA-F",
}  # fmt: skip
MAX_SUBJECT = 2000  # replacing tries every stretch of the text


def without_classes(pattern: str) -> str:
    return re.sub(r"\[:(\w+):\]", lambda match: _CLASSES.get(match[1], match[0]), pattern)


def is_extended(pattern: str) -> bool:
    return bool(re.search(r"[?*+@!]\(", pattern))


def matches(text: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(text, without_classes(pattern).replace("[^", "[!"))


def trim(text: str, symbol: str, pattern: str) -> str:
    """`#`, `##`, `%` and `%%`."""
    lengths = range(len(text) + 1)
    for length in reversed(lengths) if len(symbol) == 2 else lengths:
        cut = length if symbol[0] == "#" else len(text) - length
        if matches(text[:cut] if symbol[0] == "#" else text[cut:], pattern):
            return text[cut:] if symbol[0] == "#" else text[:cut]
    return text


def replace(text: str, symbol: str, pattern: str, replacement: str) -> str:
    """`/`, `//`, `/#` and `/%`."""
    if symbol in ("/#", "/%"):
        rest = trim(text, symbol[1] * 2, pattern)
        if rest == text and not matches("", pattern):
            return text
        return replacement + rest if symbol == "/#" else rest + replacement
    longest = len(text) if "*" in pattern else len(pattern)
    start, done = 0, ""
    while pattern and start < len(text):
        ends = range(min(len(text), start + longest), start, -1)
        end = next((end for end in ends if matches(text[start:end], pattern)), None)
        if end is not None and symbol == "/":
            return done + replacement + text[end:]
        done += text[start] if end is None else replacement
        start = end or start + 1
    return done if pattern else text
