"""The arguments of one forward pass: which of them are tokens, padding and documents, and changed copies of them."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from trainprobe.collect.selfcheck.framework import Framework, Tensor, Values
from trainprobe.collect.selfcheck.layout import Layout

_MASK = re.compile("mask|valid|is_pad")
_OTHER_MASK = re.compile("loss|label|special|image|pixel|vision|completion|response|action|global|head|encoder|memory")
_POSITIONS = re.compile(r"position|(\b|_)pos(\b|_)")
_BOUNDARIES = re.compile("cu_seq|cu_len")
_DOCUMENTS = re.compile("doc|seq_idx|sequence_id")
_LENGTHS = re.compile(r"lengths?$|lens$")
_LABELS = re.compile(r"label|target|(^|\.)y$")
_NOT_TOKENS = re.compile("type|segment|grid|edge|size|shape")
_OF_DECODER = re.compile("decoder|tgt|trg")
_SPECIAL = re.compile(r".*token_(id|index)|pad(ding)?_(idx|id|index)")
_FIRST_ORDINARY = 4  # token
_LEAST_PADDING = 3  # tokens. Fewer may be chance.


def mapped(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """A nest of sequences, mappings and dataclasses with each leaf changed. A list of numbers is a leaf."""

    def inner(key: object, item: Any) -> Any:
        return mapped(item, change, f"{name}.{key}" if name else str(key))

    if isinstance(value, list | tuple) and not (value and isinstance(value[0], int | float | str)):
        items = [inner(key, item) for key, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = inner(key, item)
        return changed
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        record = copy.copy(value)
        vars(record).update({key: inner(key, item) for key, item in vars(value).items()})
        return record
    return change(name, value)


def settings_of(framework: Framework, model: Any) -> list[tuple[str, Any]]:
    """The plain attributes of its modules, and of their configurations."""
    modules = [module for module, _ in framework.tree.walk(model).values()]
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    holders = (getattr(holder, "__dict__", {}) for holder in (*configs.values(), *modules))
    return [(name, value) for own in holders for name, value in own.items() if isinstance(value, int | float | list)]


@dataclasses.dataclass
class Inputs:
    """What a model is called with. The positional arguments come first, under their parameters' names."""

    named: dict[str, Any]
    positional: int
    layout: Layout

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        items = list(self.named.items())
        return tuple(value for _, value in items[: self.positional]), dict(items[self.positional :])


