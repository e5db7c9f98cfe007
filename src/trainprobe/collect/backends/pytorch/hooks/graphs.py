"""Looking at autograd nodes without changing how their graph is freed."""

from __future__ import annotations

import contextlib
from typing import Any

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.internals import without_function_modes
from trainprobe.collect.events import ModuleCall

_NEXT = "trainprobe.next"


def keep_freeing_flat(node: Any) -> None:
    """Call this on each node of a chain that is read from Python.

    PyTorch frees a graph in a loop, but frees a node that has a Python object by recursion, which overflows the
    stack in a deep graph. A node that also holds its next nodes in a tuple leaves them to Python, which bounds that
    depth. They live no longer for it, since the node's edges hold them anyway.
    """
    if node is not None:
        node.metadata[_NEXT] = node.next_functions


def keep_inputs_freeing_flat(call: ModuleCall) -> None:
    """For a collector that reads the nodes between the script's calls, of which a recurrence has thousands."""
    if call.is_outermost:
        with without_function_modes(), contextlib.suppress(RuntimeError):  # a view whose history is ambiguous
            for _, tensor in tensors_in((call.args, call.kwargs)):
                keep_freeing_flat(tensor.grad_fn)
