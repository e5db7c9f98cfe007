import pytest

from trainprobe.collect.mindspore.values import settle_numpy


@pytest.fixture(autouse=True, scope="session")
def unrecorded_jobs_survive_numpy_2():
    settle_numpy()
