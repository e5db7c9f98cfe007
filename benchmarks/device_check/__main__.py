"""Check trainprobe on this machine's GPU or NPU, and write one report. It installs and downloads nothing.

The exit code is 1 if a check failed, 2 if there is no device or the time ran out, and otherwise 0.
"""

import argparse
import concurrent.futures
import importlib.util
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import time

try:
    from benchmarks.device_check import report
    from benchmarks.device_check.groups import TITLES
    from benchmarks.device_check.runner import OUT_OF_TIME, ROOT, Runner
except ModuleNotFoundError as error:
    print(f"{error}. Run `pip install .` in the environment that has your PyTorch.", file=sys.stderr)
    sys.exit(2)

LARGE_MODEL_BYTES = 40e9  # that the cost benchmark's large model needs


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks.device_check", description=__doc__)
    add = parser.add_argument
    add("device", nargs="?", choices=("cuda", "npu", "simulated"), help="default: the one that PyTorch finds")
    add("-o", "--output", type=pathlib.Path, default="build/device-report.md", help="default: %(default)s")
    add("--minutes", type=float, default=7.5, help="the time limit (default: %(default)s)")
    add("--workers", type=int, default=min(os.cpu_count(), len(TITLES)), help="processes that use the device at once")
    add("--only", default="", metavar="GROUP[/REGEX]", help=f"some checks of one of: {', '.join(TITLES)}, cost")
    options = parser.parse_args()
    group, _, pattern = options.only.partition("/")
    if group not in ("", "cost", *TITLES) or options.workers < 1 or options.minutes <= 0:
        parser.error("--only must name a group, and --workers and --minutes must be positive")
    try:
        re.compile(pattern)
    except re.error as error:
        parser.error(f"--only has a wrong regular expression: {error}")
    return options, [group] if group else ["cost", *TITLES], pattern


def commit():
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or "unknown"
    except OSError:
        return "unknown"


def measure_cost(runner, device, is_small):
    """Its result, and its table."""
    if not importlib.util.find_spec("transformers"):
        return report.Result("benchmark-runs", report.NOT_RUN, "the package `transformers` is not installed"), ""
    began = time.monotonic()
    code, table, errors = runner.run("benchmarks.device_cost", device, *["--small"] * is_small)
    status, remark = (report.PASSED, "") if code == 0 else runner.ending(code, errors)
    return report.Result("benchmark-runs", status, remark, time.monotonic() - began), table


def check(runner, options, chosen, pattern):
    began, is_simulated = time.monotonic(), options.device == "simulated"
    named = ["npu"] if is_simulated else [options.device] if options.device else []
    code, output, errors = runner.run("benchmarks.device_check.machine", *named)
    if code != 0:
        print(errors if code else "The device did not answer in time.", file=sys.stderr)
        print("Name the Python that has your PyTorch, as in `make device PYTHON=.../bin/python`.", file=sys.stderr)
        return 2
    machine = json.loads(next(line for line in output.splitlines() if line.startswith('{"device"')))
    device, facts, groups, cost = machine["device"], machine["facts"], {}, ""
    print(f"Checking on: {facts['Device']}. This takes up to {options.minutes:g} minutes.", flush=True)
    with concurrent.futures.ThreadPoolExecutor(options.workers) as pool:
        futures = {
            title: pool.submit(runner.group, f"{__package__}.groups.{name}", device, pattern)
            for name, title in TITLES.items()
            if name in chosen
        }
        groups |= {title: future.result() for title, future in futures.items()}
    if "cost" in chosen:  # alone, since it measures time
        result, cost = measure_cost(runner, device, machine["memory"] < LARGE_MODEL_BYTES)
        groups["Cost benchmark"] = [result]
    facts |= {"Commit": commit(), "Checks": options.only or "all", "Time": f"{time.monotonic() - began:.0f} s"}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(report.render(facts, groups, cost), encoding="utf-8")
    results = [result for own in groups.values() for result in own]
    for result in results:
        if result.status != report.PASSED:
            lines = result.remark.strip().splitlines()
            print(
                f"{result.status}: {result.name}:",
                *(lines[-3:] if "Traceback" in result.remark else lines[:3]),
                sep="\n  ",
            )
    print(f"\n{report.summary(groups)}\n\nThe report is {options.output}.")
    if any(result.status == report.FAILED for result in results):
        return 1
    return 2 if not results or any(result.remark == OUT_OF_TIME for result in results) else 0


def main():
    options, chosen, pattern = parse()
    with tempfile.TemporaryDirectory(prefix="trainprobe-", ignore_cleanup_errors=True) as scratch:
        runner = Runner(scratch, 60 * options.minutes, is_simulated=options.device == "simulated")
        for number in (signal.SIGINT, signal.SIGTERM):  # the report of what has run is still written
            signal.signal(number, lambda *_: runner.interrupted.set())
        return check(runner, options, chosen, pattern)


if __name__ == "__main__":
    sys.exit(main())
