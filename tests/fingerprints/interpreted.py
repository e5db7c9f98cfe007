"""Run by `test_triton.py`, with Triton's interpreter and the simulated device."""

import math

import pytest
import torch
from torch_npu import simulation
from triton.runtime import interpreter

from tests.fingerprints.ways import check, random
from trainprobe.collect.backends.pytorch.fingerprints import fused, kernels
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints
from trainprobe.numerics import marginals

NPU = torch.device("npu", 0)


def with_special_values(tensor):
    for place, value in enumerate([math.nan, math.inf, -math.inf, torch.finfo(tensor.dtype).min, math.nan]):
        tensor.view(-1)[place * 53 - 1] = value
    return tensor


CASES = {
    "ragged": random(0, 9, 300),
    "flat": random(1, 2500).bfloat16(),
    "few rows": random(2, 3, 1100).half(),
    "heads": random(3, 2, 3, 2, 20).bfloat16().transpose(1, 2),
    "transposed": random(4, 130, 10).t(),
    "expanded": random(5, 1, 30).expand(9, 30),
    "special float32": with_special_values(random(6, 5, 300)),
    "special float16": with_special_values(random(7, 6, 40).half()),
    "huge": (random(8, 5, 20) * 1e25).bfloat16(),
    "tiny": random(9, 5, 20) * 1e-25,
    "tokens": (random(10, 5, 270) * 2**60).long(),
    "int8": (random(11, 9, 9) * 3).to(torch.int8),
    "mask": random(12, 9, 9) > 0,
}


def moved(tensor):
    """With its layout."""
    flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return flat.to(NPU).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """By kernel, the tensors that it was given."""
    assert fused.fused_on(NPU).problem == ""
    seen = []
    for kernel in (kernels.read_tiles, kernels.add_up):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda first, *_, **__: seen.append(tuple(first.shape))])
    return seen


@pytest.mark.parametrize("name", CASES)
def test_two_launches_give_the_definitions_values(name, launches):
    table, tensor = Fingerprints(), CASES[name]
    check(table, table.add(moved(tensor)), tensor, has_bits=True)
    assert len(launches) == 2 and launches[0] == tensor.shape and len(launches[1]) == 1


def test_cells_that_span_several_tiles_and_programs_that_take_several_bands(monkeypatch):
    monkeypatch.setattr(marginals, "CELLS", 4)
    monkeypatch.setattr(fused, "_PROGRAMS", 6)
    table, tensor = Fingerprints(), random(0, 30, 1100)
    check(table, table.add(moved(tensor)), tensor, has_bits=True)
    assert fused.plan(tensor.shape, tensor.stride(), kernels.RESULTS.value).grids[0] == (3, 2)


def test_each_element_is_loaded_once(monkeypatch):
    loads, real, tensor = [], interpreter.InterpreterBuilder.create_masked_load, moved(random(0, 9, 300).half())

    def counted(builder, pointers, mask, *others, **named):
        if pointers.get_element_ty().is_fp16():
            loads.extend(pointers.data[mask.data.astype(bool)])
        return real(builder, pointers, mask, *others, **named)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", counted)
    Fingerprints().add(tensor)
    assert len(loads) == len(set(loads)) == tensor.numel()


def test_nothing_else_is_launched_for_a_tensor(monkeypatch):
    for name in ("read_tiles", "add_up"):  # the interpreter copies their arguments to the host and back
        monkeypatch.setattr(getattr(kernels, name), "run", lambda *_, **__: None)
    table, tensor, before = Fingerprints(), moved(random(0, 9, 300)), simulation.counts()
    table.add(tensor)
    assert [simulation.counts()[name] - before[name] for name in ("kernels", "synchronisations")] == [0, 0]


def test_what_the_kernels_cannot_read_takes_the_portable_path(launches):
    for tensor in (random(0, 9, 9).double(), random(1, 2, 3, 2, 3, 4).permute(3, 2, 1, 0, 4)):
        table = Fingerprints()
        check(table, table.add(moved(tensor)), tensor, has_bits=True)
    assert not launches


def test_a_kernel_that_fails_to_compile_leaves_the_portable_path(monkeypatch):
    monkeypatch.setattr(fused.fused_on(NPU), "_failed", set())
    monkeypatch.setattr(kernels.read_tiles, "run", lambda *_, **__: 1 / 0)
    table, tensor = Fingerprints(), random(0, 9, 9)
    check(table, table.add(moved(tensor)), tensor, has_bits=True)


def test_a_kernel_that_is_wrong_on_this_device_is_not_used(monkeypatch):
    monkeypatch.setattr(kernels, "MIDDLE_LEVEL", kernels.tl.constexpr(127.0))
    assert "wrong fingerprint" in fused.Fused(NPU).problem
