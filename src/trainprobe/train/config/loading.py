"""From a file and overrides to a Config, with errors that give the key, its place and the nearest name."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import os
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from trainprobe.errors import SeveralErrors, TrainprobeError
from trainprobe.formats.settings.documents import MAX_DEPTH, MAX_VALUES, read_yaml, scalar_of
from trainprobe.formats.settings.text import read_text
from trainprobe.train.config import foreign
from trainprobe.train.config.dataset import LOADER
from trainprobe.train.config.model import ARCHITECTURES, yarn_defaults
from trainprobe.train.config.schema import Config
from trainprobe.train.config.section import Section, SettingError, SettingErrors


def _inner_sections(section: type[Section]) -> dict[str, type[Section]]:
    return {
        name: kind
        for name, field in section.model_fields.items()
        for kind in (field.annotation, *typing.get_args(field.annotation))
        if inspect.isclass(kind) and typing.get_origin(kind) is None and issubclass(kind, Section)
    }


def _keys_of(section: type[Section], prefix: str = "") -> Iterator[str]:
    inner = _inner_sections(section)
    for name in section.model_fields:
        yield from _keys_of(inner[name], f"{prefix}{name}.") if name in inner else [prefix + name]


KEYS = list(_keys_of(Config))
_KNOWN = {*KEYS, *foreign.ALIASES, *foreign.FIXED, *foreign.WITHOUT_EFFECT, *foreign.UNHEEDED}
_SECTIONS = {key.rsplit(".", depth)[0] for key in _KNOWN for depth in range(1, key.count(".") + 1)}
_NAMES = _KNOWN | _SECTIONS
_MAX_ERRORS = 100
_CLOSE = 0.82
_Section = TypeVar("_Section", bound=Section)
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
    """Values by dotted key, each with the place where it was set. None counts as not set.

    What is wrong with them is gathered, and `validate` raises all of it.
    """

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self._places: dict[str, str] = {}
        self._written: dict[str, str] = {}  # the other name under which a key was set
        self._foreign: dict[str, tuple[Any, str]] = {}  # with their places; they are judged once overrides are in
        self._errors: list[str] = []
        self._faulty: set[str] = set()  # keys that an error is about, or that a misspelt one may mean
        if isinstance(config, Mapping):
            self.name, self.folder, tree = "the configuration", "", config
        else:
            self.name = os.fspath(config)
            self.folder = os.path.dirname(self.name)
            tree, lines = parse_tree(read_text(self.name), self.name)
            self._places = {key: f"{self.name}:{line}" for key, line in lines.items()}
        if not isinstance(tree, Mapping) or not tree:
            raise TrainprobeError(f"{self.name} holds no `name: value` settings; start from examples/pretrain.yaml")
        for key, value in self._leaves(tree):
            if self.values.setdefault(key, value) != value:
                self.note(SettingError(key, "is set under two names, to different values; keep one"))
        for key, value in self._leaves(overrides, place="override"):
            self.values[key], self._places[key] = value, "override"

    @property
    def is_of_mindformers(self) -> bool:
        return f"{LOADER}.type" in self.values

    @property
    def remarks(self) -> list[str]:
        turned_on = (_unheeded(key) for key, (value, _) in self._foreign.items() if foreign.is_turned_on(key, value))
        remarks = [f"`{key}` has no effect here; {foreign.UNHEEDED[key]}" for key in dict.fromkeys(turned_on) if key]
        is_muon = str(self.values.get("optimizer.type")).lower() == "muon"
        if is_muon and self.is_of_mindformers and self._foreign.get("optimizer.qk_clip_enabled", [None])[0] is None:
            remarks.append(
                "MindSpore Transformers' Muon clips queries and keys by default, and this one does not; "
                "set `optimizer.qk_clip_enabled` to false, so that both train alike"
            )
        return remarks

    def inherit_model(self, described: Mapping[str, Any], path: str) -> None:
        """What a config.json says of the model, where nothing else does."""
        unused = {"torch_dtype", "dtype", "output_router_logits"}
        if not described.get("use_sliding_window"):
            unused.add("sliding_window")
        if described.get("model_type") == "deepseek_v3":  # these follow from sizes that an override may change
            unused |= {"head_dim", "num_key_value_heads"}
        model = {key: value for key, value in described.items() if f"model.{key}" in _NAMES and key not in unused}
        if model.get("model_type") == "qwen3":
            model.setdefault("head_dim", 128)
        if model.get("model_type") not in list(ARCHITECTURES):
            self.note(SettingError("model_type", f"is not supported; load one of {', '.join(ARCHITECTURES)}"), path)
            self._faulty.add("model")
            return
        own = dict(self._foreign)
        for key, value in self._leaves({"model": model}, place=path):
            if key not in self.values:
                self.values[key], self._places[key] = value, path
        # What the loaded model needs is refused whatever the file says, and so is what the file asks for.
        self._foreign |= {key: given for key, given in own.items() if not foreign.is_accepted(key, given[0])}

    def _leaves(self, tree: Mapping[str, Any], prefix: str = "", place: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            key = prefix + plain_key(name)
            is_unset = value is None or (isinstance(value, str) and value == "None" and key != "recompute.mode")
            if _unheeded(key) and isinstance(value, Mapping):
                yield from self._leaves(value, f"{key}.", place)
            elif _unheeded(key) or key in foreign.FIXED:
                self._foreign[key] = None if is_unset else value, place
            elif foreign.WITHOUT_EFFECT.intersection(_enclosing(key)):
                continue
            elif key not in _NAMES:
                self._note_unknown(key, place)
            elif is_unset:
                if key == "model.q_lora_rank":  # Hugging Face's way to say that there is no such projection
                    yield key, 0
            elif key not in _SECTIONS:
                meant = foreign.ALIASES.get(key, key)
                self._written[meant] = key
                if key in self._places:
                    self._places.setdefault(meant, self._places[key])
                yield meant, os.fspath(value) if isinstance(value, os.PathLike) else foreign.spelled_out(key, value)
            elif isinstance(value, Mapping):
                yield from self._leaves(value, f"{key}.", place)
            else:
                self.note(SettingError(key, "is a section; put its keys under it, indented"), place)

    def _note_unknown(self, key: str, place: str) -> None:
        if len(self._errors) > _MAX_ERRORS:
            return
        if meant := _nearest(key):
            self._faulty.add(meant)
        remedy = f"did you mean `{meant}`?" if meant else "remove it, or see docs/train-settings.md"
        self.note(SettingError(key, f"is not a setting; {remedy}"), place)

    def note(self, error: SettingError, place: str = "") -> None:
        self._errors.append(self._placed(error, place))
        self._faulty.add(error.key)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            self.note(error)

    def validate(self, problems_of: Callable[[Config], Iterable[SettingError]]) -> Config:
        """`problems_of` makes the checks that need valid settings to begin with."""
        for key, (value, place) in self._foreign.items():
            if not foreign.is_accepted(key, value):
                self.note(foreign.refusal(key), place)
        tree: dict[str, Any] = {}
        for key, value in (yarn_defaults(self.values) | self.values).items():
            *sections, name = key.split(".")
            functools.reduce(lambda parent, section: parent.setdefault(section, {}), sections, tree)[name] = value
        config = self._checked(Config, tree, "")
        if config and not any(key.startswith("model") for key in self._faulty):
            for error in problems_of(config):
                self.note(error)
        if self._errors or config is None:
            more = ["there are more errors; correct these first"] * (len(self._errors) > _MAX_ERRORS)
            raise SeveralErrors([*self._errors[:_MAX_ERRORS], *more])
        return config

    def _checked(self, kind: type[_Section], tree: dict[str, Any], prefix: str) -> _Section | None:
        """With defaults in place of bad values, so that its other keys can be checked. None if that cannot be."""
        inner = {n: self._checked(k, tree[n], f"{prefix}{n}.") for n, k in _inner_sections(kind).items() if n in tree}
        broken = {name for name, section in inner.items() if section is None}
        values = {name: value for name, value in (tree | inner).items() if name not in broken}
        try:
            section = kind.model_validate(values)
        except ValidationError as invalid:
            errors = {str(error["loc"][0]): error for error in reversed(invalid.errors())}
            for name, error in reversed(errors.items()):
                if name in values or (name not in broken and not self._faulty.intersection(_enclosing(prefix + name))):
                    self.note(self._explain(prefix + name, values.get(name), error))
            # Which other keys a section may have depends on its type.
            if any(kind.model_fields[name].is_required() or name.endswith("type") for name in errors):
                return None
            section = kind.model_validate({name: value for name, value in values.items() if name not in errors})
        self._faulty.update(prefix + name for name in broken)
        earlier = set(self._faulty)
        for problem in section.problems():
            if not any(key == problem.key or f"`{key.rpartition('.')[2]}`" in str(problem) for key in earlier):
                self.note(problem)
        return section

    def _explain(self, key: str, value: Any, error: Mapping[str, Any]) -> SettingError:
        if value is None:
            return SettingError(key, "is missing; add it, as in examples/pretrain.yaml")
        rule = str(error["msg"]).removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
        if error["type"] == "missing":
            rule = "should have more items"
        if value is True:  # also what an option with no value gives
            return SettingError(key, f"{_as_rule(rule)}; give it a value")
        shown = repr(value) if isinstance(value, list | dict) else str(value)
        return SettingError(key, f"is {shown[:60] or 'empty'}, and {_as_rule(rule)}; correct it")

    def _placed(self, error: SettingError, place: str = "") -> str:
        place = place or next((self._places[key] for key in _enclosing(error.key) if key in self._places), self.name)
        message = str(error).replace(error.key, self._written.get(error.key, error.key), 1)
        return f"{place}: {' '.join(message[:600].splitlines())}"

    @contextlib.contextmanager
    def placing_errors(self) -> Iterator[None]:
        """For what is found wrong after `validate`."""
        try:
            yield
        except SettingError as error:
            raise TrainprobeError(self._placed(error)) from None
        except SettingErrors as several:
            raise SeveralErrors(list(map(self._placed, several.errors))) from None


def _unheeded(key: str) -> str | None:
    return next((outer for outer in _enclosing(key) if outer in foreign.UNHEEDED), None)


def _enclosing(key: str) -> list[str]:
    """The key, and then the sections around it."""
    return [key.rsplit(".", depth)[0] for depth in range(min(key.count("."), MAX_DEPTH) + 1)]


def _as_rule(message: str) -> str:
    """Pydantic starts some with the type, as in "List should have…"."""
    return message[message.find("should") :] if "should" in message else f"is not valid ({message})"


def _nearest(key: str) -> str | None:
    """A neighbour with a like name, or else a like name anywhere. A far one would only mislead."""
    section, _, name = key[:200].rpartition(".")
    name = _USUAL_WORDS.get(name, name)

    def likeness(other: str) -> float:
        other_section, _, other_name = other.rpartition(".")
        of_name = difflib.SequenceMatcher(None, name, other_name).ratio()
        if section == other_section and name in other_name.split("_"):
            of_name = max(of_name, _CLOSE)
        of_section = difflib.SequenceMatcher(None, section, other_section).ratio()
        return of_name + 0.15 * of_section**2 if of_name >= _CLOSE else 0

    nearest = max([*KEYS, *sorted(_SECTIONS), *foreign.ALIASES, *foreign.FIXED], key=likeness)
    return nearest if likeness(nearest) else None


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
