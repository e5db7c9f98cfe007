"""msprobe's dumps: DUMP_PATH/stepN/rankN/ with dump.json, stack.json, construct.json and dump_tensor_data/."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.formats.checkpoints.stored import Array, reading
from trainprobe.formats.checkpoints.torch_files import read_torch

DUMP = "dump.json"
MAX_JSON_BYTES = 4 << 30
MAX_DEPTH = 64
_STEP, _RANK = re.compile(r"step(\d{1,12})"), re.compile(r"rank(\d{0,9})|proc\d+")
_MODULE = re.compile(r"(?:Module|Cell)\.(?:(.*)\.)?([^.]+)\.(forward|backward|parameters_grad)(\.\d+)?")
_API = re.compile(r"(\w+)\.(.+?)\.\d+\.(forward|backward)")
_IN_PLACE = re.compile(r"[^_]_$|__(setitem|i(add|sub|mul|truediv|and|or))__$|\.distributed\.")
_FRAME = re.compile(r"File (.*), line (\d{1,9}), in .*?, ?\n? ?(.*)", re.DOTALL)
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\](?:torch|torch_npu|mindspore|msadapter|msprobe)[/\\]")
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_NAMESPACES = {
    "pytorch": {
        "Functional": "nn.functional.",
        "Tensor": "Tensor.",
        "Distributed": "distributed.",
        "Aten": "ops.aten.",
    },
    "mindspore": {"Tensor": "Tensor.", "Mint": "mint.", "MintFunctional": "mint.nn.functional.", "Jit": "jit."},
}


@dataclasses.dataclass(slots=True)
class Dumped:
    """A tensor. A statistic that the dump lacks is None."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    max: float | None
    min: float | None
    mean: float | None
    norm: float | None
    checksum: str
    file: str
    requires_grad: bool | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> tuple[int, float | None, float | None]:
        """The same for a tensor wherever it is used, also reshaped or transposed."""
        return self.size, self.max, self.min

    def values(self) -> Array | None:
        """None if it was not saved, or was left behind: the files are large."""
        if not os.path.isfile(self.file):
            return None
        with reading(self.file):
            if self.file.endswith(".npy"):
                values: Array = np.load(self.file, allow_pickle=False)
                if values.dtype.kind == "V":  # bfloat16
                    values = np.left_shift(values.view("<u2"), 16, dtype=np.uint32).view(np.float32)
            else:
                values = next(iter(read_torch(self.file).values())).read()
            return values.reshape(self.shape)


@dataclasses.dataclass(slots=True)
class DumpedCall:
    name: str
    direction: str  # forward, backward or parameters_grad
    is_module: bool
    op: str
    module: str
    parent: str  # the name of the module call around it, where the dump says
    forward: str  # the name of its forward call
    inputs: list[Dumped]
    outputs: list[Dumped]
    parameters: list[Dumped]
    args: dict[str, Any]
    file: str = ""
    line: int = 0
    source: str = ""
    in_optimizer: bool = False


@dataclasses.dataclass
class Dump:
    """One step of one rank."""

    framework: str
    level: str
    calls: list[DumpedCall]


def find_dumps(path: str) -> dict[tuple[int, int], str]:
    """The dump.json files by step and rank. `path` is one, or a folder at any level above."""
    found: dict[tuple[int, int], str] = {}
    for file in _files(path, 2):
        folder = os.path.dirname(os.path.abspath(file))
        rank, step = (
            _RANK.fullmatch(os.path.basename(folder)),
            _STEP.fullmatch(os.path.basename(os.path.dirname(folder))),
        )
        place = int(step[1]) if step else 0, int(rank[1] or 0) if rank else 0
        if found.setdefault(place, file) != file:
            both = f"{os.path.dirname(found[place])} and {os.path.dirname(file)}"
            raise TrainprobeError(f"{both} are dumps of the same step and rank; remove the older, or name one")
    return found


def is_dump(path: str) -> bool:
    return next(_files(path, 2), None) is not None


def _files(path: str, depth: int) -> Iterator[str]:
    if not os.path.isdir(path):
        yield from [path] if path.lower().endswith(".json") and "dump" in os.path.basename(path) else []
    elif os.path.isfile(os.path.join(path, DUMP)):
        yield os.path.join(path, DUMP)
    elif depth and os.access(path, os.R_OK):
        for name in sorted(os.listdir(path)):
            if _STEP.fullmatch(name) or _RANK.fullmatch(name):
                yield from _files(os.path.join(path, name), depth - 1)


def read_dump(path: str) -> Dump:
    folder, content = os.path.dirname(path), _read_json(path)
    if "trainprobe_run" in content:  # what compat/ leaves where scripts look for a dump
        run = os.path.normpath(os.path.join(folder, str(content["trainprobe_run"])))
        raise TrainprobeError(f"{path} only stands for the run {run}; name that")
    if not isinstance(content.get("data"), dict) or "task" not in content:
        raise TrainprobeError(f"{path} is not a dump of msprobe's; name its dump_path, or a dump.json in it")
    level, framework = str(content.get("level")), "mindspore" if content.get("framework") == "mindspore" else "pytorch"
    if level not in ("L0", "L1", "mix"):
        raise TrainprobeError(f"{path} has level {level[:20]}, which is not supported; dump at L0, L1 or mix")
    # A dump without extra_info has neither.
    parents, stacks = (os.path.join(folder, name) for name in ("construct.json", "stack.json"))
    with reading(parents):
        listed = _read_json(parents) if os.path.exists(parents) else {}
        parent_of = {name: str((up[0] if isinstance(up, list) else up) or "") for name, up in listed.items()}
    with reading(stacks):
        place_of = _places(_read_json(stacks)) if os.path.exists(stacks) else {}
    calls = []
    gradients: collections.Counter[str] = collections.Counter()
    with reading(path):
        for name, entry in content["data"].items():
            if call := _call(name, entry, framework, os.path.join(folder, "dump_tensor_data")):
                if call.direction == "parameters_grad":  # their numbers go on from step to step
                    stem = call.forward.rpartition(".")[0]
                    call.forward, gradients[stem] = f"{stem}.{gradients[stem]}", gradients[stem] + 1
                call.parent = parent_of.get(call.forward, "")
                call.file, call.line, call.source, call.in_optimizer = place_of.get(call.forward, ("", 0, "", False))
                call.in_optimizer |= call.parent in ("optimizer", "clip_grad") or call.op.startswith("mindspore.jit.")
                if not call.is_module and (around := _MODULE.fullmatch(call.parent)):
                    call.module = _path(around[1])
                calls.append(call)
    return Dump(framework, level, calls)


