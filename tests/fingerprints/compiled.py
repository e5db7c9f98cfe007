"""Run by `test_triton.py`. Triton compiles each launch as it would on a GPU, and stops short of loading it."""

import re
import subprocess

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from trainprobe.collect.backends.pytorch.fingerprints import fused, kernels

H100, MI300 = GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)


class NoDevice:
    def __init__(self, target):
        self.get_current_target, self.get_current_device = lambda: target, lambda: target.backend
        self.get_current_stream = lambda _: 0


def compiled(target, tensor):
    triton.runtime.driver.set_active(NoDevice(target))
    plan, work = fused.plan(tensor.shape, tensor.stride(), kernels.RESULTS.value), torch.empty(1)
    return (
        kernels.read_tiles.warmup(tensor, work, *plan.reading, 1e38, *plan.tile, grid=plan.grids[0], **fused.OPTIONS),
        kernels.add_up.warmup(work, work, *plan.adding, *plan.tile, grid=plan.grids[1], **fused.OPTIONS),
    )


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.bfloat16, (64, 2048)), (torch.float32, (70_000,)), (torch.int64, (9, 9))]
)
def test_for_an_h100(dtype, shape, tmp_path):
    for kernel in compiled(H100, torch.empty(shape, dtype=dtype)):
        assert "sm_90" in kernel.asm["ptx"] and not re.search(r"\b(mma|wgmma|atom|red)\.", kernel.asm["ptx"])
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.run(command, capture_output=True, text=True).stdout
        assert not dtype.is_floating_point or int(re.search(r"STACK:(\d+)", usage)[1]) <= 128, "registers are spilled"


def test_a_tensor_is_loaded_16_bytes_at_a_time():
    reading, _ = compiled(H100, torch.empty(64, 2048, dtype=torch.bfloat16))
    assert "ld.global.v4.b32" in reading.asm["ptx"] and "ld.global.b16" not in reading.asm["ptx"]


def test_for_an_mi300():
    assert all(kernel.asm["hsaco"] for kernel in compiled(MI300, torch.empty(64, 2048, dtype=torch.float16)))
