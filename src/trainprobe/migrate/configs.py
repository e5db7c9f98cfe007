"""YAML, JSON, TOML and INI files, Dockerfiles and lists of requirements."""

from __future__ import annotations

import re
from collections.abc import Iterator

import yaml

from trainprobe.migrate.cuda_names import VARIABLE, library_of_package, library_place, value_place, variable_place
from trainprobe.migrate.cuda_options import MENTIONS, option_place
from trainprobe.migrate.places import Goal, Place
from trainprobe.migrate.shell import listed_in_script

_SETTING = re.compile(
    r"""(?m)^[ \t]*(?:ENV +|export +)?["']?([\w./-]+)["']?[ \t]*[=: ][ \t]*["']?([^\s"',]*)["']?(.*)"""
)
_REQUIREMENT = re.compile(r"(?m)^[ \t]*([\w.-]+)")
_LONG_STRING = re.compile(r'(?s)""".*?"""|\'\'\'.*?\'\'\'')
_DEFAULT = re.compile(r"""\$\{[\w.:]+(?:, ?|:-)["']?([\w:]+)["']?\}""")  # as in `${oc.env:DEVICE,cuda}`
_PAIR = re.compile(
    r"""(?m)(?:^[ \t-]*|[{,] ?(?=["']))["']?([\w./-]+)["']? ?[:=] ?["']?([\w./:-]+)(?=["']? *(?:[,}#\r]|$))"""
)
_MAX_DEPTH = 200


def examine_yaml(text: str, goal: Goal) -> list[Place]:
    """Also for JSON. Only tokens are read, so nothing is built, and no alias expands."""
    try:
        return list(filter(None, _scalars(text, goal)))
    except yaml.YAMLError:  # a template, or JSON with comments
        filled = re.sub(r"\{\{[^{}\n]*\}\}", lambda field: "?" * len(field[0]), text)
        places = examine_settings(re.sub(r"[{,]", "\n", filled), goal)
        for place in places:
            place.edits = []
        return places


def _scalars(text: str, goal: Goal) -> Iterator[Place | None]:
    key, label, owner, previous, depth = "", "", "", None, 0
    # Text with a broken byte is read as Latin-1, whose control characters PyYAML refuses.
    for token in yaml.scan(re.sub("[\x80-\x9f]", "?", text).replace("\t", " ")):
        depth += isinstance(token, yaml.FlowMappingStartToken | yaml.FlowSequenceStartToken)
        depth -= isinstance(token, yaml.FlowMappingEndToken | yaml.FlowSequenceEndToken)
        if depth > _MAX_DEPTH:
            raise RecursionError
        if isinstance(token, yaml.ScalarToken) and token.start_mark and token.end_mark:
            start, end, value = token.start_mark.index, token.end_mark.index, token.value
            offset, is_key = start + (not token.plain), isinstance(previous, yaml.KeyToken)
            name = value.partition("=")[0]
            if token.style in ("|", ">"):  # a script or prose: listed, and not edited
                for found in VARIABLE.finditer(text, start, end):
                    if place := variable_place(found[0], found.start(), text, goal):
                        place.edits = []
                        yield place
                yield from (own for own in listed_in_script(text, start, end, goal) if own.code != "cuda-variable")
            elif not text.startswith(value, offset):
                pass  # it has escapes
            elif VARIABLE.fullmatch(name):
                yield variable_place(name, offset, text, goal)
            elif re.search(r"(^|\s)(--[\w.-]+[= ]|[\w.]+=)\S", value):
                yield from listed_in_script(text, offset, offset + len(value), goal)
            elif isinstance(previous, yaml.ValueToken) or key.startswith("--"):
                default = _DEFAULT.fullmatch(value)
                value, offset = (default[1], offset + default.start(1)) if default else (value, offset)
                yield value_place(key, value, offset, goal) or option_place(key, value, offset, text, goal)
            elif not is_key:  # an item of a list
                yield value_place(owner, value, offset, goal)
            owner = value if is_key else owner
            label = value if key == "name" else label
            key = value if is_key or value.startswith("--") else ""  # as in `args: [--device, cuda]`
            key = label if key == "value" else key  # as in `{name: DEVICE, value: cuda}`
        if not isinstance(token, yaml.AnchorToken):
            previous = token


def examine_settings(text: str, goal: Goal) -> list[Place]:
    """A name and its value on each line."""
    places = []
    for line in _SETTING.finditer(_LONG_STRING.sub(lambda found: " " * len(found[0]), text.replace("\r", "\n"))):
        if VARIABLE.fullmatch(line[1]):
            places.append(variable_place(line[1], line.start(1), text, goal))
        elif re.fullmatch(r"[,}\s]*([#;].*)?", line[3]):
            places.append(value_place(line[1], line[2], line.start(2), goal))
        if line[1] == "FROM" or re.fullmatch(r"[,}\s]*([#;].*)?", line[3]):
            places.append(option_place(line[1], line[2], line.start(2), text, goal))
    return list(filter(None, places))


def examine_large(text: str, goal: Goal) -> list[Place]:
    """A config that would take minutes to parse. Only what stands near a telling word is looked at, and not edited."""
    places: dict[tuple[str, str], Place] = {}
    done = 0
    for word in re.finditer(f"cuda|nccl|nvidia|{MENTIONS}", text.encode("ascii", "replace").decode().lower()):
        for pair in _PAIR.finditer(text, max(done, word.start() - 200), word.end() + 200):
            if pair.start() <= word.start() < pair.end():
                done, name, value, offset = pair.end(), pair[1], pair[2], pair.start(2)
                if place := value_place(name, value, offset, goal) or option_place(name, value, offset, "", goal):
                    place.edits = []
                    places.setdefault((name, value), place)
    return list(places.values())


def examine_requirements(text: str, goal: Goal) -> list[Place]:
    named = ((library_of_package(line[1]), line.start(1)) for line in _REQUIREMENT.finditer(text))
    return [library_place(library, offset, is_optional=True) for library, offset in named if library]
