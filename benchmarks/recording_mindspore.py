"""The cost of recording a MindSpore job, beside msprobe. Needs a quiet machine."""

import json
import pathlib
import statistics
import subprocess
import sys
import tempfile

from benchmarks import peer

# Both tools run in msprobe's environment, so that MindSpore and NumPy are the same for both.
PYTHON = peer.ROOT / "build/msprobe-mindspore/bin/python"
ROUNDS = {"gpt2": 3, "medium": 7, "tiny": 7}


def workload(model: str, tool: str, folder: pathlib.Path) -> dict[str, list[float]]:
    command = [PYTHON, "-m", "benchmarks.workload_mindspore", model, tool, folder / tool, "--rounds", ROUNDS[model] + 1]
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, cwd=peer.ROOT)
    has_recorded = tool != "trainprobe" or any(folder.glob("trainprobe/0/rank0/step3/*"))
    assert has_recorded and "recording stopped" not in done.stderr, done.stderr
    result = json.loads(done.stdout.rpartition("\nRESULT")[2].splitlines()[0])
    print(model, tool, result, file=sys.stderr, flush=True)
    return {kind: times[1:] for kind, times in result.items()}  # the first round warms up


def median_of(result: dict[str, list[float]], kind: str, combine) -> float:
    """Over the rounds, each against the plain step beside it."""
    return statistics.median(map(combine, result[kind], result["plain"]))


def measure(model: str, scratch: pathlib.Path) -> dict[str, str]:
    ours, theirs = (workload(model, tool, scratch) for tool in ("trainprobe", "msprobe"))
    added, their_added = (median_of(result, "recorded", float.__sub__) for result in (ours, theirs))
    ratio, their_ratio = (median_of(result, "recorded", float.__truediv__) for result in (ours, theirs))
    their_outside = statistics.median(theirs["plain"]) / statistics.median(theirs["bare"])
    return {
        "Plain step": f"{statistics.median(ours['plain']):.3g} s",
        "Recorded step / plain step": f"{ratio:.2f} (msprobe {their_ratio:.2f})",
        "Added time / msprobe's": f"{added / their_added:.2f} ({added:.3g} s, {their_added:.3g} s)",
        "Step outside `--steps` / plain step": f"{median_of(ours, 'outside', float.__truediv__):.2f} "
        f"(msprobe {their_outside:.2f})",
        "The job's first step / plain step": f"{median_of(ours, 'first', float.__truediv__):.2f}",
        "Plain steps, fastest and slowest": f"{min(ours['plain']):.3g} s, {max(ours['plain']):.3g} s",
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
