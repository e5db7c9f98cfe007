"""Custom autograd functions in place of plain code, as a port to fused kernels has them.

Each works in float32 and rounds once. A `hidden` one runs below PyTorch's API, as a Triton or C++ kernel does.
"""

import contextlib
import math
import sys
from unittest import mock

import torch
import torch.nn.functional as F


class Fused(torch.autograd.Function):
    hidden = False
    observe = staticmethod(lambda function, ctx, phase, result: result)  # where a fault is planted

    @classmethod
    def forward(cls, ctx, *args):
        with torch._C.DisableTorchFunction() if Fused.hidden else contextlib.nullcontext():
            result = cls.compute(ctx, *args)
        return Fused.observe(cls, ctx, "forward", result)

    @classmethod
    def backward(cls, ctx, gradient):
        with torch._C.DisableTorchFunction():
            first, *others = cls.differentiate(ctx, gradient.float())
        return Fused.observe(cls, ctx, "backward", first), *others


class Norm(Fused):
    @staticmethod
    def compute(ctx, x, weight, bias, eps, centres, offset):
        wide = x.float()
        wide = wide - wide.mean(-1, keepdim=True) if centres else wide
        scale = torch.rsqrt((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + eps)
        ctx.save_for_backward(wide * scale, scale, weight)
        ctx.settings = bias is not None, centres, offset
        result = wide * scale * (weight.float() + offset if offset else weight.float())
        return (result if bias is None else result + bias.float()).to(x.dtype)

    @staticmethod
    def differentiate(ctx, gradient):
        (normal, scale, weight), (has_bias, centres, offset) = ctx.saved_tensors, ctx.settings
        weighted = gradient * (weight.float() + offset)
        inner = weighted - normal * (weighted * normal).mean(-1, keepdim=True)
        inner = inner - weighted.mean(-1, keepdim=True) if centres else inner
        sums = [values.reshape(-1, len(weight)).sum(0).to(weight.dtype) for values in (gradient * normal, gradient)]
        return (scale * inner).to(weight.dtype), sums[0], sums[1] if has_bias else None, None, None, None


class NormWithoutMean(Norm):
    """The wrong one: its backward pass lacks a term."""

    @staticmethod
    def differentiate(ctx, gradient):
        _, scale, weight = ctx.saved_tensors
        return (gradient * weight * scale).to(weight.dtype), *Norm.differentiate(ctx, gradient)[1:]


class Silu(Fused):
    @staticmethod
    def compute(ctx, x):
        ctx.save_for_backward(x)
        return (x.float() / (1 + torch.exp(-x.float()))).to(x.dtype)

    @staticmethod
    def differentiate(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(x.float())
        return ((gradient * gate * (1 + x.float() * (1 - gate))).to(x.dtype),)


class Gelu(Fused):
    @staticmethod
    def compute(ctx, x):
        ctx.save_for_backward(x)
        return (0.5 * x.float() * (1 + torch.erf(x.float() / math.sqrt(2)))).to(x.dtype)

    @staticmethod
    def differentiate(ctx, gradient):
        wide = ctx.saved_tensors[0].float()
        slope = 0.5 * (1 + torch.erf(wide / math.sqrt(2))) + wide * torch.exp(-wide * wide / 2) / math.sqrt(2 * math.pi)
        return ((gradient * slope).to(ctx.saved_tensors[0].dtype),)


def _rotated(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Rotary(Fused):
    @staticmethod
    def compute(ctx, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        ctx.dtype = x.dtype
        return (x.float() * cos.float() + _rotated(x.float()) * sin.float()).to(x.dtype)

    @staticmethod
    def differentiate(ctx, gradient):
        cos, sin = ctx.saved_tensors
        return (gradient * cos.float() - _rotated(gradient * sin.float())).to(ctx.dtype), None, None


class CrossEntropy(Fused):
    @staticmethod
    def compute(ctx, logits, labels):
        counts, picks = labels != -100, labels.clamp_min(0)[:, None]
        logs = logits.float() - logits.float().logsumexp(-1, keepdim=True)
        ctx.save_for_backward(logs, picks, counts)
        ctx.dtype = logits.dtype
        return (-(logs.gather(1, picks)[:, 0] * counts).sum() / counts.sum()).to(logits.dtype)

    @staticmethod
    def differentiate(ctx, gradient):
        logs, picks, counts = ctx.saved_tensors
        errors = logs.exp() - F.one_hot(picks[:, 0], logs.shape[1])
        return (errors * counts[:, None] * gradient / counts.sum()).to(ctx.dtype), None


class SquaredError(Fused):
    @staticmethod
    def compute(ctx, values, wanted):
        ctx.save_for_backward(values.float() - wanted.float())
        ctx.dtype = values.dtype
        return ((values.float() - wanted.float()).square().sum() / values.numel()).to(values.dtype)

    @staticmethod
    def differentiate(ctx, gradient):
        (gaps,) = ctx.saved_tensors
        return (2 * gradient * gaps / gaps.numel()).to(ctx.dtype), None


def _agrees(plain, fused, *shapes):
    """Libraries have many variants under one name. Only those that compute the same are replaced."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) + 0.5 for shape in shapes]
    try:
        ours, theirs = (torch.cat([*function(*inputs)]).float() for function in (plain, fused))
        return bool((ours - theirs).norm() < 0.01 * ours.norm())
    except (RuntimeError, TypeError):
        return False


def _norms(model):
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if "Norm" not in type(module).__name__ or weight is None or weight.dim() != 1 or list(module.buffers()):
            continue
        eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", 1e-6)
        for form in ((True, 0), (False, 0), (False, 1)):

            def forward(x, module=module, eps=eps, form=form):
                return Norm.apply(x, module.weight, getattr(module, "bias", None), eps, *form)

            if "Gated" not in type(module).__name__ and _agrees(
                lambda x, module=module, dtype=weight.dtype: module.forward(x.to(dtype)), forward, (3, 5, len(weight))
            ):
                yield mock.patch.object(module, "forward", forward)
                break


def _activations(model):
    for module in model.modules():
        if not list(module.parameters()) and any(name in type(module).__name__ for name in ("SiLU", "GELU")):
            for function in (Silu, Gelu):
                x = torch.linspace(-4, 4, 99)
                if torch.allclose(module.forward(x.clone()), function.apply(x), atol=1e-6):
                    yield mock.patch.object(module, "forward", lambda x, function=function: function.apply(x))


def _rotary(query, key, cos, sin, **_):
    width, angles = cos.shape[-1], (cos.unsqueeze(1), sin.unsqueeze(1))
    if width == query.shape[-1]:
        return tuple(Rotary.apply(x, *angles) for x in (query, key))
    return tuple(torch.cat([Rotary.apply(x[..., :width], *angles), x[..., width:]], -1) for x in (query, key))


def _rotaries(model):
    for home in {sys.modules[type(module).__module__] for module in model.modules()}:
        plain = vars(home).get("apply_rotary_pos_emb")
        if plain and _agrees(plain, _rotary, (1, 2, 3, 8), (1, 2, 3, 8), (1, 3, 8), (1, 3, 8)):
            yield mock.patch.object(home, "apply_rotary_pos_emb", _rotary)


def _losses(model):
    yield mock.patch.object(F, "cross_entropy", lambda logits, labels, **_: CrossEntropy.apply(logits, labels))
    yield mock.patch.object(F, "mse_loss", lambda values, wanted, **_: SquaredError.apply(values, wanted))


PARTS = {"norm": _norms, "activation": _activations, "rotary": _rotaries, "loss": _losses}


def patches(model, part):
    """Empty if the model has no such part."""
    with torch.no_grad():
        return list(PARTS[part](model))


@contextlib.contextmanager
def rewritten(found, *, hidden):
    with contextlib.ExitStack() as stack:
        for patch in [*found, mock.patch.object(Fused, "hidden", hidden)]:
            stack.enter_context(patch)
        yield
