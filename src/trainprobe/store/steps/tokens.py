"""Taking out of a step what its tokens could be read back from. docs/method.md gives the reasons."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics import marginals, onebit
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import ABSMAX, BIT_DIGESTS, DIGEST_KINDS, SKETCH, code_row
from trainprobe.store.run.schema import TAKE_BATCHES, CallRow, Kind, Phase, Role, TensorRow

_FROM_PYTHON = re.compile(r"(tensor|asarray|from_numpy|__setitem__)$", re.IGNORECASE)
_ONE_HOT = re.compile(r"one_?hot", re.IGNORECASE)
_PRODUCT = re.compile(r"linear|dense|matmul|mm$|einsum|conv|lstm|gru|rnn|attention", re.IGNORECASE)
_LABELS = ("target", "targets", "label", "labels")
# A pre-check cannot make these up, and they are no text.
_STRUCTURE = re.compile(r"length|offset|seq_?(q|kv)?_?len|repeats|sizes|splits|group_list")
_CONSTANTS = 3  # so few numbers from Python are a constant, unless they are looked up
_INDEX_LIST = 8  # a list of so many indices may be labels
_ROWS_THAT_HIDE = 16  # a cell of a marginal that adds up so many tokens names none of them


class Concealed:
    """A step's rows as they are stored. The arrays are changed in place."""

    def __init__(
        self,
        calls: list[CallRow],
        tensors: list[TensorRow],
        fingerprints: NDArray[np.float32],
        digests: NDArray[np.int64],
        marginals_by_tensor: Mapping[int, NDArray[np.float32]],
    ) -> None:
        self.calls, self.tensors, self.marginals = list(calls), list(tensors), dict(marginals_by_tensor)
        self._rows = fingerprints
        exact = [n for n, tensor in enumerate(tensors) if not is_float(tensor.dtype) and tensor.role is not Role.UNREAD]
        self._integers = {n for n in exact if tensors[n].dtype != "bool"}
        self._users = [n for n, call in enumerate(calls) if not self._integers.isdisjoint(call.inputs + call.outputs)]
        self._tokens = self._find_tokens()
        data = self._find_data()
        self._tokens &= data
        sizes = {n: math.prod(tensors[n].shape) for n in exact}
        arguments = (calls[n].inputs for n in sorted(self._users, key=lambda n: calls[n].kind not in TAKE_BATCHES))
        self.salt = onebit.hide_digests(digests, sizes, fingerprints[:, ABSMAX], arguments)
        self.is_coded = np.zeros(len(tensors), np.int8)
        for n in self._integers:
            self.is_coded[n] = fingerprints[n, ABSMAX] > 1 and (sizes[n] > SKETCH or n in data)
            if self.is_coded[n]:
                code_row(fingerprints[n], sizes[n])
        self._hide_arguments(data)
        self._hide_copies()
        self._hide_rows()

    def hidden_bits(self, bits: NDArray[np.int64]) -> NDArray[np.int64]:
        """A linear digest of floats could be solved for a few values, as that of integers could."""
        pairs = zip(bits.tolist(), self.tensors, strict=True)
        taken = [own if row.role is not Role.UNREAD else 0 for own, row in pairs]
        hashes = {own: onebit.hashed(own) & -DIGEST_KINDS | own // BIT_DIGESTS for own in set(taken) if own}
        return np.array([hashes.get(own, 0) for own in taken], np.int64)

    def _size(self, tensor: int) -> int:
        return math.prod(self.tensors[tensor].shape)

    def _reads_a_table(self, call: CallRow) -> bool:
        rows = (self.tensors[n] for n in call.inputs)
        return call.phase != Phase.BACKWARD and any(row.role is Role.PARAMETER and len(row.shape) == 2 for row in rows)

    def _find_tokens(self) -> set[int]:
        """The integers that are looked up or are labels, what they were made from, and what else is made from that."""
        tokens: set[int] = set()
        calls = [self.calls[n] for n in self._users]
        for call in reversed(calls):
            named = zip(call.input_names, call.inputs, strict=False)
            tokens.update(n for name, n in named if name in _LABELS and n in self._integers)
            if call.kind != Kind.MODULE and (self._reads_a_table(call) or not tokens.isdisjoint(call.outputs)):
                tokens.update(self._integers.intersection(call.inputs))
        for call in calls:
            if call.kind != Kind.MODULE and not tokens.isdisjoint(call.inputs):
                tokens.update(self._integers.intersection(call.outputs))
        return tokens

    def _find_data(self) -> set[int]:
        """The integers that may come from the data. A mask does not, nor does what is counted from masks and shapes."""
        tensors, calls = self.tensors, [self.calls[n] for n in self._users]
        candidates = {n for n in self._integers if self._rows[n, ABSMAX] > 1}
        for call in calls:
            named = zip(call.input_names, call.inputs, strict=False)
            candidates -= {n for name, n in named if _STRUCTURE.search(name) and n not in self._tokens}
        data = {n for n in candidates if tensors[n].call < 0 and (n in self._tokens or not tensors[n].name)}
        for call in (call for call in calls if call.kind != Kind.MODULE):
            made = candidates.intersection(call.outputs)
            if any(n in data or is_float(tensors[n].dtype) for n in call.inputs):
                data.update(made)
            elif call.kind != Kind.API or _FROM_PYTHON.search(call.op):  # from another rank, unseen code, or Python
                data.update(n for n in made if n in self._tokens or self._size(n) > _CONSTANTS)
        return data

    def _hide_arguments(self, data: set[int]) -> None:
        from_python = set(filter(_FROM_PYTHON.search, {call.op for call in self.calls}))
        for number, call in enumerate(self.calls):
            if call.op in from_python:
                least = 0 if not data.isdisjoint(call.outputs) else None
            elif call.op.endswith("__getitem__") and "[" in call.args + call.replay:
                least = 1 if self._reads_a_table(call) else _INDEX_LIST
            else:
                continue
            if least is not None and not any(self.tensors[n].whole for n in call.outputs):
                self.calls[number] = _without_numbers(call, least)

    def _hide_copies(self) -> None:
        """Tokens as floats, or one-hot, have no fingerprint."""
        copies: set[int] = set()
        for call in self.calls if self._tokens else ():
            if call.kind != Kind.API or len(call.inputs) != 1 or len(call.outputs) != 1:
                continue
            source, result = call.inputs[0], call.outputs[0]
            if source not in self._tokens and source not in copies:
                continue
            is_alike = self._size(result) == self._size(source) and self.tensors[result].dtype != "bool"
            is_cast = is_alike and is_float(self.tensors[result].dtype) and self._rows[result, ABSMAX] > 1
            if (source in self._tokens and (is_cast or _ONE_HOT.search(call.op))) or (source in copies and is_alike):
                copies.add(result)
        for n in (n for n in copies if not self.tensors[n].whole):
            self.tensors[n] = dataclasses.replace(self.tensors[n], role=Role.UNREAD)
            self._rows[n] = 0
            self.marginals.pop(n, None)

    def _hide_rows(self) -> None:
        """An embedding's rows could be found among its table's, and a row of the logits' gradient names its label."""
        rows: set[int] = set()
        for call in self.calls if self._tokens and self.marginals else ():
            if call.kind == Kind.MODULE:
                continue
            forward = self.calls[call.forward] if call.phase == Phase.BACKWARD and call.forward >= 0 else call
            has_tokens = not self._tokens.isdisjoint(forward.inputs)
            if has_tokens and self._reads_a_table(forward) == (call.phase != Phase.BACKWARD):
                rows.update(n for n in call.outputs if is_float(self.tensors[n].dtype))
            elif not rows.isdisjoint(call.inputs) and self._keeps_rows(forward, call, rows):
                rows.update(call.outputs)
        for n in rows.intersection(self.marginals):
            height = math.prod(self.tensors[n].shape[:-1])
            if marginals.stretch(height) < _ROWS_THAT_HIDE and not self.tensors[n].name:
                self.marginals[n] = self.marginals[n].copy()
                self.marginals[n][: 2 * marginals.cells(height)] = np.nan

    def _keeps_rows(self, forward: CallRow, call: CallRow, rows: set[int]) -> bool:
        """A cast, a norm or the adding of positions does. A product with a weight matrix does not."""
        if _PRODUCT.search(forward.op):
            return False
        tensors = self.tensors
        others = (n for n in call.inputs if n not in rows and tensors[n].requires_grad and not tensors[n].name)
        makers = (self.calls[tensors[n].call].inputs if tensors[n].call >= 0 else [] for n in others)
        return all(tensors[n].name or n in self._integers for inputs in makers for n in inputs)


def _count(value: Any) -> int:
    return sum(map(_count, value)) if isinstance(value, list) else int(type(value) is int)


def _without_numbers(call: CallRow, least: int) -> CallRow:
    """Lists of at least `least` integers, and with 0 single ones too. A replay gets zeros, so it can still be made."""

    def shown(value: Any) -> Any:
        is_data = (isinstance(value, list) or not least) and _count(value) >= max(least, 1)
        return f"<{_count(value)} values>" if is_data else value

    def zeroed(value: Any, is_data: bool) -> Any:
        if isinstance(value, list):
            return [zeroed(item, is_data) for item in value]
        if isinstance(value, dict) and value.keys() <= {"list", "tuple"}:
            return {kind: zeroed(items, is_data or _count(items) >= least) for kind, items in value.items()}
        return 0 if is_data and type(value) is int else value

    arguments = {
        name: value if name == "idx" and not least else shown(value) for name, value in json.loads(call.args).items()
    }
    replay = json.loads(call.replay) if call.replay else None
    if replay:
        replay["args"] = zeroed(replay["args"], not least)
        replay["kwargs"] = {name: zeroed(value, not least) for name, value in replay["kwargs"].items()}
    args, text = (json.dumps(value, separators=(",", ":"), sort_keys=True) for value in (arguments, replay))
    return dataclasses.replace(call, args=args, replay=text if replay else "")
