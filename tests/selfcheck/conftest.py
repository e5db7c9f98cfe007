import pytest

import trainprobe

pytest.register_assert_rewrite("tests.selfcheck.results")


@pytest.fixture
def check(tmp_path):
    """check(function, *args) runs the function under the self-check, and returns the result."""

    def run(function, *args, **options):
        with trainprobe.selfcheck(tmp_path / "run", overwrite=True, **options):
            function(*args)
        return trainprobe.explain_selfcheck(tmp_path / "run")

    return run
