"""Whether all nodes would run the same code, configuration and packages."""

from __future__ import annotations

import codecs
import collections
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from trainprobe.analysis.diagnose.wording import name_ranks
from trainprobe.common.redaction import Redactor

Description = dict[str, dict[str, str]]
_MAX_CODE_FILES = 5000
_MAX_FOLDERS = 2000
_MAX_FILE_BYTES = 4 << 20
_LISTED = 3
_CONFIGURATIONS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".py", ".sh")
_PATH = re.compile(r"""(?m)(?:^|[\s"':=,\[])(/[\w.+-]+(?:/[\w.+-]+)+)""")
_OUTPUT = re.compile(r"(?i)out|save|log|ckpt|checkpoint|cache")
# Other packages that differ give a warning.
_DECISIVE = re.compile(
    r"torch.*|mind(spore|formers|speed).*|nvidia-(nccl|cuda|cudnn|cublas).*|transformers?(-engine.*)?|deepspeed"
    r"|megatron.*|accelerate|(pytorch-)?lightning|triton.*|flash-attn|apex|numpy|tokenizers|datasets|trainprobe"
    r"|CANN.*|HCCL|CUDA|cuDNN|NCCL"
)


def describe_node(command: Sequence[str]) -> Description:
    from trainprobe.collect.config.environment import describe_environment

    environment = describe_environment(os.environ, Redactor())
    values = [word.partition("=")[2] if word.startswith("-") else word for word in command[1:]]
    files = [value for value in values if value.lower().endswith(_CONFIGURATIONS) and os.path.isfile(value)]
    script = next((file for file in files if file.endswith((".py", ".sh"))), "")
    texts = {file: _content(file) for file in files if file != script}
    lines = [line for text in texts.values() for line in text.decode(errors="replace").splitlines()]
    inputs = [path for line in lines if not _OUTPUT.search(line.partition("/")[0]) for path in _PATH.findall(line)]
    inputs += [
        value
        for before, word, value in zip(command, command[1:], values, strict=False)
        if "/" in value and "://" not in value and not _OUTPUT.search(word.partition("=")[0] if "=" in word else before)
    ]
    return {
        "script": {os.path.basename(script): _digest(_content(script))} if script else {},
        "code": {name: _digest(_content(path)) for name, path in _code_beside(script)},
        "configuration": {os.path.basename(file): _digest(text) for file, text in texts.items()},
        "package": {**(environment.packages or {}), **(environment.stack or {})},
        "command": {"": " ".join(Redactor().command(command[1:]))},
        # Megatron's data is named by the stem of two files.
        "path": {path: "there" for path in inputs[:1000] if os.path.exists(path) or os.path.exists(f"{path}.idx")},
    }


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").rstrip()
    except OSError:
        return b""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _code_beside(script: str) -> Iterator[tuple[str, str]]:
    """Breadth first, in the script's folder and in what could be imported from it."""
    root = os.path.dirname(os.path.abspath(script)) if script else os.getcwd()
    folders, count = collections.deque([root]), 0
    for _ in range(_MAX_FOLDERS):
        if not folders:
            return
        try:
            with os.scandir(folders.popleft()) as listing:
                entries = sorted((entry for entry, _ in zip(listing, range(5000), strict=False)), key=lambda e: e.name)
        except OSError:
            continue
        if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            continue
        for entry in entries:
            if entry.name.endswith(".py") and entry.is_file() and (count := count + 1) <= _MAX_CODE_FILES:
                yield os.path.relpath(entry.path, root), entry.path
            elif entry.name.isidentifier() and entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)


def differences(nodes: Mapping[int, Description]) -> tuple[list[str], list[str]]:
    """The errors and the warnings, a line for each kind of thing."""
    found: dict[tuple[bool, str], list[str]] = collections.defaultdict(list)
    scripts = nodes[0].get("script", {})
    for kind in ("script", "code", "configuration", "package", "path", "command"):
        for name in sorted({name for description in nodes.values() for name in description.get(kind, {})}):
            sides = collections.defaultdict(list)
            for node, description in sorted(nodes.items()):
                sides[description.get(kind, {}).get(name)].append(node)
            if len(sides) > 1 and not (kind == "code" and name in scripts):
                found[_is_error(kind, name, list(sides)), kind].append(_word(kind, name, sides))
    lines = {
        key: "; ".join(items[:_LISTED]) + (f"; and {len(items) - _LISTED} more" if len(items) > _LISTED else "")
        for key, items in found.items()
    }
    return [line for key, line in lines.items() if key[0]], [line for key, line in lines.items() if not key[0]]


def _is_error(kind: str, name: str, values: Sequence[str | None]) -> bool:
    if kind == "package":
        return bool(_DECISIVE.fullmatch(name))
    # A file that only some nodes have may be a stray one; a command may rightly name its node.
    return kind == "script" or (kind in ("code", "configuration") and len(set(values) - {None}) > 1)


def _word(kind: str, name: str, sides: Mapping[str | None, list[int]]) -> str:
    nodes = {value: name_ranks(members, "node") for value, members in list(sides.items())[:4]}
    if None in nodes and (len(nodes) == 2 or kind != "package"):
        return f"{name} is missing on {nodes[None]}"
    if kind == "package":
        return f"{name} is " + " but ".join(f"{value or 'missing'} on {where}" for value, where in nodes.items())
    return f"{name or 'the command'} differs between {' and '.join(nodes.values())}"
