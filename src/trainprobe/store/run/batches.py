"""A saved batch: safetensors of raw bytes, with the passes that use them as JSON in its metadata."""

from __future__ import annotations

import json
import struct
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from trainprobe.errors import TrainprobeError
from trainprobe.store import checksums
from trainprobe.store.folder import Folder
from trainprobe.store.run.manifest import damaged

Blobs = dict[str, NDArray[np.uint8]]


def file_name(step: int) -> str:
    return f"batch{step}.safetensors"


def write_batch(worker: Folder, step: int, passes: list[Any], blobs: Blobs) -> None:
    metadata = {"passes": json.dumps(passes), **checksums.UNSEALED}
    worker.write(file_name(step), checksums.seal(safetensors.numpy.save(blobs, metadata)), is_private=True)


def read_batch(worker: Folder, step: int) -> tuple[list[Any], Blobs]:
    name = file_name(step)
    if not worker.exists() or name not in worker.names():
        saved = [own for own in (worker.names() if worker.exists() else ()) if own.startswith("batch")]
        remedy = f"it has {', '.join(saved)}" if saved else "monitor the job with --save-batch"
        raise TrainprobeError(f"{worker.path} has no batch of step {step}; {remedy}")
    try:
        data = checksums.checked(worker.read(name))
        blobs = safetensors.numpy.load(data)
        header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
        return list(json.loads(header["__metadata__"]["passes"])), blobs
    except (OSError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise damaged(worker, name, error) from error
