"""A Hugging Face model folder: loading its safetensors piece by piece, and exporting a checkpoint as one."""

from __future__ import annotations

import glob
import json
import math
import os
import tempfile
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.formats.settings.text import read_text
from trainprobe.store.checkpoint import Checkpoint, Region, Values, flush, save_arrays, shape_of, whole
from trainprobe.train.data.tokenizing import copy_tokenizer
from trainprobe.train.extras import optional_module
from trainprobe.train.weights import Shapes, count_values, is_expert

CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_FILE_BYTES = 4 << 30
_FLOATS = ("F64", "F32", "F16", "BF16")


def _expert_name(stacked: str, expert: int) -> str:
    return stacked.replace(".experts.", f".experts.{expert}.") + ".weight"


def file_shapes(shapes: Shapes) -> Shapes:
    """As a model's files have them: a tensor for each expert."""
    stored: Shapes = {}
    for name, shape in shapes.items():
        stored |= {_expert_name(name, e): shape[1:] for e in range(shape[0])} if is_expert(name) else {name: shape}
    return stored


def read_config(folder: str) -> dict[str, Any]:
    path = os.path.join(folder, CONFIG)
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise TrainprobeError(f"{path} is not a JSON object ({error}); download it again") from error


class PretrainedWeights:
    def __init__(self, folder: str) -> None:
        optional_module("ml_dtypes")  # it gives NumPy bfloat16
        self._files: dict[str, str] = {}
        self._shapes: Shapes = {}
        paths = glob.glob(f"{glob.escape(folder)}/model*.safetensors") or glob.glob(
            f"{glob.escape(folder)}/*.safetensors"
        )
        if not paths:
            raise TrainprobeError(f"{folder} has no .safetensors file, and pickled weights are not read; convert them")
        for path in sorted(paths):
            try:
                with safe_open(path, "np") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._add(name, path, file.get_slice(name))
            except (OSError, SafetensorError) as error:
                raise TrainprobeError(f"{path} is damaged ({error}); download it again") from error

    def _add(self, name: str, path: str, tensor: Any) -> None:
        if tensor.get_dtype() not in _FLOATS:
            raise TrainprobeError(f"{path} holds `{name}` as {tensor.get_dtype()}; load a model that is not quantized")
        if self._files.setdefault(name, path) != path:
            raise TrainprobeError(f"`{name}` is in both {self._files[name]} and {path}; remove the older files")
        self._shapes[name] = tuple(tensor.get_shape())

    def shapes(self) -> Shapes:
        return self._shapes

    def read(self, name: str, region: Region) -> Values:
        values = np.empty(shape_of(region), np.float32)
        if values.size and is_expert(name):
            for place, expert in enumerate(range(region[0].start, region[0].stop)):
                values[place] = self._part(_expert_name(name, expert), region[1:])
        elif values.size:
            values[...] = self._part(name, region)
        return values

    def _part(self, name: str, region: Region) -> Any:
        with safe_open(self._files[name], "np") as file:
            return file.get_slice(name)[region]


def export(checkpoint: Checkpoint, folder: str, dtype: str, tokenizer: str | None) -> None:
    """It holds one file's tensors in memory at a time. The folder appears when it is whole."""
    if os.path.lexists(folder) and (not os.path.isdir(folder) or os.listdir(folder)):
        raise TrainprobeError(f"{folder} is not empty; name a new folder")
    kind = np.dtype(optional_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)
    parent = os.path.dirname(os.path.abspath(folder))
    with os_errors(f"cannot write to {folder}", "choose another folder"):
        os.makedirs(parent, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", parent) as scratch:
            os.mkdir(built := os.path.join(scratch, "model"))
            _write_weights(checkpoint, built, kind)
            _write_json(built, CONFIG, checkpoint.index.model | {"dtype": dtype, "torch_dtype": dtype})
            if tokenizer:
                copy_tokenizer(tokenizer, built)
            for name in os.listdir(built):
                flush(os.path.join(built, name))
            os.rename(built, os.path.abspath(folder))


def _write_weights(checkpoint: Checkpoint, folder: str, kind: np.dtype[Any]) -> None:
    shapes = checkpoint.shapes()
    groups: list[list[str]] = [[]]
    filled = 0
    for name, shape in shapes.items():
        filled += math.prod(shape) * kind.itemsize
        if filled > _FILE_BYTES and groups[-1]:
            groups.append([])
            filled = math.prod(shape) * kind.itemsize
        groups[-1].append(name)
    files: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        arrays: dict[str, Any] = {}
        for name in names:
            values = checkpoint.read(name, whole(shapes[name])).astype(kind, copy=False)
            arrays |= (
                {_expert_name(name, e): part for e, part in enumerate(values)} if is_expert(name) else {name: values}
            )
        save_arrays(os.path.join(folder, file), arrays, {"format": "pt"})
        files |= dict.fromkeys(arrays, file)
    if len(groups) > 1:
        total = count_values(shapes.values()) * kind.itemsize
        _write_json(folder, _INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def _write_json(folder: str, name: str, content: dict[str, Any]) -> None:
    with open(os.path.join(folder, name), "w", encoding="utf-8") as file:
        json.dump(content, file, indent=2, sort_keys=True)
