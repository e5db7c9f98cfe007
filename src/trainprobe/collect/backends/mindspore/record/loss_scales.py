"""Keeping a loss scale out of the record: a scaled tensor stands for the one that it was made from."""

from __future__ import annotations

import math
import re
import weakref
from typing import Any

from mindspore import Parameter, Tensor

from trainprobe.collect.backends.mindspore.record.call_graph import CallGraph
from trainprobe.collect.backends.mindspore.values import dtype_name, is_readable, to_numpy
from trainprobe.collect.record.arguments import Named
from trainprobe.numerics.dtypes import is_float
from trainprobe.store.run.schema import Kind

_SCALES = ("scale_value", "scale_sense")  # the names that MindSpore's scalers give their parameter
_PRODUCT = re.compile(r"(?i).*\._*(?:[ri]|inplace)?(?:(mul)(?:s|tiply)?|(?:true_?|real)?div(?:s|ide)?)_*")
_SAME = 2e-3  # the reciprocal of a scale may be rounded to float16


def is_same_scale(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME)


def scalar_in(value: Any) -> float | None:
    if isinstance(value, Tensor):
        is_number = value.size == 1 and is_readable(value) and dtype_name(value.dtype) != "bool"
        value = float(to_numpy(value).reshape(-1)[0]) if is_number else None
    return float(value) if type(value) in (int, float) and 0 < value < math.inf else None


def scale_in(sens: Any) -> float:
    """Whether the script divides it out again is judged where the optimizer takes the gradients."""
    return max(scalar_in(sens) or 1.0, 1.0)


class LossScales:
    def __init__(self, call_graph: CallGraph) -> None:
        self._call_graph = call_graph
        self._derived: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # from a scale

    def scaled(self, tensors: Named, results: Named, factor: float) -> None:
        """A scaler has multiplied them by `factor`."""
        call_graph, registry = self._call_graph, self._call_graph.registry
        call_graph.gradients.given_scale = max(factor, call_graph.gradients.given_scale)
        for (name, tensor), (_, result) in zip(tensors, results, strict=False):
            if registry.entry(tensor) is None and (factor < 1 or call_graph.is_data([(name, tensor)])):
                continue
            call_graph.resolve([(name, tensor)])
            if (entry := registry.entry(tensor)) is None:
                continue
            call = registry.rows[entry.number].call
            if factor < 1 and entry.scale == 1 and call >= 0 and call_graph.calls[call].kind == Kind.OPAQUE:
                registry.divide(entry, 1 / factor)  # it was scaled out of sight
            scale = entry.scale * factor
            registry.bind(result, entry.number, scale=1.0 if is_same_scale(scale, 1) else scale)

    def absorbs(self, op: str, tensors: Named, values: dict[str, Any], results: Named) -> bool:
        """True for a call that only works out the scale, applies it or takes it out. It is left off the call graph."""
        registry = self._call_graph.registry
        scales = [named for named in tensors if self._is_scale(named[1])]
        if not (scales or registry.has_scales):
            return False
        others = [named for named in tensors if not any(named is scale for scale in scales)]
        if scales and self._call_graph.is_data(others):
            self._derived.update((id(result), result) for _, result in results)
            return True
        if not (match := _PRODUCT.fullmatch(op)) or len(results) != 1 or not others:
            return False
        operand = max(others, key=lambda named: registry.scale_of(named[1]))
        carried = registry.scale_of(operand[1])
        if not (scales or carried > 1) or not is_float(dtype_name(operand[1].dtype)):
            return False
        rest = [*(named[1] for named in tensors if named is not operand), *values.values()]
        is_divisor = not match[1] and operand is not tensors[0]
        if len(rest) != 1 or is_divisor or (number := scalar_in(rest[0])) is None:
            return False
        factor = number if match[1] else 1 / number
        if not scales and factor * math.sqrt(carried) >= 1:  # such as a mean over micro-batches
            return False
        self.scaled([operand], results, factor)
        return True

    def _is_scale(self, tensor: Tensor) -> bool:
        if isinstance(tensor, Parameter):
            return tensor.name.endswith(_SCALES) and not (self._call_graph.names.weight(tensor) or (None, ""))[1]
        return bool(self._derived) and self._derived.get(id(tensor)) is tensor
