"""One traced forward pass: a sketch of each chosen token's values at each module, and the routers' choices."""

from __future__ import annotations

import collections
import functools
import math
import re
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.fingerprints.arrays import from_numpy, reduced_precision, to_numpy
from trainprobe.collect.backends.pytorch.record.by_token.batches import Batch, is_integer
from trainprobe.collect.backends.pytorch.record.by_token.models import Outline
from trainprobe.collect.backends.pytorch.record.tensor_registry import dtype_name, readable
from trainprobe.collect.record.sequences import Link, key_of
from trainprobe.numerics import dtypes, fingerprint
from trainprobe.store.run.token_trace import CHOICE, TOKEN, Header, Pass, Point

TILE = 1 << 23  # elements that are copied at a time
_ROTARY = re.compile("rotary|rope|position", re.IGNORECASE)
_KEPT_SIGNS = 1 << 19
_SIGNS = 64  # the bits of a hash's secret half
_MOST_OUTPUTS = 3  # of one module
_MOST_EXPERTS = 64  # for one token


@functools.lru_cache(maxsize=32)
def _projection(width: int, device: torch.device) -> Tensor:
    return from_numpy(fingerprint.weights(fingerprint.COLUMNS, 0, width)).to(device)


@functools.cache
def _unit(dtype: torch.dtype) -> float:
    return dtypes.unit(dtype_name(dtype)) if dtype.is_floating_point else 0.0


