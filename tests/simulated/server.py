"""The process behind `on_device`. It forks for each test, and runs none itself, so autograd has no threads yet."""

import ast
import faulthandler
import gc
import importlib.util
import multiprocessing
import os
import pathlib
import pickle
import sys
import traceback

import pytest
import torch._dynamo  # noqa: F401  (every optimizer imports it, which takes seconds)
import torch_npu  # noqa: F401
from _pytest.assertion.rewrite import rewrite_asserts

TIME_LIMIT = 900


def load(name):
    """With pytest's assertions, which show the values."""
    if name not in sys.modules:
        spec = importlib.util.find_spec(name)
        source = pathlib.Path(spec.origin).read_bytes()
        tree = ast.parse(source)
        rewrite_asserts(tree, source, spec.origin)
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        exec(compile(tree, spec.origin, "exec"), vars(module))
        gc.freeze()
    return sys.modules[name]


def run(test, arguments, log, answer):
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(file, descriptor)
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)
    try:
        test(**pickle.loads(arguments))
        outcome = "passed", ""
    except pytest.skip.Exception as skip:
        outcome = "skipped", str(skip)
    except BaseException:
        outcome = "failed", traceback.format_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    answer.send(outcome)


def outcome_of(module, name, arguments, log):
    test = getattr(load(module), name)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run, args=(test, arguments, log, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        child.join()
        return "failed", f"The test's process ended with code {child.exitcode}."
    finally:
        child.join(10)
        child.kill()


def main():
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while requests.peek(1):
        pickle.dump(outcome_of(*pickle.load(requests)), answers)
        answers.flush()


if __name__ == "__main__":
    main()
