"""Running tests and scripts in a child process that has the simulated device."""

import atexit
import functools
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile

import pytest

FOLDER = pathlib.Path(__file__).parent


def environment(**variables):
    """This process's variables, with `torch_npu` and `tests` on the path."""
    path = [str(FOLDER), str(FOLDER.parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1", **variables}


def run_python(*words, cwd=None, **variables):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=900)


@functools.cache
def _server():
    command = [sys.executable, "-m", "tests.simulated.server"]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment())
    atexit.register(server.communicate)
    return server


def _ask(request):
    server = _server()
    try:
        server.stdin.write(request)
        server.stdin.flush()
        return pickle.load(server.stdout)
    except BaseException:  # its answer would otherwise go to the next test
        _server.cache_clear()
        atexit.unregister(server.communicate)
        server.kill()
        server.wait()
        raise


def on_device(test):
    """Runs a test function of a module in a process of its own, in which `torch_npu` is imported."""
    if "torch_npu" in sys.modules:
        return test

    @functools.wraps(test)
    def in_child(**arguments):
        __tracebackhide__ = True
        may_fail = "recorder_may_fail" in arguments
        with tempfile.NamedTemporaryFile("r", errors="replace") as log:
            outcome, text = _ask(pickle.dumps((test.__module__, test.__name__, pickle.dumps(arguments), log.name)))
            output = log.read()
        print(output, end="")
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)
        assert may_fail or "ing stopped at" not in output, "A collector failed, and hid its error from the job."

    return in_child
