"""The trainer on the simulated device: the CPU's losses, in each layout and after a restart."""

import os

import pytest

from tests.simulated import on_device
from tests.train.configs import parallel, tiny, write_corpus
from trainprobe import Trainer


def losses(config, overrides):
    return [step.loss for step in Trainer(config, overrides={"training.steps": 4, **overrides}).train()]


def losses_on_device(config, overrides):
    from torch_npu import simulation

    os.environ["LOCAL_RANK"] = "0"  # each rank has a device of its own, with the same number
    simulation.configure(no_float64=True, poison=255)
    found = losses(config, overrides)
    assert simulation.counts()["kernels"] > 1000 and simulation.counts()["unordered_reads"] == 0
    return found


def in_rank(config, overrides):
    import torch_npu  # noqa: F401

    return losses_on_device(config, overrides)


@on_device
def test_a_restart_goes_on_with_the_same_losses(tmp_path):
    corpus = write_corpus(tmp_path / "corpus")
    whole = losses_on_device(tiny(corpus, tmp_path / "whole"), {})
    first = losses_on_device(tiny(corpus, tmp_path / "parts"), {"training.steps": 2})
    assert first + losses_on_device(tiny(corpus, tmp_path / "parts"), {}) == whole


@pytest.mark.parametrize("layout", ["shard=2", "replicate=2 shard=1", "tp=2", "pp=2", "cp=2", "ep=2"])
@pytest.mark.sampled(6)
@on_device
def test_two_ranks_have_the_cpus_losses(tmp_path, layout):
    from tests.train.ranks import on_ranks

    corpus, model = write_corpus(tmp_path / "corpus"), "moe" if "ep" in layout.split("=") else "llama"
    expected = losses(tiny(corpus, tmp_path / "cpu", model), {"context.device_target": "CPU"})
    for found in on_ranks(2, in_rank, tiny(corpus, tmp_path / "npu", model), parallel(layout)):
        assert found == pytest.approx(expected, rel=1e-4)
