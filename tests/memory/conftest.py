import gc
import itertools

import pytest

import trainprobe


@pytest.fixture
def track(tmp_path):
    """track(function, *args, **options) runs the function under the tracker and returns the run's path."""
    numbers = itertools.count()

    def run(function, *args, **options):
        path = tmp_path / f"run{next(numbers)}"
        gc.collect()  # an earlier test's garbage would count as this one's memory
        with trainprobe.memory(path, **options):
            run.result = function(*args)
        return path

    return run
