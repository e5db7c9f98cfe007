"""The pre-check beside msprobe's: `speed [tiny] [gpt2]`, which needs a quiet machine, or `detection`."""

import json
import pathlib
import subprocess
import sys
import tempfile
import time

from benchmarks import peer
from benchmarks.recording import TRAINPROBE, size_of, timed

JOB, PEER = ["-m", "benchmarks.precheck_job"], [peer.PYTHON, "-m", "benchmarks.precheck_peer"]


def run(*words) -> str:
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout


def speed(model: str, scratch: pathlib.Path) -> dict[str, str]:
    """Whole commands, with their imports. msprobe gets `-f`, with which it leaves out repeated calls."""
    run(*TRAINPROBE, "record", "-o", scratch / "recorded", sys.executable, *JOB, model)
    run(peer.PYTHON, *JOB, model, "statistics", scratch / "dump")
    start = time.perf_counter()
    calls = run(*PEER, peer.dump_of(scratch / "dump", 0), scratch / "result", "-f").rpartition("RESULT")[2].split()[0]
    theirs = time.perf_counter() - start
    generated = timed([*TRAINPROBE, "precheck", scratch / "recorded"], 3)
    plain = timed([sys.executable, *JOB, model], 1)
    online = timed([*TRAINPROBE, "precheck", "-o", scratch / "online", sys.executable, *JOB, model], 1)
    stored = timed([*TRAINPROBE, "precheck", scratch / "online"], 3)
    result = json.loads((scratch / "recorded/precheck/result.json").read_text())
    return {
        "msprobe's time / ours, on generated inputs": f"{theirs / generated:.1f} ({theirs:.1f} s, {generated:.1f} s)",
        "Checked": f"{result['checked']} of {result['signatures']} signatures (msprobe {calls} calls)",
        "Ours on stored tensors": f"{stored:.1f} s",
        "Ours online: the job and its check (the job alone)": f"{online:.1f} s ({plain:.1f} s)",
        "The online run": f"{size_of(scratch / 'online') / 1e6:,.1f} MB",
    }


def detection(scratch: pathlib.Path) -> None:
    from tests.precheck.checking import blamed, checking
    from tests.precheck.kernels import FAULTS, MODELS, PRECISIONS, job, run_job

    with checking(scratch) as check:
        found = {name: blamed(check(run_job, fault.job, fault)) for name, fault in FAULTS.items()}
        healthy = [check(run_job, job(model, precision)) for model in MODELS for precision in PRECISIONS]
    right = [name for name, calls in found.items() if calls and all(FAULTS[name].blames(*call) for call in calls)]
    subprocess.run([*PEER, "detection", str(scratch)], check=True, **peer.WITH_SOURCE)
    theirs = json.loads((scratch / "msprobe.json").read_text())

    def flagged(*levels: str) -> int:
        """More of the API's calls than with the right kernel."""
        counts = ([sum(rows.get(level, 0) for level in levels) for rows in runs.values()] for runs in faults)
        return sum(planted > sound for planted, sound in counts)

    faults, jobs = theirs["faults"].values(), theirs["healthy"].values()
    silent, warned = sum(not blamed(result) for result in healthy), sum(bool(blamed(r, "warning")) for r in healthy)
    rows = {
        f"Wrong kernels found, of {len(FAULTS)}": (
            len(right),
            f"{flagged('error')} ({flagged('error', 'warning')} with warnings)",
        ),
        f"Healthy jobs with no error, of {len(healthy)}": (
            f"{silent} ({warned} with a warning)",
            sum(not counts["errors"] for counts in jobs),
        ),
        "Least share checked in one": (
            f"{min(result.checked / result.signatures for result in healthy):.0%} of signatures",
            f"{min(1 - counts['skipped'] / counts['calls'] for counts in jobs):.0%} of calls",
        ),
    }
    print("| | trainprobe | msprobe |\n|---|---|---|")
    for label, (ours, other) in rows.items():
        print(f"| {label} | {ours} | {other} |")
    print("Missed:", ", ".join(sorted(set(FAULTS) - set(right))) or "none")


def main() -> None:
    kind, *models = sys.argv[1:] or ["speed"]
    with tempfile.TemporaryDirectory() as scratch:
        if kind == "detection":
            detection(pathlib.Path(scratch))
            return
        columns = {model: speed(model, pathlib.Path(scratch) / model) for model in models or ("tiny", "gpt2")}
    print("| |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for label in next(iter(columns.values())):
        print(f"| {label} |", " | ".join(column[label] for column in columns.values()), "|")


if __name__ == "__main__":
    main()
