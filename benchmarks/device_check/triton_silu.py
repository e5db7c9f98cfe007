"""SiLU in Triton. Its backward pass overwrites the incoming gradient, as Liger's kernels do."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _forward(inputs, outputs, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(inputs + places, mask=places < count, other=0.0)
    tl.store(outputs + places, x / (1 + tl.exp(-x)), mask=places < count)


@triton.jit
def _backward(inputs, gradients, count, factor, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(inputs + places, mask=places < count, other=0.0)
    gradient = tl.load(gradients + places, mask=places < count, other=0.0)
    gate = 1 / (1 + tl.exp(-x))
    tl.store(gradients + places, factor * gradient * gate * (1 + x * (1 - gate)), mask=places < count)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        x = x.contiguous()
        ctx.save_for_backward(x)
        ctx.error, y = error, torch.empty_like(x)
        _forward[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), BLOCK=BLOCK)
        return y

    @staticmethod
    def backward(ctx, gradient):
        (x,), gradient = ctx.saved_tensors, gradient.contiguous()
        _backward[(triton.cdiv(x.numel(), BLOCK),)](x, gradient, x.numel(), 1 + ctx.error, BLOCK=BLOCK)
        return gradient, None


class Silu(torch.nn.Module):
    """`error` is the relative error of its backward pass."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        return _Function.apply(x, self.error)
