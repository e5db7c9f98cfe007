"""Which format a checkpoint has. A file is known by its content, whatever it is called."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable

from trainprobe.errors import TrainprobeError
from trainprobe.formats.checkpoints.mindspore_files import read_mindspore
from trainprobe.formats.checkpoints.safetensor_files import read_safetensors
from trainprobe.formats.checkpoints.stored import MAX_INDEX_BYTES, Tensors, read_span, reading, stored
from trainprobe.formats.checkpoints.torch_files import DISTRIBUTED_INDEX, read_distributed, read_torch
from trainprobe.store.checkpoint import Checkpoint, newest_checkpoint, whole

_EXTENSIONS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_USUAL_FILES = ("model.safetensors", "pytorch_model.bin")
_REMEDY = "name a safetensors, torch.save or MindSpore file, or a checkpoint's folder"


def is_checkpoint(path: str) -> bool:
    """A damaged one counts, so that reading it can say what is wrong."""
    try:
        if not os.path.isdir(path):
            return path.lower().endswith(_EXTENSIONS) or (os.path.isfile(path) and _reader_of(path) is not None)
        endings = (*_EXTENSIONS, *_INDEXES, ".distcp", DISTRIBUTED_INDEX)
        return bool(newest_checkpoint(path)) or any(name.endswith(endings) for name in os.listdir(path))
    except OSError:
        return False


def open_checkpoint(path: str) -> Tensors:
    with reading(path):
        tensors = _read_folder(path) if os.path.isdir(path) else _read_file(path)
    if not tensors:
        raise TrainprobeError(f"{path} holds no tensor; {_REMEDY}")
    return tensors


def _reader_of(path: str) -> Callable[[str], Tensors] | None:
    with open(path, "rb") as file:
        head = file.read(9)
    if head.startswith(b"PK\x03\x04"):
        return read_torch
    if head[4:] == b"\0\0\0\0{":
        return read_safetensors
    if head.startswith(b"\x80"):
        return read_torch
    return read_mindspore if head.startswith(b"\n") and b"\n" in head[2:] else None


def _read_file(path: str) -> Tensors:
    with reading(path):
        if os.path.exists(path) and not os.path.isfile(path):
            raise TrainprobeError(f"{path} is not a regular file; {_REMEDY}")
        if reader := _reader_of(path):
            return reader(path)
        with open(path, "rb") as file:
            head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise TrainprobeError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    raise TrainprobeError(f"{path} is {'no checkpoint, or an encrypted one' if head else 'empty'}; {_REMEDY}")


def _read_folder(folder: str) -> Tensors:
    if own := newest_checkpoint(folder):
        return _read_own(Checkpoint(own))
    names = sorted(os.listdir(folder))
    if DISTRIBUTED_INDEX in names or any(name.endswith(".distcp") for name in names):
        return read_distributed(folder)
    tensors: Tensors = {}
    for name in _weight_files(folder, names):
        part = _read_file(os.path.join(folder, name))
        if repeated := sorted(part.keys() & tensors.keys()):
            raise TrainprobeError(f"several files in {folder} hold {repeated[0]}; name one of the files")
        tensors |= part
    return tensors


def _weight_files(folder: str, names: list[str]) -> list[str]:
    for index, usual in zip(_INDEXES, _USUAL_FILES, strict=True):
        if usual in names:
            return [usual]
        if index in names:
            with reading(path := os.path.join(folder, index)), open(path, "rb") as file:
                content = json.loads(read_span(file, 0, min(os.path.getsize(path), MAX_INDEX_BYTES)))
                return sorted({os.path.basename(name) for name in content["weight_map"].values()})
    return [name for name in names if name.endswith(".safetensors")] or [n for n in names if n.endswith(_EXTENSIONS)]


def _read_own(checkpoint: Checkpoint) -> Tensors:
    shapes, tensors = checkpoint.shapes(), {}
    for name in checkpoint.index.tensors:
        shape = shapes[name.partition(":")[0]]
        tensors[name] = stored(
            checkpoint.folder, shape, "float32", functools.partial(checkpoint.read, name, whole(shape))
        )
    return tensors
