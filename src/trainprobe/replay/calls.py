"""A recorded call, and what a framework must offer for the pre-check to make it again.

A framework has two parts to supply, and no shared file names it.

1. `trainprobe/replay/<framework>/backend.py`, with a class `Backend` as below. <framework> is the one in the run's
   worker.json. It is made in a clean process, for references, and in an ordinary one, for the device's kernels.
2. In its recorder: each `api` or `function` row's `replay` column, which is `Arguments.encode` as JSON, with
   "autocast" (a dtype's name, or null) and optionally "strides" (by input). Under `Settings.precheck`, the calls that
   `replay.signatures.Signatures` admits keep their inputs, outputs and gradients whole. A backward row names its
   inputs `grad` or `grad.N`, and its outputs as the forward row names its inputs. An output that is an input,
   written in place and not returned, has that input's name and comes last.

Planning, generating inputs, judging and the reproducer's data need no framework: see `analysis/precheck/`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

REPRODUCER_FILES = ("reproduce.py", "reproduce.json", "reproduce.safetensors")

Array = NDArray[Any]  # a float type that NumPy lacks travels as one that holds it exactly


class Unchecked(Exception):
    """The call cannot be checked. The message says why, and is shown to the user."""


@dataclasses.dataclass(frozen=True)
class Call:
    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    dtypes: tuple[str, ...]  # of the inputs
    written: tuple[int, ...] = ()  # the inputs that it changes and does not return
    differentiated: tuple[int, ...] = ()  # the inputs whose gradients are wanted
    autocast: str | None = None
    strides: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)  # of inputs that were not dense
    reduced_precision: str | None = None  # the type in which the job let this product multiply float32

    def rebuild(
        self, tensors: Sequence[Any], constant: Callable[[str], Any], device: Any
    ) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments. `constant` turns a name such as "float32" into the framework's."""

        def decode(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            ((kind, content),) = value.items()
            if kind in ("list", "tuple", "slice"):
                items = [decode(item) for item in content]
                return items if kind == "list" else tuple(items) if kind == "tuple" else slice(*items)
            if kind == "constant":
                return constant(content)
            return tensors[content] if kind == "tensor" else device if kind == "device" else ...

        return [decode(value) for value in self.args], {name: decode(value) for name, value in self.kwargs.items()}


@dataclasses.dataclass
class Results:
    outputs: list[Array | None]  # the returned tensors, then the `written` inputs; a reference may leave some out
    gradients: dict[int, Array]  # by input


class Backend(Protocol):
    def __init__(self, references: Mapping[str, Callable[..., Any]], *, on_device: bool) -> None:
        """`references` are the user's, by the operator's name. `on_device` calls the real kernels instead."""

    def has_device(self, device: str) -> bool:
        """`device` is as step.json has it, or as the user typed it."""

    def refusal(self, op: str) -> str:
        """Why this operator is not called, or "". A run is data: only listed and registered names may pass."""

    def run(self, call: Call, inputs: Sequence[Array], gradients: Mapping[int, Array], device: str | None) -> Results:
        """Make the call, and differentiate it with the `gradients` of its outputs. The arrays stay unchanged.

        With a `device` ("cpu" always means the host), in the call's own dtypes. With None, on the CPU with every
        float widened to float64, or as far as the framework can. Whatever is raised makes the call `skipped`.
        """

    def reproducer(self) -> bytes:
        """A fixed script that reads the files of `analysis/precheck/reproducers.py`."""
