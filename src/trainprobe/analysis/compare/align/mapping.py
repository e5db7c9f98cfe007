"""Which of the benchmark's modules and weights each of the target's stands for, and the file that says so."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Iterator

from trainprobe.analysis.compare.align.mapping_inference import infer_names
from trainprobe.common.module_paths import renamed
from trainprobe.errors import TrainprobeError
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.step import Step

VERSION = 1
_SECTIONS = ("modules", "weights")
_REMEDY = "`trainprobe compare --save-mapping FILE` writes one to start from"
_UNPAIRED = "benchmark's "


@dataclasses.dataclass
class Mapping:
    """Both dicts lead from the target's name to the benchmark's. A module's entry also renames what it holds."""

    modules: dict[str, str] = dataclasses.field(default_factory=dict)
    weights: dict[str, str] = dataclasses.field(default_factory=dict)

    def bench_name(self, target_name: str) -> str:
        return renamed(target_name, self.modules, self.weights)

    def update(self, other: Mapping) -> None:
        self.modules |= other.modules
        self.weights |= other.weights

    def inverse(self) -> Mapping:
        return Mapping(*({ours: theirs for theirs, ours in names.items()} for names in (self.modules, self.weights)))

    def to_text(self) -> str:
        lines = ["# Each line is `the target's name: the benchmark's name`.", f"version: {VERSION}"]
        for section in _SECTIONS:
            names: dict[str, str] = getattr(self, section)
            lines.append(f"{section}:" if names else f"{section}: {{}}")
            lines += [f"  {_quoted(theirs)}: {_quoted(ours)}" for theirs, ours in names.items()]
        return "\n".join(lines) + "\n"


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=not name.isprintable())


def infer_mapping(bench: Step, target: Step, given: Mapping | None) -> Mapping:
    """What is `given` stands. The rest pairs up by structure, shapes and fingerprints."""
    given = given or Mapping()
    modules, weights = infer_names(bench, target, given.bench_name, {*given.modules, *given.weights})
    mapping = Mapping({**modules, **given.modules}, dict(given.weights))
    # A weight needs a line only where its module's does not already lead to it.
    mapping.weights |= {theirs: ours for theirs, ours in weights.items() if mapping.bench_name(theirs) != ours}
    return mapping


def read_mapping(path: str | os.PathLike[str]) -> Mapping:
    """Read the YAML file at `path`, which says what each side's names are called on the other."""
    import yaml  # slow to import, and most comparisons have no mapping file

    from trainprobe.formats.settings.documents import read_yaml
    from trainprobe.formats.settings.text import read_text

    path = os.path.expanduser(path)

    def refuse(node: yaml.Node, problem: str, remedy: str = _REMEDY) -> TrainprobeError:
        return TrainprobeError(f"{path}:{node.start_mark.line + 1}: {problem}; {remedy}")

    def entries(node: yaml.Node, what: str) -> dict[str, yaml.Node]:
        if node.tag.endswith(":null"):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise refuse(node, f"{what} is not a set of `name: value` lines")
        found: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if name(key) in found:
                raise refuse(key, f"{key.value[:80]!r} is given twice", "keep one")
            found[key.value] = value
        return found

    def name(node: yaml.Node) -> str:
        """As it is written: the path 1.10 is no number."""
        if not isinstance(node, yaml.ScalarNode) or (node.tag.endswith(":null") and node.value in ("", "~")):
            raise refuse(node, "a name is missing", 'write one path, or "" for the model itself')
        return str(node.value)

    def build(documents: Iterator[yaml.Node]) -> Mapping:
        roots = list(documents)
        if len(roots) != 1:
            raise TrainprobeError(f"{path} {'holds several documents' if roots else 'is empty'}; {_REMEDY}")
        sections = entries(roots[0], "the file")
        if "version" not in sections:
            raise refuse(roots[0], "this is not a mapping file, as it has no `version`")
        version = sections.pop("version")
        if not isinstance(version, yaml.ScalarNode) or version.value != str(VERSION):
            raise refuse(version, f"this trainprobe reads version {VERSION} only", "correct it, or upgrade trainprobe")
        mapping = Mapping()
        for section, node in sections.items():
            if section not in _SECTIONS:
                raise refuse(node, f"unknown section {section[:80]!r}", "use `modules` or `weights`")
            names: dict[str, str] = getattr(mapping, section)
            taken: set[str] = set()
            for theirs, value in entries(node, f"`{section}`").items():
                if name(value) in taken:
                    raise refuse(value, f"two of the target's {section} stand for {value.value[:80]!r}", "keep one")
                names[theirs] = value.value
                taken.add(value.value)
        return mapping

    return read_yaml(read_text(path), path, build)


def rename_benchmark(bench: Step, target: Step, mapping: Mapping) -> None:
    """Give the benchmark's modules and weights the target's names, so that all else pairs and reports by name."""
    if not (mapping.modules or mapping.weights):
        return
    modules, weights = (_inverse(set(names), mapping) for names in (target.calls.module, target.tensors.name))
    modules.setdefault("", "")
    weights[""] = ""
    own_weights = set(target.tensors.name)

    @functools.cache
    def module(path: str) -> str:
        """A call in one that the target lacks counts as part of the nearest that it has, if their names differ."""
        outer = path
        while outer not in modules:
            outer = outer.rpartition(".")[0]
        return modules[outer] if mapping.modules or outer == path else path

    def weight(name: str) -> str:
        return weights.get(name, _UNPAIRED + name if name in own_weights else name)

    calls = bench.calls
    calls.module = [
        _UNPAIRED + path if kind == Kind.MODULE and mapping.modules and path not in modules else module(path)
        for kind, path in zip(calls.kind, calls.module, strict=True)
    ]
    bench.tensors.name = list(map(weight, bench.tensors.name))
    for call, kind in enumerate(calls.kind):
        if kind in (Kind.GRADIENT, Kind.UPDATE):
            calls.output_names[call] = tuple(map(weight, calls.output_names[call]))
        elif kind == Kind.OPAQUE:  # its weights are named from their module down
            calls.input_names[call] = _by_weight(bench, call)
    for call, kind in enumerate(target.calls.kind):
        if kind == Kind.OPAQUE:
            target.calls.input_names[call] = _by_weight(target, call)


def _inverse(names: set[str], mapping: Mapping) -> dict[str, str]:
    """A name that has a line of its own wins over one that a prefix leads to the same place."""
    in_order = sorted(names, key=lambda name: (name in mapping.modules or name in mapping.weights, name))
    return {mapping.bench_name(name): name for name in in_order}


def _by_weight(step: Step, call: int) -> tuple[str, ...]:
    calls = step.calls
    return tuple(
        step.tensors.name[tensor] or name
        for name, tensor in zip(calls.input_names[call], calls.inputs[call], strict=False)
    )
