import collections
import gc
import os
import signal
import sys
import zlib

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
os.environ["TRAINPROBE_DEBUG"] = "1"
os.environ["TRAINPROBE_TOKEN_KEY"] = "the tests' key"  # or a recording would make one in the user's cache
# A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A case is sampled by the hash of its name, so adding one does not change which of the others run."""
    cases = collections.defaultdict(list)
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and not item.get_closest_marker("acceptance") and not any("::" in word for word in item.config.args):
            cases[item.function].append((zlib.crc32(item.name.encode()) * sampled.args[0] / 2**32, item))
    for own in cases.values():
        for draw, item in sorted(own, key=lambda case: case[0])[1:]:  # one always runs
            if draw >= 1:
                item.add_marker("acceptance")


@pytest.fixture(autouse=True)
def recorder_never_fails_unnoticed(request, monkeypatch):
    """The recorder swallows its own errors, so a test could pass with half a recording."""
    from trainprobe.collect import session

    messages = []
    real = session.notify
    monkeypatch.setattr(session, "notify", lambda message: (messages.append(message), real(message)))
    yield
    if "recorder_may_fail" not in request.fixturenames:
        assert not [message for message in messages if "ing stopped at" in message]


@pytest.fixture(autouse=True)
def mindspore_starts_afresh():
    """After an error inside `value_and_grad`, MindSpore takes every later gradient for a second-order one."""
    yield
    internals = sys.modules.get("trainprobe.collect.backends.mindspore.internals")
    if internals is not None and internals.is_differentiating():
        internals._executor.clear_res()
        internals._executor.set_grad_flag(False)


@pytest.fixture
def recorder_may_fail():
    return None


@pytest.fixture
def record(tmp_path):
    """record(function, *args, **options) runs the function under the recorder and returns the run's path."""
    import itertools

    import trainprobe

    numbers = itertools.count()

    def run(function, *args, **options):
        path = tmp_path / f"run{next(numbers)}"
        with trainprobe.record(path, **options):
            run.result = function(*args)
        return path

    return run


@pytest.fixture
def cluster(tmp_path):
    from tests.launch.jobs import Cluster

    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Every recording searches the collector's objects for its model, and the imported libraries are millions."""
    gc.collect()
    gc.freeze()
