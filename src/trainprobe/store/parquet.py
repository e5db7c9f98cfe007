"""Parquet files that carry their own checksum: the monitor's metrics, and the tables of `memory`."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainprobe.store import checksums
from trainprobe.store.folder import Folder


def column(values: Any, kind: Any) -> Any:
    try:
        return pa.array(values, kind)
    except UnicodeError:  # a path that is not valid UTF-8
        return pa.array([value and value.encode(errors="replace").decode() for value in values], kind)


def write_table(folder: Folder, name: str, table: Any, **options: Any) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(checksums.UNSEALED), sink, compression="zstd", **options)
    folder.write(name, checksums.seal(sink.getvalue().to_pybytes()))


def read_table(folder: Folder, name: str, max_rows: int) -> Any:
    """Raises OSError, ValueError or one of Arrow's errors."""
    file = pq.ParquetFile(pa.BufferReader(checksums.checked(folder.read(name))))
    if file.metadata.num_rows > max_rows:
        raise ValueError(f"over {max_rows:,} rows")
    return file.read(use_threads=False)