def _read_json(path: str) -> dict[str, Any]:
    with reading(path), open(path, "rb") as file:
        if os.path.getsize(path) > MAX_JSON_BYTES:
            raise TrainprobeError(f"{path} is larger than {MAX_JSON_BYTES >> 30} GiB; dump fewer calls, with `list`")
        content = json.loads(file.read())  # from bytes it detects a BOM and UTF-16
        if not isinstance(content, dict):
            raise ValueError("not a JSON object")
    return content


def _places(stacks: dict[str, Any]) -> dict[str, tuple[str, int, str, bool]]:
    """The innermost line outside the framework. Newer dumps list each stack once, with its calls."""
    places: dict[str, tuple[str, int, str, bool]] = {}
    for key, entry in stacks.items():
        names, lines = entry if entry and isinstance(entry[0], list) else ([key], entry or [])
        frames = [match for line in lines if (match := _FRAME.fullmatch(line))]
        in_optimizer = any(re.search(r"[/\\]optim[/\\]|clip_grad|grad_scaler", frame[1]) for frame in frames[:3])
        if frame := next((frame for frame in frames if not _LIBRARY.search(frame[1])), None):
            places |= dict.fromkeys(names, (frame[1], int(frame[2]), frame[3].strip(), in_optimizer))
    return places


@functools.lru_cache(maxsize=1 << 16)
def _path(dumped: str | None) -> str:
    return ".".join(part for part in (dumped or "").split(".") if part not in _WRAPPERS)


def _call(name: str, entry: dict[str, Any], framework: str, folder: str) -> DumpedCall | None:
    root = "torch." if framework == "pytorch" else "mindspore."
    if match := _MODULE.fullmatch(name):
        direction, op, module = match[3], f"{root}nn.{match[2]}", _path(match[1])
        forward = f"{name[: match.start(3)]}forward{match[4] or '.0'}"
    elif match := _API.fullmatch(name):
        namespace = _NAMESPACES[framework].get(match[1], "" if framework == "pytorch" else "ops.")
        direction, module, forward = match[3], "", f"{name[: match.start(3)]}forward"
        op = root + namespace + (match[2].rpartition(".")[2] if match[1] == "Primitive" else match[2])
    else:
        return None
    call = DumpedCall(name, direction, match.re is _MODULE, op, module, "", forward, [], [], [], {})
    if direction == "parameters_grad":
        for weight, gradients in entry.items():
            _gather(gradients[0] if isinstance(gradients, list) else gradients, weight, call.outputs, {}, folder, 0)
        return call
    for place, value in enumerate(entry.get("input_args") or entry.get("input") or ()):
        _gather(value, f"argument {place}", call.inputs, call.args, folder, 0)
    for keyword, value in (entry.get("input_kwargs") or {}).items():
        _gather(value, keyword, call.inputs, call.args, folder, 0)
    _gather(entry.get("output"), "output", call.outputs, {}, folder, 0)
    for weight, value in (entry.get("parameters") or {}).items():
        _gather(value, weight, call.parameters, {}, folder, 0)
    # msprobe computes a checksum on another thread, by when a call in place may have changed the tensor.
    changed = call.inputs[:1] + call.outputs if _IN_PLACE.search(op) and direction == "forward" else []
    for tensor in call.inputs + call.outputs + call.parameters:
        if tensor.max is not None and (tensor.size == 1 or any(tensor is other for other in changed)):
            tensor.checksum = ""
    return call


def _gather(value: Any, name: str, tensors: list[Dumped], args: dict[str, Any], folder: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} deep")
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        if "shape" in value and "dtype" in value:
            tensors.append(_tensor(name, value, folder))
        elif "value" in value and "device" not in value["type"] + name:
            args[name] = value["value"]
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _gather(item, f"{name}.{key}", tensors, args, folder, depth + 1)


def _tensor(name: str, entry: dict[str, Any], folder: str) -> Dumped:
    shape = tuple(entry["shape"])
    if not all(type(size) is int and size >= 0 for size in shape) or math.prod(shape) >> 63:
        raise ValueError("a shape is not made of sizes")
    largest, least, mean, norm = (_number(entry.get(statistic)) for statistic in ("Max", "Min", "Mean", "Norm"))
    file = os.path.join(folder, os.path.basename(entry["data_name"])) if entry.get("data_name") else ""
    dtype, checksum = entry["dtype"].lower().removeprefix("torch."), str(entry.get("md5") or "")
    return Dumped(name, dtype, shape, largest, least, mean, norm, checksum, file, entry.get("requires_grad"))


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
