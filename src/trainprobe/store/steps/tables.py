"""Writing a step's Parquet tables and its marker."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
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
from trainprobe.store.run.schema import CallRow, Role, TensorRow
from trainprobe.store.run.writer import write_json
from trainprobe.store.steps.point import point_of
from trainprobe.store.steps.sharding import Shard, marginal_table, outline_of
from trainprobe.store.steps.tokens import Concealed

STATISTICS = ("norm", "absmax", "nans", "infs", "extremes", "pattern")
_ROLES = {role: role.name.lower() for role in Role}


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
    by_tensor = by_tensor.append_column("bits", [bits := stored.hidden_bits(bits)])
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
    point = point_of(calls, stored.tensors, fingerprints, np.where(bits != 0, bits, digests))
    tables = {"calls": len(calls), "salt": stored.salt, "has_digests": True, "crc32": checksums}
    write_json(folder, schema.MARKER, {**marker, **tables, **point, **layout})


def _texts(values: list[str]) -> Any:
    return parquet.column(values, pa.string())


def _columns(rows: Sequence[Any], names: Sequence[str]) -> dict[str, list[Any]]:
    return {name: list(map(operator.attrgetter(name), rows)) for name in names}


@functools.lru_cache(maxsize=4096)
def _joined_names(*names: str) -> str:
    return ",".join(name.replace(",", ";") for name in names)


@functools.lru_cache(maxsize=4096)
def _shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _call_table(calls: list[CallRow]) -> Any:
    own, redactor = _columns(calls, [field.name for field in dataclasses.fields(CallRow)]), Redactor()
    sites = list(zip(own["file"], own["line"], strict=True))
    sources = {site: redactor.source_line(*site) for site in set(sites)}
    columns = {"call": pa.array(np.arange(len(calls), dtype=np.int32))}
    for name in ("kind", "phase", "op", "module", "file", "args", "replay"):
        columns[name] = _texts(own[name])
    columns["source"] = _texts([sources[site] for site in sites])
    for name in ("line", "parent", "forward", "micro_step"):
        columns[name] = pa.array(own[name], pa.int32())
    for name in ("inputs", "outputs"):
        columns[name] = pa.array(own[name], pa.list_(pa.int32()))
    for name in ("input_names", "output_names"):
        columns[name] = _texts(list(itertools.starmap(_joined_names, own[name])))
    columns["random_state"] = pa.array(own["random_state"], pa.int64())
    return pa.table(columns)


def _tensor_table(tensors: list[TensorRow], fingerprints: NDArray[np.float32], digests: NDArray[np.int64]) -> Any:
    sketches = pa.array(np.ascontiguousarray(fingerprints[:, : fingerprint.SKETCH]).reshape(-1))
    own = _columns(tensors, ("call", "role", "name", "dtype", "shape", "requires_grad", "whole"))
    return pa.table(
        {
            "tensor": pa.array(np.arange(len(tensors), dtype=np.int32)),
            "call": pa.array(own["call"], pa.int32()),
            "role": _texts([_ROLES[role] for role in own["role"]]),
            "name": _texts(own["name"]),
            "dtype": _texts(own["dtype"]),
            "shape": _texts(list(map(_shape_text, own["shape"]))),
            "requires_grad": pa.array(np.array(own["requires_grad"], np.int8)),
            "whole": _texts(own["whole"]),
            "sketch": pa.FixedSizeListArray.from_arrays(sketches, fingerprint.SKETCH),
            **{
                name: pa.array(np.ascontiguousarray(fingerprints[:, column]))
                for column, name in enumerate(STATISTICS, fingerprint.SKETCH)
            },
            "digest": pa.array(digests),
        }
    )
