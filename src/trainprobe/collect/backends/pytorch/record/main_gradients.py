"""Weight gradients that a kernel adds straight to `main_grad`, as Megatron's and TransformerEngine's do.

Such a backward call returns None or unwritten memory for the weight. So `main_grad` is read before and after it.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch

from trainprobe.collect.backends.pytorch.record.hidden_writes import has_changed
from trainprobe.collect.backends.pytorch.record.tensor_registry import TensorRegistry, dtype_name, local
from trainprobe.numerics.fingerprint import ABSMAX, NORM, SKETCH, WIDTH
from trainprobe.store.run.schema import Role, TensorRow


def main_gradient(weight: torch.Tensor) -> torch.Tensor | None:
    main = vars(weight).get("main_grad")
    return main if isinstance(main, torch.Tensor) else None


def gradient_of(weight: torch.Tensor) -> torch.Tensor | None:
    """Megatron adds up and reduces gradients in `main_grad`. What it leaves in `grad` may be a placeholder."""
    return weight.grad if (main := main_gradient(weight)) is None else main


def returns_placeholder(weight: torch.Tensor) -> bool:
    """By the marks that tell Megatron's DDP to drop what autograd gives it."""
    return bool(vars(weight).get("grad_added_to_main_grad")) and not vars(weight).get("zero_out_wgrad")


@dataclasses.dataclass(slots=True)
class _Addition:
    number: int  # of the backward call's result
    before: int  # the fingerprints of the total
    after: int
    dtype: str
    is_sure: bool  # that what the call returned is no gradient


class MainGradients:
    def __init__(self, registry: TensorRegistry) -> None:
        self._registry = registry
        self._before: dict[int, int] = {}  # by weight
        self._additions: list[_Addition] = []
        self.totals: set[int] = set()  # the results that are sure to be additions; until `account`, each is its total

    def call_starts(self, number: int, weight: torch.Tensor) -> None:
        if number not in self._before and (main := main_gradient(weight)) is not None:
            self._before[number] = self._read(main)

    def _read(self, total: torch.Tensor) -> int:
        memory = self._registry.memory(total)
        return -1 if memory is None else self._registry.read_again(total, memory)

    def call_ended(self, number: int, weight: torch.Tensor, returned: int, call: int) -> int:
        """The number of the weight's gradient, or -1. `returned` is -1 for None and for a placeholder."""
        registry, total = self._registry, gradient_of(weight)
        before = self._before.pop(number, None)
        if total is None or (before is None and returned >= 0) or (after := self._read(total)) < 0:
            return returned
        if before is None:  # it may have added to `grad`, which was read when the backward pass began
            known = registry.lookup(total, registry.memory(total))[0]
            before = registry.rows[known].fingerprint if known >= 0 else -1
            if known >= 0:
                registry.invalidate(registry.memory(total))
        dtype, is_sure = dtype_name(total.dtype), returned < 0
        if is_sure:
            returned = len(registry.rows)
            registry.rows.append(TensorRow(Role.RESULT, dtype, tuple(local(total).shape), False, after, call))
            self.totals.add(returned)
        self._additions.append(_Addition(returned, before, after, dtype, is_sure))
        return returned

    def account(self) -> None:
        """Once the fingerprints have arrived: where a call has changed a total, that change is its result."""
        table = self._registry.fingerprints
        for addition in self._additions:
            tensor, before, after = self._registry.rows[addition.number], addition.before, addition.after
            if not has_changed(table, before, after, tensor):
                if addition.is_sure:
                    tensor.role, tensor.fingerprint = Role.UNREAD, -1
                continue
            tensor.dtype, tensor.fingerprint = addition.dtype, after
            if table.rows[before].any():  # a difference of two totals has their rounding, so only its size is kept
                tensor.role, tensor.fingerprint, total = Role.UNREAD, table.new(), table.rows[after]
                gap = np.nan_to_num(np.linalg.norm(total[:SKETCH].astype(np.float64) - table.rows[before, :SKETCH]))
                norm = gap / (WIDTH if math.prod(tensor.shape) > SKETCH else 1)
                table.rows[tensor.fingerprint, [NORM, ABSMAX]] = norm, norm * total[ABSMAX] / (total[NORM] or 1)
