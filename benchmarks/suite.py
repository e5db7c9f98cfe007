"""Scores trainprobe and msprobe on the same planted faults and healthy pairs."""

import json
import pathlib
import subprocess
import tempfile

import trainprobe
from benchmarks import peer
from tests.suite.faults import FAULTS
from tests.suite.healthy import HEALTHY
from tests.suite.scoring import Recordings, healthy_error, score


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        recordings = Recordings(scratch)
        outcomes = [score(fault, recordings) for fault in FAULTS.values()]
        matches = [trainprobe.compare(*map(recordings.of, jobs)).verdict == "match" for jobs in HEALTHY.values()]
        errors = {name: healthy_error(fault, recordings) for name, fault in FAULTS.items()}
        (scratch / "healthy-errors.json").write_text(json.dumps(errors))
        subprocess.run([peer.PYTHON, "-m", "benchmarks.msprobe_suite", name], check=True, **peer.WITH_SOURCE)
        theirs = json.loads((scratch / "msprobe.json").read_text())
    subtle = [fault.times is not None for fault in FAULTS.values()]
    right = [not outcome.wrong for outcome in outcomes], [found["right"] for found in theirs["faults"].values()]
    flagged = (
        [outcome.comparison.verdict == "diverged" for outcome in outcomes],
        [found["flagged"] is not None for found in theirs["faults"].values()],
    )
    rows = {
        f"Faults placed rightly, of {len(FAULTS)}": map(sum, right),
        f"Of the {sum(subtle)} under 10×": (sum(a and b for a, b in zip(tool, subtle, strict=True)) for tool in right),
        "Faults flagged anywhere": map(sum, flagged),
        f"Healthy pairs passed, of {len(HEALTHY)}": (sum(matches), list(theirs["healthy"].values()).count(None)),
    }
    print("| | trainprobe | msprobe |\n|---|---|---|")
    for label, (ours, peers) in rows.items():
        print(f"| {label} | {ours} | {peers} |")
    ratios = sorted(outcome.ratio for outcome, is_subtle in zip(outcomes, subtle, strict=True) if is_subtle)
    print(f"\nThe subtle faults are {ratios[0]:.1f} to {ratios[-1]:.1f} times the healthy pair's error.")


if __name__ == "__main__":
    main()
