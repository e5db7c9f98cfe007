"""Real jobs. How close the savings are is measured by benchmarks/slowdowns.py."""

import json

import pytest

import trainprobe
from tests.profiling.planted import CODES, TUNED, planted_line, run
from tests.profiling.simulated import codes


def slow(cases, but):
    return [pytest.param(case, marks=[] if case == but else pytest.mark.acceptance) for case in cases]


@pytest.mark.parametrize("case", slow(CODES, but="collectives"))
def test_a_planted_slowdown_comes_first(tmp_path, case):
    run(case, profile=tmp_path)
    analysis = trainprobe.analyze(tmp_path)
    first = analysis.findings[0]
    assert (first.code, first.severity) == (CODES[case], "error")
    assert first.file.endswith("slow_job.py") and planted_line(case, first.rank) in (None, first.line)
    if case == "straggler":
        assert [row["role"] for row in analysis.tables["ranks"]] == ["waits", "waits", "slow", "waits"]


def test_a_host_that_gets_busy_during_the_profile_does_not_hide_tiny_operators(tmp_path):
    run("tiny_operators", profile=tmp_path)
    (marker,) = tmp_path.glob("rank0/profile*/profile.json")
    window = json.loads(marker.read_text())
    del window["checksum"]
    marker.write_text(json.dumps(window | {"plain_step_ns": window["plain_step_ns"] // 10}))
    first = trainprobe.analyze(tmp_path).findings[0]
    assert (first.code, first.line) == ("host-bound", planted_line("tiny_operators", 0))


@pytest.mark.parametrize("case", slow(TUNED, but=None))
def test_a_tuned_job_gets_no_error_and_the_same_loss(tmp_path, case):
    assert run(case, profile=tmp_path)[0] == run(case)[0]
    assert not codes(trainprobe.analyze(tmp_path), "error")
