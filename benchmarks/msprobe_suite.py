"""Scores msprobe on the suite. Runs in msprobe's environment; `benchmarks.suite` starts it.

msprobe names no origin, so its answer is taken to be the first row that it flags. It is scored generously:
that row may be the operator or the module around it, and the source line is not checked.
"""

import contextlib
import csv
import json
import multiprocessing
import os
import pathlib
import sys

import msprobe.msprobe
import msprobe.pytorch

from benchmarks import peer
from tests.suite import models
from tests.suite.faults import FAULTS
from tests.suite.healthy import HEALTHY
from tests.suite.training import prepare, train

SCRATCH = pathlib.Path(sys.argv[1])
STEPS = 3
dumps = {}


def isolated(function, *args):
    """msprobe patches PyTorch for good, so each job gets a process."""

    def quietly():
        for stream in (1, 2):
            os.dup2(os.open(SCRATCH / "msprobe.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    process.join()
    return process.exitcode == 0


def record(job, folder):
    model, debugger = prepare(job), peer.debugger(folder, "statistics", [])

    @contextlib.contextmanager
    def around_step():
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    train(job, model, around_step)


def dump(job):
    if repr(job) not in dumps:
        folder = SCRATCH / f"dump{len(dumps)}"
        dumps[repr(job)] = (folder if isolated(record, job, folder) else None), job
    return dumps[repr(job)][0]


def compare(bench, target, output):
    sys.argv = ["msprobe", "compare", "-tp", str(target), "-gp", str(bench), "-o", str(output)]
    msprobe.msprobe.main()


def first_flagged(bench, target, steps):
    """The step, the row's name, and the module that msprobe places it in."""
    folders = dump(bench), dump(target)
    for step in range(steps):
        output = SCRATCH / f"result-{folders[0] and folders[0].name}-{folders[1] and folders[1].name}-{step}"
        if None in folders or not isolated(compare, *(peer.dump_of(folder, step) for folder in folders), output):
            return step, "(msprobe failed)", ""
        with open(next(output.glob("*.csv")), encoding="utf-8-sig") as file:
            name = next(
                (row["NPU Name"] for row in csv.DictReader(file) if row["Result"] in ("error", "warning")), None
            )
        if name is not None:
            parents = json.loads(peer.dump_of(folders[1], step).with_name("construct.json").read_text())
            call = name.replace(".backward", ".forward")
            return step, name, next((parent for key, parent in parents.items() if call.startswith(key + ".")), "") or ""
    return None


def is_right(fault, step, name, parent):
    if step != fault.step or (".backward" in name or "parameters_grad" in name) != (fault.phase == "backward"):
        return False
    if fault.phase == "optimizer":
        return not parent and name.startswith(("Tensor.", "Torch."))
    if fault.phase == "input":
        return ".input." in name
    is_operator = name.split(".")[1].strip("_") == fault.op.rpartition(".")[2]
    module = (parent if is_operator else name).removeprefix("Module.")
    return module.startswith(f"{fault.module}.") and module[len(fault.module) + 1].isupper()


def main():
    csv.field_size_limit(1 << 24)
    for name in ("llama", "gpt2", "bert", "t5", "mixtral", "resnet", "convnext", "vit"):
        models._config(name, 0.0)[0]._model_mapping[type(models._config(name, 0.0)[1])]  # import once, before forking
    healthy_errors = json.loads((SCRATCH / "healthy-errors.json").read_text())
    results = {"faults": {}, "healthy": {}}
    for name, fault in FAULTS.items():
        target = fault.target(healthy_errors[name]).but(steps=fault.step + 1)
        flagged = first_flagged(fault.bench, target, fault.step + 1)
        results["faults"][name] = {"flagged": flagged, "right": bool(flagged) and is_right(fault, *flagged)}
        print(name, results["faults"][name], file=sys.stderr, flush=True)
    for name, (bench, target) in HEALTHY.items():
        results["healthy"][name] = first_flagged(bench.but(steps=STEPS), target.but(steps=STEPS), STEPS)
        print(name, results["healthy"][name], file=sys.stderr, flush=True)
    (SCRATCH / "msprobe.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
