"""The time and memory of `compare` as the ranks grow, in local processes and on a Dask cluster of two workers.

The ranks are copies of a real tensor-parallel pair, with 50,000 calls each. The last pair has a planted fault.
"""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

from benchmarks.scaling import aside

CALLS = 50_000
FAULT = "layers.1.mlp.fc1"


def _record(folder, jobs, passes):
    from tests.layouts import megatron

    megatron.BATCH = passes
    megatron.record_all(folder, {name: (job, {"steps": 0}) for name, job in jobs.items()}, steps=1)


def record_sources(folder: pathlib.Path) -> int:
    from tests.layouts.megatron import Job
    from tests.runs import marker
    from tests.train.ranks import on_ranks

    on_ranks(2, _record, folder, {"probe": Job(tp=2, micro_batches=20)}, 20)
    passes = -(-CALLS * 21 // marker(folder / "probe")["calls"])
    bugs = {"bench": "", "healthy": "rounding", "faulty": "corrupt"}
    jobs = {name: Job(tp=2, micro_batches=passes, bug=bug, where=FAULT) for name, bug in bugs.items()}
    on_ranks(2, _record, folder, jobs, passes)
    on_ranks(1, _record, folder, {"single": Job(micro_batches=passes)}, passes)
    return marker(folder / "bench")["calls"]


def generate(run: pathlib.Path, ranks: int, source: pathlib.Path, last_pair: pathlib.Path) -> pathlib.Path:
    run.mkdir()
    shutil.copy(source / "run.json", run)
    for rank in range(ranks):
        origin, folder = (last_pair if rank >= ranks - 2 else source) / f"rank{rank % 2}", run / f"rank{rank}"
        shutil.copytree(origin / "step0", folder / "step0", copy_function=os.link)
        worker = json.loads((origin / "worker.json").read_text()) | {"rank": rank, "world_size": ranks}
        del worker["checksum"]
        (folder / "worker.json").write_text(json.dumps(worker))
    return run


def measure(*words) -> tuple[float, float, dict]:
    """Processor seconds of the command and its pool, the largest process in GB, and the result."""
    command = [sys.executable, "-m", "trainprobe", "compare", "--json", *words]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, json.loads(output)


def main() -> None:
    from tests.layouts.cluster import dask_cluster

    counts = list(map(int, sys.argv[1:] or (16, 64, 256)))
    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        print(f"{aside(record_sources, scratch):,} calls in each rank\n")
        print("| Against | Ranks | Processor time | Per rank | Largest process |\n|---|---|---|---|---|")
        for ranks in counts:
            bench = generate(scratch / f"bench{ranks}", ranks, scratch / "bench", scratch / "bench")
            target = generate(scratch / f"target{ranks}", ranks, scratch / "healthy", scratch / "faulty")
            for label, other in (("One process", scratch / "single"), ("The same layout", bench)):
                seconds, memory, result = measure(other, target)
                assert (result["origin"]["module"], result["origin"]["rank"]) == (FAULT, ranks - 1), result["origin"]
                print(
                    f"| {label} | {ranks} | {seconds:.0f} s | {seconds / ranks:.2f} s | {memory:.2f} GB |", flush=True
                )
                if ranks == counts[-1]:
                    with dask_cluster(scratch) as address:
                        is_same = measure(other, target, "--cluster", address)[2] == result
                    print(
                        f"| {label}, on Dask | {ranks} | {'the same' if is_same else 'ANOTHER'} result | | |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
