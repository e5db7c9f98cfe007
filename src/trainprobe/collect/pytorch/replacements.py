"""Operators that a library has replaced in PyTorch's namespaces, as MindSpeed does."""

from __future__ import annotations

import os
import types
from collections.abc import Iterator
from typing import Any

import torch

_OWN_CODE = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
)


def replaced_operators() -> Iterator[tuple[Any, str, str]]:
    """Each one's owner, attribute and full name."""
    namespaces = (
        (torch.nn.functional, "torch.nn.functional", torch._C._nn),
        (torch, "torch", torch._C._VariableFunctions),
        (torch.Tensor, "torch.Tensor", torch.Tensor.__base__),
    )
    for owner, prefix, built_in in namespaces:
        for name, value in list(vars(owner).items()):
            if type(value) is not types.FunctionType or value.__code__.co_filename.startswith(_OWN_CODE):
                continue
            if hasattr(built_in, name) or (owner is torch.nn.functional and hasattr(torch.ops.aten, name)):
                yield owner, name, f"{prefix}.{name}"
