"""What calls share that differ only in their tensors. A model makes the same few again and again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import arguments
from trainprobe.collect.backends.pytorch.arguments import Named
from trainprobe.collect.backends.pytorch.operators import Operator, has_overloads
from trainprobe.collect.backends.pytorch.record.tensor_registry import PLAIN_TENSORS

_CONSTANTS = frozenset({type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.memory_format})
_SEQUENCES = frozenset({tuple, list, torch.Size})
_LONGEST, _DEEPEST = 16, 2  # of a sequence among the arguments
_MAX_FORMS, _MAX_REPLAYS = 8192, 64


class Form:
    """An operator with its arguments other than tensors."""

    __slots__ = ("_replays", "may_be_late", "names", "text", "writes")

    def __init__(self, operator: Operator, names: list[str], values: dict[str, Any], args: Any, kwargs: Any) -> None:
        self.names, self.text = names, arguments.to_json(values)
        written = {"out", *operator.writes}
        if (operator.in_place or kwargs.get("inplace")) and names:
            written.add(names[0].partition(".")[0])
        self.writes = {name for name in names if name.partition(".")[0] in written}  # the inputs, by name
        if operator.keeps_statistics and (values.get("training") or values.get("use_input_stats")):
            self.writes |= {"running_mean", "running_var"}
        # A copy that does not wait.
        self.may_be_late = operator.copies and bool(kwargs.get("non_blocking") or any(arg is True for arg in args))
        self._replays: dict[Hashable, str] = {}

    def replay_text(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Named) -> str:
        """For tensors that can all be read."""
        key: list[Hashable] = [arguments.autocast_dtype(tensors[0][1].device.type) if tensors else None]
        slots: dict[int, int] = {}
        for _, tensor in tensors:
            if type(tensor) not in PLAIN_TENSORS:
                return arguments.replay_text(args, kwargs, tensors)
            key += slots.setdefault(id(tensor), len(slots)), None if tensor.is_contiguous() else tensor.stride()
        if (text := self._replays.get(known := tuple(key))) is None:
            text = arguments.replay_text(args, kwargs, tensors)
            if len(self._replays) < _MAX_REPLAYS:
                self._replays[known] = text
        return text


_forms: dict[Hashable, Form] = {}


def form_of(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Form, Named]:
    """With the call's tensors."""
    outline: list[Any] = [operator, *kwargs]
    found: list[torch.Tensor] = []
    is_simple = _add_outline(args, outline, found) and (not kwargs or _add_outline(kwargs.values(), outline, found))
    if is_simple and (form := _forms.get(key := tuple(outline))) is not None:
        return form, list(zip(form.names, found, strict=True))
    tensors, values = arguments.split(operator, args, kwargs)
    form = Form(operator, [name for name, _ in tensors], values, args, kwargs)
    if is_simple and not has_overloads(operator):
        if len(_forms) == _MAX_FORMS:
            _forms.clear()
        _forms[key] = form
    return form, tensors


def _add_outline(values: Iterable[Any], outline: list[Any], tensors: list[torch.Tensor], depth: int = 0) -> bool:
    """False if a value has none. Types are part of it, since 1, 1.0 and True are equal."""
    for value in values:
        if (cls := type(value)) in PLAIN_TENSORS:
            tensors.append(value)
            outline.append(torch.Tensor)
        elif cls in _CONSTANTS:
            outline += cls, value
        elif cls is float:
            outline += cls, value.hex()  # -0.0 is not 0.0
        elif cls is slice:
            outline.append(cls)
            if not _add_outline((value.start, value.stop, value.step), outline, ends := list[torch.Tensor]()) or ends:
                return False
        elif cls in _SEQUENCES and len(value) <= _LONGEST and depth < _DEEPEST:
            outline += cls, len(value)
            if not _add_outline(value, outline, tensors, depth + 1):
                return False
        else:
            return False
    return True
