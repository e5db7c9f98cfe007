"""YAML as nested dicts, with the line of every key."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import yaml

from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.documents import MAX_DEPTH, MAX_VALUES, read_yaml, scalar_of


def plain_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def parse_tree(text: str, path: str) -> tuple[Any, dict[str, int]]:
    """The value, and the lines by dotted key."""
    return read_yaml(text, path, lambda roots: _read(roots, path))


def _read(roots: Iterator[yaml.Node], path: str) -> tuple[Any, dict[str, int]]:
    lines: dict[str, int] = {}
    budget = iter(range(MAX_VALUES))

    def plain(node: yaml.Node, name: str, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise OverflowError
        if isinstance(node, yaml.ScalarNode):
            return scalar_of(node)
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, f"{name}{index}.", depth + 1) for index, item in enumerate(node.value)]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, item in node.value:
            key = plain_key(key_node.value) if isinstance(key_node, yaml.ScalarNode) else "?"
            line = key_node.start_mark.line + 1
            if key == "<<":
                for parent in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    mapping = plain(parent, name, depth + 1)
                    inherited = (mapping if isinstance(mapping, dict) else {"<<": mapping}) | inherited
                continue
            value = plain(item, f"{name}{key}.", depth + 1)
            if own.setdefault(key, value) != value:
                raise TrainprobeError(f"{path}:{line}: {name}{key} is set on line {lines[name + key]} too; keep one")
            lines[name + key] = line
        return inherited | own

    documents = [value for value in (plain(root, "", 0) for root in roots) if value is not None]
    if len(documents) > 1:
        raise TrainprobeError(f"{path} holds {len(documents)} YAML documents; remove the `---` between them")
    return documents[0] if documents else None, lines
