import contextlib

import mindspore
import pytest

from trainprobe.collect.backends.mindspore.values import settle_numpy


@pytest.fixture(autouse=True, scope="session")
def mindspore_is_ready():
    with contextlib.suppress(RuntimeError):  # an earlier test has run an operator
        mindspore.device_context.cpu.op_tuning.threads_num(1)  # more of them only wait for each other
    settle_numpy()  # for the jobs that run unrecorded
