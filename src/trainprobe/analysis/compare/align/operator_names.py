"""One name for each operator, and MindSpore's arguments under PyTorch's names, so that calls pair across the two."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Step, parse_arguments

_SYNONYMS = {
    "true_divide": "div", "truediv": "div", "divide": "div", "multiply": "mul", "subtract": "sub",
    "concat": "cat", "concatenate": "cat", "view": "reshape", "clip": "clamp", "swish": "silu",
    "log_sigmoid": "logsigmoid",
    "vector_norm": "norm", "radd": "add", "rmul": "mul", "iadd": "add", "imul": "mul", "isub": "sub",
    "itruediv": "div", "mm": "matmul", "bmm": "matmul", "cuda": "to", "npu": "to", "cpu": "to", "xpu": "to",
    "float": "to", "half": "to", "bfloat16": "to", "double": "to", "type": "to", "type_as": "to", "bool": "to",
    # Modules, which stand for their operator when only modules are recorded.
    "layernorm": "layer_norm", "groupnorm": "group_norm", "rmsnorm": "rms_norm", "logsoftmax": "log_softmax",
    "batchnorm1d": "batch_norm", "batchnorm2d": "batch_norm", "batchnorm3d": "batch_norm",
    "crossentropyloss": "cross_entropy", "leakyrelu": "leaky_relu",
    **{f"{kind}{gap}pool{axes}d": f"{kind}_pool" for kind in ("max", "avg") for gap in ("", "_") for axes in "123"},
}  # fmt: skip
# By the name in lower case, without underscores or a version.
_OPERATORS = {
    "dense": "linear", "batchmatmul": "matmul", "biasadd": "add", "realdiv": "div", "addscalar": "add", "muls": "mul",
    "divs": "div", "subscalar": "sub", "reducemean": "mean", "reducesum": "sum", "reducemax": "amax",
    "reducemin": "amin", "cast": "to", "astype": "to", "moveto": "to", "stopgradient": "detach",
    "expanddims": "unsqueeze", "stridedslice": "getitem", "slice": "narrow", "gatherd": "gather",
    "gatherelements": "gather", "assign": "copy", "assignvalue": "copy", "assignadd": "add", "assignsub": "sub",
    "asnumpy": "numpy", "grad": "backward", "fastgelu": "silu", "lstm": "one_lstm_layer",
    "nllloss": "nll_loss", "clipbyvalue": "clamp", "constantpadnd": "pad", "unstack": "unbind", "addn": "add",
    "leakyrelu": "leaky_relu", "logsoftmax": "log_softmax", "flashattentionscore": "flash_attention",
    "resizebilinear": "interpolate", "resizenearestneighbor": "interpolate",
    **{name: name for name in "gelu relu relu6 silu matmul topk conv1d conv2d conv3d logsumexp cumsum".split()},
    **{name: name for name in "batchnorm1d batchnorm2d crossentropyloss argmax argmin".split()},
}  # fmt: skip
_ARGUMENTS = {"epsilon": "eps", "axis": "dim", "keep_dims": "keepdim", "keepdims": "keepdim", "group": "groups"}
_TENSORS = {"arg0": "input", "out_backprop": "input", "dout": "input", "filter": "weight"}
_NEW_SHARE = "momentum, as the new batch's share,"
Values = dict[str, Any]
Shape = Sequence[int]
_POOL = re.compile(r"(?i)(max|avg)_?pool(?:([123])d)?(_?with_?(argmax|indices))?(v\d|_?ext)?")
_PAD = re.compile(r"(?i)(mirror|constant|reflection|replication)?_?pad(v\d|_?[123n]d)?")
_TRANSPOSED = re.compile(r"(?i)conv_?transpose[123]d|conv[123]d_?transpose")
_POOL_PLACES = ("kernel_size", "stride", "padding")
_SPELLINGS = {"ksize": "kernel_size", "strides": "stride", "pads": "padding", "pad": "padding", "group": "groups"}
_PAD_MODES = {0: "pad", 1: "same", 2: "valid"}  # as a primitive keeps them


@functools.cache
def canonical(op: str) -> str:
    """One name for torch.add, Tensor.add_, Tensor.__iadd__ and torch._foreach_add, and for MindSpore's."""
    if op.startswith("mindspore.") and not op.startswith("mindspore.jit("):
        name = _pytorch_name(op)
        return _SYNONYMS.get(name, name)
    if not op.startswith("torch.") or op.startswith(("torch.ops.", "torch.compile")):
        return op.split(".")[3].strip("_") if op.startswith("torch.ops.aten.") else op
    name = op.rpartition(".")[2].lower().removeprefix("_foreach_").strip("_")
    return _SYNONYMS.get(name, name)


