"""The cost of recording and comparing, beside msprobe. Needs a quiet machine, and 30 GB of scratch disk."""

import json
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import peer

TRAINPROBE = [sys.executable, "-m", "trainprobe"]
ROUNDS = {"gpt2": 11, "tiny": 25}


def workload(*words, prefix=(sys.executable,)) -> dict:
    command = [*map(str, prefix), "-m", "benchmarks.workload", *map(str, words)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    result = json.loads(output.rpartition("\nRESULT")[2].splitlines()[0])
    print(*words[:2], result, file=sys.stderr, flush=True)
    return result


def median_of(result: dict, kind: str, combine) -> float:
    """Over the rounds, each against the plain step beside it."""
    return statistics.median(map(combine, result[kind], result["plain"]))


def timed(command: list, repeats: int) -> float:
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        durations.append(time.perf_counter() - start)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    return statistics.median(durations)


def size_of(folder: pathlib.Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def measure(model: str, scratch: pathlib.Path) -> dict[str, str]:
    ours = workload(model, "trainprobe", scratch / "ours", "--rounds", ROUNDS[model])
    theirs = workload(model, "statistics", scratch / "theirs", "--rounds", ROUNDS[model], prefix=[peer.PYTHON])
    for kind in ("plain", "recorded"):
        del theirs[kind][0]  # its first round warms up
    plain = workload(model, "none", scratch)
    peaks = []
    for name, epsilon in (("bench", 1e-5), ("target", 1e-6)):
        prefix = [*TRAINPROBE, "record", "-o", scratch / name, "--steps", "1", sys.executable]
        peaks.append(workload(model, "none", scratch, "--epsilon", epsilon, prefix=prefix)["peak"])
    other = workload(model, "statistics", scratch / "other", "--epsilon", 1e-6, prefix=[peer.PYTHON])
    workload(model, "tensor", scratch / "whole", prefix=[peer.PYTHON])
    run, dump = size_of(scratch / "bench"), size_of(scratch / "whole")
    shutil.rmtree(scratch / "whole")
    dumps = peer.dump_of(scratch / "other", 1), peer.dump_of(scratch / "theirs", 1)
    compare = timed([*TRAINPROBE, "compare", scratch / "bench", scratch / "target"], 3)
    report = timed([*TRAINPROBE, "compare", scratch / "bench", scratch / "target", "-o", scratch / "report"], 3)
    their_compare = timed([peer.COMMAND, "compare", "-tp", dumps[0], "-gp", dumps[1], "-o", scratch / "out"], 3)
    added, their_added = (median_of(result, "recorded", float.__sub__) for result in (ours, theirs))
    ratio, their_ratio = (median_of(result, "recorded", float.__truediv__) for result in (ours, theirs))
    return {
        "Plain step": f"{statistics.median(ours['plain']):.3g} s",
        "Recorded step / plain step": f"{ratio:.2f} (msprobe {their_ratio:.2f})",
        "The next recorded step / plain step": f"{median_of(ours, 'second', float.__truediv__):.2f}",
        "Added time / msprobe's": f"{added / their_added:.2f} ({added:.3g} s, {their_added:.3g} s)",
        "Step outside `--steps` / plain step": f"{median_of(ours, 'outside', float.__truediv__):.3f}",
        "The job's first step / plain step": f"{median_of(ours, 'first', float.__truediv__):.2f}",
        "Plain steps, fastest and slowest": f"{min(ours['plain']):.3g} s, {max(ours['plain']):.3g} s",
        "Peak memory / plain": f"{max(peaks) / plain['peak']:.2f} (msprobe {other['peak'] / plain['peak']:.2f})",
        "Run / msprobe's `tensor` dump": f"1/{dump / run:,.0f} ({run / 1e6:.2f} MB, {dump / 1e6:,.0f} MB)",
        "msprobe's compare / ours": f"{their_compare / compare:.1f} ({their_compare:.1f} s, {compare:.2f} s)",
        "The same, ours with `-o`": f"{their_compare / report:.1f} ({report:.2f} s)",
    }


def main() -> None:
    columns = {}
    for model in sys.argv[1:] or ROUNDS:
        with tempfile.TemporaryDirectory() as scratch:
            columns[model] = measure(model, pathlib.Path(scratch))
    print("| |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for label in next(iter(columns.values())):
        print(f"| {label} |", " | ".join(column[label] for column in columns.values()), "|")


if __name__ == "__main__":
    main()
