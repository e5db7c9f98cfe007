"""A folder of torch.distributed.checkpoint: an index, and each shard as torch.save would write it."""

from __future__ import annotations

import functools
import math
import os
from typing import Any

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.formats.checkpoints.pickles import Reader
from trainprobe.formats.checkpoints.stored import MAX_INDEX_BYTES, Array, Tensors, decode, read_span, reading, stored
from trainprobe.formats.checkpoints.torch_files import read_torch

INDEX = ".metadata"
_Chunk = tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]  # its offsets, its sizes, and where it is stored


def read_distributed(folder: str) -> Tensors:
    path = os.path.join(folder, INDEX)
    with reading(path), open(path, "rb") as file:
        if os.path.getsize(path) > MAX_INDEX_BYTES:
            raise ValueError(f"it is larger than {MAX_INDEX_BYTES >> 20} MiB")
        index = Reader(file, path).next_object().state
        places = {(key.state["fqn"], key.state.get("offset")): at.state for key, at in index["storage_data"].items()}
        if any(place.get("transform_descriptors") for place in places.values()):
            raise TrainprobeError(f"{folder} is compressed or transformed; save it with no stream extension")
        tensors = {}
        for name, entry in index["state_dict_metadata"].items():
            if "chunks" in (entry.state or ()):  # the others are pickled objects
                shape, properties = entry.state["size"], entry.state["properties"].state
                dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
                bounds = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry.state["chunks"]]
                chunks = [(start, sizes, places[name, start]) for start, sizes in bounds if 0 not in sizes]
                if sum(math.prod(sizes) for _, sizes, _ in chunks) != math.prod(shape):
                    raise ValueError(f"its shards do not cover {name}")
                tensors[str(name)] = stored(
                    path, shape, dtype, functools.partial(_assemble, folder, shape, dtype, chunks)
                )
        return tensors


def _assemble(folder: str, shape: tuple[int, ...], dtype: str, chunks: list[_Chunk]) -> Array:
    values = np.zeros(shape, decode(b"", dtype).dtype)
    for offsets, sizes, place in chunks:
        if os.path.basename(place["relative_path"]) != place["relative_path"]:
            raise ValueError("a shard lies outside its folder")
        path = os.path.join(folder, place["relative_path"])
        with reading(path), open(path, "rb") as file:
            (shard,) = read_torch(path, read_span(file, place["offset"], place["length"])).values()
            region = tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
            values[region] = shard.read().reshape(sizes)
    return values
