"""The self-check on the simulated accelerator."""

import pytest
import torch

import trainprobe
from tests.selfcheck import decoder, results
from tests.simulated import on_device


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("options", "code"),
    [
        ("left accumulated fused dropout eager", None),
        ("packed documents-ignored experts", "documents-leak"),
        ("fused term-missing", "wrong-derivative"),
    ],
)
@on_device
def test_it_gives_the_cpus_verdict(options, code, dtype, tmp_path):
    from torch_npu import simulation

    with simulation.configured(no_float64=True), trainprobe.selfcheck(tmp_path / "run"), torch.device("npu"):
        decoder.train(options, getattr(torch, dtype))
    result = trainprobe.explain_selfcheck(tmp_path / "run")
    if code is None:
        assert results.held(result) >= {"repeat", "samples", "causal", "padding", "derivatives", "accumulation"}
    else:
        assert results.fault(result)[0] == code
