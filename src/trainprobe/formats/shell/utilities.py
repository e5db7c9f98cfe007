"""What the usual programs inside `$(…)` print, for those whose output follows from their arguments."""

from __future__ import annotations

import os
import re

from trainprobe.formats.shell.arithmetic import Arithmetic
from trainprobe.formats.shell.expansion import MAX_WORDS, unescape


def output_of(program: str, arguments: list[str], folder: str) -> str | None:
    """None where only running it would tell."""
    flags = [word for word in arguments if re.fullmatch(r"-[a-zA-Z-]+", word)]
    rest = [word for word in arguments if word not in flags]
    if program == "pwd":
        return (os.path.realpath(folder) if "-P" in flags else folder) + "\n"
    if program == "dirname" and len(rest) == 1:
        return (os.path.dirname(rest[0].rstrip("/") or rest[0]) or ".") + "\n"
    if program == "basename" and len(rest) in (1, 2) and flags in ([], ["--"]):
        name = os.path.basename(rest[0].rstrip("/")) or rest[0][:1]
        return (name.removesuffix("".join(rest[1:])) or name) + "\n"
    if (program, *flags[:1]) in (("realpath",), ("realpath", "--"), ("readlink", "-f")) and len(rest) == 1:
        path = os.path.join(folder, rest[0])
        return os.path.realpath(path) + "\n" if os.path.exists(path) else None
    if program == "seq" and 1 <= len(arguments) <= 3 and all(re.fullmatch(r"-?\d{1,18}", word) for word in arguments):
        first, step, last = map(int, {1: ["1", "1", *rest], 2: [rest[0], "1", rest[-1]], 3: rest}[len(rest)])
        numbers = range(first, last + (1 if step > 0 else -1), step or 1)
        return "".join(f"{number}\n" for number in numbers) if step and len(numbers) <= MAX_WORDS else None
    if program == "expr" and re.fullmatch(r"-?(0|[1-9]\d{0,8})( [-+*/%] -?(0|[1-9]\d{0,8}))*", " ".join(arguments)):
        try:
            return f"{Arithmetic(' '.join(arguments), str, lambda name, value: None).evaluate()}\n"
        except ValueError:
            return None
    return _printf(arguments[0], arguments[1:]) if program == "printf" and arguments else None


def _printf(template: str, values: list[str]) -> str | None:
    fields = re.findall(r"%(?:0?\d{0,2}d|s)", template)
    if len(fields) != template.count("%") or len(fields) != len(values) or template.startswith("-"):
        return None
    pairs = list(zip(fields, values, strict=True))
    if not all(field == "%s" or re.fullmatch(r"-?(0|[1-9]\d{0,17})", value) for field, value in pairs):
        return None
    return unescape(template) % tuple(value if field == "%s" else int(value) for field, value in pairs)
