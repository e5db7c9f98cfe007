"""The Triton kernels: their values in Triton's interpreter, and that they compile for GPUs. `make test` installs it."""

import pathlib

import pytest

from tests.simulated import environment, run_python

TRITON = pathlib.Path(__file__).parents[2] / "build" / "triton"


@pytest.mark.skipif(not TRITON.exists(), reason="run `make build/triton`")
@pytest.mark.parametrize(("name", "interprets"), [("interpreted", "1"), ("compiled", "0")])
def test_the_kernels(name, interprets, tmp_path):
    """In a process of its own, since other libraries change their ways where Triton can be imported."""
    done = run_python(
        *(
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "--noconftest",
            pathlib.Path(__file__).with_name(f"{name}.py"),
        ),
        cwd=tmp_path,
        PYTHONPATH=f"{environment()['PYTHONPATH']}:{TRITON}",
        TRITON_INTERPRET=interprets,
        TRITON_CACHE_DIR=str(tmp_path),
    )
    assert done.returncode == 0, done.stdout + done.stderr
