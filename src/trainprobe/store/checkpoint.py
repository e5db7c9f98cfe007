"""A trainer's checkpoint: pieces of whole tensors in safetensors files, and an index that says where each belongs.

It holds no pickle and names no layout, so it opens under any layout and with no framework.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from trainprobe.errors import TrainprobeError
from trainprobe.store import checksums
from trainprobe.store.run.manifest import check_version

FORMAT = "trainprobe-checkpoint"
VERSION = 2
INDEX = "checkpoint.json"
MAX_INDEX_BYTES = 1 << 30
Region = tuple[slice, ...]
Values = NDArray[np.float32]


@dataclass
class Piece:
    file: str
    start: list[int]
    stop: list[int]
    crc32: int


@dataclass
class Retention:
    """Why a checkpoint was written, and under which settings for keeping it."""

    reason: Literal["interval", "end", "signal"]
    interval: int
    save_max: int


@dataclass
class Index:
    step: int  # finished steps
    epoch: int
    sample: int  # the next one in the epoch
    model: dict[str, Any]  # a Hugging Face config.json
    data: dict[str, Any]  # what the order of samples depends on
    load_path: str  # where the training began
    has_optimizer: bool
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # the others that affect training
    retention: Retention | None = None  # version 1 has neither
    tensors: dict[str, list[Piece]] = dataclasses.field(default_factory=dict)
    files: dict[str, int] = dataclasses.field(default_factory=dict)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


def whole(shape: Iterable[int]) -> Region:
    return tuple(slice(0, size) for size in shape)


def save_arrays(path: str, arrays: dict[str, Any], metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(arrays, path, metadata)
    except SafetensorError as error:
        raise OSError(0, str(error)) from error
    os.chmod(path, os.stat(os.path.dirname(path)).st_mode & 0o666)  # safetensors makes it private


def write_pieces(folder: str, file: str, pieces: Mapping[str, tuple[Region, Values]]) -> dict[str, Piece]:
    arrays = {name: np.ascontiguousarray(values) for name, (_, values) in pieces.items() if values.size}
    if arrays:
        os.makedirs(folder, exist_ok=True)
        save_arrays(os.path.join(folder, file), arrays)
        flush(os.path.join(folder, file))
    regions = {name: pieces[name][0] for name in arrays}
    return {
        name: Piece(
            file, [part.start for part in region], [part.stop for part in region], zlib.crc32(arrays[name].data)
        )
        for name, region in regions.items()
    }


def publish(partial: str, final: str, index: Index, written: Iterable[Mapping[str, Piece]]) -> None:
    """The rename makes the checkpoint exist. Everything is on disk before it."""
    for pieces in written:
        for name, piece in pieces.items():
            index.tensors.setdefault(name, []).append(piece)
            if piece.file not in index.files:
                index.files[piece.file] = os.path.getsize(os.path.join(partial, piece.file))
    with open(os.path.join(partial, INDEX), "wb") as file:
        file.write(checksums.sealed_json({"format": FORMAT, "version": VERSION, **dataclasses.asdict(index)}))
    flush(os.path.join(partial, INDEX))
    flush(partial)
    os.rename(partial, final)
    flush(os.path.dirname(final))


def flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checkpoints_in(folder: str, prefix: str | None = None) -> list[str]:
    """The finished ones, oldest first."""
    pattern = re.compile((re.escape(prefix) if prefix else r"\w.*") + r"-(\d{1,12})")
    names = os.listdir(folder) if os.path.isdir(folder) else []
    found = [(int(match[1]), os.path.join(folder, name)) for name in names if (match := pattern.fullmatch(name))]
    return [path for _, path in sorted(found) if os.path.isfile(os.path.join(path, INDEX))]


def newest_checkpoint(folder: str) -> str | None:
    """The folder may be a checkpoint, a save_path or an output_dir."""
    if os.path.isfile(os.path.join(folder, INDEX)):
        return folder
    found = checkpoints_in(folder) or checkpoints_in(os.path.join(folder, "checkpoints"))
    return found[-1] if found else None


class Checkpoint:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.index = self._read_index()
        for name, size in self.index.files.items():
            path = os.path.join(folder, name)
            if not os.path.isfile(path) or os.path.getsize(path) != size:
                raise self._damaged(f"{name} is missing, or has not {size:,} bytes")

    def _read_index(self) -> Index:
        try:
            with open(os.path.join(self.folder, INDEX), "rb") as file:
                content = json.loads(file.read(min(os.fstat(file.fileno()).st_size, MAX_INDEX_BYTES)))
            if content["format"] != FORMAT:
                raise ValueError("it is another program's")
            check_version(self.folder, content["version"], VERSION)
            checksums.check_json(content)
            index: Index = msgspec.convert(content, Index)
            pieces = [piece for pieces in index.tensors.values() for piece in pieces]
            if (
                any(os.path.basename(name) != name for name in index.files)
                or min(index.step, index.epoch, index.sample) < 0
            ):
                raise ValueError("a value is out of range")
            if not all(index.tensors.values()) or any(piece.file not in index.files for piece in pieces):
                raise ValueError("a piece has no file")
        except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
            raise self._damaged(f"{INDEX}: {getattr(error, 'strerror', None) or error}") from error
        return index

    def _damaged(self, reason: str) -> TrainprobeError:
        return TrainprobeError(f"the checkpoint {self.folder} is damaged ({reason}); copy it again, or move it away")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights. The optimizer's state for one is named WEIGHT:STATE."""
        stops = {
            name: [piece.stop for piece in pieces] for name, pieces in self.index.tensors.items() if ":" not in name
        }
        return {name: tuple(map(max, zip(*stops[name], strict=False))) for name in stops}

    def read(self, name: str, region: Region) -> Values:
        """Any part of a tensor, from the pieces that overlap it."""
        values, covered = np.empty(shape_of(region), np.float32), 0
        for piece in self.index.tensors.get(name, ()):
            bounds = list(zip(region, piece.start, piece.stop, strict=False))
            overlap = [(max(part.start, start), min(part.stop, stop)) for part, start, stop in bounds]
            if all(start < stop for start, stop in overlap):
                here = tuple(
                    slice(a - part.start, b - part.start) for (a, b), part in zip(overlap, region, strict=False)
                )
                there = tuple(slice(a - start, b - start) for (a, b), start in zip(overlap, piece.start, strict=False))
                values[here] = self._read_piece(name, piece)[there]
                covered += math.prod(shape_of(here))
        if covered != values.size:
            raise self._damaged(f"its pieces do not cover {name}")
        return values

    def _read_piece(self, name: str, piece: Piece) -> Values:
        try:
            with safe_open(os.path.join(self.folder, piece.file), "np") as file:
                values: Values = file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise self._damaged(f"{piece.file}: {error}") from error
        if zlib.crc32(values.data) != piece.crc32 or values.shape != shape_of(
            tuple(map(slice, piece.start, piece.stop))
        ):
            raise self._damaged(f"{name} in {piece.file} has changed since it was written")
        return values
