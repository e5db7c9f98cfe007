"""A leader and its follower on different devices."""

import pytest
import torch

import trainprobe
from tests.following import jobs
from tests.simulated import on_device

PAIRS = {
    "experts": {"experts": True, "dtype": torch.bfloat16},
    "recomputed": {"recompute": "layers"},
    "convolutions": {"job": jobs.convolutions},
    "sampled tokens": {"job": jobs.policy},
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("devices", ["cpu npu", "npu cpu"])
@pytest.mark.parametrize("name", PAIRS)
@on_device
def test_a_follower_on_another_device_matches(name, devices, tmp_path):
    import torch_npu  # noqa: F401

    roles = {"bench": {"lead": True, "steps": "0-1"}, "target": {"follow": tmp_path / "bench"}}
    for seed, (device, (run, role)) in enumerate(zip(devices.split(), roles.items(), strict=True)):
        with torch.device(device):
            jobs.train(tmp_path / run, seed, recording=role, **PAIRS[name])
    comparison = trainprobe.compare(tmp_path / "bench", tmp_path / "target")
    assert comparison.verdict == "match", comparison.findings[:3]