def may_reorder_ties(op: str) -> bool:
    """Equal values have no one right order, so these may differ even on identical inputs."""
    return bool(re.fullmatch("topk|sort|argsort|max|min|median|mode|kthvalue|.*max_pool.*", canonical(op)))


def _pytorch_name(op: str) -> str:
    """The last part of what PyTorch would call a MindSpore operator."""
    name = re.sub(r"^Inplace|(_?(View|Ext|V\d|ext|view))+$", "", op.rpartition(".")[2].strip("_")) or "view"
    name = window_name(name) or _OPERATORS.get(name.lower().replace("_", ""), name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def align_arguments(step: Step) -> None:
    """For a comparison across frameworks: what means the same gets one name and one form."""
    calls, shapes = step.calls, step.tensors.shape
    for call, kind in enumerate(calls.kind):
        if kind not in (Kind.API, Kind.OPAQUE):
            continue
        op, inputs, outputs = calls.op[call], calls.inputs[call], calls.outputs[call]
        is_window = kind == Kind.API and window_name(op.rpartition(".")[2]) is not None
        if is_window and calls.phase[call] == Phase.BACKWARD:
            calls.input_names[call] = tuple(name.removesuffix(".0") for name in calls.input_names[call])
            calls.output_names[call] = tuple(_TENSORS.get(name, name) for name in calls.output_names[call])
        elif is_window and inputs and outputs:
            calls.args[call] = _aligned(op, calls.args[call], shapes[inputs[0]], shapes[outputs[0]])
            calls.input_names[call] = tuple(_TENSORS.get(name, name) for name in calls.input_names[call])
            calls.output_names[call] = ("", *calls.output_names[call][1:])  # the indices, if any, come second
        else:
            calls.args[call] = _aligned(op, calls.args[call])


@functools.lru_cache(maxsize=4096)
def _aligned(op: str, text: str, source: Shape = (), result: Shape = ()) -> str:
    values: dict[str, Any] = {_ARGUMENTS.get(name, name): value for name, value in parse_arguments(text).items()}
    if isinstance(momentum := values.pop("momentum", None), float):
        # MindSpore's cells are given the share that the old statistics keep.
        values[_NEW_SHARE] = round(1 - momentum, 12) if op.startswith("mindspore.nn.BatchNorm") else momentum
    if isinstance(keep := values.pop("keep_prob", None), float):
        values.setdefault("p", round(1 - keep, 12))
    if "alpha" in values and "leaky" in op.lower():
        values["negative_slope"] = values.pop("alpha")
    if op == "mindspore.ops.GeLU":
        values["approximate"] = "tanh"
    if source:
        values = window_arguments(op, values, source, result)
    if op.endswith(".interpolate"):
        values["align_corners"] = bool(values.get("align_corners"))
    if values.get("pad_mode") in ("same", "valid"):
        values["padding"] = values["pad_mode"]
    for name in ("padding", "output_padding", "stride", "dilation", "dim", "size"):
        if isinstance(sides := values.get(name), list) and sides and sides == sides[:1] * len(sides):
            values[name] = sides[0]
    return json.dumps(values, separators=(",", ":"), sort_keys=True)


def window_name(name: str) -> str | None:
    """One name for all forms of the operator. MindSpore pools over one axis, or with padding, by adding an axis."""
    if match := _POOL.fullmatch(name):
        return f"{match[1].lower()}_pool"
    if _TRANSPOSED.fullmatch(name):
        return f"conv_transpose{re.sub('[^123]', '', name)}d"
    return "pad" if _PAD.fullmatch(name) else None


def window_arguments(op: str, values: Values, source: Shape, result: Shape) -> Values:
    """For pooling, padding and transposed convolutions, whose arguments each framework spells in several ways.

    Each call gets PyTorch's names, with every default filled in and the padding worked out from the shapes.
    """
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
