"""The settings of a YAML, JSON, TOML, INI or Python file, under dotted names. No object is ever built from a tag."""

from __future__ import annotations

import configparser
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import yaml

from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.python_files import python_tree
from trainprobe.store.config import Setting

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

EXTENSIONS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".py")
MAX_DEPTH = 64
MAX_VALUES = 200_000
_CONTROLS = re.compile("[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_TAG = "tag:yaml.org,2002:"
_Reading = TypeVar("_Reading")


class _Loader(yaml.SafeLoader):
    """PyYAML refuses a tab between tokens, which YAML allows."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()

    def scan_plain_spaces(self, indent: int, start_mark: Any) -> Any:
        blanks = ""
        while self.peek(len(blanks)) in " \t":
            blanks += self.peek(len(blanks))
        if "\t" not in blanks:
            return super().scan_plain_spaces(indent, start_mark)
        self.forward(len(blanks))
        return super().scan_plain_spaces(indent, start_mark) or [blanks]


@contextlib.contextmanager
def _parse_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (RecursionError, OverflowError) as error:
        limits = f"{MAX_DEPTH} levels and {MAX_VALUES:,} values"
        raise TrainprobeError(f"{path} is past the limit of {limits}; pass the file that holds the settings") from error
    except configparser.Error as error:
        # Its message quotes the line, which may hold a secret.
        raise TrainprobeError(f"{path} cannot be parsed as `name = value` lines; correct it") from error
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f"{path}:{mark.line + 1}" if mark else path
        raise TrainprobeError(f"{place} cannot be parsed ({problem}); correct it there") from error


def document_settings(text: str, path: str) -> list[Setting]:
    kind = os.path.splitext(path)[1].lower()
    if kind and kind not in EXTENSIONS:
        raise TrainprobeError(f"{path} is in a format that is not read; compare the two files yourself")
    with _parse_errors(path):
        trees = {".toml": _toml_tree, ".ini": _ini_tree, ".cfg": _ini_tree, ".py": python_tree}
        settings = list(flatten(trees[kind](text, path))) if kind in trees else None
        settings = _from_json(text) if kind == ".json" else settings
    if settings is None:
        settings = read_yaml(text, path, lambda roots: _settings_of(roots, path))
    for setting in settings:
        setting.file = os.path.basename(path)
    return settings


def _toml_tree(text: str, path: str) -> Any:
    try:
        return json.loads(json.dumps(tomllib.loads(text), default=str), parse_constant=str)  # dates and `inf` as text
    except ValueError as error:  # also a number of thousands of digits
        raise TrainprobeError(f"{path} cannot be parsed ({error}); correct it") from error


def _ini_tree(text: str, path: str) -> Any:
    parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=("#", ";"))
    parser.read_string(f"[DEFAULT]\n{text}", path)
    return {name: dict(section) for name, section in parser.items()}


def _from_json(text: str) -> list[Setting] | None:
    """None for JSON with trailing commas or single quotes, which the YAML parser takes."""
    try:
        content = json.loads(text, parse_constant=str)
    except ValueError:
        return None
    return list(flatten(content)) if isinstance(content, dict | list) else None


def flatten(value: Any, name: str = "", depth: int = 0) -> Iterator[Setting]:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict) or (isinstance(value, list) and not _is_plain(value, depth)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(item, f"{name}.{key}" if name else str(key), depth + 1)
    elif isinstance(value, Setting):
        yield Setting(name, value.value, line=value.line)
    else:
        yield Setting(name, _values(value), line=_first_line(value))


def _is_plain(value: Any, depth: int) -> bool:
    if depth > MAX_DEPTH:
        raise RecursionError
    return all(_is_plain(item, depth + 1) for item in value) if isinstance(value, list) else not isinstance(value, dict)


def _values(value: Any) -> Any:
    return [_values(item) for item in value] if isinstance(value, list) else getattr(value, "value", value)


def _first_line(value: Any) -> int:
    return _first_line(value[0]) if isinstance(value, list) and value else getattr(value, "line", 0)


def read_yaml(text: str, path: str, read: Callable[[Iterator[yaml.Node]], _Reading]) -> _Reading:
    """What `read` makes of the file's documents. It raises OverflowError past MAX_DEPTH or MAX_VALUES."""
    with _parse_errors(path):
        return _read_yaml(_CONTROLS.sub(" ", text), path, read)


def _read_yaml(text: str, path: str, read: Callable[[Iterator[yaml.Node]], _Reading]) -> _Reading:
    if path.lower().endswith(".json"):
        text = re.sub(r"(?m)(^|[ \t,{\[])//[^\"\n]*$|^\s*//.*", r"\1", text)
    indents = re.findall(r"(?m)^[ \t]+(?=[^\s#])", text)
    # Where tabs and spaces both indent, a tab's width is not written down; every width that parses must agree.
    is_mixed = any("\t" in indent for indent in indents) and any(" " in indent for indent in indents)
    readings, errors = [], []
    for width in (2, 4, 8) if is_mixed else (8,):
        spaced = re.sub(r"(?m)^[ \t]+", lambda match, w=width: match[0].expandtabs(w), text)  # type: ignore[misc]
        try:
            readings.append(read(yaml.compose_all(spaced, _Loader)))
        except yaml.YAMLError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if any(reading != readings[0] for reading in readings):
        raise TrainprobeError(f"{path} is indented with both tabs and spaces, and can be read two ways; use spaces")
    return readings[0]


def _settings_of(roots: Iterator[yaml.Node], path: str) -> list[Setting]:
    budget = iter(range(MAX_VALUES))

    def plain(node: yaml.Node, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise OverflowError
        # A tag such as `!new:torch.optim.Adam` chooses a class.
        is_tagged = not node.tag.startswith(_TAG) or "python" in node.tag
        tag = {"_tag_": Setting("", node.tag, line=node.start_mark.line + 1)} if is_tagged else {}
        if isinstance(node, yaml.SequenceNode):
            return [*tag.values(), *(plain(item, depth + 1) for item in node.value)]
        if isinstance(node, yaml.ScalarNode):
            return Setting("", scalar_of(node), line=node.start_mark.line + 1)
        inherited: dict[str, Any] = {}
        own = {str(key.value): plain(item, depth + 1) for key, item in node.value if isinstance(key, yaml.ScalarNode)}
        merged = own.pop("<<", [])
        for mapping in merged if isinstance(merged, list) else [merged]:
            inherited = (mapping if isinstance(mapping, dict) else {}) | inherited
        return tag | inherited | own

    settings: dict[str, Setting] = {}
    for number, root in enumerate(roots, 1):
        if isinstance(root, yaml.ScalarNode) and root.value:
            raise TrainprobeError(f"{path} holds no `name: value` settings; check that it is YAML or JSON")
        if not isinstance(root, yaml.ScalarNode):
            for setting in flatten(plain(root, 0)):
                setting.name = f"document {number}: {setting.name}" if setting.name in settings else setting.name
                settings[setting.name] = setting
    return list(settings.values())


def scalar_of(node: yaml.ScalarNode) -> Any:
    """Numbers stay as they are spelled."""
    if node.tag == f"{_TAG}bool":
        return node.value.lower() in ("true", "yes", "on")
    if node.tag == f"{_TAG}null":
        return None
    return node.value if node.tag.startswith(_TAG) and "python" not in node.tag else f"{node.tag} {node.value}"
