"""The paths that `named_modules()` gives."""

import re


def in_any_layer(module: str) -> str:
    """Repeated layers are one pattern: `layers.*.mlp`."""
    return re.sub(r"(?<=[._])\d+(?=\.|$)|^\d+(?=\.|$)", "*", module)
