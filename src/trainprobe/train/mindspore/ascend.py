"""The fused kernels that MindSpore has on Ascend alone. Those for attention and experts take only half precision."""

from __future__ import annotations

import functools
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops
from mindspore.ops import auto_generate

from trainprobe.train.data.indexed import Array
from trainprobe.train.mindspore.collectives import first_of, padded

_COMPRESSED_MASK = 2048  # a causal mask of this size stands for one of any size
_GIVEN_MASK, _CAUSAL_FROM_THE_END = 0, 3  # values of `sparse_mode`


def is_used() -> bool:
    return bool(ms.get_context("device_target") == "Ascend")


def takes(x: Tensor) -> bool:
    return x.dtype == ms.bfloat16 and is_used()


@functools.cache
def _causal_mask() -> Tensor:
    return Tensor(np.triu(np.ones((_COMPRESSED_MASK, _COMPRESSED_MASK), np.uint8), 1))


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The kernel's mask marks what is hidden. A mask with no batch axis is the plain causal one."""
    widest, is_causal = max(keys.shape[-1], values.shape[-1]), mask.ndim == 2
    attended = ops.flash_attention_score(
        *(padded(x, 3, 0, widest) for x in (queries, keys, values)),
        head_num=queries.shape[2],
        attn_mask=_causal_mask() if is_causal else mint.logical_not(mask).astype(ms.uint8),
        scalar_value=scale,
        input_layout="BSND",
        sparse_mode=_CAUSAL_FROM_THE_END if is_causal else _GIVEN_MASK,
    )
    return first_of(attended, 3, values.shape[-1])


def grouped_linear(rows: Tensor, stack: Tensor, counts: Array) -> Tensor:
    product = auto_generate.GroupedMatmul(split_item=3, group_type=0)  # one tensor in, one out, grouped by rows
    return product([rows], [stack.swapaxes(1, 2)], None, None, None, None, None, Tensor(counts.cumsum(), ms.int64))[0]


def adamw(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: int, group: dict[str, Any]) -> None:
    """The call that `mint.optim.AdamW` makes, whose count of steps starts at 0."""
    settings = float(group["lr"]), *map(float, group["betas"]), group["weight_decay"], float(group["eps"])
    auto_generate.AdamW()(
        weight, mean, square, square, gradient, Tensor([step - 1], ms.float32), *settings, False, False
    )
