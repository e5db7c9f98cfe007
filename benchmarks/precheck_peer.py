"""msprobe's `acc_check` on a CPU. Runs in msprobe's environment; `benchmarks.precheck` starts it.

msprobe needs a GPU or an NPU. Three things are changed: its device is `cpu:0`, choosing that device does nothing, and
its autocast is the CPU's. A planted kernel is on while it makes the device's call, and off for its reference.
"""

import collections
import contextlib
import csv
import functools
import gc
import json
import multiprocessing
import os
import pathlib
import sys

import msprobe.msprobe
import torch
from msprobe.pytorch.api_accuracy_checker.acc_check import acc_check, acc_check_utils

from benchmarks import peer

DEVICE = "cpu:0"


def check(dump, output, *options, device=contextlib.nullcontext):
    acc_check.current_device = acc_check_utils.current_device = DEVICE
    acc_check_utils.autocast = functools.partial(torch.autocast, "cpu")
    torch.cuda.set_device = lambda device: None
    forward, backward, latest = acc_check.exec_api, acc_check.run_backward, []

    def exec_api(parameters):
        if parameters.device != DEVICE:
            return forward(parameters)
        latest[:] = [parameters.args]
        with device():
            return forward(parameters)

    def run_backward(args, *rest):
        with device() if args is latest[0] else contextlib.nullcontext():
            return backward(args, *rest)

    acc_check.exec_api, acc_check.run_backward = exec_api, run_backward
    sys.argv = ["msprobe", "acc_check", "-api_info", str(dump), "-o", str(output), *options]
    msprobe.msprobe.main()


def rows_of(output):
    """API, forward status, backward status."""
    with open(next(pathlib.Path(output).glob("*result*.csv")), encoding="utf-8-sig") as file:
        return [(row[0], row[1].lower(), row[2].lower()) for row in list(csv.reader(file))[1:]]


def isolated(scratch, function, *args, **kwargs):
    """msprobe patches PyTorch for good, so each job gets a process."""

    def quietly():
        for stream in (1, 2):
            os.dup2(os.open(scratch / "msprobe.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
        gc.freeze()  # it collects garbage after each API; nothing is timed here
        function(*args, **kwargs)

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    process.join()
    assert process.exitcode == 0, (scratch / "msprobe.log").read_text()[-3000:]


def record(job, folder):
    """With real tensors, which is its best mode, and without the optimizer, which trainprobe does not check."""
    from tests.suite.training import prepare, train

    debugger = peer.debugger(folder, "tensor", [job.steps - 1])  # first: a model binds some functions when built
    model = prepare(job)

    @contextlib.contextmanager
    def around_step():
        debugger.start(model)
        yield
        debugger.step()

    def optimizer(parameters):
        made = job.optimizer(parameters)
        made.register_step_pre_hook(lambda *_: debugger.stop())
        return made

    train(job.but(optimizer=optimizer), model, around_step)


def detection(scratch):
    from tests.precheck.kernels import FAULTS, MODELS, PRECISIONS, WrongKernels, job
    from tests.suite import models

    for name in MODELS:
        models.build(name)  # import once, before forking
    numbers = iter(range(10_000))

    @functools.cache
    def dump_of(job):
        isolated(scratch, record, job, folder := scratch / f"dump{next(numbers)}")
        return peer.dump_of(folder, job.steps - 1)

    def rows(dump, *faults):
        output = scratch / f"result{next(numbers)}"
        isolated(scratch, check, dump, output, device=functools.partial(WrongKernels, *faults))
        return rows_of(output)

    def flagged(fault, *planted):
        """Of the calls of the API at fault, so that nothing else takes time."""
        whole = dump_of(fault.job)
        dump = json.loads(whole.read_text())
        dump["data"] = {k: v for k, v in dump["data"].items() if fault.blames(k.split(".")[1], fault.phase)}
        whole.with_name("part.json").write_text(json.dumps(dump))
        column = 1 if fault.phase == "forward" else 2
        return collections.Counter(row[column] for row in rows(whole.with_name("part.json"), *planted))

    results = {"faults": {}, "healthy": {}}
    for name, fault in FAULTS.items():
        results["faults"][name] = {"planted": flagged(fault, fault), "healthy": flagged(fault)}
        print(name, results["faults"][name], file=sys.stderr, flush=True)
    for name in MODELS:
        for precision in PRECISIONS:
            found = rows(dump_of(job(name, precision)))
            results["healthy"][f"{name} {precision}"] = counts = {
                "calls": len(found),
                "skipped": sum(row[1] == "skip" for row in found),
                "errors": sum("error" in row[1:] for row in found),
            }
            print(name, precision, counts, file=sys.stderr, flush=True)
    (scratch / "msprobe.json").write_text(json.dumps(results))


if __name__ == "__main__":
    if sys.argv[1] == "detection":
        detection(pathlib.Path(sys.argv[2]))
    else:
        words = sys.argv[1:]
        check(*words)
        print("\nRESULT", sum(row[1] != "skip" for row in rows_of(words[1])))
