"""When two spellings are one value, and when a name or a value only says where something is."""

from __future__ import annotations

import decimal
import re
import unicodedata
from typing import Any

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,6})?")
_PLACE_NAME = re.compile(
    r"(^|[_.])(host(name|s|file)?|addr(ess)?|ip|ports?|port_range|endpoint|ur[li]|proxy|ifname|paths?|dirs?|directory"
    r"|folder|files?|home|root|save|load|output|hca)$"
)
_PLACE_VALUE = re.compile(r"(\w+://|~?/|\.\.?/)\S*|(\d{1,3}\.){3}\d{1,3}(:\d+)?|localhost(:\d+)?")


def meaning(value: Any) -> Any:
    """`1e-4` is `0.0001`, `True` is `true`, and `1,2` is `[1, 2]`."""
    if isinstance(value, list):
        items = tuple(map(meaning, value))
        return items[0] if len(items) == 1 else items
    if value is None or isinstance(value, bool):
        return str(value)  # so that True is not 1
    text = unicodedata.normalize("NFC", str(value)).strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if text.lower() in _WORDS:
        return str(_WORDS[text.lower()])
    if _NUMBER.fullmatch(text):
        return decimal.Decimal(text.replace("_", ""))
    inside = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
    if (inside != text or "," in text) and not re.search(r"[\[({]", inside):
        return meaning(inside.split(",") if inside.strip() else [])
    return text


def names_a_place(name: str) -> bool:
    return bool(_PLACE_NAME.search(name.lower().replace("-", "_")))


def is_a_place(value: Any) -> bool:
    return isinstance(value, str) and bool(_PLACE_VALUE.fullmatch(value))
