"""Cutting one command into words.

tree-sitter finds the commands. It does not follow bash inside them: it reads on past a blank line or a comment
after a backslash, and takes the arguments that follow a redirection for its target.
"""

from __future__ import annotations

import dataclasses
import re

_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_REDIRECTION = re.compile(r"&>>?|\d*(<<<|<<-?|<[&>]?|>[>&|]?)(?!\()")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_BRACES = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")


@dataclasses.dataclass
class Command:
    words: list[str] = dataclasses.field(default_factory=list)
    output: str | None = None  # the word that its standard output is sent to


def skip(text: str, start: int, *, quoted: bool = False) -> int:
    """The end of the escape, quotation or expansion at `start`, or of that one character."""
    first, pair = text[start], text[start : start + 2]
    if first == "\\":
        return start + 2
    if first == "'" and not quoted:
        return text.find("'", start + 1) + 1 or len(text)
    if first == "`" or (pair == "$'" and not quoted):
        closer = "`" if first == "`" else "'"
        place = start + (1 if first == "`" else 2)
        while place < len(text) and text[place] != closer:
            place += 2 if text[place] == "\\" else 1
        return place + 1
    if first == '"':
        place = start + 1
        while place < len(text) and text[place] != '"':
            place = skip(text, place, quoted=True)
        return place + 1
    if pair in ("${", "$(", "$["):
        return skip_brackets(text, start + 1, quoted=quoted and pair == "${")
    return start + 1


def skip_brackets(text: str, start: int, *, quoted: bool = False) -> int:
    opener, place = text[start], start + 1
    while place < len(text) and text[place] != _CLOSERS[opener]:
        if text[place] == opener and opener != "{":
            place = skip_brackets(text, place)
        elif opener == "(" and text[place] == "#" and text[place - 1] in " \t\n(":
            place = _end_of_line(text, place)
        else:
            place = skip(text, place, quoted=quoted)
    return place + 1


def find(text: str, characters: str, start: int = 0) -> int:
    """The first of `characters` outside quotations and expansions, or the end."""
    while start < len(text) and text[start] not in characters:
        start = skip(text, start)
    return min(start, len(text))


def _end_of_line(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _end_of_word(text: str, place: int) -> int:
    if text.startswith(("<(", ">("), place):
        place += 1
    while (place := find(text, " \t\n<>;(", place)) < len(text) and text[place] == "(":
        place = skip_brackets(text, place)
    return place


def split_commands(text: str) -> list[Command]:
    commands, place, redirection = [Command()], 0, None
    while place < len(text):
        if text[place] in "\n;":
            commands.append(Command())
            place += 1
        elif text[place] in " \t" or text.startswith("\\\n", place):
            place += 2 if text[place] == "\\" else 1
        elif text[place] == "#":
            place = _end_of_line(text, place)
        elif match := _REDIRECTION.match(text, place):
            redirection, place = match[0], match.end()
        else:
            end = max(_end_of_word(text, place), place + 1)
            word = re.sub(r"(?<!\\)(\\\n)+$", "", text[place:end])
            if redirection is None:
                commands[-1].words.append(word)
            elif redirection.lstrip("&1").startswith(">"):
                commands[-1].output = word
            redirection, place = None, end
    return [command for command in commands if command.words]


def split_test(text: str) -> list[str]:
    """The words and operators between `[[` and `]]`."""
    words: list[str] = []
    place = 0
    while place < len(text):
        if text[place].isspace() or text.startswith("\\\n", place):
            place += 2 if text[place] == "\\" else 1
            continue
        if words[-1:] == ["=~"]:
            end = find(text, " \t\n", place)
        elif match := _TEST_OPERATOR.match(text, place):
            end = match.end()
        else:
            end = max(find(text, " \t\n&|()<>", place), place + 1)
        words.append(text[place:end])
        place = end
    return words


def expand_braces(word: str, limit: int) -> list[str]:
    """`a{1..3}` and `a{b,c}`. Stops soon after `limit` words."""
    start = find(word, "{")
    while start < len(word):
        end, depth, cuts = start, 0, [start]
        while (end := find(word, "{},", end + 1)) < len(word) and (depth or word[end] != "}"):
            depth += {"{": 1, "}": -1, ",": 0}[word[end]]
            if word[end] == "," and not depth:
                cuts.append(end)
        choices = [word[left + 1 : right] for left, right in zip(cuts, [*cuts[1:], end], strict=True)]
        if end < len(word) and (numbers := _BRACES.fullmatch(choices[0])) and len(choices) == 1:
            first, last = int(numbers[1]), int(numbers[2])
            step = (int(numbers[3] or 1) or 1) * (1 if first <= last else -1)
            width = max(len(numbers[1]), len(numbers[2])) if re.search(r"(^|\.\.)-?0\d", choices[0]) else 0
            choices = [f"{n:0{width}}" for n in range(first, last + (1 if step > 0 else -1), step)[: limit + 1]]
        elif end == len(word) or len(choices) == 1:
            start = find(word, "{", start + 1)
            continue
        words: list[str] = []
        for choice in choices:
            if len(words) <= limit:
                words += expand_braces(word[:start] + choice + word[end + 1 :], limit - len(words))
        return words
    return [word]
