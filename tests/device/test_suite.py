"""A few of the suite's pairs, CPU against the simulated device. `make device` runs them all."""

import pytest

import trainprobe
from benchmarks.device_check.groups import faults, healthy
from benchmarks.device_check.target import Target
from tests.runs import Lambda, calls, fit, mlp
from tests.simulated import on_device


@pytest.mark.parametrize("name", ["subtle-backward-silu", "recomputed-dropout", "rotary-under-autocast"])
@on_device
def test_a_planted_fault_is_the_only_origin(name, tmp_path):
    faults.CHECKS[name](Target("npu", tmp_path))


@pytest.mark.parametrize("name", ["tf32-resnet", "autocast-convnext", "summation-order-convnext-float32"])
@on_device
def test_a_healthy_pair_matches_both_ways(name, tmp_path):
    healthy.CHECKS[name](Target("npu", tmp_path))


@on_device
def test_a_plugins_own_method_is_named_as_a_method(tmp_path):
    with trainprobe.precheck(tmp_path) as result:
        fit(mlp(Lambda(lambda x: x.npu().tanh().cpu())), 1)
    assert calls(tmp_path, op="torch.Tensor.npu") and result.checked == result.signatures
