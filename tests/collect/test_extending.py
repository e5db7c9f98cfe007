"""A new collector or device is one class, and one line that registers it."""

import collections
import json
import os
import types

import pyarrow.parquet as pq
import pytest
import torch

import trainprobe
from tests.runs import fit, mlp
from trainprobe import devices
from trainprobe.api.collecting import collecting
from trainprobe.collect.collectors import COLLECTORS, Registration
from trainprobe.collect.config.environment import describe_environment
from trainprobe.collect.events import Collector
from trainprobe.collect.seeds import seed_host
from trainprobe.collect.settings import Settings
from trainprobe.common.redaction import Redactor
from trainprobe.devices.device import Device
from trainprobe.launch.checks.preflight import count_devices
from trainprobe.replay.pytorch.backend import Backend


class Counter(Collector):
    """Counts events, and knows no framework."""

    def open(self, folder, rank, world_size):
        self.folder, self.counts = folder, collections.Counter()

    def around_module(self, call, run):
        self.counts["pass" if call.is_pass else "module"] += 1
        return run()

    def around_backward(self, call, run):
        self.counts["backward"] += 1
        return run()

    def update_ended(self, optimizer):
        self.counts["update"] += 1

    def end_step(self):
        self.folder.write("counts.json", json.dumps(self.counts).encode())


def on_pytorch():
    fit(mlp(), 4)


def on_mindspore():
    from tests.mindspore import test_capture as jobs

    jobs.fit(jobs.network(), count=4)


@pytest.mark.parametrize("job, modules", [(on_pytorch, 3), (on_mindspore, 2)])
def test_a_collector_gets_the_events_of_its_steps(tmp_path, monkeypatch, job, modules):
    monkeypatch.setitem(COLLECTORS, "count", Registration("counting", f"{__name__}:Counter"))
    with collecting("count", Settings(str(tmp_path), [(0, 1)], kind="count"), overwrite=False):
        job()
    counts = json.loads((tmp_path / "rank0/counts.json").read_text())
    assert counts == {"pass": 2, "module": 2 * modules, "backward": 2, "update": 2}


def test_a_collector_that_fails_leaves_the_training_as_it_is(tmp_path, monkeypatch, recorder_may_fail, capsys):
    monkeypatch.setitem(COLLECTORS, "count", Registration("counting", f"{__name__}:Counter"))
    monkeypatch.setattr(Counter, "around_backward", lambda self, call, run: run() or 1 / 0)
    with collecting("count", Settings(str(tmp_path), [(0, 1)], kind="count"), overwrite=False):
        losses = fit(mlp(), 4)
    assert losses == fit(mlp(), 4) and "counting stopped at step 0 (ZeroDivisionError" in capsys.readouterr().err


class Abacus(Device):
    visible_variable = "ABACUS_VISIBLE_DEVICES"
    interface_variables = ("ABACUS_IFNAME",)
    deterministic_variables = (("ABACUS_EXACT", "1"),)

    def versions(self, installation):
        return {"Abacus driver": installation.variables.get("ABACUS_VERSION", "")}


def test_a_device_is_known_to_every_command(tmp_path, monkeypatch):
    module = types.SimpleNamespace(
        is_initialized=lambda: True,
        is_available=lambda: True,
        device_count=lambda: 2,
        max_memory_allocated=lambda: 123_000,
        get_rng_state=lambda: torch.zeros(4, dtype=torch.uint8),
        initial_seed=lambda: 7,
    )
    monkeypatch.setattr(torch, "abacus", module, raising=False)
    monkeypatch.setattr(os, "environ", {"ABACUS_VISIBLE_DEVICES": "0,1,2"})
    devices.ACCELERATORS.append(Abacus("abacus"))
    try:
        seed_host(0)
        assert os.environ["ABACUS_EXACT"] == "1" and count_devices() == 3
        assert "ABACUS_IFNAME" in devices.loopback_variables()
        assert describe_environment({"ABACUS_VERSION": "4.2"}, Redactor()).stack["Abacus driver"] == "4.2"
        backend = Backend({}, on_device=True)
        assert backend.has_device("abacus:1") and not backend.has_device("abacus:2")
        with trainprobe.monitor(tmp_path):
            fit(mlp(), 2)
    finally:
        devices.ACCELERATORS.pop()
    metrics = pq.read_table(tmp_path / "rank0/metrics/0.parquet").to_pylist()
    assert [row["value"] for row in metrics if row["metric"] == "memory"] == [123_000] * 2
