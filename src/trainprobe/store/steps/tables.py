"""Writing a step's Parquet tables and its marker."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from trainprobe.common.redaction import Redactor
from trainprobe.numerics import fingerprint
from trainprobe.numerics.fingerprint import Fingerprinted
from trainprobe.store import parquet
from trainprobe.store.folder import Folder
from trainprobe.store.run import schema
from trainprobe.store.run.schema import CallRow, TensorRow
from trainprobe.store.run.writer import write_json
from trainprobe.store.steps.sharding import Shard, marginal_table, outline_of
from trainprobe.store.steps.tokens import Concealed

STATISTICS = ("norm", "absmax", "nans", "infs", "extremes", "pattern")


def write_step(
    folder: Folder,
    calls: list[CallRow],
    tensors: list[TensorRow],
    fingerprinted: Fingerprinted,
    marker: dict[str, Any],
    shards: Sequence[Shard] = (),
) -> None:
    """The marker goes last: it makes the step exist."""
    fingerprints, digests, bits, marginals = fingerprinted
    checksums, stored = {}, Concealed(calls, tensors, fingerprints, digests, marginals)
    by_tensor = _tensor_table(stored.tensors, fingerprints, digests).append_column("coded", [stored.is_coded])
    if bits.any():
        by_tensor = by_tensor.append_column("bits", [stored.hidden_bits(bits)])
    for name, table in (
        (schema.CALLS, _call_table(stored.calls)),
        (schema.TENSORS, by_tensor),
        (schema.MARGINALS, marginal_table(stored.marginals)),
    ):
        sink = pa.BufferOutputStream()
        repetitive = [field.name for field in table.schema if field.type == pa.string()]
        pq.write_table(table, sink, compression="zstd", use_dictionary=repetitive, write_statistics=False)
        data = sink.getvalue().to_pybytes()
        folder.write(name, data)
        checksums[name] = zlib.crc32(data)
    layout = {"outline": vars(outline_of(calls, tensors, shards)), "shards": [vars(shard) for shard in shards]}
    write_json(
        folder, schema.MARKER, {**marker, "calls": len(calls), "salt": stored.salt, "crc32": checksums, **layout}
    )


def _texts(values: list[str]) -> Any:
    return parquet.column(values, pa.string())


def _call_table(calls: list[CallRow]) -> Any:
    redactor = Redactor()
    sources = {site: redactor.source_line(*site) for site in {(call.file, call.line) for call in calls}}
    columns = {"call": pa.array(np.arange(len(calls), dtype=np.int32))}
    for name in ("kind", "phase", "op", "module", "file", "args", "replay"):
        columns[name] = _texts([getattr(call, name) for call in calls])
    columns["source"] = _texts([sources[call.file, call.line] for call in calls])
    for name in ("line", "parent", "forward", "micro_step"):
        columns[name] = pa.array([getattr(call, name) for call in calls], pa.int32())
    for name in ("inputs", "outputs"):
        columns[name] = pa.array([getattr(call, name) for call in calls], pa.list_(pa.int32()))
    for name in ("input_names", "output_names"):
        columns[name] = _texts([",".join(n.replace(",", ";") for n in getattr(call, name)) for call in calls])
    columns["random_state"] = pa.array([call.random_state for call in calls], pa.int64())
    return pa.table(columns)


def _tensor_table(tensors: list[TensorRow], fingerprints: NDArray[np.float32], digests: NDArray[np.int64]) -> Any:
    sketches = pa.array(np.ascontiguousarray(fingerprints[:, : fingerprint.SKETCH]).reshape(-1))
    return pa.table(
        {
            "tensor": pa.array(np.arange(len(tensors), dtype=np.int32)),
            "call": pa.array([tensor.call for tensor in tensors], pa.int32()),
            "role": _texts([tensor.role.name.lower() for tensor in tensors]),
            "name": _texts([tensor.name for tensor in tensors]),
            "dtype": _texts([tensor.dtype for tensor in tensors]),
            "shape": _texts(["x".join(map(str, tensor.shape)) for tensor in tensors]),
            "requires_grad": pa.array([int(tensor.requires_grad) for tensor in tensors], pa.int8()),
            "whole": _texts([tensor.whole for tensor in tensors]),
            "sketch": pa.FixedSizeListArray.from_arrays(sketches, fingerprint.SKETCH),
            **{
                name: pa.array(np.ascontiguousarray(fingerprints[:, column]))
                for column, name in enumerate(STATISTICS, fingerprint.SKETCH)
            },
            "digest": pa.array(digests),
        }
    )
