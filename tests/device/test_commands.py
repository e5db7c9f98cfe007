"""`monitor`, `memory`, `profile` and `precheck` on the simulated device, beyond what `make device` checks."""

import dataclasses
import functools
import json

import pytest
import torch

import trainprobe
from benchmarks.device_check.groups.features import on_side_stream
from benchmarks.device_check.jobs import train
from benchmarks.device_check.target import Target
from tests.health.jobs import Decoder, findings, frames
from tests.health.test_rules import FAULTS
from tests.precheck.checking import blamed, checking
from tests.precheck.kernels import Wrong, WrongKernels
from tests.runs import cli
from tests.simulated import on_device
from tests.suite.faults import scaled


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if not fault[3].autocast])
@pytest.mark.sampled(3)
@on_device
def test_the_monitor_finds_what_it_finds_on_the_cpu(name, tmp_path):
    Target("npu", tmp_path)
    job = FAULTS[name][3]
    moved = dataclasses.replace(job, build=lambda: job.build().npu(), batch=lambda n: [x.npu() for x in job.batch(n)])
    expected, found = (findings(own.monitored(tmp_path / label))[0] for label, own in (("a", job), ("b", moved)))
    assert (found.code, found.step, found.module) == (expected.code, expected.step, expected.module)


@on_device
def test_the_monitor_reads_bfloat16_with_ascends_operators(tmp_path):
    Target("npu", tmp_path)
    for device in ("cpu", "npu"):
        with trainprobe.monitor(tmp_path / device, interval=1):
            train(device, build=lambda: Decoder(has_experts=True).bfloat16())
    for expected, found in zip(frames(tmp_path / "cpu"), frames(tmp_path / "npu"), strict=True):
        for name in (name for name in expected.metrics if not name.startswith(("seconds", "memory"))):
            assert found.metrics[name].values == pytest.approx(expected.metrics[name].values, rel=1e-3, nan_ok=True), (
                name
            )


@pytest.mark.parametrize("interval", [1, 100])
@on_device
def test_the_monitor_waits_for_the_device_once_in_a_step(tmp_path, interval):
    """After the first steps, in which the configuration is collected."""
    from torch_npu import simulation

    def waits():
        totals = []
        notes = dict.fromkeys((5, 9), lambda *_: totals.append(simulation.counts()["synchronisations"]))
        train("npu", 10, at=notes, dtype=torch.float16)
        return totals[1] - totals[0]

    plain = waits()
    with trainprobe.monitor(tmp_path, interval=interval):
        assert waits() == plain + 4


@pytest.mark.parametrize("collector", ["monitor", "memory", "profile"])
@on_device
def test_a_collector_reads_nothing_that_another_stream_is_writing(tmp_path, collector):
    from torch_npu import simulation

    with getattr(trainprobe, collector)(tmp_path / "run"):
        train("npu", 6, around=functools.partial(on_side_stream, Target("npu", tmp_path)))
    assert simulation.counts()["unordered_reads"] == 0


@on_device
def test_memory_explains_running_out_of_it(tmp_path):
    def ask_for_too_much(model, _):
        model.blocks[1].register_forward_hook(lambda *_: torch.empty(1 << 40, device="npu"))

    with pytest.raises(torch.OutOfMemoryError), trainprobe.memory(tmp_path):
        train("npu", at={2: ask_for_too_much})
    first = trainprobe.explain_memory(tmp_path).findings[0]
    assert (first.code, first.step, first.module) == ("out-of-memory", 2, "blocks.1")


@on_device
def test_the_precheck_allows_hf32_only_where_the_job_does(tmp_path):
    from torch_npu import simulation

    with checking(tmp_path) as check:
        with simulation.configured(silent_hf32=True):
            assert ("torch.nn.functional.linear", "forward") in blamed(check(train, "npu", 1))
        torch.npu.matmul.allow_hf32 = True
        assert not blamed(check(train, "npu", 1))


@on_device
def test_the_precheck_replays_a_run_of_the_cpu_on_the_device(tmp_path):
    """The job's own kernel is wrong, and the device's is not."""
    with trainprobe.precheck(tmp_path / "run") as own, WrongKernels(Wrong(None, "gelu", scaled(1e-3), "gelu")):
        train("cpu", 1)
    code, out, err = cli("precheck", tmp_path / "run", "--device", "npu", "--json")
    assert blamed(own) and code == 0, out + err
    assert json.loads(out)["checked"] == own.checked
