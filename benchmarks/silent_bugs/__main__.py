"""How many of the rebuilt bugs `monitor`, `selfcheck` and `compare --by-token` find, with no benchmark run.

A bug counts as found if its job has an error whose code the fixed job does not have.
"""

import argparse
import collections
import json
import os
import pathlib
import subprocess
import sys
import tempfile

from benchmarks.silent_bugs.cases import CASES, Case

STACKS = pathlib.Path(__file__).parents[2] / "build/stacks/bin/python"
REPORTS = (["monitor", "monitored"], ["compare", "--by-token", "recorded"], ["selfcheck", "checked"])


def errors(case: Case, variant: str) -> dict[str, str]:
    """By code, the message."""
    python, found = STACKS if case.needs_stacks else sys.executable, {}
    ranks = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={case.ranks}"] * (case.ranks > 1)
    own, job = [python, "-m", "trainprobe"], ["--", python, *ranks, case.script, variant]
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | {"OMP_NUM_THREADS": "1"}, "capture_output": True, "timeout": 600}
        subprocess.run([*own, "monitor", "-o", "monitored", "--", *own, "record", "-o", "recorded", *job], **options)
        subprocess.run([*own, "selfcheck", "-o", "checked", *job], **options)
        for words in REPORTS:
            for finding in json.loads(subprocess.run([*own, *words, "--json"], **options).stdout)["findings"]:
                if finding["severity"] == "error":
                    found.setdefault(finding["code"], f"{finding['module'] or ''}: {finding['message']}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases (default: all)")
    names = parser.parse_args().names
    totals: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for case in (case for case in CASES if case.name in names or not names):
        bad, good = errors(case, "bad"), errors(case, "good")
        own = {code: message for code, message in bad.items() if code not in good}
        totals[case.group].update({"Bugs": 1, "Found": bool(own), "Fixed jobs with an error": bool(good)})
        print(f"{case.name}: {'found' if own else 'MISSED'}")
        for label, listed in (("", own), ("ALSO WHEN FIXED ", good)):
            for code, message in listed.items():
                print(f"    {label}{code} {message}")
        sys.stdout.flush()
    columns = ("Bugs", "Found", "Fixed jobs with an error")
    print("| |", " | ".join(columns), "|\n|---|---|---|---|")
    for group, counts in totals.items():
        print(f"| {group} |", " | ".join(str(counts[column]) for column in columns), "|")


if __name__ == "__main__":
    main()
