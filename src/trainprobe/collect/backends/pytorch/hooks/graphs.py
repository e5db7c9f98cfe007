"""Looking at autograd nodes without changing how their graph is freed."""

from __future__ import annotations

from typing import Any

_NEXT = "trainprobe.next"


def keep_freeing_flat(node: Any) -> None:
    """Call this on each node of a chain that is read from Python.

    PyTorch frees a graph in a loop, but frees a node that has a Python object by recursion, which overflows the
    stack in a deep graph. A node that also holds its next nodes in a tuple leaves them to Python, which bounds that
    depth. They live no longer for it, since the node's edges hold them anyway.
    """
    if node is not None:
        node.metadata[_NEXT] = node.next_functions
