"""The cost of being watched, and of watching.

python -m benchmarks.watching cost     GPT-2 small with a watcher and a scraper, against plain, in one process
python -m benchmarks.watching ranks    10,000 simulated ranks that report once a second, on one core
"""

import contextlib
import multiprocessing
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request

import msgspec
import numpy as np
import psutil

from tests.watching.simulated import heartbeat, pace
from trainprobe.store.folder import Folder
from trainprobe.store.run.metrics import MetricsReader
from trainprobe.store.run.replacing import Share
from trainprobe.store.run.writer import create_run

ROUNDS, STEPS = 20, 2
RANKS, SECONDS, STRAGGLER = 10_000, 120, 7777


def watcher(run: pathlib.Path, *words: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "trainprobe", "watch", str(run), *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def heartbeat_seconds() -> float:
    threads = (thread for thread in threading.enumerate() if thread.name == "trainprobe-heartbeat")
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def cost(scratch: pathlib.Path) -> None:
    """The watcher runs all along, as it would on another machine; what is switched is the job's side."""
    import torch

    import trainprobe
    from tests.memory.models import gpt2

    model, batch = gpt2(512)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def steps(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            model(**batch()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - began

    def scrape(url: str) -> None:
        with contextlib.suppress(OSError):
            while urllib.request.urlopen(url).read():
                time.sleep(5)

    run, times, inside, outside = scratch / "run", np.zeros((ROUNDS, 2)), [], None
    steps(2)
    for turn in range(ROUNDS):
        for is_watched in (turn % 2, 1 - turn % 2):
            watched = trainprobe.monitor(run, light=True, recordings=0, overwrite=True)
            with watched if is_watched else contextlib.nullcontext():
                steps(1)
                if is_watched and outside is None:
                    outside = watcher(run, "--serve", "0", "--patience", "1000")
                    threading.Thread(target=scrape, args=[outside.stderr.readline().split()[-1]], daemon=True).start()
                beating = heartbeat_seconds()
                times[turn, is_watched] = steps(STEPS)
                beating = heartbeat_seconds() - beating
                if is_watched:
                    frames = list(MetricsReader(Folder(f"{run}/rank0")).frames())[1:]
                    inside.append(sum(frame.number("seconds.monitor") for frame in frames) + beating)
    outside.kill()
    draws = times[np.random.default_rng(0).integers(ROUNDS, size=(2000, ROUNDS))].sum(1)
    low, high = np.quantile(draws[:, 1] / draws[:, 0], [0.025, 0.975])
    plain, watched = times.sum(0)
    print(f"plain {plain / ROUNDS / STEPS:.2f} s; watched {watched / plain:.3f} times ({low:.3f} to {high:.3f})")
    print(f"from the time in the monitor and in the heartbeat's thread: {1 + sum(inside) / plain:.4f}")


def report(run: pathlib.Path, core: int) -> None:
    os.sched_setaffinity(0, {core})
    for beat in range(SECONDS + 5):
        began, is_late = time.monotonic(), beat > SECONDS / 2
        for rank in range(RANKS):
            own = pace() if not is_late else pace(1.4, 0.1) if rank == STRAGGLER else pace(0.9, 0.6)
            state = "finished" if beat == SECONDS + 4 else "running"
            with open(f"{run}/rank{rank}/next", "wb", buffering=0) as file:
                file.write(msgspec.json.encode(heartbeat(rank, beat, RANKS, pace=own, state=state)))
            os.replace(f"{run}/rank{rank}/next", f"{run}/rank{rank}/pulse.json")
        time.sleep(max(0, began + 1 - time.monotonic()))


def ranks(scratch: pathlib.Path) -> None:
    create_run(Folder(str(scratch)), {"monitor": {"is_light": True}}, overwrite=False, share=Share())
    for rank in range(RANKS):
        (scratch / f"rank{rank}").mkdir()
    cores, began = sorted(os.sched_getaffinity(0)), time.monotonic()
    reporter = multiprocessing.Process(target=report, args=(scratch, cores[0]))
    reporter.start()
    os.sched_setaffinity(0, {cores[-1]})
    child = watcher(scratch)
    process, sizes = psutil.Process(child.pid), []
    process.cpu_percent()
    loads = []
    for _ in range(SECONDS // 10):
        time.sleep(10)
        sizes.append(process.memory_info().rss / 1e6)
        loads.append(process.cpu_percent())
    output = child.communicate()[0]
    reporter.join()
    print(f"{RANKS * (SECONDS + 5) / (time.monotonic() - began):,.0f} heartbeats a second were written")
    print(f"the watcher takes {statistics.median(loads):.0f}% of a core; MB:", *(f"{size:.0f}" for size in sizes))
    print(*(line for line in output.splitlines() if "[" in line), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        {"cost": cost, "ranks": ranks}[sys.argv[1]](pathlib.Path(folder))
