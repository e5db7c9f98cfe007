"""Other kernels, put in below the recorder on any device: they round differently, and one of them may be wrong."""

import dataclasses
import fnmatch
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

aten = torch.ops.aten

# Computed more exactly than the CPU does, and rounded once.
_WIDENED = {
    "silu", "silu_backward", "gelu", "gelu_backward", "tanh", "tanh_backward", "rsqrt", "sin", "cos", "exp",
    "_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data", "sum", "mean",
    "native_layer_norm", "native_layer_norm_backward", "convolution", "convolution_backward",
    "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward",
}  # fmt: skip


def _split_product(multiply, first, second):
    """In three parts, last first, each rounded to the working dtype, as split-K kernels do."""
    parts = zip(first.chunk(3, -1), second.chunk(3, -2), strict=True)
    return sum(multiply(left, right) for left, right in reversed(list(parts)))


def _widened(func, args, kwargs):
    expected = func(*args, **kwargs)
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return expected

    def widen(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(value.device, torch.float64) if is_float else value  # on Ascend, `double()` gives float32

    exact = func(*tree_map(widen, args), **tree_map(widen, kwargs))
    for like, wide in zip(tree_flatten(expected)[0], tree_flatten(exact)[0], strict=True):
        if like is not None and wide is not None:
            like.copy_(wide)
    return expected


@dataclasses.dataclass
class Kernel:
    """`corrupt(result, args)` replaces a result of the aten operator `op`, a glob, inside `module`."""

    op: str
    module: str
    corrupt: Callable
    step: int = 0
    backward: bool = False
    occurrence: int = 0
    output: int = 0


class OtherKernels(TorchDispatchMode):
    def __init__(self, model, kernel=None, *, rounds_differently=True):
        super().__init__()
        self.step = 0
        self.has_corrupted = False
        self._kernel = kernel
        self._rounds_differently = rounds_differently
        self._inside = False
        self._nodes = range(0)
        self._seen = 0
        if kernel is not None:
            module = model.get_submodule(kernel.module)
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave)

    def _enter(self, *_):
        self._inside, self._seen = True, 0
        self._nodes = range(torch._C._autograd._get_sequence_nr(), 0)

    def _leave(self, *_):
        self._inside, self._seen = False, 0
        self._nodes = range(self._nodes.start, torch._C._autograd._get_sequence_nr())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        result = self._honest(name, func, args, kwargs or {})
        kernel = self._kernel
        if kernel is None or not fnmatch.fnmatch(name, kernel.op) or self.step < kernel.step or not self._is_in_place():
            return result
        self._seen += 1
        if self._seen - 1 != kernel.occurrence:
            return result
        self.has_corrupted = True
        if isinstance(result, torch.Tensor):
            return kernel.corrupt(result, args).to(result.dtype)
        wrong = result[kernel.output]
        wrong.copy_(kernel.corrupt(wrong, args))
        return result

    def _is_in_place(self):
        if not self._kernel.backward:
            return self._inside
        node = torch._C._current_autograd_node()
        return node is not None and node._sequence_nr() in self._nodes

    def _honest(self, name, func, args, kwargs):
        if not self._rounds_differently or "out" in kwargs:
            return func(*args, **kwargs)
        if name in ("mm", "bmm"):
            return _split_product(func, *args)
        if name == "addmm" and not kwargs:
            return _split_product(torch.mm, args[1], args[2]) + args[0]
        return _widened(func, args, kwargs) if name in _WIDENED else func(*args, **kwargs)
