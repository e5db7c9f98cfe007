"""Holding a step's batch and generator states until it is known whether they are wanted, and giving them back."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trainprobe.store.folder import Folder
from trainprobe.store.run.batches import Blobs, file_name, read_batch, write_batch
from trainprobe.store.run.manifest import damaged

MAX_PASSES = 1024
_MAX_DEPTH = 8
Raw = tuple[dict[str, Any], NDArray[np.uint8]]  # a tensor's dtype, shape and device, and its bytes


class Pass(NamedTuple):
    """One call of the model. `targets` are the labels that a loss outside the model was given."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: list[Any]


class Copier(Protocol):
    """A framework's part."""

    tensor_type: type

    def copy(self, tensor: Any) -> Any: ...

    def to_raw(self, tensor: Any) -> Raw: ...

    def from_raw(self, raw: Raw) -> Any: ...

    def generators(self) -> dict[str, Any]: ...

    def set_generators(self, states: dict[str, Any]) -> None: ...


class HeldBatch:
    def __init__(self) -> None:
        self.passes: list[dict[str, Any]] = []
        self._tensors: list[tuple[Copier, Any]] = []

    def add_pass(self, copier: Copier, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(self.passes) < MAX_PASSES:
            call = {"args": args, "kwargs": kwargs, "generators": copier.generators()}
            hosts = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
            self.passes.append({**{key: self._encode(copier, call[key]) for key in call}, **hosts, "targets": []})

    def add_target(self, copier: Copier, target: Any) -> None:
        if 0 < len(self.passes) < MAX_PASSES:
            self.passes[-1]["targets"].append(self._encode(copier, target))

    def _encode(self, copier: Copier, value: Any, depth: int = 0) -> Any:
        """An object of another type becomes None: it could be saved only as a pickle."""
        if isinstance(value, copier.tensor_type):
            self._tensors.append((copier, copier.copy(value)))  # the script may reuse its memory
            return {"tensor": len(self._tensors) - 1}
        if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
            return {"list" if isinstance(value, list) else "tuple": [self._encode(copier, v, depth + 1) for v in value]}
        if isinstance(value, Mapping) and depth < _MAX_DEPTH:
            return {"dict": {str(key): self._encode(copier, item, depth + 1) for key, item in value.items()}}
        return value if isinstance(value, int | float | str) else None

    def write(self, worker: Folder, step: int) -> None:
        raws = [copier.to_raw(tensor) for copier, tensor in self._tensors]
        passes = [{**own, "numpy": _plain(own["numpy"])} for own in self.passes]
        content = [[description for description, _ in raws], *passes]
        write_batch(worker, step, content, {str(number): data for number, (_, data) in enumerate(raws)})


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def replay_passes(worker: Folder, step: int, copier: Copier) -> Iterator[Pass]:
    content, blobs = read_batch(worker, step)

    def passes() -> Iterator[Pass]:
        for own in content[1:]:
            try:
                decode = _decoder(copier, content[0], blobs)
                found = Pass(decode(own["args"]), decode(own["kwargs"]), list(map(decode, own["targets"])))
                copier.set_generators(decode(own["generators"]))
                random.setstate((own["python"][0], tuple(own["python"][1]), own["python"][2]))
                np.random.set_state(own["numpy"])
            except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
                raise damaged(worker, file_name(step), error) from error
            yield found

    return passes()


def _decoder(copier: Copier, descriptions: list[Any], blobs: Blobs) -> Callable[[Any], Any]:
    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "tensor":
            return copier.from_raw((descriptions[content], blobs[str(content)]))
        if kind == "dict":
            return {key: decode(item) for key, item in content.items()}
        return (tuple if kind == "tuple" else list)(map(decode, content))

    return decode
