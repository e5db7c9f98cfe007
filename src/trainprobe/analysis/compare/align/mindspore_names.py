"""MindSpore's operators and arguments under PyTorch's names, so that calls pair and compare across the two."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from trainprobe.analysis.compare.align.pooling_arguments import Shape, window_arguments, window_name
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Step, parse_arguments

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


def pytorch_name(op: str) -> str:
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
