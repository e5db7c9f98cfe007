"""torch_npu's own operators, as far as libraries import them when they find an NPU."""

import torch.nn.functional as F


def npu_fusion_attention(query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, keep_prob=1.0):
    """Of the real one's results, it gives only the first. Its mask is True where attention is forbidden."""
    if input_layout != "BNSD":
        raise NotImplementedError("The simulated device has only the layout BNSD.")
    allowed = None if atten_mask is None else ~atten_mask.bool()
    return (F.scaled_dot_product_attention(query, key, value, allowed, 1 - keep_prob, scale=scale, enable_gqa=True),)
