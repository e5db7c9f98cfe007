"""The cost of the monitor, beside msprobe's at the same interval. Needs a quiet machine.

Three jobs stay up and take turns of one step, so that they share the machine's moods. Two processes can differ for
good, by where their memory lies, so `turns` switches the monitor on and off in one.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks import peer
from trainprobe.store.folder import open_folder
from trainprobe.store.run.metrics import MetricsReader

STEPS = {"gpt2": 40, "tiny": 100}
MEMORY_STEPS, ROUNDS = 10_000, 24
# glibc would hand each large tensor back to the kernel, and the page faults would drown a difference of 3%.
STEADY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 36), "MALLOC_MMAP_MAX_": "0"}


def start(model: str, tool: str, scratch: pathlib.Path, environment: dict[str, str]) -> subprocess.Popen:
    job = ["-m", "benchmarks.monitoring_job", model, tool, str(scratch)]
    wrapper = [sys.executable, "-m", "trainprobe", "monitor", "-o", str(scratch / "run"), "--recordings", "0"]
    command = {"trainprobe": [*wrapper, sys.executable], "msprobe": [peer.PYTHON]}.get(tool, [sys.executable])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *job], env={**os.environ, **environment}, **pipes)


def take(job: subprocess.Popen, steps: int) -> dict[str, float]:
    print(steps, file=job.stdin, flush=True)
    return json.loads(next(line for line in job.stdout if line.startswith("RESULT")).removeprefix("RESULT"))


def with_interval(times: np.ndarray, plain: np.ndarray) -> str:
    draws = np.random.default_rng(0).integers(len(times) // 10, size=(2000, len(times) // 10))
    cycles = [seconds.reshape(-1, 10) for seconds in (times, plain)]  # each of the ten places is drawn apart
    ours, theirs = (sum(own[np.roll(draws, place, 0), place].sum(1) for place in range(10)) for own in cycles)
    return "{:.3f} ({:.3f}–{:.3f})".format(times.sum() / plain.sum(), *np.quantile(ours / theirs, [0.025, 0.975]))


def measure(model: str, scratch: pathlib.Path) -> dict[str, str]:
    jobs = {tool: start(model, tool, scratch, STEADY) for tool in ("plain", "trainprobe", "msprobe")}
    for job in jobs.values():
        take(job, 2)  # the first steps make the optimizer's state, and find the model
    seconds = {tool: np.zeros(STEPS[model]) for tool in jobs}
    for step in range(STEPS[model]):
        for tool in np.roll(list(jobs), step):
            seconds[tool][step] = take(jobs[tool], 1)["seconds"]
    for job in jobs.values():
        job.communicate()
    assert any(scratch.glob("msprobe/**/*.csv")), "msprobe wrote nothing"
    frames = list(MetricsReader(open_folder(scratch / "run/rank0")).frames())[2:]
    own = np.array([frame.number("seconds.monitor") for frame in frames])
    plain, added = seconds["plain"], {tool: (times - seconds["plain"]).mean() for tool, times in seconds.items()}
    return {
        "Plain step": f"{plain.mean():.3g} s",
        "Monitored / plain": with_interval(seconds["trainprobe"], plain),
        "The same, from the time spent inside the monitor": f"{1 + own.mean() / plain.mean():.3f}",
        "msprobe / plain": with_interval(seconds["msprobe"], plain),
        "Added time / msprobe's": f"{added['trainprobe'] / added['msprobe']:.2f}",
        "The same, from the time spent inside": f"{own.mean() / added['msprobe']:.2f}",
    }


def turns(scratch: pathlib.Path) -> None:
    job = start("gpt2", "turns", scratch, STEADY)
    rounds = [take(job, 1) for _ in range(ROUNDS + 1)][1:]
    job.communicate()
    ours = np.array([0.9 * own["ordinary"] + 0.1 * own["sample"] for own in rounds])
    plain = np.array([own["plain"] for own in rounds])
    draws = np.random.default_rng(0).integers(ROUNDS, size=(2000, ROUNDS))
    low, high = np.quantile(ours[draws].sum(1) / plain[draws].sum(1), [0.025, 0.975])
    print(f"Monitored / plain, in one process: {ours.sum() / plain.sum():.3f} ({low:.3f}–{high:.3f})")


def memory(scratch: pathlib.Path) -> None:
    job = start("tiny", "trainprobe", scratch, {"OMP_NUM_THREADS": "1"})
    sizes = [take(job, MEMORY_STEPS // 10)["memory"] / 1e6 for _ in range(10)]
    job.communicate()
    run = sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
    print(f"MB after each {MEMORY_STEPS // 10:,} steps:", *(f"{size:.1f}" for size in sizes), f"; run {run / 1e6:.1f}")


def main() -> None:
    for name in sys.argv[1:] or [*STEPS, "turns", "memory"]:
        with tempfile.TemporaryDirectory() as scratch:
            if name in ("turns", "memory"):
                {"turns": turns, "memory": memory}[name](pathlib.Path(scratch))
            else:
                print(name, json.dumps(measure(name, pathlib.Path(scratch)), indent=1, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
