"""The one table of facts about torch's operators, by their bare names: "add" for `aten.add.Tensor` and `add_`."""

from __future__ import annotations


def _at(names: str, *positions: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(names.split(), positions)


CONVOLUTIONS = {
    **_at("convolution _convolution conv_tbc _conv_depthwise2d _slow_conv2d_forward slow_conv3d_forward", 0, 1),
    **_at("slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d", 0, 1),
    **_at("convolution_backward _slow_conv2d_backward", 0, 1, 2),
}
"""The positions of the operands that are multiplied, which HF32 and TF32 shorten. A bias is added whole."""

MATRIX_PRODUCTS = {**_at("mm bmm mv", 0, 1), **_at("addmm baddbmm addbmm addmv _addmm_activation", 1, 2)}
"""As `CONVOLUTIONS`."""

FUSED_PRODUCTS = {
    **_at("dot", 0, 1),
    **_at("_scaled_dot_product_flash_attention_for_cpu mkldnn_rnn_layer", 0, 1, 2),
    **_at("_scaled_dot_product_flash_attention_for_cpu_backward mkldnn_rnn_layer_backward", 0, 1, 2, 3),
}
"""CPU operators that an accelerator may build from matrix products."""

EQUALITIES = _at("eq ne", 0, 1)
STEPS = {
    **EQUALITIES,
    **_at("floor ceil round trunc frac sign sgn signbit heaviside threshold hardshrink histc bucketize", 0),
    **_at("gt ge lt le remainder fmod floor_divide searchsorted", 0, 1),
    **_at("threshold_backward leaky_relu_backward hardtanh_backward hardshrink_backward softshrink_backward", 1),
    **_at("hardsigmoid_backward hardswish_backward _prelu_kernel_backward", 1),
}
"""Operators whose result jumps, with the positions of the operands that decide where."""

POOLS = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3, "adaptive_max_pool2d": 2, "adaptive_max_pool3d": 3}
"""By the number of dimensions that they pool."""

ORDERINGS = frozenset({"sort", "topk"})
RUNNING_EXTREMES = frozenset({"cummax", "cummin"})
SELECTIONS = frozenset(
    {*POOLS, *ORDERINGS, *RUNNING_EXTREMES, *"max min argmax argmin kthvalue median nanmedian mode".split()}
)
"""Operators that may return indices, and pick any among equal values."""

DEFINED_BY_DTYPE = frozenset({"nextafter", "linalg_pinv", "_linalg_eigh", "linalg_eig", "_linalg_svd"})
"""Operators that compute another function in another dtype, because they use its limits or choose signs by it."""

SAVING_STATISTICS = ("native_layer_norm", "native_group_norm", "native_batch_norm", "batch_norm_with_update")
"""How the names begin of the norms that return statistics for their backward pass, after their result."""

EXACT = frozenset(
    "_to_copy _unsafe_view cat clone copy embedding fill gather index index_select masked_fill neg stack where".split()
)
"""Operators that only move values, so that no implementation rounds in them."""

SAVING_IN_OWN_FORM = (
    *("native_batch_norm", "batch_norm_with_update", "batch_norm_no_update", "log_sigmoid_forward", "embedding_bag"),
    *("ctc_loss", "nll_loss", "multilabel_margin_loss_forward", "npu_fusion_attention"),
)
"""How the names begin of the operators whose results after the first mean what each device's backward pass needs."""

GROWING = frozenset("addmm bmm cumsum exp mm mul pow sum".split())
"""The operators in which a formula usually overflows fp16."""

PAIRWISE = {"multilabel_margin_loss_forward": (0, -1), "_scaled_dot_product_flash_attention_for_cpu": (1, -2)}
"""Operators with a small result that pair each element with a whole axis: the operand that has it, and the axis."""

CRASHING_AT_OTHER_SIZES = frozenset({"lu_unpack"})
CRASHING_ON_NAN = frozenset({"linalg_eigvals", "_linalg_eigvals"})
"""The CPU's kernels of these check too little, and then write outside memory of their own."""

TAKING_HOST_INTEGERS = frozenset(
    "tensor_split _pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu".split()
)
"""The functions that refuse lengths and split points which are not on the CPU."""
