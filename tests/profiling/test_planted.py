"""Real jobs. How close the savings are is measured by benchmarks/slowdowns.py."""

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


@pytest.mark.parametrize("case", slow(TUNED, but=None))
def test_a_tuned_job_gets_no_error_and_the_same_loss(tmp_path, case):
    assert run(case, profile=tmp_path)[0] == run(case)[0]
    assert not codes(trainprobe.analyze(tmp_path), "error")
