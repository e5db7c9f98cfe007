"""Runs TrainCheck on the silent bugs: python -m benchmarks.silent_bugs.peer --python PYTHON --output FOLDER [NAME ...]

PYTHON is an interpreter with `traincheck` and the jobs' libraries. TrainCheck gets its most favourable reference: its
invariants are inferred from the case's own `good` run, which a user with the bug does not have. A case counts as
reported if `bad` violates an invariant that a second `good` run does not, whether or not it points at the fault.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

from benchmarks.silent_bugs.cases import CASES, Case

# An optimizer imports this on first use. Traced, that import gives most of the invariants and none about training.
PRELOAD = '__import__("torch._dynamo")\n'
# TrainCheck's own distributed examples name the rank like this, and track the model with the sampler.
RANK = """import os
from traincheck.instrumentor import META_VARS
META_VARS["_DATA_PARALLEL_RANK"] = os.environ["RANK"]
"""


class DidNotRun(Exception):
    pass


class Trial:
    """One case under one of TrainCheck's ways of tracking the model."""

    def __init__(self, case: Case, tracker: str, options: argparse.Namespace):
        self.case, self.tracker, self.options = case, tracker, options
        self.folder = options.output.resolve() / case.name / tracker
        self.deadline = time.monotonic() + options.timeout

    def call(self, stage: str, module: str, *arguments: str) -> None:
        with (self.folder / f"{stage}.log").open("w") as log:
            process = subprocess.Popen(
                [self.options.python, "-m", f"traincheck.{module}", *arguments],
                cwd=self.folder,
                env={**os.environ, "STEPS": str(self.options.steps), "GLOO_SOCKET_IFNAME": "lo"},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            if process.wait(self.deadline - time.monotonic()):
                raise DidNotRun(f"crash in {stage}")
        except subprocess.TimeoutExpired:
            raise DidNotRun(f"timeout in {stage}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks
                time.sleep(2)
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def collect(self, name: str, variant: str) -> None:
        launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={self.case.ranks}"]
        command = [self.options.python, *(launcher if self.case.ranks > 1 else []), "job.py", variant]
        (self.folder / "run.sh").write_text(shlex.join(command) + "\n")
        tracking = ["--models-to-track", "model", "--model-tracker-style", self.tracker]
        self.call(name, "collect_trace", "-p", "job.py", "-s", "run.sh", "--output-dir", name, *tracking)

    def violated(self, name: str) -> dict[str, dict]:
        """The invariants in failed.log, which is a run of JSON objects."""
        text, found, at = (self.folder / "checked" / name / "failed.log").read_text(), {}, 0
        while at < len(text):
            result, end = json.JSONDecoder().raw_decode(text, at)
            found[json.dumps(result["invariant"], sort_keys=True)] = result["invariant"]
            at = end + 1
        return found

    def run(self) -> dict:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        preamble = PRELOAD + (RANK if self.case.ranks > 1 else "")
        (self.folder / "job.py").write_text(preamble + self.case.script.read_text())
        for name, variant in (("reference", "good"), ("control", "good"), ("bad", "bad")):
            self.collect(name, variant)
        self.call("infer", "infer_engine", "-f", "reference", "-o", "invariants.json")
        self.call("check", "checker", "-f", "control", "bad", "-i", "invariants.json", "-o", "checked")
        control, bad = self.violated("control"), self.violated("bad")
        only_bad = [f"{one['relation']}: {one['text_description']}" for key, one in bad.items() if key not in control]
        return {
            "outcome": "reported" if only_bad else "not reported",
            "invariants": len((self.folder / "invariants.json").read_text().splitlines()),
            "violated_by_good": len(control),
            "violated_by_bad": len(bad),
            "only_by_bad": only_bad,
        }


def measure(case: Case, options: argparse.Namespace) -> dict:
    """Falls back on the next tracker when TrainCheck crashes under one."""
    failures = {}
    usual = ["proxy", "subclass", "sampler"] if case.ranks == 1 else ["sampler", "proxy", "subclass"]
    for tracker in options.trackers or usual:
        try:
            return {**Trial(case, tracker, options).run(), "tracker": tracker, "failures": failures}
        except DidNotRun as failure:
            failures[tracker] = str(failure)
            if str(failure).startswith("timeout"):
                break
    return {"outcome": "did not run", "failures": failures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases to run; all by default")
    parser.add_argument("--python", required=True, type=os.path.abspath)
    parser.add_argument("--output", required=True, type=Path, help="traces, logs and results.jsonl go here")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--timeout", type=float, default=240, help="seconds for one case under one tracker")
    parser.add_argument("--trackers", type=lambda text: text.split(","), help="to try in turn, such as proxy,sampler")
    options = parser.parse_args()
    cases = {case.name: case for case in CASES}
    for case in [cases[name] for name in options.names] or CASES:
        start = time.monotonic()
        result = {"case": case.name, **measure(case, options), "seconds": round(time.monotonic() - start)}
        with (options.output / "results.jsonl").open("a") as results:
            print(json.dumps(result), file=results)
        print(case.name, result["outcome"], result["failures"] or "", f"{result['seconds']} s", flush=True)


if __name__ == "__main__":
    main()
