"""One file: its findings, and its new bytes."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from trainprobe.common.redaction import Redactor
from trainprobe.findings import Finding
from trainprobe.migrate.configs import examine_large, examine_requirements, examine_settings, examine_yaml
from trainprobe.migrate.cuda_options import MENTIONS
from trainprobe.migrate.notebooks import Notebook
from trainprobe.migrate.places import Goal, Place, apply
from trainprobe.migrate.python.examining import examine_python
from trainprobe.migrate.shell import examine_shell, listed_in_script
from trainprobe.migrate.text import Lines, decode

MAX_BYTES = {"python": 8 << 20, "notebook": 256 << 20, "shell": 2 << 20}
_MAX_CONFIG_BYTES = 32 << 20
_MAX_PARSED_BYTES = 1 << 20  # of a config
_KINDS = {
    "python": r".*\.pyw?",
    "notebook": r".*\.ipynb",
    "shell": r".*\.(sh|bash|zsh|slurm|sbatch|sub|pbs|lsf|job|qsub|slrm)|.*\.env",
    "yaml": r".*\.(ya?ml|json)",
    "settings": r".*\.(toml|ini|cfg|conf|gin|jsonnet|libsonnet)|dockerfile.*|.*\.dockerfile",
    "requirements": r".*requirements.*\.(txt|in)",
    "make": r"(gnu)?makefile|justfile|.*\.mk",
    "kernel": r".*\.cuh?",
}
_EXAMINERS: dict[str, Callable[[str, Goal], list[Place]]] = {
    "python": examine_python,
    "shell": examine_shell,
    "make": lambda text, goal: listed_in_script(text, 0, len(text), goal),
    "yaml": examine_yaml,
    "settings": examine_settings,
    "requirements": examine_requirements,
}
_MENTION = re.compile(rf"cuda|nccl|cublas|cudnn|nvte_|nvidia|nvcc|nsys|ncu|pip|-G|{MENTIONS}", re.IGNORECASE)
_MAX_SOURCE = 200


@dataclasses.dataclass
class Examined:
    path: str
    findings: list[Finding] = dataclasses.field(default_factory=list)
    rewritten: bytes | None = None
    lines: int = 0
    is_script: bool = False  # that trains


def kind_of(path: str) -> str | None:
    name = os.path.basename(path).lower()
    kind = next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name, re.DOTALL)), None)
    if kind is None and "." not in name and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            program = re.match(rb"#!.*\b(python|(ba|z)?sh\b)", file.readline(200))
        return program and ("python" if program[1] == b"python" else "shell")
    return kind


def examine_file(path: str, kind: str, goal: Goal) -> Examined:
    """A file that cannot be read is a finding, so that the others go on."""
    line = None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the compiler's, about the user's escapes
            return _examine(path, kind, goal)
    except OSError as error:
        problem, advice = error.strerror or str(error), "Check its permissions."
    except SyntaxError as error:
        problem, advice, line = error.msg, "Fix the syntax error, and run this command again.", error.lineno
    except (RecursionError, MemoryError):
        problem, advice = "it is nested too deeply", "Port it by hand."
    except Exception as error:
        if os.environ.get("TRAINPROBE_DEBUG"):
            raise
        problem, advice = f"internal error ({type(error).__name__}: {error})", "Port it by hand."
    message = f"the file was not examined: {problem}"
    return Examined(path, [Finding("error", "unreadable", message, advice, file=path, line=line)])


def _examine(path: str, kind: str, goal: Goal) -> Examined:
    if kind == "kernel":
        advice = "Write it in Ascend C, or use PyTorch's operators."
        return Examined(
            path, [Finding("error", "cuda-extension", "this file is a CUDA kernel", advice, file=path, line=1)]
        )
    size, limit = os.path.getsize(path), MAX_BYTES.get(kind, _MAX_CONFIG_BYTES)
    is_large = kind not in MAX_BYTES and size > _MAX_PARSED_BYTES
    if is_large and _holds_records(path):
        return Examined(path)
    if size > limit:
        message = f"the file was not examined: it is larger than {limit >> 20} MiB"
        if is_large:
            advice = "Port it by hand, unless it is data."
            return Examined(path, [Finding("warning", "unreadable", message, advice, file=path)])
        return Examined(path, [Finding("error", "unreadable", message, "Split it, or port it by hand.", file=path)])
    with open(path, "rb") as file:
        text, encoding = decode(file.read())
    notebook = Notebook(text) if kind == "notebook" else None
    if notebook:
        places = notebook.examine(goal)
    elif is_large:
        places = examine_large(text, goal)
    else:
        places = _EXAMINERS[kind](text, goal) if kind in ("python", "requirements") or _MENTION.search(text) else []
    lines = Lines(notebook.code if notebook else text)
    result = Examined(path, lines=len(lines.starts) - 1, is_script=kind == "python" and _trains(text))
    described = functools.partial(_finding, path, lines, notebook, redacting(kind))
    result.findings = [described(place) for place in sorted(places, key=lambda place: place.offset) if place.code]
    if edits := [edit for place in places for edit in place.edits]:
        result.rewritten = encoding.encode(notebook.edited(edits) if notebook else apply(text, edits))
    return result


def _holds_records(path: str) -> bool:
    """JSON that is a list, has a record on each line, or is a profiler's trace."""
    with open(path, "rb") as file:
        head = file.read(1 << 16)
    return path.lower().endswith(".json") and bool(re.search(rb'\A\s*\[|\}\r?\n\{|"traceEvents"', head))


def _trains(text: str) -> bool:
    return ".backward(" in text and ("__main__" in text or bool(re.search(r"(?m)^(for|while) ", text)))


def redacting(kind: str | None) -> Callable[[str], str]:
    redactor = Redactor()
    if kind == "python":
        return redactor.code
    return (lambda text: redactor.text(redactor.code(text))) if kind == "notebook" else redactor.text


def _finding(path: str, lines: Lines, notebook: Notebook | None, redact: Callable[[str], str], place: Place) -> Finding:
    line, start = lines.number(place.offset), lines.start_of(place.offset)
    evidence: dict[str, Any] = {"column": place.offset - start + 1, "rewritable": bool(place.edits)}
    evidence["source"] = redact(lines.text[start : start + 25 * _MAX_SOURCE].partition("\n")[0].strip())[:_MAX_SOURCE]
    if place.edits:
        first, last = lines.start_of(min(place.edits).start), lines.end_of(max(edit.end for edit in place.edits))
        if last - first < 10 * _MAX_SOURCE:
            moved = (edit.shifted(-first) for edit in place.edits)
            evidence["becomes"] = redact(apply(lines.text[first:last], moved).strip())
    if notebook:
        evidence["cell"], line = notebook.locate(place.offset)
    return Finding(
        place.severity, place.code, place.message, place.advice, op=place.op, file=path, line=line, evidence=evidence
    )
