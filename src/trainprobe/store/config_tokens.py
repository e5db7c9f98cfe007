"""Taking out of a configuration what its tokens could be read back from."""

from __future__ import annotations

import base64
import copy
import dataclasses
import math

import numpy as np

from trainprobe.numerics import onebit
from trainprobe.numerics.dtypes import is_float
from trainprobe.numerics.fingerprint import NORM, code_row
from trainprobe.store.config import Config, TensorSummary


def _copied(tensors: dict[str, TensorSummary] | None) -> dict[str, TensorSummary] | None:
    """Only those that `concealed` changes."""
    return tensors and {name: own if is_float(own.dtype) else copy.copy(own) for name, own in tensors.items()}


def concealed(config: Config) -> Config:
    """A copy, as it is stored. One of version 1 gets the same form as it is read."""
    steps = [dataclasses.replace(s, batch=_copied(s.batch), weights=_copied(s.weights)) for s in config.micro_steps]
    config = dataclasses.replace(config, micro_steps=steps)
    exact: list[TensorSummary] = []
    groups: list[range] = []  # of those, each batch's
    earlier: dict[str, TensorSummary] = {}
    grown: set[int] = set()
    for step in config.micro_steps:
        for name, tensor in (step.batch or {}).items():
            # The means of a sequence before and after a decoding step differ by its new token.
            if name in earlier and (before := earlier[name].shape) and tensor.shape == [*before[:-1], before[-1] + 1]:
                grown.add(id(tensor))
        earlier = step.batch or {}
        for tensors in (step.batch, step.weights):
            own = [t for t in (tensors or {}).values() if t.fingerprint and not is_float(t.dtype) and t.salt is None]
            groups += [range(len(exact), len(exact) + len(own))] * (tensors is step.batch)
            exact += own
    digests = [tensor.digest for tensor in exact]
    sizes = {n: math.prod(tensor.shape or ()) for n, tensor in enumerate(exact)}
    largest = [max(abs(tensor.max or 0), abs(tensor.min or 0)) for tensor in exact]
    salt = onebit.hide_digests(digests, sizes, largest, groups)
    for n, tensor in enumerate(exact):
        tensor.digest, tensor.salt = digests[n], salt
        if largest[n] > 1:
            row = np.frombuffer(base64.b64decode(tensor.fingerprint), "<f4").copy()
            code_row(row, sizes[n])
            tensor.fingerprint, tensor.norm = base64.b64encode(row.data).decode(), float(row[NORM])
            tensor.max = tensor.min = None
            tensor.mean = None if sizes[n] < onebit.FEW or id(tensor) in grown else tensor.mean
    return config
