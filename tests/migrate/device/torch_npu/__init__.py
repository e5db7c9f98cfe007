"""A test device named `npu`, registered through PyTorch's PrivateUse1 mechanism. Its kernels are the CPU's.

It is as strict as a real one about mixing its tensors with the host's, so a call that was not ported fails.
"""

import sys
import types

import torch
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import npu

_setup_privateuseone_for_python_backend("npu", npu)
aten = torch.ops.aten
TAKE_HOST_TENSORS = (aten.copy_, aten._copy_from, aten.index, aten.index_put_)
calls = []


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="npu:0"
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"npu {self.held}"

    @classmethod
    def __torch_dispatch__(cls, function, kinds, args=(), kwargs=None):
        return run(function, *args, **(kwargs or {}))


def run(function, *args, **kwargs):
    calls.append(function)
    tensors = [own for own in tree_flatten((args, kwargs))[0] if isinstance(own, torch.Tensor)]
    if function.overloadpacket not in TAKE_HOST_TENSORS and any(own.is_cpu and own.dim() for own in tensors):
        raise RuntimeError(f"{function} got tensors on two devices")
    stays = (kwargs.get("device") or torch.device("npu")).type == "npu"
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    given = {id(getattr(own, "held", own)): own for own in tensors}
    args, kwargs = tree_map(lambda own: getattr(own, "held", own), (args, kwargs))
    result = args[1].copy_(args[0]) if function is aten._copy_from.default else function(*args, **kwargs)

    def back(own):
        if not isinstance(own, torch.Tensor) or not stays:
            return own
        return given[id(own)] if id(own) in given else NpuTensor(own)

    return tree_map(back, result)


library = torch.library.Library("_", "IMPL")
library.fallback(run, "PrivateUse1")
torch.__future__.set_swap_module_params_on_conversion(True)


def hccl(store, rank, size, timeout):
    return torch.distributed.ProcessGroupGloo(store, rank, size, timeout)


torch.distributed.Backend.register_backend("hccl", hccl, devices=["npu"])
torch.distributed.is_hccl_available = lambda: True
for name in ("npu.amp", "npu.mstx"):
    sys.modules[f"torch_npu.{name}"] = getattr(npu, name[4:])
profiler = sys.modules["torch_npu.profiler"] = types.ModuleType("torch_npu.profiler")
profiler.profile, profiler.schedule = torch.profiler.profile, torch.profiler.schedule
profiler.ProfilerActivity = types.SimpleNamespace(
    CPU=torch.profiler.ProfilerActivity.CPU, NPU=torch.profiler.ProfilerActivity.PrivateUse1
)
