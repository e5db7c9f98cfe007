"""The time and memory of `compare` up to a million calls, all in one step, which is the hardest case.

The runs are a real healthy pair's first step, repeated as micro-steps. The target also logs, so the two
differ in their calls and must be aligned.
"""

import multiprocessing
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor


def record_pair(scratch: pathlib.Path) -> list[pathlib.Path]:
    from tests.suite.scoring import Recordings
    from tests.suite.training import Job

    def log(model):
        model.model.norm.register_forward_hook(lambda module, inputs, output: output.abs().max().item() and None)

    job, recordings = Job("llama", steps=1), Recordings(scratch)
    return [recordings.of(job), recordings.of(job.but(other_rounding=True, edit=log))]


def repeat(source: pathlib.Path, destination: pathlib.Path, times: int) -> None:
    import json
    import zlib

    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    def shifted(table, offsets):
        for name, offset in offsets.items():
            column = table[name].combine_chunks()
            values = column.values if pa.types.is_list(column.type) else column
            values = pc.if_else(pc.less(values, 0), values, pc.add(values, pa.scalar(offset, pa.int32())))
            column = pa.ListArray.from_arrays(column.offsets, values) if pa.types.is_list(column.type) else values
            table = table.set_column(table.schema.get_field_index(name), name, column)
        return table

    step = shutil.copytree(source, destination) / "rank0/step0"
    calls, tensors = (pq.read_table(step / f"{name}.parquet") for name in ("calls", "tensors"))
    copies = {"calls": [], "tensors": []}
    for n in range(times):
        call, tensor = n * len(calls), n * len(tensors)
        offsets = {"call": call, "parent": call, "forward": call, "inputs": tensor, "outputs": tensor, "micro_step": n}
        copies["calls"].append(shifted(calls, offsets))
        copies["tensors"].append(shifted(tensors, {"call": call, "tensor": tensor}))
    marker = json.loads((step / "step.json").read_text()) | {"calls": times * len(calls)}
    for name, tables in copies.items():
        pq.write_table(pa.concat_tables(tables), step / f"{name}.parquet", row_group_size=1 << 16)
        marker["crc32"][f"{name}.parquet"] = zlib.crc32((step / f"{name}.parquet").read_bytes())
    del marker["checksum"]
    (step / "step.json").write_text(json.dumps(marker))


def aside(function, *args):
    """A child's peak memory starts from its parent's, so this process stays small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    import json

    print("| Calls in each run | Time | Per call | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        sources = aside(record_pair, scratch)
        each = json.loads((sources[0] / "rank0/step0/step.json").read_text())["calls"]
        for size in map(int, sys.argv[1:] or (10_000, 100_000, 1_000_000)):
            times, runs = -(-size // each), [scratch / f"{side}{size}" for side in ("bench", "target")]
            for source, run in zip(sources, runs, strict=True):
                aside(repeat, source, run, times)
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", "trainprobe", "compare", *runs], stdout=sys.stderr)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, calls = time.perf_counter() - start, times * each
            assert status == 0
            print(
                f"| {calls:,} | {seconds:.1f} s | {seconds / calls * 1e6:.0f} µs | {usage.ru_maxrss / 2**20:.2f} GB |"
            )


if __name__ == "__main__":
    main()
