import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.memory import leaky
from tests.runs import cli
from trainprobe.analysis.memory.leaks import Leaks
from trainprobe.store.run.memory import Holder
from trainprobe.store.run.metrics import Frame, Series


@pytest.mark.parametrize("case", leaky.LEAKS)
@pytest.mark.sampled(2)
def test_a_leak_is_named_by_its_line_and_its_holder(track, case):
    first, *rest = trainprobe.explain_memory(track(leaky.train, case)).findings
    code, holder = leaky.LEAKS[case]
    assert (first.code, first.file, first.line) == (code, leaky.__file__, leaky.planted_line(case))
    assert holder in first.message and first.severity == ("error" if code == "leak" else "warning")
    assert all(finding.severity == "info" for finding in rest)


def test_a_leak_has_its_true_rate_and_module_and_fails_the_command(track):
    run = track(leaky.train, "hook")
    leak = trainprobe.explain_memory(run).findings[0]
    assert (leak.evidence["bytes_per_step"], leak.module) == (256 * 512 * 4, "layers.2.up")
    code, out, _ = cli("memory", run)
    assert code == 1 and "512 KiB per step" in out


@pytest.mark.parametrize("case", leaky.HEALTHY)
def test_a_healthy_job_gets_no_warning(track, case):
    findings = trainprobe.explain_memory(track(leaky.train, case)).findings
    assert [finding for finding in findings if finding.severity != "info"] == []


def test_the_search_for_a_holder_keeps_nothing_alive_and_spares_the_jobs_locals(track):
    def job():
        step, settings = leaky.global_list(leaky.Job(8)), locals()
        return [inner(step, number) for number in range(5)], sorted(settings)

    def inner(step, number):
        tensor = torch.ones(4)
        reference = weakref.ref(tensor)
        step(number)
        del tensor
        return reference() is None

    run = track(job)
    leaky.KEPT.clear()
    assert "KEPT" in trainprobe.explain_memory(run).findings[0].message
    assert track.result[0] == [True] * 5 and "inner" in track.result[1]


def findings_of(counts, holders=()):
    leaks = Leaks(0)
    for step, count in enumerate(counts):
        values = {"live.blocks": count, "live.bytes": count << 20}
        leaks.add(Frame(step, {name: Series(("a.py:1\tones",), np.array([v], float)) for name, v in values.items()}))
    return leaks.findings(list(holders))


@given(st.integers(1, 5), st.integers(1, 7), st.integers(5, 30))
def test_steady_growth_is_found_at_any_period(amount, period, rises):
    (leak,) = findings_of([amount * (1 + step // period) for step in range(period * rises)])
    assert leak.evidence["bytes_per_step"] == round((amount << 20) / period)


@pytest.mark.parametrize(
    ("counts", "severity"),
    [
        ([2, 3, 3, 4, 4, 4, 4, 4, 4, 5, 4, 5], "warning"),  # a healthy ZeRO-2 job on gloo
        ([2, 3, 4, 5], "error"),
        ([step + 2 * (step % 2) + 1 for step in range(16)], "error"),
    ],
)
def test_a_count_that_also_falls_needs_more_records_for_an_error(counts, severity):
    (leak,) = findings_of(counts, [Holder("kept[...]", "a global of a.py", ["a.py:1\tones"])])
    assert (leak.code, leak.severity) == ("leak", severity)


@given(st.integers(1, 40), st.integers(2, 40))
def test_growth_that_has_stopped_is_no_leak(size, since):
    assert not findings_of([min(step + 1, size) for step in range(size + since)])
