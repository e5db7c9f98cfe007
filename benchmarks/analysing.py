"""`trainprobe analyze` beside its peers, and as traces and ranks grow.

python -m benchmarks.analysing peer TRACE...     Holistic Trace Analysis, on each Kineto trace and on 8 ranks of it
python -m benchmarks.analysing ascend FOLDER     msprof-analyze, on a folder of *_ascend_pt folders
python -m benchmarks.analysing large [TRACE]     2 GB of one rank
python -m benchmarks.analysing ranks [TRACE]     4 to 64 ranks, here and on a Dask cluster

Without a TRACE, a simulated one is used. Times are of the whole command, with an empty cache unless said.
"""

import compileall
import gzip
import json
import os
import pathlib
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.trace_agreement import PEERS, ROOT

ROUNDS = 3


def timed(command: list, cache: pathlib.Path | None = None) -> tuple[float, float]:
    """Seconds, and the largest process in GB."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"TRAINPROBE_CACHE": str(cache or empty)}
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    assert os.waitstatus_to_exitcode(status) in ((0, 1) if "trainprobe" in command else (0,)), command
    return seconds, usage.ru_maxrss / 2**20


def ours(*words: object) -> list:
    return [sys.executable, "-m", "trainprobe", "analyze", *map(str, words)]


def side_by_side(name: str, own: list, peer: list) -> None:
    rounds = [(timed(own)[0], timed(peer)[0]) for _ in range(ROUNDS)]
    mine, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{name:<60}{mine:6.2f} s against {theirs:6.2f} s: {theirs / mine:.1f} times as fast", flush=True)


def text_of(trace: str | None) -> bytes:
    if trace is None:
        from tests.profiling.simulated import healthy

        return healthy(0, 2, steps=200).kineto_text().encode()
    data = pathlib.Path(trace).read_bytes()
    return gzip.decompress(data) if trace.endswith(".gz") else data


def write_ranks(folder: pathlib.Path, text: bytes, count: int) -> pathlib.Path:
    folder.mkdir()
    for rank in range(count):
        own = re.sub(rb'"rank": ?\d+', b'"rank": %d' % rank, text, count=1)
        (folder / f"rank{rank}.json.gz").write_bytes(gzip.compress(own, 3))
    return folder


def peer(scratch: pathlib.Path, *traces: str) -> None:
    for number, trace in enumerate(traces or [None]):
        text = text_of(trace)
        for count in (1, 8):
            folder = write_ranks(scratch / f"{number}-{count}", text, count)
            name = f"{os.path.basename(trace or 'simulated')[:35]}, {count} × {len(text) / 1e6:.0f} MB"
            command = [PEERS / "python", ROOT / "benchmarks/trace_peer.py", folder, "--idle"]
            side_by_side(name, ours(folder), command)


def ascend(scratch: pathlib.Path, folder: str) -> None:
    copy = shutil.copytree(folder, scratch / "profile")  # the peer writes into it
    first, second = sorted(copy.glob("*_ascend_pt"))[:2]
    tool, out = PEERS / "msprof-analyze", ["-o", scratch / "out", "--force"]
    (scratch / "out").mkdir()
    side_by_side("cluster", ours(copy), [tool, "cluster", "-d", copy, *out])
    side_by_side("advisor", ours(copy), [tool, "advisor", "all", "-d", copy, *out])
    side_by_side("compare", ours(first, "--against", second), [tool, "compare", "-d", first, "-bp", second, *out])


def write_large(path: str, trace: str = "", count: int = 0) -> None:
    """The trace again and again, each time later and with other numbers, up to 2 GB or a count of slices."""
    content = json.loads(text_of(trace or None))
    events = [event for event in content.pop("traceEvents") if event.get("ts") and event.get("cat") != "Trace"]
    period = int(max(e["ts"] + e.get("dur", 0) for e in events) - min(e["ts"] for e in events if e["ph"] == "X")) + 1
    with open(path, "w") as file:
        file.write(json.dumps(content)[:-1] + ', "traceEvents": [\n{"ph": "M"}')
        slices, written = sum(event["ph"] == "X" for event in events), 0
        while written < count if count else file.tell() < 2e9:
            written += slices
            file.write(",\n" + json.dumps(events)[1:-1])
            for event in events:
                event["ts"] += period
                for name in {"correlation", "Sequence number"} & event.get("args", {}).keys():
                    event["args"][name] += 10**7
                if event["name"].startswith("ProfilerStep#"):
                    event["name"] = f"ProfilerStep#{int(event['name'][13:]) + 1000}"
        file.write("]}")


def large(scratch: pathlib.Path, *trace: str) -> None:
    path, cache = scratch / "large.json", scratch / "cache"
    # In another process: a child's peak memory starts at its parent's.
    script = "import sys, benchmarks.analysing as module; module.write_large(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, path, *trace], check=True)
    print(f"{path.stat().st_size / 1e9:.2f} GB")
    for name, words in [("first", []), ("again", []), ("as JSON", ["--json"]), ("other steps", ["--steps", "0-1999"])]:
        print("{:<12}{:6.2f} s {:6.2f} GB".format(name, *timed(ours(path, *words), cache)), flush=True)


def ranks(scratch: pathlib.Path, trace: str | None = None) -> None:
    from distributed import LocalCluster

    text, options = text_of(trace), {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, env={"TRAINPROBE_CACHE": "off"}, **options) as cluster:
        for count in (4, 16, 64):
            folder, cache = write_ranks(scratch / str(count), text, count), scratch / f"cache{count}"
            first, again = timed(ours(folder), cache)[0], timed(ours(folder), cache)[0]
            remote = timed(ours(folder, "--cluster", cluster.scheduler_address))[0]
            print(f"{count:>3} ranks {first:6.2f} s, again {again:5.2f} s, on the cluster {remote:6.2f} s", flush=True)


if __name__ == "__main__":
    compileall.compile_dir(ROOT / "src", quiet=1)  # as an installed package is, and the peers are
    with tempfile.TemporaryDirectory() as temporary:
        {"peer": peer, "ascend": ascend, "large": large, "ranks": ranks}[sys.argv[1]](
            pathlib.Path(temporary), *sys.argv[2:]
        )
