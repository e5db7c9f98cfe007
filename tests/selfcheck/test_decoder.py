"""Each check on a decoder: the planted mistakes are placed, and the legitimate forms pass."""

import pytest
import torch

from tests.selfcheck.decoder import train
from tests.selfcheck.results import fault, held

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
ATTENTION, MLP = "blocks.1.attention", "blocks.1.mlp"
# The options, and the finding's code, module and a part of its line.
FAULTS = {
    "races": ("not-repeatable", MLP, "unrepeatable()"),
    "unwritten": ("unwritten-memory", MLP, "empty_like"),
    "fused backward-races": ("gradients-not-repeatable", MLP, "Gate.apply"),
    "mask-lost": ("future-leaks", ATTENTION, "scaled_dot_product"),
    "mask-lost eager dropout": ("future-leaks", ATTENTION, "softmax"),
    "mask-lost other-targets": ("future-leaks", ATTENTION, "scaled_dot_product"),
    "mask-lost compiled": ("future-leaks", ATTENTION, "scaled_dot_product"),
    "mask-off-by-one right": ("future-leaks", ATTENTION, "scaled_dot_product"),
    "mask-off-by-one experts multi-token": ("future-leaks", ATTENTION, "scaled_dot_product"),
    "view-for-transpose": ("future-leaks", ATTENTION, "mixed.reshape"),
    "convolution convolution-centred": ("future-leaks", "blocks.1.convolution", "x.roll"),
    "mean-over-batch": ("samples-leak", MLP, "mean(0)"),
    "mean-over-batch encoder dropout": ("samples-leak", MLP, "mean(0)"),
    "experts wrong-permutation": ("samples-leak", MLP, "index_add"),
    "placed-by-row": ("samples-leak", "", "by_row ="),
    "packed documents-ignored": ("documents-leak", "blocks.0.attention", "scaled_dot_product"),
    "packed convolution convolution-leaks": ("documents-leak", "blocks.1.convolution", "x.roll"),
    "packed positions-ignored": ("document-positions", "", "counted ="),
    "left positions-ignored": ("padding-leaks", "", "counted ="),
    "right encoder padding-ignored": ("padding-leaks", "blocks.0.attention", "scaled_dot_product"),
    "cache-positions": ("decoding-differs", "", "counted ="),
    "cache-causal-flag": ("decoding-differs", ATTENTION, "is_causal=True"),
    "cache-misaligned": ("decoding-differs", ATTENTION, "scaled_dot_product"),
    "checkpoint dropout redrawn": ("recomputation-differs", f"{MLP}.drop", "self.drop"),
    "fused term-missing": ("wrong-derivative", "blocks.0.mlp", "Gate.apply"),
    "fused gradient-dropped": ("wrong-derivative", "blocks.0.mlp", "Gate.apply"),
    "fused gradient-scaled": ("wrong-derivative", "blocks.0.mlp", "Gate.apply"),
    "fused term-missing compiled": ("wrong-derivative", "blocks.0.mlp", "Gate.apply"),
    "not-shifted": ("labels-shifted", "", "cross_entropy"),
    "shifted-twice right smoothed": ("labels-shifted", "", "cross_entropy"),
    "shifted-twice gathered": ("labels-shifted", "", "backward()"),
    "right counts-padding": ("loss-counts-padding", "", "cross_entropy"),
    "left counts-padding gathered": ("loss-counts-padding", "", "backward()"),
    "right accumulated mean-of-means": ("mean-of-means", "", "cross_entropy"),
    "left accumulated mean-of-means gathered autocast": ("mean-of-means", "", "backward()"),
    "right ends-with-padding-token masked-by-token": ("end-token-ignored", "", "cross_entropy"),
    "tie-lost": ("tie-lost", "head", ""),
    "experts balance-not-saved": ("not-saved", "blocks.0.mlp", ""),
}
# The options, and the checks that must apply besides those that always do.
HEALTHY = {
    "": "causal decoding labels",
    "eager dropout stochastic-depth tied": "causal decoding labels tying",
    "right accumulated smoothed": "causal padding labels accumulation",
    "left accumulated gathered autocast dropout": "causal padding labels accumulation",
    "packed convolution": "causal documents labels",
    "packed experts": "causal documents decoding labels",
    "packed experts dropout": "causal documents modes",
    "left experts": "causal padding labels",
    "encoder right dropout": "padding",
    "right ends-with-padding-token": "padding labels",
    "right masked-by-token": "padding labels",
    "prefix": "causal labels",
    "multi-token": "causal decoding labels",
    "checkpoint dropout fused": "recomputed derivatives",
    "compiled fused right": "compiled derivatives causal padding labels",
    "written": "causal",
    "sign": "causal",
    "rounding": "causal",
    "clipping": "causal",
    "reversal": "causal",
}


@pytest.mark.sampled(6)
@DTYPES
@pytest.mark.parametrize("options", FAULTS)
def test_a_mistake_is_placed(check, options, dtype):
    code, module, line = fault(check(train, options, dtype))
    assert (code, module) == FAULTS[options][:2] and FAULTS[options][2] in line


@pytest.mark.sampled(6)
@DTYPES
@pytest.mark.parametrize("options", HEALTHY)
def test_a_legitimate_form_passes(check, options, dtype):
    assert held(check(train, options, dtype)) >= {"repeat", "samples", "saving", *HEALTHY[options].split()}


@pytest.mark.sampled(2)
@DTYPES
def test_experts_with_a_capacity_are_an_exception(check, dtype):
    result = check(train, "experts limited-experts", dtype)
    held(result)
    assert any("take only so many tokens" in own["message"] for own in result.checks)
