"""The suite of planted faults and healthy pairs."""

import pytest

import trainprobe
from tests.runs import codes
from tests.suite.faults import BELOW_THE_FLOOR, FAULTS
from tests.suite.healthy import HEALTHY
from tests.suite.scoring import Recordings, score


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return Recordings(tmp_path_factory.mktemp("suite"))


def test_the_suite_is_large_enough_and_nearly_all_of_it_must_be_found():
    found = [fault for name, fault in FAULTS.items() if name not in BELOW_THE_FLOOR]
    assert len(found) >= max(30, 0.95 * len(FAULTS))
    assert sum(fault.times is not None for fault in found) >= 10
    assert len(HEALTHY) >= 12


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in BELOW_THE_FLOOR])
@pytest.mark.sampled(2)
def test_a_planted_fault_is_the_only_origin(name, recordings):
    fault = FAULTS[name]
    outcome = score(fault, recordings)
    assert not outcome.wrong, outcome.comparison.findings
    assert len(codes(outcome.comparison, "error")) == 1, outcome.comparison.findings
    if fault.times is not None:
        assert 4 <= outcome.ratio < 10
    elif outcome.comparison.findings[0].code != "argument-differs":
        assert outcome.ratio >= 4


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.sampled(2)
def test_a_healthy_pair_matches_both_ways(name, recordings):
    jobs = HEALTHY[name]
    runs = [recordings.of(job) for job in jobs]
    expected = ["precision-differs"] * (jobs[0].precision != jobs[1].precision)
    for bench, target in (runs, runs[::-1]):
        comparison = trainprobe.compare(bench, target)
        assert (comparison.verdict, codes(comparison)) == ("match", expected), comparison.findings


@pytest.mark.parametrize("model", ["llama-float32", "t5-float32", "resnet-autocast", "bert-autocast"])
def test_healthy_pairs_match_at_module_level(model, recordings):
    runs = [recordings.of(job, level="module") for job in HEALTHY[f"summation-order-{model}"]]
    assert codes(trainprobe.compare(*runs)) == []
