"""Slowdowns planted in real jobs: does each come first in the advice, and is its estimated saving the true one?

python -m benchmarks.slowdowns [CASE...]

Each round profiles the slow job, and times the slow and the fixed job without a profiler. Figures are medians.
"""

import statistics
import sys
import tempfile

import trainprobe
from tests.profiling.planted import CODES, TUNED, run

ROUNDS = 5


def measure(case: str, folder: str) -> str:
    firsts, estimates, savings = [], [], []
    for _ in range(ROUNDS):
        run(case, profile=folder)
        findings = trainprobe.analyze(folder).findings
        if case in TUNED:
            firsts += [f"{finding.severity} {finding.code}" for finding in findings]
            continue
        firsts.append(findings[0].code == CODES[case])
        estimates += [finding.evidence["saving_ms"] for finding in findings if finding.code == CODES[case]]
        savings.append(run(case, "--steps", "15")[1] - run(case, "--fixed", "--steps", "15")[1])
    if case in TUNED:
        return f"findings in {ROUNDS} profiles: {', '.join(firsts) or 'none'}"
    estimate, saving = statistics.median(estimates), statistics.median(savings)
    times = f"estimated {estimate:.0f} ms, measured {saving:.0f} ms ({min(savings):.0f} to {max(savings):.0f})"
    return f"first in {sum(firsts)} of {ROUNDS}; {times}; off by {estimate / saving - 1:+.0%}"


if __name__ == "__main__":
    for name in sys.argv[1:] or [*CODES, *TUNED]:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name:<16}{measure(name, scratch)}", flush=True)
