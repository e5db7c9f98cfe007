"""The private parts of MindSpore that have moved between its releases. Their old names now print a warning."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

from mindspore import Tensor


def _first_loaded(*names: str) -> Any:
    return next((sys.modules[f"mindspore.{name}"] for name in names if f"mindspore.{name}" in sys.modules), None)


api = _first_loaded("graph.api", "common.api")
jit_context = _first_loaded("graph.jit_context", "common.jit_context").jit_context  # set while `jit` traces
BytecodeCapture = getattr(
    _first_loaded("graph._utils.pijit_context", "common._pijit_context"), "PIJitCaptureContext", None
)
Function = getattr(_first_loaded("common._grad_function"), "_Function", None)
HAS_NODES = hasattr(Tensor, "_grad_node")  # early releases keep the autograd graph to themselves


def has_id(node: Any) -> bool:
    """Without one, a weight's node has only a name, which other weights' may have too."""
    return hasattr(node, "_unique_id")


def node_key(node: Any) -> Hashable:
    """Each look at an autograd node gives another Python object."""
    if has_id(node):
        return node._unique_id()
    return node.name() if node.is_leaf() else node._sequence_nr()
