"""The paths that `named_modules()` gives."""

import itertools
import re
from collections.abc import Iterable, Mapping


def owner_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def renamed(name: str, modules: Mapping[str, str], weights: Mapping[str, str]) -> str:
    """A module's entry also renames what it holds."""
    if name in weights:
        return weights[name]
    prefix = name
    while prefix not in modules:
        if not prefix:
            return name
        prefix = owner_of(prefix)
    return ".".join(filter(None, (modules[prefix], name[len(prefix) :].removeprefix("."))))


def in_any_layer(module: str) -> str:
    """Repeated layers are one pattern: `layers.*.mlp`."""
    return re.sub(r"(?<=[._])\d+(?=\.|$)|^\d+(?=\.|$)", "*", module)


def common_module(paths: Iterable[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
