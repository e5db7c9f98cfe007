"""From a file and overrides to a Config, with errors that give the key, its place and the nearest name."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from pydantic import ValidationError

from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.documents import MAX_DEPTH, MAX_VALUES, read_yaml, scalar_of
from trainprobe.formats.settings.text import read_text
from trainprobe.train.config import foreign
from trainprobe.train.config.model import ARCHITECTURES
from trainprobe.train.config.schema import Config
from trainprobe.train.config.section import Section, SettingError


def _keys_of(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _keys_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


KEYS = list(_keys_of(Config))
_KNOWN = {*KEYS, *foreign.ALIASES, *foreign.FIXED}
_SECTIONS = {key.rsplit(".", depth)[0] for key in _KNOWN for depth in range(1, key.count(".") + 1)}
_NAMES = _KNOWN | _SECTIONS
_USUAL_WORDS = {
    "lr": "learning_rate",
    "min_lr": "lr_end",
    "batch_size": "local_batch_size",
    "micro_batch_size": "local_batch_size",
    "tp": "tensor_parallel",
    "cp": "context_parallel",
    "pp": "pipeline_parallel",
    "ep": "expert_parallel",
}


class Settings:
    """Values by dotted key, each with the place where it was set. None counts as not set."""

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self._places: dict[str, str] = {}
        if isinstance(config, Mapping):
            self.name, self.folder, tree = "the configuration", "", config
        else:
            self.name = os.fspath(config)
            self.folder = os.path.dirname(self.name)
            tree, lines = parse_tree(read_text(self.name), self.name)
            self._places = {key: f"{self.name}:{line}" for key, line in lines.items()}
        if not isinstance(tree, Mapping) or not tree:
            raise TrainprobeError(f"{self.name} holds no `name: value` settings; start from examples/pretrain.yaml")
        with self.placing_errors():
            for key, value in self._leaves(tree):
                if self.values.setdefault(key, value) != value:
                    raise SettingError(key, "is set under two names, to different values; keep one")
        with self.placing_errors("override"):
            for key, value in self._leaves(overrides):
                self.values[key], self._places[key] = value, "override"

    def inherit_model(self, described: Mapping[str, Any], path: str) -> None:
        """What a config.json says of the model, where nothing else does."""
        unused = {"torch_dtype", "dtype", "output_router_logits"}
        if not described.get("use_sliding_window"):
            unused.add("sliding_window")
        model = {key: value for key, value in described.items() if f"model.{key}" in _NAMES and key not in unused}
        if model.get("model_type") == "qwen3":
            model.setdefault("head_dim", 128)
        with self.placing_errors(path):
            if model.get("model_type") not in list(ARCHITECTURES):
                raise SettingError("model_type", f"is not supported; load one of {', '.join(ARCHITECTURES)}")
            for key, value in self._leaves({"model": model}):
                if key not in self.values:
                    self.values[key], self._places[key] = value, path

    def _leaves(self, tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            key = prefix + plain_key(name)
            section, _, rest = key.partition(".")
            if key not in _NAMES and section not in foreign.SWITCHES:
                raise SettingError(key, f"is not a setting; did you mean `{_nearest(key)}`?")
            if value is None or (isinstance(value, str) and value == "None" and key != "recompute.mode"):
                continue
            if section in foreign.SWITCHES:
                foreign.check_switched_off(section, {rest: value} if rest else value)
            elif key in foreign.FIXED:
                foreign.check_fixed(key, value)
            elif key in _SECTIONS:
                if not isinstance(value, Mapping):
                    raise SettingError(key, "is a section; put its keys under it, indented")
                yield from self._leaves(value, f"{key}.")
            else:
                meant = foreign.ALIASES.get(key, key)
                if key in self._places:
                    self._places.setdefault(meant, self._places[key])
                yield meant, os.fspath(value) if isinstance(value, os.PathLike) else value

    def validate(self) -> Config:
        tree: dict[str, Any] = {}
        for key, value in self.values.items():
            *sections, name = key.split(".")
            functools.reduce(lambda parent, section: parent.setdefault(section, {}), sections, tree)[name] = value
        with self.placing_errors():
            try:
                return Config.model_validate(tree)
            except ValidationError as error:
                raise self._explain(error.errors()[0]) from None

    def _explain(self, error: Mapping[str, Any]) -> SettingError:
        names = [str(name) for name in error["loc"]]
        key = ".".join(names)
        if error["type"] == "missing" and key in _NAMES:
            return SettingError(key, "is missing; add it, as in examples/pretrain.yaml")
        key = next(start for count in range(len(names), 0, -1) if (start := ".".join(names[:count])) in _KNOWN)
        rule = str(error["msg"]).removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
        if error["type"] == "missing":
            rule = "should have more items"
        if self.values[key] is True:  # also what an option with no value gives
            return SettingError(key, f"{_as_rule(rule)}; give it a value")
        shown = repr(self.values[key]) if isinstance(self.values[key], list | dict) else str(self.values[key])
        return SettingError(key, f"is {shown[:60] or 'empty'}, and {_as_rule(rule)}; correct it")

    @contextlib.contextmanager
    def placing_errors(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            enclosing = (error.key.rsplit(".", depth)[0] for depth in range(error.key.count(".") + 1))
            place = place or next((self._places[key] for key in enclosing if key in self._places), self.name)
            raise TrainprobeError(f"{place}: {str(error)[:600]}") from None


def _as_rule(message: str) -> str:
    """Pydantic starts some with the type, as in "List should have…"."""
    return message[message.find("should") :] if "should" in message else f"is not valid ({message})"


def _nearest(key: str) -> str:
    """A neighbour with a like name, or else a like name anywhere."""
    section, _, name = key[:200].rpartition(".")
    name = _USUAL_WORDS.get(name, name)

    def likeness(other: str) -> float:
        other_section, _, other_name = other.rpartition(".")
        of_name = difflib.SequenceMatcher(None, name, other_name).ratio()
        if name in other_name.split("_") or other_name in name:
            of_name = max(of_name, 0.6)
        return of_name + 0.25 * difflib.SequenceMatcher(None, section, other_section).ratio() ** 2

    return max([*KEYS, *sorted(_SECTIONS), "mode", "seed"], key=likeness)


def parse_overrides(words: list[str]) -> dict[str, Any]:
    """`--a.b 1`, `--a.b=1` and `a.b=1`. A value that starts with [ or { is YAML."""
    overrides: dict[str, Any] = {}
    remaining = words[::-1]
    while remaining:
        word = remaining.pop()
        key, equals, value = word.removeprefix("--").partition("=")
        if not equals:
            if not word.startswith("--"):
                raise TrainprobeError(f"cannot read {word[:60]!r}; override a key as in `--training.steps 10`")
            value = remaining.pop() if remaining and not remaining[-1].startswith("--") else "true"
        if value.lstrip().startswith(("[", "{")):
            overrides[key] = parse_tree(value, f"the value of --{key}")[0]
        else:
            overrides[key] = None if value.lower() in ("null", "~") else value
    return overrides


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
                raise TrainprobeError(f"{path}:{line}: `{name}{key}` is set on line {lines[name + key]} too; keep one")
            lines[name + key] = line
        return inherited | own

    documents = [value for value in (plain(root, "", 0) for root in roots) if value is not None]
    if len(documents) > 1:
        raise TrainprobeError(f"{path} holds {len(documents)} YAML documents; remove the `---` between them")
    return documents[0] if documents else None, lines
