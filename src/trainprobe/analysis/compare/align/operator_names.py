"""One name for each operator, and MindSpore's arguments under PyTorch's names, so that calls pair across the two."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from trainprobe.analysis.compare.align.pooling_arguments import Shape, window_arguments, window_name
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
