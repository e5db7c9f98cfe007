"""Pooling, padding and transposed convolutions, whose arguments each framework spells in several ways.

Each call gets PyTorch's names, with every default filled in and the padding worked out from the shapes.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

Values = dict[str, Any]
Shape = Sequence[int]
_POOL = re.compile(r"(?i)(max|avg)_?pool(?:([123])d)?(_?with_?(argmax|indices))?(v\d|_?ext)?")
_PAD = re.compile(r"(?i)(mirror|constant|reflection|replication)?_?pad(v\d|_?[123n]d)?")
_TRANSPOSED = re.compile(r"(?i)conv_?transpose[123]d|conv[123]d_?transpose")
_POOL_PLACES = ("kernel_size", "stride", "padding")
_SPELLINGS = {"ksize": "kernel_size", "strides": "stride", "pads": "padding", "pad": "padding", "group": "groups"}
_PAD_MODES = {0: "pad", 1: "same", 2: "valid"}  # as a primitive keeps them


def window_name(name: str) -> str | None:
    """One name for all forms of the operator. MindSpore pools over one axis, or with padding, by adding an axis."""
    if match := _POOL.fullmatch(name):
        return f"{match[1].lower()}_pool"
    if _TRANSPOSED.fullmatch(name):
        return f"conv_transpose{re.sub('[^123]', '', name)}d"
    return "pad" if _PAD.fullmatch(name) else None


def window_arguments(op: str, values: Values, source: Shape, result: Shape) -> Values:
    name = op.rpartition(".")[2]
    kind = window_name(name)
    if kind is None or len(source) != len(result):
        return values
    if kind == "pad":
        return _padding(name, values)
    values = {_SPELLINGS.get(key, key): value for key, value in values.items()}
    mode = values.get("pad_mode", "pad")
    mode = mode.lower() if isinstance(mode, str) else _PAD_MODES.get(mode if isinstance(mode, int) else 0)
    try:
        if kind.startswith("conv"):
            return _transposed(values, mode, source, result) if op.startswith("mindspore.ops.Conv") else values
        return _pooling(op, values, mode, source, result)
    except (KeyError, TypeError, ValueError, IndexError):  # an argument that is a tensor, or of a form not known here
        return values


def _per_axis(value: Any, axes: int) -> list[int]:
    """A primitive lists the batch's and the channels' axes too."""
    listed = list(value) if isinstance(value, list) else [value]
    return [int(each) for each in (listed * axes if len(listed) == 1 else listed[-axes:])]


def _short(values: Sequence[Any]) -> Any:
    return values[0] if len(set(map(str, values))) == 1 else list(values)


def _sides(before: int, after: int) -> int | str:
    return before if before == after else f"{before} before and {after} after"


def _pooling(op: str, values: Values, mode: str | None, source: Shape, result: Shape) -> Values:
    match = _POOL.fullmatch(op.rpartition(".")[2])
    assert match is not None
    is_max, axes = match[1].lower() == "max", int(match[2] or 2)
    if "NHWC" in str(values.get("data_format")):
        return values
    values = {name: values[f"arg{at}"] for at, name in enumerate(_POOL_PLACES, 1) if f"arg{at}" in values} | values
    kernel = _per_axis(values.get("kernel_size", 1), axes)
    steps_by_one = op.startswith("mindspore.ops.avg_pool") and not op.endswith("ext")
    stride = _per_axis(values.get("stride") or (1 if steps_by_one else kernel), axes)
    dilation, given = _per_axis(values.get("dilation", 1), axes), values.get("padding", 0)
    if mode == "same":
        totals = [
            max(0, (out - 1) * step + size - length)
            for out, step, size, length in zip(result[-axes:], stride, kernel, source[-axes:], strict=True)
        ]
        sides = [(total // 2, total - total // 2) for total in totals]
    elif isinstance(given, list) and len(given) == 2 * axes:
        sides = list(zip(given[::2], given[1::2], strict=True))
    else:
        sides = [(each, each) for each in _per_axis(given if mode == "pad" else 0, axes)]
    used = [axis for axis in range(axes) if source[axis - axes] > 1 or kernel[axis] > 1] or [0]
    found: Values = {
        "kernel_size": kernel,
        "stride": stride,
        "padding": [_sides(*each) for each in sides],
        "dilation": dilation,
    }
    aligned = {name: _short([each[axis] for axis in used]) for name, each in found.items()}
    aligned["ceil_mode"] = bool(values.get("ceil_mode"))
    if not is_max:
        aligned["divisor_override"] = values.get("divisor_override") or 0
        if aligned["padding"]:
            aligned["count_include_pad"] = values.get("count_include_pad", mode != "same")
    return aligned


def _padding(name: str, values: Values) -> Values:
    """As `torch.nn.functional.pad` takes it: the last axis first."""
    mode = str(values.get("mode") or "constant").lower()
    mode = {"edge": "replicate"}.get(mode, mode)
    if name.lower().startswith(("reflection", "replication")):
        mode = "reflect" if name.lower().startswith("reflection") else "replicate"
    aligned: Values = {"mode": mode}
    sides = next((values[key] for key in ("pad", "padding", "paddings", "arg1") if key in values), None)
    if isinstance(sides, list) and values.get("paddings_contiguous", True):
        if all(isinstance(pair, list) for pair in sides):
            sides = [side for pair in reversed(sides) for side in pair]
        while sides[-2:] == [0, 0]:
            sides = sides[:-2]
        aligned["pad"] = sides
    if mode == "constant" and name != "PadV3":  # which takes its value as a tensor
        value = values.get("value") or 0
        aligned["value"] = float(value) if isinstance(value, int | float) else value
    return aligned


def _transposed(values: Values, mode: str | None, source: Shape, result: Shape) -> Values:
    axes = len(source) - 2
    kernel, stride, dilation = (_per_axis(values[name], axes) for name in ("kernel_size", "stride", "dilation"))
    if mode == "same":
        totals = [
            max(0, (length - 1) * step + (size - 1) * gap + 1 - out)
            for length, step, size, gap, out in zip(source[2:], stride, kernel, dilation, result[2:], strict=True)
        ]
        padding = [total // 2 for total in totals]
    else:
        given = values["padding"]
        padding = given[::2] if isinstance(given, list) and len(given) == 2 * axes else _per_axis(given, axes)
    used = [axis for axis in range(axes) if source[2 + axis] > 1 or kernel[axis] > 1] or [0]
    found = {"stride": stride, "padding": padding, "dilation": dilation}
    found["output_padding"] = [
        out - (length - 1) * step - (size - 1) * gap - 1 + 2 * side
        for length, step, size, gap, side, out in zip(
            source[2:], stride, kernel, dilation, padding, result[2:], strict=True
        )
    ]
    return {name: _short([each[axis] for axis in used]) for name, each in found.items()} | {"groups": values["groups"]}
