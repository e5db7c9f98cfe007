"""Composing a Hydra config from its defaults lists, as Hydra 1.1 and later do."""

from __future__ import annotations

import ast
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.python_files import parse_python
from trainprobe.formats.settings.text import read_text
from trainprobe.store.config import Setting

_SELF = "_self_"
_ENTRY = re.compile(r"defaults\.\d+(?:\.(.*))?")
_HEADER = re.compile(r"(?:[ \t]*(?:#.*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


class _Entry(NamedTuple):
    group: str | None  # None for a config that is named by its path
    package: str | None
    options: list[str]
    keywords: list[str]
    line: int


def has_defaults(settings: Sequence[Setting]) -> bool:
    return any(map(_is_entry, settings))


def _is_entry(setting: Setting) -> bool:
    return isinstance(setting.value, list) if setting.name == "defaults" else bool(_ENTRY.fullmatch(setting.name))


def _entries(settings: Sequence[Setting]) -> Iterator[_Entry]:
    for setting in filter(_is_entry, settings):
        given = setting.value if isinstance(setting.value, list) else [setting.value]
        options = [str(option) for option in given if option is not None]
        if (match := _ENTRY.fullmatch(setting.name)) and match[1] and match[1].strip():
            *keywords, key = match[1].split()
            group, at, package = key.partition("@")
            yield _Entry(group, package if at else None, options, keywords, setting.line)
        else:
            for name, at, package in (option.partition("@") for option in options):
                yield _Entry(None, package if at else None, [name], [], setting.line)


def main_config(program: str) -> dict[str, str] | None:
    """`config_path` and `config_name`, as far as they are literals, of a program with Hydra's decorator."""
    try:
        text = read_text(program)
        module = parse_python(text, program) if "hydra" in text else None
    except (TrainprobeError, RecursionError):
        return None
    for node in ast.walk(module) if module else ():
        if isinstance(node, ast.Call) and re.search(r"hydra\w*\.main$|hydra_\w+$", ast.unparse(node.func)):
            given = dict(zip(("config_path", "config_name"), node.args, strict=False))
            given |= {word.arg or "": word.value for word in node.keywords}
            if given.keys() & {"config_path", "config_name", "version_base"}:
                literals = {name: getattr(value, "value", None) for name, value in given.items()}
                return {name: value for name, value in literals.items() if isinstance(value, str)}
    return None


def find_config(name: str, roots: Sequence[str]) -> str | None:
    paths = (os.path.join(root, name + end) for root in roots for end in (".yaml", ".yml", ""))
    return next((os.path.normpath(path) for path in paths if os.path.isfile(path)), None)


class Composition:
    """`read` gives a file's settings, or reports it as not read. `missing` reports a config that is not found."""

    def __init__(
        self,
        roots: Sequence[str],
        overrides: Mapping[str, str],
        read: Callable[[str], list[Setting]],
        missing: Callable[[str], None],
    ) -> None:
        self._roots, self._overrides, self._read, self._missing = roots, overrides, read, missing
        self._chosen: dict[str, list[str]] = {}  # by group, or by `group@package`
        self._used: set[str] = set()
        self._open: list[str] = []
        for name, value in overrides.items():
            if any(os.path.isdir(os.path.join(root, name.partition("@")[0])) for root in roots):
                self._chosen[name] = re.findall(r"[^\s,'\"\[\]]+", "" if value == "null" else value)

    def compose(self, path: str) -> list[Setting]:
        given, added = dict(self._chosen), []
        settings = self._config(path, "", "", has_own_package=False)
        self._chosen = dict(given)
        for key in (key for key in given if key not in self._used):  # as `+group=option` adds it
            group, at, package = key.partition("@")
            added += self._entry(_Entry(group, package if at else None, [], [], 0), "", "")
        if self._chosen != given:  # what was added overrides a group
            settings = self._config(path, "", "", has_own_package=False)
        merged = {setting.name: setting for setting in settings + added}
        return [setting for name, setting in merged.items() if name not in self._overrides]

    def _config(self, path: str, group: str, package: str, *, has_own_package: bool) -> list[Setting]:
        if path in self._open or not (settings := self._read(path)):
            return []
        if not has_own_package and (header := _HEADER.match(read_text(path))):
            name = os.path.splitext(os.path.basename(path))[0]
            package = _joined("", header[1].replace("_group_", group.replace("/", ".")).replace("_name_", name))
        entries = list(_entries(settings))
        own = [dataclasses.replace(s, name=_joined(package, s.name)) for s in settings if not _is_entry(s)]
        if not any(entry.options == [_SELF] for entry in entries):
            entries.append(_Entry(None, None, [_SELF], [], 0))
        composed: list[Setting] = []
        self._open.append(path)
        # From the end, so that an `override` is known before the entry that it replaces.
        entries.reverse()
        for entry in sorted(entries, key=lambda entry: "override" not in entry.keywords):
            composed[:0] = own if entry.options == [_SELF] else self._entry(entry, group, package, entries)
        self._open.pop()
        return composed

    def _entry(self, entry: _Entry, parent: str, package: str, siblings: Sequence[_Entry] = ()) -> list[Setting]:
        spelled = os.path.dirname(entry.options[0]) if entry.group is None else entry.group
        group = os.path.normpath(os.path.join("/", parent, spelled)).strip("/")
        package = _joined(package, spelled.strip("/").replace("/", ".") if entry.package is None else entry.package)
        options, settings = [os.path.basename(entry.options[0])] if entry.group is None else entry.options, []
        if entry.group is not None:
            key = group if entry.package is None else f"{group}@{package}"
            is_override = "override" in entry.keywords
            options = self._chosen.setdefault(key, options) if is_override else self._chosen.get(key, options)
            if key not in self._overrides:
                file = os.path.basename(self._open[-1])
                settings.append(Setting(f"defaults.{key}", options, file=file, line=entry.line))
            if is_override:
                return settings
            self._used.add(key)
        choices = {other.group: other.options for other in siblings} | self._chosen
        for option in options:
            name = re.sub(r"\$\{([^}]*)\}", lambda match: "".join(choices.get(match[1], match[0])), option)
            if path := find_config(os.path.join(group, name), self._roots):
                settings += self._config(path, group, package, has_own_package=entry.package is not None)
            elif "optional" not in entry.keywords and group.partition("/")[0] != "hydra":  # Hydra brings its own
                self._missing(os.path.join(group, name))
        return settings


def _joined(package: str, name: str) -> str:
    joined = re.sub(r".*_global_", "", f"{package}.{name}")
    return ".".join(part for part in joined.split(".") if part not in ("", "_here_"))
