"""The benchmarks take hours, so only their start in msprobe's environments is tested."""

import subprocess

import pytest

from benchmarks import peer, recording_mindspore

pytestmark = pytest.mark.acceptance


def test_the_peers_halves_import_in_its_environment(tmp_path):
    code = "import benchmarks.msprobe_suite, benchmarks.precheck_peer, tests.precheck.kernels"
    done = subprocess.run([peer.PYTHON, "-c", code, tmp_path], capture_output=True, text=True, **peer.WITH_SOURCE)
    assert done.returncode == 0, done.stderr


def test_trainprobe_records_in_the_peers_mindspore_environment(tmp_path, monkeypatch):
    monkeypatch.setitem(recording_mindspore.ROUNDS, "tiny", 0)  # only the round that warms up
    recording_mindspore.workload("tiny", "trainprobe", tmp_path)
    assert list(tmp_path.glob("trainprobe/0/rank0/step3/*"))
