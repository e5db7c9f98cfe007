"""Plain PyTorch for grouped and scaled matrix products, which have no float64 kernel.

What lies past the last group is left unwritten by a kernel. It is NaN here, for which any result passes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _groups(matrix: Tensor, ends: Sequence[int], axis: int) -> list[Tensor]:
    """Its parts along an axis. Of a stack of matrices, each is one."""
    if matrix.dim() == 3:
        return list(matrix.unbind())
    length = matrix.shape[axis]
    if any(start > stop for start, stop in itertools.pairwise([0, *ends, length])):
        raise NotImplementedError("its offsets do not rise, or lie past the matrix's end")
    if matrix.requires_grad and ends[-1] < length:
        past = torch.arange(ends[-1], length)
        (matrix := matrix.clone()).register_hook(lambda gradient: gradient.index_fill(axis, past, torch.nan))
    return [matrix.narrow(axis, start, stop - start) for start, stop in itertools.pairwise([0, *ends])]


def _products(first: Tensor, second: Tensor, ends: Sequence[int]) -> list[Tensor]:
    """Two matrices are cut along the axis that they share. One beside a stack is cut along its other axis."""
    axes = (1, 0) if first.dim() == second.dim() else (0, 1)
    parts = _groups(_wide(first), ends, axes[0]), _groups(_wide(second), ends, axes[1])
    return [left @ right for left, right in zip(*parts, strict=True)]


def _joined(products: list[Tensor], first: Tensor, second: Tensor) -> Tensor:
    if first.dim() == second.dim():
        return torch.stack(products)
    axis, whole = (0, first) if first.dim() == 2 else (1, second)
    missing = whole.shape[axis] - (joined := torch.cat(products, axis)).shape[axis]
    return torch.nn.functional.pad(joined, (0, missing) if axis else (0, 0, 0, missing), value=torch.nan)


def _listed(ends: Tensor | Sequence[int] | None, *, are_sizes: bool = False) -> list[int]:
    numbers = ends.tolist() if isinstance(ends, Tensor) else list(ends or ())
    return list(itertools.accumulate(numbers)) if are_sizes else numbers


def grouped_mm(
    self: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    if bias is not None:
        raise NotImplementedError("the reference has no bias")
    return _joined(_products(self, mat2, _listed(offs)), self, mat2).to(out_dtype or self.dtype)


def _scale(scale: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """In the first of the shapes that has as many elements."""
    for shape in ((), *shapes):
        if scale.numel() == torch.Size(shape).numel():
            return _wide(scale).reshape(shape)
    raise NotImplementedError("the reference has scales by tensor and by row, and none by block")


def scaled_mm(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_result is not None:
        raise NotImplementedError("the reference has no scale_result")
    result = _wide(self) @ _wide(mat2) * _scale(scale_a, (len(self), 1)) * _scale(scale_b, (mat2.shape[1],))
    return (result if bias is None else result + bias).to(out_dtype or self.dtype)


def scaled_grouped_mm(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if bias is not None or scale_result is not None:
        raise NotImplementedError("the reference has no bias and no scale_result")
    ends = _listed(offs)
    each = (len(ends),) if self.dim() == mat2.dim() == 2 else ()  # then every group has scales of its own
    rows = _scale(scale_a, (*each, *self.shape[:-1], 1))
    columns = _scale(scale_b, (*each, *mat2.shape[:-2], 1, mat2.shape[-1]))
    if each:
        return (grouped_mm(_wide(self), _wide(mat2), offs) * rows * columns).to(out_dtype or torch.bfloat16)
    return grouped_mm(_wide(self) * rows, _wide(mat2) * columns, offs, None, out_dtype or torch.bfloat16)


def grouped_gemm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    b = b.mT if trans_b else b
    return _joined(_products(a, b, _listed(batch_sizes, are_sizes=True)), a, b).to(a.dtype)


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    output_dtype: Any = None,
    tuning_config: Any = None,
    **others: Any,
) -> list[Tensor]:
    """An operand is one tensor for all groups, or a list with one for each."""
    if any(others.values()) or (group_list_type or 0) > 1 or group_type == 1 or not weight[0].is_floating_point():
        raise NotImplementedError("the reference has no quantisation, no activation, and no groups of columns")
    ends, is_inner = _listed(group_list, are_sizes=group_list_type == 1), group_type == 2
    is_cut = len(x) == 1 and bool(ends)
    lefts = _groups(_wide(x[0]), ends, int(is_inner)) if is_cut else list(map(_wide, x))
    is_whole = len(weight) == 1 and (weight[0].dim() == 3 or is_inner)
    rights = _groups(_wide(weight[0]), ends, 0) if is_whole else list(map(_wide, weight))
    products = [left @ right for left, right in zip(lefts, rights, strict=True)]
    if bias:
        biases = bias[0].unbind() if bias[0].dim() == 2 else bias
        products = [product + own for product, own in zip(products, biases, strict=True)]
    if (split_item or 0) > 1:
        rows = x[0] if is_cut else torch.cat(list(x))
        products = [torch.stack(products) if is_inner else _joined(products, rows, rights[0][None])]
    return [product.to(output_dtype or x[0].dtype) for product in products]


def _by_keywords(mat_a: Tensor, mat_b: Tensor, **options: Any) -> Tensor:
    return grouped_mm(mat_a, mat_b, **options)


def _fallback(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return grouped_mm(input, weight, offs)


REFERENCES: dict[str, Callable[..., Any]] = {
    **{
        f"torch.{space}_{reference.__name__}": reference
        for space in ("", "ops.aten.")
        for reference in (grouped_mm, scaled_mm, scaled_grouped_mm)
    },
    "torch.nn.functional.grouped_mm": _by_keywords,
    "torch.ops.transformers.grouped_mm_fallback": _fallback,
    "torch.ops.npu.npu_grouped_matmul": npu_grouped_matmul,
    "grouped_gemm.ops.GroupedGemm": grouped_gemm,
}
# What defines a kernel that is not PyTorch's own.
HOMES = {"torch.ops.transformers.grouped_mm_fallback": "transformers.integrations.moe"}