def is_values(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_floating_point() and tensor.numel() > 0 and readable(tensor)


def on_host(tensor: Tensor) -> NDArray[Any]:
    return to_numpy(tensor.cpu())


class TracedPass:
    """`links` are the segments whose tokens are traced."""

    def __init__(self, batch: Batch, outline: Outline, links: list[Link], header: Header) -> None:
        self.batch, self.outline, self.header = batch, outline, header
        self.places = [place for link in links for place in link.segment.places]
        self.targets = [token for link in links for token in (*link.segment.tokens[1:], -1)]
        self.tokens = np.array([row for link in links for row in _token_rows(link)], TOKEN)
        self._secrets = np.frombuffer(b"".join(state[8:] for link in links for state in link.states), "<u8")
        signs = np.unpackbits(self._secrets.view(np.uint8)).reshape(-1, _SIGNS).astype(np.float32) * 2 - 1
        self._signs = from_numpy(signs).to(batch.tokens.device)
        self._rows = from_numpy(np.array(self.places, np.int64)).to(batch.tokens.device)
        self._is_whole = self.places == list(range(batch.tokens.numel()))
        self._by_width: dict[int, Tensor] = {}  # the signs, repeated
        self._sketches: list[Tensor] = []
        self._choices: list[tuple[Tensor, Tensor | None]] = []
        self._seen: dict[int, weakref.ref[Tensor]] = {}
        self._visits: collections.Counter[tuple[str, bool]] = collections.Counter()
        self._open: list[tuple[str, int]] = []  # the modules, each with the number of choices before it
        self._coarsest: dict[str, torch.dtype] = {}

    def entered(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An input is taken if it is new: it shows what the enclosing module's own code has done."""
        path = self.outline.paths.get(id(module))
        self._open.append((self._open[-1][0] if path is None and self._open else path or "", len(self._choices)))
        given = next((value for value in (*args, *kwargs.values()) if is_values(value)), None)
        if (
            path is not None
            and given is not None
            and ((seen := self._seen.get(id(given))) is None or seen() is not given)
        ):
            self._take(path, given, is_input=True)

    def left(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        path, choices = self._open[-1]
        outputs = [result] if type(result) is Tensor else [tensor for _, tensor in tensors_in(result)]
        integers = [value for value in (*args, *kwargs.values()) if is_integer(value)]
        if integers and next(module.parameters(), None) is None and _ROTARY.search(type(module).__name__):
            self._told(integers[0])  # its tables differ with the padding, and to no effect
        elif len(self._open) > 1 and self.outline.paths.get(id(module)):
            if values := [tensor for tensor in outputs if is_values(tensor) and tensor.dim() > 1]:
                self.computed(values[0].dtype)
                chosen = [tensor.shape for tensor in outputs if is_integer(tensor)]
                for tensor in values[:_MOST_OUTPUTS]:
                    if tensor.shape in chosen:  # the weights of experts, whose order is of no account
                        self._take(path, tensor.detach().sort().values, is_input=False)
                    elif tensor.shape == values[0].shape:  # a second one may be the residual
                        self._take(path, tensor, is_input=False)
            if values and choices == len(self._choices):
                for tensor in filter(is_integer, outputs):
                    self.chose(tensor, None)
        self._open.pop()

    def _told(self, positions: Tensor) -> None:
        """The positions that the model uses, whether it was given them or has counted them itself."""
        shape = self.batch.tokens.shape
        if positions.shape in (shape, (1, shape[1])):
            self.tokens["position"] = on_host(positions.expand(shape).reshape(-1)[self.places])

    def computed(self, dtype: torch.dtype) -> None:
        """Notes the dtype of a result in the innermost module."""
        path = self._open[-1][0] if self._open else ""
        if _unit(dtype) and ((known := self._coarsest.get(path)) is None or _unit(dtype) > _unit(known)):
            self._coarsest[path] = dtype

    def chose(self, experts: Tensor, scores: Tensor | None) -> None:
        """The result of a `topk` over `scores`, or the integers that a module returns."""
        chosen = self._by_token(experts)
        if chosen is None or chosen.shape[1] > _MOST_EXPERTS or not self._open:
            return
        count, lead, rows = chosen.shape[1], None, self._rows.to(chosen.device)
        if scores is not None and (own := self._by_token(scores)) is not None and own.shape[1] > count:
            best = own[rows].float().topk(count + 1).values
            lead = (best[:, -2] - best[:, -1]) / best.abs().amax(1)
        self._choices.append((chosen[rows], lead))
        self.header.routers.append((self._open[-1][0], len(self._sketches)))

    def _by_token(self, tensor: Tensor) -> Tensor | None:
        """With a row for each token of the pass, if it has that."""
        shape, (height, width) = tuple(tensor.shape), self.batch.tokens.shape
        if len(shape) > 2 and shape[:2] == (height, width):
            return tensor.detach().reshape(height * width, -1)
        if len(shape) > 1 and shape[0] == height * width:
            return tensor.detach().reshape(height * width, -1)
        if len(shape) == 3 and shape[:2] == (width, height):
            return tensor.detach().transpose(0, 1).reshape(height * width, -1)
        if len(shape) == 4 and (shape[0], shape[2]) == (height, width):  # heads before tokens
            return tensor.detach().transpose(1, 2).reshape(height * width, -1)
        return None

    def _take(self, path: str, tensor: Tensor, *, is_input: bool) -> None:
        self._seen[id(tensor)] = weakref.ref(tensor)
        if (values := self._by_token(tensor)) is None:
            return
        self.header.points.append(Point(path, is_input, self._visits[path, is_input], values.shape[1]))
        self._visits[path, is_input] += 1
        self._sketches.append(self._sketch(values, self._rows))

    def _sketch(self, values: Tensor, rows: Tensor) -> Tensor:
        """Each token's columns get secret signs first, so that equal tokens do not give equal sketches."""
        width, device, parts = values.shape[1], values.device, []
        step, projection = max(1, TILE // width), _projection(width, device)
        if len(rows) * width <= _KEPT_SIGNS and device == rows.device:
            if (signs := self._by_width.get(width)) is None:
                signs = self._by_width[width] = self._signs.repeat(1, -(-width // _SIGNS))[:, :width].contiguous()
            is_whole = self._is_whole and rows is self._rows
            return (signs * (values if is_whole else values.index_select(0, rows))).float() @ projection
        for start in range(0, len(rows), step):
            signs = self._signs[start : start + step].to(device).repeat(1, -(-width // _SIGNS))[:, :width]
            parts.append(signs.mul_(values.index_select(0, rows[start : start + step].to(device)).float()) @ projection)
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self._signs.device)

    def take_logits(self, logits: Tensor, rows: list[int]) -> None:
        """`rows` has the row of each traced token in `logits`, or -1."""
        index = from_numpy(np.array(rows, np.int64)).to(self._signs.device)
        sketch = self._sketch(logits, index.clamp(min=0))
        self.header.points.append(Point("", False, 0, logits.shape[1]))
        self._sketches.append(sketch.masked_fill_(index[:, None] < 0, 0))

    def finish(self) -> Pass:
        count, device = len(self.tokens), self._signs.device.type
        narrowed = reduced_precision(device) or "float32"
        names = {path: dtype_name(dtype) for path, dtype in self._coarsest.items()}
        self.header.dtypes = {path: narrowed if name == "float32" else name for path, name in names.items()}
        sketches = on_host(torch.stack(self._sketches, 1)) if self._sketches else np.zeros((count, 0, 8), np.float32)
        choices = np.zeros((count, len(self._choices)), CHOICE)
        for number, (experts, lead) in enumerate(self._choices):
            mixed = fingerprint.hashed(on_host(experts).astype(np.uint64) + self._secrets[:, None], 0)
            choices["experts"][:, number] = mixed.sum(1, dtype=np.uint64).view(np.int64)
            choices["lead"][:, number] = math.nan if lead is None else on_host(lead)
        return Pass(self.header, self.tokens, sketches, choices)


def _token_rows(link: Link) -> list[tuple[Any, ...]]:
    keys, positions = [*map(key_of, link.states), 0], link.segment.positions
    return [
        (link.sequence.number, link.first + n, positions[n] if positions else -1, keys[n], keys[n + 1], math.nan,
         link.segment.before, link.is_decoded, link.is_unsure)
        for n in range(len(keys) - 1)
    ]  # fmt: skip
