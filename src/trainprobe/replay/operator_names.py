"""The operators that a run may name. Each only computes: none loads, saves, imports or runs code."""

_MOVES = """
    T mT H mH data real alias atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to cat
    channel_shuffle chunk clone column_stack concat concatenate contiguous copy detach diag diag_embed diagonal
    diagonal_scatter dstack embedding embedding_bag expand expand_as flatten flip fliplr flipud fold gather getitem
    hsplit hstack index index_add index_copy index_fill index_put index_reduce index_select kron masked_fill
    masked_scatter masked_select meshgrid moveaxis movedim narrow one_hot pad permute pixel_shuffle pixel_unshuffle put
    ravel repeat repeat_interleave reshape reshape_as roll rot90 scatter scatter_add scatter_reduce select
    select_scatter setitem slice slice_scatter split split_with_sizes squeeze stack swapaxes swapdims t take
    take_along_dim tensor_split tile transpose tril triu unbind unflatten unfold unsqueeze view view_as vsplit vstack
    where constant_pad_nd fill_diagonal
"""
_MAKERS = """
    arange as_tensor eye fill full full_like linspace logspace new_full new_ones new_tensor new_zeros ones ones_like
    scalar_tensor tensor tril_indices triu_indices zero zeros zeros_like hann_window hamming_window
    to type type_as bfloat16 bool byte char double float half int long short cpu cuda npu xpu
"""
_ELEMENTWISE = """
    abs absolute acos acosh add addcdiv addcmul and asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh
    deg2rad digamma div divide entr eq erf erfc erfinv exp exp2 expit expm1 float_power floor floor_divide floordiv
    fmax fmin fmod frac gammaln ge greater greater_equal gt heaviside hypot i0 iadd iand idiv ifloordiv imod imul
    invert ior ipow isclose isfinite isin isinf isnan isneginf isposinf isub itruediv ixor ldexp le lerp less less_equal
    lgamma log log10 log1p log2 log_ndtr logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit
    lshift lt maximum minimum mod mul multiply nan_to_num ndtr ndtri ne neg negative not_equal or positive pow rad2deg
    radd rdiv reciprocal remainder rfloordiv rmod rmul ror round rpow rshift rsqrt rsub rtruediv rxor sgn sign
    signbit sin sinc sinh sqrt square sub subtract tan tanh true_divide truediv trunc xlog1py xlogy xor
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid logsigmoid mish prelu relu relu6
    rrelu selu sigmoid silu softplus softshrink softsign tanhshrink threshold
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
"""
_REDUCTIONS = """
    all amax amin aminmax any argmax argmin argsort argwhere bincount bucketize count_nonzero cummax cummin cumprod
    cumsum diff dist histc kthvalue logcumsumexp logsumexp matrix_norm max mean median min mode msort nanmean nansum
    nonzero norm prod quantile searchsorted sort std std_mean sum topk trace unique unique_consecutive var var_mean
    vector_norm softmax log_softmax softmin normalize batch_norm group_norm instance_norm layer_norm
    local_response_norm rms_norm weight_norm cosine_similarity pairwise_distance cdist pdist
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy ctc_loss gaussian_nll_loss
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
    multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_PRODUCTS = """
    addbmm addmm addmv addr baddbmm bilinear bmm cross dot einsum grouped_mm inner linear matmul mm multi_dot mv outer
    rmatmul tensordot vdot vecdot scaled_dot_product_attention multi_head_attention_forward
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    gru gru_cell lstm lstm_cell rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
    cholesky det inv inverse logdet matrix_exp slogdet solve solve_triangular
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d lp_pool1d lp_pool2d max_pool1d max_pool2d max_pool3d
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices affine_grid grid_sample interpolate
"""
COMPUTING = frozenset(f"{_MOVES} {_MAKERS} {_ELEMENTWISE} {_REDUCTIONS} {_PRODUCTS}".split())
