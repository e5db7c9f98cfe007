"""The operators of MindSpore that a run may name. Each only computes: none loads, saves, prints or runs code."""

from __future__ import annotations

from trainprobe.replay.mindspore.kernels import spelling
from trainprobe.replay.operator_names import COMPUTING

_OWN_NAMES = """
    astype cast mixed_precision_cast move_to stop_gradient identity expand_dims strided_slice
    gather_d gather_elements gather_nd unstack
    tensor_scatter_add tensor_scatter_elements tensor_scatter_update scatter_nd unsorted_segment_sum
    embedding_lookup reverse mirror_pad split_tensor split_with_size slice_scatter copy_with_slice
    real_div div_mod muls divs add_scalar sub_scalar addn bias_add clip_by_value clamp_scalar clamp_tensor
    pow_tensor_scalar pow_scalar_tensor fast_gelu hswish hsigmoid swish selu l2_normalize
    reduce_sum reduce_mean reduce_max reduce_min reduce_prod reduce_all reduce_any reduce_std argmax_with_value
    argmin_with_value max_dim min_dim lp_norm linalg_vector_norm
    dense batch_matmul conv2d_transpose max_pool avg_pool max_pool_with_argmax max_pool3d_with_argmax
    resize_bilinear resize_nearest_neighbor
    softmax_cross_entropy_with_logits sparse_softmax_cross_entropy_with_logits sigmoid_cross_entropy_with_logits
    bce_with_logits_loss kl_div_loss cross_entropy_loss
    swiglu rotary_position_embedding flash_attention_score add_rms_norm add_layer_norm
"""
LISTED = frozenset(map(spelling, (*COMPUTING, *_OWN_NAMES.split())))