class Batch:
    def __init__(self, framework: Framework, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._framework, self.model = framework, model
        self.parameters = inspect.signature(framework.forward_of(model)).parameters
        names = [p.name for p in self.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        given = {names[i] if i < len(names) else f"arg{i}": arg for i, arg in enumerate(args)} | kwargs
        self.tensors: dict[str, Tensor] = {}
        self._named, self._positional = mapped(given, self._keep), len(args)
        self.settings = settings_of(framework, model)
        self.is_encoder_decoder = ("is_encoder_decoder", True) in self.settings
        self.main = self._find_main()  # the name of the tokens, or else of the first input with features
        self.is_time_major = False
        self.vocabularies: set[int] = set()  # the rows of the embeddings that took the tokens

    def _keep(self, name: str, value: Any) -> Any:
        if not self._framework.is_tensor(value):
            return value
        self.tensors[name] = self._framework.copy(value)
        return self.tensors[name]

    def _find_main(self) -> str | None:
        others = (_MASK, _POSITIONS, _BOUNDARIES, _DOCUMENTS, _LENGTHS, _NOT_TOKENS)
        dense = [name for name, tensor in self.tensors.items() if self._framework.array(tensor) is not None]
        names = [name for name in dense if not any(other.search(name) for other in others)]
        is_flat = any(_BOUNDARIES.search(name) or _POSITIONS.search(name) for name in dense)
        integers = [name for name in names if self._framework.dtype(self.tensors[name]).startswith("int")]
        tokens = [name for name in integers if self.tensors[name].ndim in (2, 1 if is_flat else 2)]
        decoded = [name for name in tokens if _OF_DECODER.search(name)]
        decoded += [name for name in tokens if self.is_encoder_decoder and _LABELS.search(name)]
        self.is_encoder_decoder |= bool(decoded)
        features = [name for name in names if name not in integers and self.tensors[name].ndim > 1]
        unbatched = [name for name in integers if self.tensors[name].ndim == 1]
        return next(iter(decoded + [name for name in tokens + features + unbatched if not _LABELS.search(name)]), None)

    @property
    def has_tokens(self) -> bool:
        return self.main is not None and not self._framework.is_real(self.tensors[self.main])

    @property
    def lag(self) -> int:
        """An encoder-decoder model that is given only labels shifts them right for its decoder."""
        return int(self.main is not None and bool(_LABELS.search(self.main)))

    @property
    def layout(self) -> Layout:
        shape = tuple(self.tensors[self.main].shape) if self.main else (1, 1)
        if len(shape) == 1:
            return Layout(1, shape[0])
        if self.is_time_major:
            return Layout(shape[1], shape[0], True)
        return Layout(shape[0], shape[1] if self.has_tokens or len(shape) == 3 else None)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self._named, self._positional, self.layout)

    def set_time_major(self, is_on: bool) -> None:
        self.is_time_major = is_on
        for name in ("_padding", "documents"):
            vars(self).pop(name, None)

    def _values(self, name: str) -> Values:
        values = self._framework.read(self.tensors[name])
        assert values is not None
        return values

    def by_token(self, name: str) -> Values | None:
        """An input with one number for each token, by sample and position."""
        rows, length = self.layout.rows, self.layout.length
        shapes = [(rows, length), (length, rows), (1, length), (length,)][:: -1 if self.is_time_major else 1]
        shape = next((shape for shape in shapes if shape == tuple(self.tensors[name].shape)), None)
        if shape is None or length is None:
            return None
        is_swapped = shape == (length, rows) and (self.is_time_major or rows != length)
        return np.broadcast_to(self._values(name).T if is_swapped else self._values(name), (rows, length))

    @property
    def tokens(self) -> Values:
        tokens = self.by_token(self.main or "")
        assert tokens is not None
        return tokens

    def _per_token(self, pattern: re.Pattern[str]) -> list[tuple[str, Values]]:
        names = [name for name in self.tensors if pattern.search(name) and name != self.main]
        names = [name for name in names if not self.is_encoder_decoder or _OF_DECODER.search(name)]
        return [(name, values) for name in names if (values := self.by_token(name)) is not None]

    # Padding and documents.

    @property
    def real(self) -> Values:
        """False for padding."""
        return self._padding[0]

    @property
    def is_padding_known(self) -> bool:
        """False if only repeated tokens at the ends of the rows suggest it."""
        return self._padding[1]

    @functools.cached_property
    def _padding(self) -> tuple[Values, bool]:
        rows, length = self.layout.rows, self.layout.length or 1
        everything = np.ones((rows, length), bool)
        for name, values in self._per_token(_MASK):
            sides = [values != 0, values == 0][:: -1 if "pad" in name or values.min() < 0 else 1]
            for real in () if _OTHER_MASK.search(name) else sides if self.has_tokens else sides[:1]:
                if _is_padding(real) and (not self.has_tokens or len(np.unique(self.tokens[~real])) == 1):
                    return real, True
        for name, tensor in self.tensors.items():
            is_lengths = _LENGTHS.search(name) and not (_BOUNDARIES.search(name) or self.is_encoder_decoder)
            if is_lengths and tuple(tensor.shape) == (rows,) and self._values(name).max() == length:
                return np.arange(length) < self._values(name)[:, None], True
        if not self.has_tokens or length < 2:
            return everything, True
        tokens = self.tokens
        declared = [value for name, value in self.settings if "pad" in name and _SPECIAL.fullmatch(name)]
        for pad in dict.fromkeys(value for value in (-100, *declared, *tokens[:, -1]) if not isinstance(value, list)):
            real, is_declared = _between_ends(tokens != pad), pad in declared or pad < 0
            is_only_at_ends = (tokens[real] == pad).sum() <= (~real).sum() * is_declared
            # Without a declaration, it must be at an end of the vocabulary, and several rows must end in it.
            is_special = pad < _FIRST_ORDINARY or pad == tokens.max()
            are_several = real[:, 0].all() and len(set(real.sum(1))) > 2 and (~real[:, -2]).sum() > 1
            is_likely = is_declared or (is_special and are_several)
            if _is_padding(real) and is_only_at_ends and is_likely and (~real).sum() >= _LEAST_PADDING:
                return real, is_declared
        return everything, True

    @functools.cached_property
    def documents(self) -> Values | None:
        """Each token's, counted within its row. None unless a row holds several."""
        starts = [values[:, 1:] <= values[:, :-1].min() for _, values in self._per_token(_POSITIONS)]
        numbered = self._per_token(_DOCUMENTS) + [(n, v) for n, v in self._per_token(_MASK) if v.max() > 1]
        starts += [values[:, 1:] != values[:, :-1] for _, values in numbered]
        for name in filter(_BOUNDARIES.search, self.tensors):
            ends = self._values(name).reshape(-1)
            if ends[-1] == self.real.size:
                starts.append(np.isin(np.arange(self.real.size), ends).reshape(self.real.shape)[:, 1:])
        for own in starts:
            own = own & self.real[:, 1:] & self.real[:, :-1]
            # Positions that stay the same, as those of an image do, mark no documents.
            if own.any() and (own[:, 1:] & own[:, :-1]).sum() <= own.sum() / 4:
                return np.pad(own, ((0, 0), (1, 0))).cumsum(1)
        return None

    @property
    def describes_graph(self) -> bool:
        """The rows are a graph's nodes if their edges are given, or kept by the model."""
        rows, held = self.layout.rows, self._framework.tree.named_weights(self.model)
        others = [tensor for name, tensor in self.tensors.items() if name != self.main]
        others += [tensor for role, _, tensor in held if role.name == "BUFFER"]
        has_edges = any("edge" in name or "adj" in name for name in self.tensors)
        return not self.has_tokens and (has_edges or any(tuple(tensor.shape) == (rows, rows) for tensor in others))

    @property
    def has_pairwise_mask(self) -> bool:
        return any(_MASK.search(name) and tensor.ndim > 2 for name, tensor in self.tensors.items())

    @property
    def keeps_last_tokens(self) -> bool:
        """The model is asked for only so many, as by `logits_to_keep`. Without the padding, those are others."""
        return any(re.search("keep|last", name) for name in self._named)

    # Changed copies.

    def _with(self, changes: dict[str, Values], layout: Layout, other: Callable[[Any], Any] = lambda x: x) -> Inputs:
        def change(name: str, value: Any) -> Any:
            return self._framework.like(changes[name], value) if name in changes else other(value)

        return Inputs(mapped(self._named, change), self._positional, layout)

    def changed(self, where: Values) -> Inputs | None:
        """With other values at those samples and positions. Padding and special tokens stay."""
        assert self.main is not None
        values = self._values(self.main).copy()
        own = values.swapaxes(0, 1) if self.is_time_major else values[None] if values.ndim == 1 else values
        rows = where = np.broadcast_to(where, self.real.shape) & self.real
        is_by_row = len(rows) > 1 and np.array_equal(where, where.any(1, keepdims=True) & self.real)
        changes = {self.main: values}
        if self.vocabularies:
            special = [value for name, value in self.settings if _SPECIAL.fullmatch(name)]
            ordinary = np.setdiff1d(own[self.real & (own >= 0)], np.concatenate([[], *map(np.ravel, special)]))
            where = where & np.isin(own, ordinary)
            own[where] = np.roll(ordinary, 1)[np.searchsorted(ordinary, own[where])]
        else:  # what is valid is not known, but the neighbour's values are
            where = where if self.layout.length else where[:, 0]
            own[where] = np.roll(own, 1, int(not is_by_row))[where]
        changes |= self._other_features(rows.any(1)) if is_by_row and not self.is_time_major else {}
        return None if np.array_equal(values, self._values(self.main)) else self._with(changes, self.layout)

    def _other_features(self, is_changed: Values) -> dict[str, Values]:
        """Further inputs of the changed samples, such as their images."""
        changes = {}
        for name, tensor in self.tensors.items():
            is_features = tensor.ndim > 1 and self._framework.is_real(tensor) and not _MASK.search(name)
            if name != self.main and is_features and tensor.shape[0] == len(is_changed):
                values = self._framework.read(tensor)
                if values is not None:
                    chosen = is_changed.reshape(-1, *[1] * (values.ndim - 1))
                    changes[name] = np.where(chosen, np.roll(values, 1, 0), values)
        return changes

    def alone(self, row: int, start: int, stop: int) -> Inputs:
        """One sample, or some of its tokens, as a whole batch."""
        layout, changes = self.layout, {}
        for name, tensor in self.tensors.items():
            if (values := self._framework.read(tensor)) is None:
                continue
            if _BOUNDARIES.search(name):
                changes[name] = np.array([0, stop - start]).reshape(*[1] * (values.ndim - 1), 2)
                continue
            changes[name] = part = values[self._index(name, values, row, slice(start, stop))]
            if start and _POSITIONS.search(name) and (positions := self.by_token(name)) is not None:
                changes[name] = part - part.min() + positions[self.real].min()

        def other(value: Any) -> Any:
            return value[row : row + 1] if isinstance(value, list | tuple) and len(value) == layout.rows else value

        return self._with(changes, Layout(1, layout.length and stop - start, layout.is_time_major), other)

    def _index(self, name: str, values: Values, row: int, tokens: slice) -> tuple[slice, ...]:
        rows, length, shape = self.layout.rows, self.layout.length, values.shape
        index = [slice(None)] * len(shape)
        axes = [axis for axis in ((1, 0) if self.is_time_major else (0, 1)) if shape[axis : axis + 1] == (rows,)]
        is_features = values.dtype.kind == "f" and not _MASK.search(name)
        for axis, size in enumerate(shape):
            if axes and axis == axes[0] and not (axis and is_features and shape[0] != length):
                index[axis] = slice(row, row + 1)
            elif size == length and not (is_features and axis > 1):
                index[axis] = tokens
        return tuple(index)


def _between_ends(is_token: Values) -> Values:
    return np.maximum.accumulate(is_token, 1) & np.maximum.accumulate(is_token[:, ::-1], 1)[:, ::-1]


def _is_padding(real: Values) -> bool:
    return bool(not real.all() and real.any(1).all() and (real == _between_ends(real)).all())
