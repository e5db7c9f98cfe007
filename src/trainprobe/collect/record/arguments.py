"""Taking a call's arguments apart into tensors and plain values, in any framework."""

from __future__ import annotations

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Named = list[tuple[str, Any]]
_MAX_DEPTH = 6
_MAX_VALUES = 16
_MAX_TEXT = 200
_MAX_REPLAYED_VALUES = 4096
_PLAIN_TYPES = frozenset({type(None), bool, int, float})
to_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


@dataclasses.dataclass(frozen=True, slots=True)
class Arguments:
    """Made for one framework's types."""

    tensor_type: type
    dtype_type: type
    dtype_name: Callable[[Any], str]
    # These say how a result is computed or where it is put, not what it is.
    incidental_names: frozenset[str]
    incidental_types: tuple[type, ...]

    def tensors_in(self, value: Any, name: str = "", found: Named | None = None, depth: int = 0) -> Named:
        """The tensors in a nest of sequences, mappings and dataclasses, each named by its place."""
        found = [] if found is None else found
        if isinstance(value, self.tensor_type):
            found.append((name, value))
            return found
        if depth >= _MAX_DEPTH:
            return found
        items: Any
        if isinstance(value, list | tuple):
            if len(value) > 64 and isinstance(value[0], numbers.Number | str):
                return found  # data, however long
            items = enumerate(value)
        elif isinstance(value, Mapping):
            items = value.items()
        elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
            items = vars(value).items()
        else:
            return found
        for key, item in items:
            self.tensors_in(item, f"{name}.{key}" if name else str(key), found, depth + 1)
        return found

    def plain(self, value: Any, depth: int = 0) -> Any:
        """A value as JSON can hold it. A tensor leaves a placeholder, and an object its type's name."""
        if type(value) in _PLAIN_TYPES:
            return value
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value)
        if isinstance(value, str):
            return str.__str__(value)[:_MAX_TEXT]
        if isinstance(value, self.tensor_type):
            return "<tensor>"
        if isinstance(value, self.dtype_type):
            return self.dtype_name(value)
        if isinstance(value, slice):
            ends = (value.start, value.stop, value.step)
            return ":".join("" if end is None else str(self.plain(end)) for end in ends).removesuffix(":")
        if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
            if len(value) > _MAX_VALUES:
                return f"<{len(value)} values>"
            return [self.plain(item, depth + 1) for item in value]
        return "..." if value is Ellipsis else f"<{type(value).__name__}>"

    def split(
        self, names: Sequence[str], defaults: Iterable[tuple[str, Any]], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Named, dict[str, Any]]:
        """A call's tensors, and its other arguments by name."""
        tensors: Named = []
        values = dict(defaults)
        given = [(names[place] if place < len(names) else f"arg{place}", arg) for place, arg in enumerate(args)]
        for name, value in (*given, *kwargs.items()):
            if isinstance(value, self.tensor_type):
                tensors.append((name, value))
                values.pop(name, None)
                continue
            before = len(tensors)
            if isinstance(value, list | tuple | dict):
                self.tensors_in(value, name, tensors)
            if value is None or name in self.incidental_names or isinstance(value, self.incidental_types):
                values.pop(name, None)
            elif len(tensors) == before or len(tensors) - before != len(value):
                values[name] = self.plain(value)
        return tensors, values

    def encode(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Named, other: Callable[[Any], Any]
    ) -> dict[str, Any] | None:
        """The arguments in full, as `replay.calls.Call` rebuilds them. None if one has no such form.

        `other` encodes the framework's own values, as {"constant": name} or {"device": type}, or raises TypeError.
        """
        slots = {id(tensor): slot for slot, (_, tensor) in reversed(list(enumerate(tensors)))}
        encode = functools.partial(self._encode, slots, other)
        try:
            return {"args": [encode(arg) for arg in args], "kwargs": {key: encode(v) for key, v in kwargs.items()}}
        except (TypeError, KeyError, RecursionError):
            return None

    def _encode(self, slots: dict[int, int], other: Callable[[Any], Any], value: Any) -> Any:
        if type(value) in _PLAIN_TYPES:
            return value
        if isinstance(value, self.tensor_type):
            return {"tensor": slots[id(value)]}
        if isinstance(value, list | tuple) and len(value) <= _MAX_REPLAYED_VALUES:
            items = [self._encode(slots, other, item) for item in value]
            return {"list" if isinstance(value, list) else "tuple": items}
        if isinstance(value, slice):
            return {"slice": [self._encode(slots, other, end) for end in (value.start, value.stop, value.step)]}
        if value is Ellipsis:
            return {"ellipsis": None}
        return self.plain(value) if isinstance(value, numbers.Real | str) else other(value)
