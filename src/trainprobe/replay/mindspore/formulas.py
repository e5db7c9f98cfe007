"""Operators in terms of simpler ones. On the CPU they have no kernel, none for float64, or one that narrows it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, ops
from numpy.lib.stride_tricks import sliding_window_view


def _each(value: Any, count: int) -> list[int]:
    return [value] * count if isinstance(value, int) else list(value)[-count:] * (count if len(value) == 1 else 1)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """One matrix product, with each window's elements gathered. `padding` may give each side of each axis."""
    count, kernel, lengths = weight.ndim - 2, weight.shape[2:], input.shape[2:]
    if input.ndim < weight.ndim:
        return convolve(input.expand_dims(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    strides, dilations = _each(stride, count), _each(dilation, count)
    reaches = [(width - 1) * gap + 1 for width, gap in zip(kernel, dilations, strict=True)]
    if isinstance(padding, str):
        needed = (-length % step + reach - step for length, step, reach in zip(lengths, strides, reaches, strict=True))
        totals = [max(total, 0) * (padding.lower() == "same") for total in needed]
        sides = [(total // 2, total - total // 2) for total in totals]
    elif not isinstance(padding, int) and len(padding) == 2 * count:
        sides = list(zip(padding[::2], padding[1::2], strict=True))
    else:
        sides = [(side, side) for side in _each(padding, count)]
    # The padding points at one zero, after the last element.
    places = np.pad(np.arange(math.prod(lengths)).reshape(lengths), sides, constant_values=math.prod(lengths))
    windows = sliding_window_view(places, reaches)[tuple(slice(None, None, step) for step in (*strides, *dilations))]
    sizes, (batch, channels) = windows.shape[:count], input.shape[:2]
    flat = ops.cat([input.reshape(batch, channels, -1), ops.zeros((batch, channels, 1), input.dtype)], 2)
    columns = ops.gather(flat, Tensor(windows.reshape(math.prod(sizes), -1).T.flatten()), 2)
    filters = weight.reshape(groups, weight.shape[0] // groups, -1)
    output = ops.matmul(filters, columns.reshape(batch, groups, filters.shape[2], -1)).reshape(batch, -1, *sizes)
    return output if bias is None else output + _by_channel(bias, output)


def convolve_by_mode(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    pad_mode: str = "valid",
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    group: int = 1,
) -> Tensor:
    """The cells say `group`. Conv1d's weight has a height of 1."""
    padding = padding if pad_mode.lower() == "pad" else pad_mode
    if weight.ndim > input.ndim:
        weight, padding = weight.squeeze(2), padding if isinstance(padding, int | str) else padding[-2:]
    return convolve(input, weight, bias, stride, padding, dilation, groups * group)


def _convolution_primitive(x: Tensor, w: Tensor, *, pad: Any = 0, data_format: str = "NCHW", **given: Any) -> Tensor:
    if not data_format.startswith("NC"):
        raise NotImplementedError("the reference has no channels-last convolution")
    settings = {name: given[name] for name in ("stride", "pad_mode", "dilation", "group") if name in given}
    return convolve_by_mode(x, w, padding=pad, **settings)


def _standardise(values: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = values - values.mean(tuple(axes), True)
    return centred / ops.sqrt((centred * centred).mean(tuple(axes), True) + eps)


def _affine(values: Tensor, weight: Tensor | None, bias: Tensor | None, *, by_channel: bool = False) -> Tensor:
    weight, bias = (_by_channel(t, values) if by_channel and t is not None else t for t in (weight, bias))
    values = values if weight is None else values * weight
    return values if bias is None else values + bias


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    count = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    return _affine(_standardise(input, range(-count, 0), eps), weight, bias)


def _layer_norm_from_axis(
    x: Tensor, weight: Tensor, bias: Tensor, *, begin_norm_axis: int = 1, epsilon: float = 1e-7, **_: Any
) -> Tensor:
    return layer_norm(x, x.shape[begin_norm_axis:], weight, bias, epsilon)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    normal = _standardise(input.reshape(input.shape[0], num_groups, -1), [2], eps)
    return _affine(normal.reshape(input.shape), weight, bias, by_channel=True)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, ...]:
    """In training, the new running statistics follow the output. `momentum` is the batch's share of them."""
    if not training:
        normal = (input - _by_channel(running_mean, input)) / ops.sqrt(_by_channel(running_var, input) + eps)
        return (_affine(normal, weight, bias, by_channel=True),)
    axes, count = (0, *range(2, input.ndim)), input.size // input.shape[1]
    output = _affine(_standardise(input, axes, eps), weight, bias, by_channel=True)
    if running_mean is None or running_var is None:
        return (output,)
    mean = input.mean(axes)
    variance = ops.square(input - _by_channel(mean, input)).sum(axes) / max(count - 1, 1)
    return output, running_mean + (mean - running_mean) * momentum, running_var + (variance - running_var) * momentum


def log_softmax(input: Tensor | None = None, axis: int = -1, *, dim: int | None = None, **other: Any) -> Tensor:
    values, axis = other.get("logits", input), axis if dim is None else dim
    shifted = values - ops.stop_gradient(ops.amax(values, axis, True))
    return shifted - ops.log(ops.exp(shifted).sum(axis, keepdims=True))


def softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    is_linear = input * beta > threshold
    return ops.where(is_linear, input, ops.log1p(ops.exp(ops.where(is_linear, input * 0, input) * beta)) / beta)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return input * (1 + ops.tanh((input + input**3 * 0.044715) * math.sqrt(2 / math.pi))) / 2
    return input * (1 + ops.erf(input / math.sqrt(2))) / 2


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("the reference has no max_norm and no scale_grad_by_freq")
    rows = ops.gather(weight, input, 0)
    if padding_idx is None:
        return rows
    return ops.where((input == padding_idx % len(weight)).expand_dims(-1), ops.stop_gradient(rows), rows)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    axis = min(1, input.ndim - 1)
    costs, classes = -log_softmax(input, axis), input.shape[axis]
    weights = ops.ones_like(costs) * (1 if weight is None else _by_channel(weight, input))
    if target.dtype in mindspore.dtype.float_type:  # probabilities
        losses = (costs * weights * (target * (1 - label_smoothing) + label_smoothing / classes)).sum(axis)
        count = losses.size
    else:
        is_kept = target != ignore_index
        labels, kept = (target * is_kept.astype(target.dtype)).expand_dims(axis), is_kept.astype(input.dtype)
        losses = ops.gather_elements(costs * weights, axis, labels).squeeze(axis)
        if label_smoothing:
            losses = losses * (1 - label_smoothing) + (costs * weights).mean(axis) * label_smoothing
        losses = ops.where(is_kept, losses, ops.zeros_like(losses))
        count = (ops.gather_elements(weights, axis, labels).squeeze(axis) * kept).sum()
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count


def getitem(input: Tensor, index: Any) -> Tensor:
    """As a gather: the CPU's kernel for the gradient of a slice fails on some strides."""
    parts = index if isinstance(index, tuple) else (index,)
    chosen = tuple(part.asnumpy() if isinstance(part, Tensor) else part for part in parts)
    places = np.arange(input.size).reshape(input.shape)[chosen]
    return (
        ops.gather(input.reshape(-1), Tensor(places.flatten()), 0).reshape(places.shape)
        if places.size
        else input[index]
    )


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return ops.where(input > 0, input, input * negative_slope)


def var(input: Tensor, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Tensor:
    axes = tuple(range(input.ndim)) if dim is None else (dim,) if isinstance(dim, int) else tuple(dim)
    mean = input.mean(axes, True)
    return ops.square(input - mean).sum(axes, keepdims=keepdim) / (input.size // mean.size - correction)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return ops.where(ops.logical_and(input > 0, input < 6), input, ops.stop_gradient(input.clamp(0, 6)))


def lstm(
    x: Tensor, hidden: Tensor, cell: Tensor, weights: Tensor, *, input_size: int, hidden_size: int, **settings: Any
) -> tuple[Tensor, ...]:
    """One layer in one direction, which is how `nn.LSTM` calls it. The CPU's kernel reads float64 as float32."""
    if settings.get("num_layers") != 1 or settings.get("bidirectional") or settings.get("proj_size"):
        raise NotImplementedError("it has a reference only for one layer in one direction, with no projection")
    gates, packed = 4 * hidden_size, weights.reshape(-1)
    ends = gates * input_size, gates * (input_size + hidden_size)
    incoming, recurrent = packed[: ends[0]].reshape(gates, -1), packed[ends[0] : ends[1]].reshape(gates, -1)
    bias = packed[ends[1] :].reshape(-1, gates).sum(0) if settings.get("has_bias") else 0
    hidden, cell, results = hidden[0], cell[0], []
    for step in range(x.shape[0]):
        total = ops.matmul(x[step], incoming.T) + ops.matmul(hidden, recurrent.T) + bias
        admit, forget, candidate, emit = (total[:, at : at + hidden_size] for at in range(0, gates, hidden_size))
        cell = ops.sigmoid(forget) * cell + ops.sigmoid(admit) * ops.tanh(candidate)
        hidden = ops.sigmoid(emit) * ops.tanh(cell)
        results.append(hidden)
    return ops.stack(results), hidden[None], cell[None]


def _batch_norm_cell(x: Tensor, *, momentum: float, **given: Any) -> tuple[Tensor, ...]:
    return batch_norm(x, momentum=1 - momentum, **given)


_FUNCTIONAL: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), convolve),
    **{function.__name__: function for function in (layer_norm, group_norm, batch_norm, softplus, gelu, embedding)},
    "log_softmax": log_softmax,
    "cross_entropy": cross_entropy,
    "leaky_relu": leaky_relu,
    "relu6": relu6,
    "mish": lambda input, inplace=False: input * ops.tanh(softplus(input, threshold=40)),
    "elu": lambda input, alpha=1.0, inplace=False: ops.where(input > 0, input, ops.expm1(input.clamp(max=0)) * alpha),
    # In `mint` these have kernels only for Ascend.
    **{name: getattr(ops, name) for name in "logsigmoid hardtanh mse_loss l1_loss".split()},
}
_MINT: dict[str, Callable[..., Any]] = {
    **{name: _FUNCTIONAL[name] for name in ("gelu", "conv1d", "conv2d", "conv3d")},
    **{name: getattr(ops, name) for name in "acos asin asinh atan atan2 log10 log2 logaddexp".split()},
    "cumsum": lambda input, dim, dtype=None: ops.cumsum(input, dim, dtype),
    "logsumexp": lambda input, dim, keepdim=False: ops.logsumexp(input, dim, keepdim),
    "var": var,
    "std": lambda *args, **kwargs: ops.sqrt(var(*args, **kwargs)),
}
FORMULAS: dict[str, Callable[..., Any]] = {
    **{f"mindspore.mint.nn.functional.{name}": function for name, function in _FUNCTIONAL.items()},
    **{f"mindspore.mint.{name}": function for name, function in _MINT.items()},
    **{f"mindspore.ops.{name}": _FUNCTIONAL[name] for name in "layer_norm group_norm softplus embedding".split()},
    **{f"mindspore.{name}{count}d": convolve_by_mode for name in ("ops.conv", "nn.Conv") for count in (1, 2, 3)},
    **{f"mindspore.{name}": log_softmax for name in ("ops.log_softmax", "ops.LogSoftmax", "Tensor.log_softmax")},
    **dict.fromkeys(("mindspore.ops.Conv2D", "mindspore.ops.Conv3D"), _convolution_primitive),
    **dict.fromkeys(("mindspore.nn.LayerNorm", "mindspore.ops.LayerNorm"), _layer_norm_from_axis),
    **dict.fromkeys(("mindspore.nn.BatchNorm1d", "mindspore.nn.BatchNorm2d"), _batch_norm_cell),
    **dict.fromkeys(("mindspore.nn.CrossEntropyLoss", "mindspore.ops.cross_entropy"), cross_entropy),
    "mindspore.Tensor.__getitem__": getitem,
    "mindspore.nn.GroupNorm": group_norm,
    "mindspore.ops.LSTM": lstm,
    "mindspore.ops.Softplus": functools.partial(softplus, threshold=40),
}
