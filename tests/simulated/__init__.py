"""A simulated accelerator: with this folder on the path, `import torch_npu` adds a device named `npu` to PyTorch.

It is a PrivateUse1 back end over host memory, with plain tensors and autograd's real device thread. It has streams,
events, graphs, autocast, generators, pinned memory and an `hccl` back end. Its kernels are the CPU's, except that
HF32 rounds, which convolutions allow by default. `torch_npu.simulation` has its counters and switches. The first import
compiles it with g++ into `build/simulated/`.

A PrivateUse1 device changes a process for good, so pytest's own process must never import `torch_npu`:

    from tests.simulated import on_device, run_python

    @on_device
    def test_a_view_is_free(tmp_path):
        from torch_npu import simulation
        ...

    done = run_python("job.py", "--steps", 3, cwd=tmp_path)   # the script imports torch_npu itself

`on_device` runs the test in a fresh fork of one server process, which has already imported PyTorch, the device and the
test's module. So a test starts at once, and need not undo what it changes. Its fixtures and parameters must pickle:
`tmp_path` does, and `record` or a lambda does not. `environment()` is for starting any other command.
"""

from tests.simulated.child import environment, on_device, run_python

__all__ = ["environment", "on_device", "run_python"]
