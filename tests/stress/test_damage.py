"""Damaged files, and files that were never right."""

import subprocess
import sys

import pytest

from tests.runs import ROOT


@pytest.mark.parametrize("rounds", [6, pytest.param(400, marks=pytest.mark.acceptance)])
def test_no_damage_brings_a_hang_a_traceback_or_a_false_match(rounds):
    done = subprocess.run([sys.executable, "-m", "tests.stress.damage", str(rounds)], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
