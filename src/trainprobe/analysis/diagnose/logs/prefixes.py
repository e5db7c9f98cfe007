"""What platforms and launchers put in front of a line: a time, and labels that tell its process from others."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\[[0-9;]{1,8}m")  # a web page's copy has lost the escapes
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_STAMP = (
    rf"\d{{4}}[-/]\d\d[-/]\d\d[T _-]{_CLOCK}(?: ?(?:Z|UTC|[+-]\d\d:?\d\d))?"
    rf"|(?:[A-Z][a-z]{{2}} ){{1,2}} ?\d\d? {_CLOCK}(?: (?:[A-Z]{{3,4}} )?\d{{4}})?"
    rf"|(?:\d\d[-/]\d\d(?:[-/]\d{{2,4}})? )?{_CLOCK}|1\d{{9}}(?:\d{{3}}|\.\d+)?"
)
_LABELS = (
    r" *\d{1,7}:(?: |$)",  # srun --label
    r"(?=[a-z.-]*\d)[a-z0-9][a-z0-9.-]{0,80}:(?: |$)",  # pdsh
    r"\[[\w,:.-]{1,80}\]<std\w+>: ?|\[\d{1,7}\](?: |$)",  # mpirun, horovodrun and mpiexec
    r"\[pod/[^\]]{1,300}\] ?",  # kubectl logs --prefix
    r"[\w.-]{1,253}(?= +\d+/\d+ +OOMKilled)",  # kubectl get pods
    r"\([^()]{0,120}\bpid=\d+[^()]{0,80}\) ?",  # Ray, SkyPilot and vLLM
    r"[\w.-]{0,80}\d +\|(?: |$)",  # Docker Compose
    r"[\w.-]{1,80} [\w./@-]{1,80}\[\d+\]:(?: |$)",  # syslog and journald
)
_PART = re.compile(
    r"\[rank(?P<rank>\d{1,7})\]: ?|\[(?!rank\d)[a-z_]+(?P<local>\d{1,7})(?:\|\d+)?\]:"  # PyTorch; torchrun --tee
    rf"|\[?(?:{_STAMP})\]?:?(?:[ \t]|$)|std(?:out|err) [FP](?: |$)|(?P<label>{'|'.join(_LABELS)})"
)
_MOST_PARTS = 8
_RECORD = re.compile(  # JSON, or logfmt
    r'\{(?:"[^\n]{0,600}?[,{] ?)??"(?:log|message|MESSAGE|msg|textPayload)": ?"|(?:\w+=(?:"[^"]*"|[^" ]*) ){1,12}?msg="'
)
_JSON_STRING = re.compile(r'(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*')
_RAY_REPEATS = re.compile(r" \[repeated \d+x across cluster\].*")


class Line(NamedTuple):
    process: str  # the same for all lines of one process
    rank: int | None  # only one that PyTorch or torchrun gave
    text: str


def unescaped(text: str) -> str:
    """The rest of a JSON string, as far as it is there."""
    match = _JSON_STRING.match(text)
    return str(json.loads(f'"{match[0] if match else ""}"', strict=False))


def split_prefix(line: str) -> Line:
    if record := _RECORD.match(line):  # as Docker and log collectors store a line
        line = unescaped(line[record.end() :])
    if "\x1b" in line or "[0m" in line:
        line = _COLOURS.sub("", line)
    found = _split_from(line, 0)
    if not found.process.startswith("[rank") and (late := line.rfind("[rank")) > 0:  # as after a progress bar
        later = _split_from(line, late)
        found = later if later.rank is not None else found
    return found


def _split_from(line: str, place: int) -> Line:
    labels, rank, local = [], None, None
    for _ in range(_MOST_PARTS):
        if (part := _PART.match(line, place)) is None:
            break
        place, rank, local = part.end(), part["rank"] or rank, part["local"] or local
        if part["label"] or part["local"]:
            labels.append(part[0].strip())
    text = line[place:].rstrip()
    text = _RAY_REPEATS.sub("", text) if " [repeated " in text else text
    if rank:
        return Line(f"[rank{rank}]", int(rank), text)
    return Line(" ".join(labels), int(local) if local else None, text)


def patterns_for(lead: str) -> list[re.Pattern[str]]:
    """For a prefix that is not known here: with any time in it, and failing that, with any numbers."""
    between_times = [re.escape(part) for part in re.split(_STAMP, lead.rstrip())]
    between_numbers = [re.escape(part) for part in re.split(r" *\d+", lead.rstrip())]
    gap = f"(?:{re.escape(lead[len(lead.rstrip()) :])}|$)"
    forms = (f"(?:{_STAMP})".join(between_times), r" *\d+".join(between_numbers))
    return [re.compile(form + gap) for form in dict.fromkeys(forms)]


def without_times(lead: str) -> str:
    return re.sub(_STAMP, "", lead).strip()
