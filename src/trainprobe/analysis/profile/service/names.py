"""What the name of a range says about requests."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainprobe.analysis.profile.service.model import BatchKind, batch_kind
from trainprobe.errors import TrainprobeError

OWN = "serve:"
PREFIXES = (OWN, "execute_", "step[")
_EVENTS = ("arrive", "prefill", "decode", "finish")
_FIELD = re.compile(r"(?:^|\s)(\w+)=")
_VLLM = re.compile(r"execute_(?:\d+_)?context_(\d{1,9})\(.*\)_generation_(\d{1,9})\(")
_EARLIER_VLLM = re.compile(r"execute_new_(\d{1,9})_cached_(\d{1,9})$")
_SGLANG = re.compile(r"step\[(\w+) bs=(\d{1,9})\b")
_SGLANG_MODES: dict[str, BatchKind] = {
    "EXTEND": "prefill", "DECODE": "decode", "TARGET_VERIFY": "decode", "MIXED": "mixed",
}  # fmt: skip


class Meaning(NamedTuple):
    source: str
    kind: BatchKind | None = None  # None if it is no batch
    size: int = 0
    arrive: tuple[str, ...] = ()
    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    finish: tuple[str, ...] = ()
    tokens: int | None = None


MARKED = "marked ranges"


def meaning_of(name: str) -> Meaning | None:
    """None for a name of something else, or of an empty batch."""
    if name.startswith(OWN):
        return _own(name)
    if match := _VLLM.match(name) or _EARLIER_VLLM.match(name):
        prefills, decodes = int(match[1]), int(match[2])
        size = prefills + decodes
        return Meaning("vLLM's ranges", batch_kind(prefills > 0, decodes > 0), size) if size else None
    if (match := _SGLANG.match(name)) and match[1] in _SGLANG_MODES and int(match[2]):
        return Meaning("SGLang's ranges", _SGLANG_MODES[match[1]], int(match[2]))
    return None


def _own(name: str) -> Meaning | None:
    _, *parts = _FIELD.split(name.removeprefix(OWN))
    fields = dict(zip(parts[::2], parts[1::2], strict=True))
    # Brackets and quotes are separators, so that an f-string may hold a list as it is.
    arrive, prefill, decode, finish = (
        tuple(dict.fromkeys(re.findall(r"""[^\s,\[\](){}'"]+""", fields.get(event, "")))) for event in _EVENTS
    )
    if not (arrive or prefill or decode or finish):
        return None
    tokens = fields.get("tokens", "").strip()
    if not re.fullmatch(r"[0-9]{0,12}", tokens):
        raise TrainprobeError(f"the range {name[:80]!r} has no whole number after tokens=; write it as tokens=128")
    size = len({*prefill, *decode})
    kind = batch_kind(bool(prefill), bool(decode)) if size else None
    return Meaning(MARKED, kind, size, arrive, prefill, decode, finish, int(tokens) if tokens else None)
