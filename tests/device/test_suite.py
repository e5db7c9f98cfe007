"""A few of the suite's pairs, CPU against the simulated device. `make device` runs them all."""

import pytest

from benchmarks.device_check.groups import faults, healthy
from benchmarks.device_check.target import Target
from tests.simulated import on_device


@pytest.mark.parametrize("name", ["subtle-backward-silu", "recomputed-dropout"])
@on_device
def test_a_planted_fault_is_the_only_origin(name, tmp_path):
    faults.CHECKS[name](Target("npu", tmp_path))


@pytest.mark.parametrize("name", ["tf32-resnet", "float16-with-loss-scale"])
@on_device
def test_a_healthy_pair_matches_both_ways(name, tmp_path):
    healthy.CHECKS[name](Target("npu", tmp_path))
