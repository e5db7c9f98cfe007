"""What MindSpore's back end does on an accelerator, made to run on the CPU's kernels."""

import math
import sys

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import Tensor, nn, ops

import trainprobe
from tests.fingerprints.ways import check, random
from tests.mindspore.test_capture import fit
from tests.runs import codes, place
from trainprobe.collect.backends.mindspore import fingerprints
from trainprobe.collect.backends.mindspore.config import configuration
from trainprobe.collect.fingerprints import tiles, weights


@pytest.fixture
def accelerate(monkeypatch):
    """After the call, the sizes of trainprobe's copies to the host."""

    def start():
        sizes, real = [], Tensor.asnumpy
        for module in (fingerprints, configuration):
            monkeypatch.setattr(module, "is_on_accelerator", lambda _: True)

        def copied(tensor):
            if sys._getframe(1).f_globals["__name__"].startswith("trainprobe."):
                sizes.append(tensor.size)
            return real(tensor)

        monkeypatch.setattr(Tensor, "asnumpy", copied)
        return sizes

    return start


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int64"])
@pytest.mark.parametrize("shape", [(5,), (3000,), (3, 70, 30)])
def test_fingerprints_are_those_of_the_definition(dtype, shape, accelerate, monkeypatch):
    monkeypatch.setattr(tiles, "BUDGET", 60_000)
    monkeypatch.setattr(weights, "_KEPT", 128)
    values = (random(0, *shape) * 9).to(getattr(torch, dtype))
    if values.is_floating_point() and len(shape) > 1:
        values[0, 1, :3] = torch.tensor([math.nan, -math.inf, torch.finfo(values.dtype).min])
    accelerate()
    assert fingerprints.has_kernels(getattr(ms, dtype))
    table = fingerprints.Fingerprints()
    check(table, table.add(Tensor(values.numpy())), values, has_bits=True)


@pytest.mark.parametrize("absmax", [lambda *_: 1 / 0, lambda _, matrices: ops.ones(matrices.shape[:1], ms.float32)])
def test_a_dtype_whose_kernels_are_missing_or_wrong_is_read_from_a_copy(absmax, accelerate, monkeypatch):
    accelerate()
    monkeypatch.setattr(fingerprints.MindSporeArrays, "absmax", absmax)
    monkeypatch.setattr(fingerprints, "has_kernels", fingerprints.has_kernels.__wrapped__)
    table, values = fingerprints.Fingerprints(), random(0, 20, 20)
    table.add_marginals(index := table.add(tensor := Tensor(values.numpy())), tensor)
    check(table, index, values)


def test_bounds_show_a_nan(accelerate):
    accelerate()
    values = np.arange(200, dtype=np.float32)
    assert fingerprints.bounds(Tensor(values)).tolist() == [0, 199]
    values[77] = np.nan
    assert np.isnan(fingerprints.bounds(Tensor(values))).all()


def test_a_job_copies_no_large_tensor_to_the_host_and_compares_as_before(record, accelerate):
    def job(middle):
        ms.set_seed(1)
        layers = nn.Dense(8, 1024), middle, nn.Dense(1024, 1024), nn.Dense(1024, 4)
        losses.append(fit(nn.SequentialCell(*layers).set_train(), count=2))

    losses = []
    bench, sizes = record(job, nn.ReLU()), accelerate()
    comparison = trainprobe.compare(bench, record(job, nn.ReLU()))
    assert (comparison.verdict, codes(comparison)) == ("match", []) and losses[0] == losses[1]
    assert 0 < max(sizes) < 1024 * 1024 / 8
    assert place(trainprobe.compare(bench, record(job, nn.GELU())), "module") == ("1",)
