"""The paths that `named_modules()` gives."""

import itertools
import re
from collections.abc import Iterable


def owner_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def in_any_layer(module: str) -> str:
    """Repeated layers are one pattern: `layers.*.mlp`."""
    return re.sub(r"(?<=[._])\d+(?=\.|$)|^\d+(?=\.|$)", "*", module)


def common_module(paths: Iterable[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
