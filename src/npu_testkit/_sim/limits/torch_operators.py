"""The limits of torch's own operators, from the vendor's manual, its source, and reports by people with cards.

The manual's dtype lists name what the vendor has verified, and leave out much that works: bf16 for matmul, float64
for mul. So a dtype is listed here only where a whole class of kernels lacks it, or where a card has refused it. An
entry that one of the vendor's tests breaks is wrong. An operator is named by its family: "add" covers `add_.Tensor`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from npu_testkit._base.chips import Family
from npu_testkit._base.operands import HALVES
from npu_testkit._layout.ids import Format
from npu_testkit._sim import memory
from npu_testkit._sim.limits.kinds import (
    BOOL,
    COMPLEX,
    DOUBLE,
    FIRST_GENERATION,
    FP8,
    FP8_TESTS,
    INTEGERS,
    MANUAL,
    Condition,
    Limit,
    RefusedDtypes,
    no_kernel_for,
)
from npu_testkit._sim.signature import Signature

_SOURCE = "op-plugin's source"

# No kernel runs for these, so no limit applies. Neither does one to an operator that returns a view.
WITHOUT_KERNEL = frozenset(
    """_efficientzerotensor _lazy_clone _local_scalar_dense empty empty_like empty_permuted empty_strided is_set_to
    new_empty new_empty_strided record_stream resize resize_as set""".split()
)
COPIES = frozenset({"_to_copy", "copy", "_copy_from"})
# These move, select or compare values, or depend on the dtype itself. They do no arithmetic that rounds.
_WITHOUT_ARITHMETIC = frozenset(
    """_amp_foreach_non_finite_check_and_unscale _local_scalar_dense _assert_async _unique _unique2 _to_dense
    _to_sparse argmax argmin bincount bucketize cat clone complex constant_pad_nd copy embedding eq equal fill flip
    frexp gather ge gt index index_copy index_fill index_select isin isinf isnan isneginf isposinf le lt masked_fill
    masked_scatter masked_select nan_to_num ne nextafter nonzero random repeat resize roll searchsorted stack take
    tril triu uniform unique_consecutive unique_dim where zero""".split()
)
# These do no such arithmetic either, but they compare or make numbers, which a chip cannot do in a dtype that it lacks.
NEED_A_KERNEL_PER_DTYPE = frozenset(
    """arange argmax argmin bucketize eq equal ge gt isin isinf isnan le linspace lt ne nonzero rand randn random
    searchsorted uniform""".split()
)
# torch builds these from other operators, but a card has one kernel for each, with limits of its own. For those
# marked True, the limits of the parts do not hold.
WHOLE_ON_A_CARD = {
    "matmul": False,
    "matmul.out": False,
    "scaled_dot_product_attention": False,
    "repeat_interleave.self_int": True,
    "repeat_interleave.self_Tensor": True,
    "inverse": True,
    "inverse.out": True,
    "slogdet": True,
    "stft": False,
    "linalg_cholesky": True,
    "linalg_cholesky.out": True,
    "fft_fftshift": True,
    "fft_ifftshift": True,
}
PARTS_OF_WHOLE = frozenset({"linalg_inv_ex", "_linalg_slogdet", "linalg_cholesky_ex"})

_PRODUCTS = "mm bmm addmm baddbmm addbmm mv _addmm_activation"

DTYPES = (
    RefusedDtypes(f"{_PRODUCTS} addmv", DOUBLE, f"{MANUAL}, and errors that cards gave", raises=True),
    RefusedDtypes(_PRODUCTS, INTEGERS | BOOL | COMPLEX, MANUAL),
    RefusedDtypes("convolution _convolution", DOUBLE | INTEGERS, MANUAL),
    RefusedDtypes(
        """dot vdot native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit
        _native_batch_norm_legit_no_training gelu silu mish softplus hardswish hardsigmoid hardshrink softshrink celu
        log_sigmoid_forward _prelu_kernel relu threshold avg_pool2d avg_pool3d _adaptive_avg_pool2d
        _adaptive_avg_pool3d max_pool2d_with_indices max_pool3d_with_indices im2col col2im affine_grid_generator
        mse_loss smooth_l1_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
        nll_loss_forward nll_loss2d_forward _cdist_forward sort kthvalue median nansum
        nan_to_num roll polar""",
        DOUBLE,
        MANUAL,
    ),
    RefusedDtypes("linalg_qr", HALVES, MANUAL),
    RefusedDtypes("repeat_interleave", DOUBLE | COMPLEX, "github.com/huggingface/diffusers/issues/10428"),
    RefusedDtypes("index", COMPLEX, "github.com/vllm-project/vllm-omni/issues/4911"),
    RefusedDtypes(
        "gather take masked_select roll tril triu nonzero dot vdot var std var_mean std_mean", COMPLEX, MANUAL
    ),
)

HIGHEST_RANK, _HIGHEST_MATMUL_RANK = 8, 6
_FEWER_DIMENSIONS = "merge neighbouring dimensions with reshape"


def does_arithmetic(signature: Signature) -> bool:
    moves = signature.family in _WITHOUT_ARITHMETIC or signature.name.endswith("_copy")
    return not moves and "device" not in signature.names


def highest_rank(operator: str) -> tuple[int, Limit]:
    rank, source = HIGHEST_RANK, "github.com/sgl-project/sglang/issues/14159"
    if operator == "matmul":
        rank, source = _HIGHEST_MATMUL_RANK, MANUAL
    return rank, Limit(f"a tensor cannot have more than {rank} dimensions", source, _FEWER_DIMENSIONS)


def lacking_on(family: Family, *, raises: bool = True) -> dict[torch.dtype, Limit]:
    """Return the dtypes in which a chip can do no arithmetic at all."""
    limits = {}
    if not family.bf16:
        source = "github.com/hiyouga/LlamaFactory/issues/4165"
        limits[torch.bfloat16] = no_kernel_for(torch.bfloat16, source, raises=raises)
    if not family.fp8:
        limits |= {dtype: no_kernel_for(dtype, FP8_TESTS) for dtype in FP8}
    return limits


def _is_thin_nz_weight(call: Mapping[str, Any]) -> bool:
    weight = call["mat2"]
    return 1 in weight.shape[-2:] and memory.memory_of(weight.untyped_storage()).format == Format.FRACTAL_NZ


def _has_narrow_parameters(call: Mapping[str, Any]) -> bool:
    parameters = (call.get(name) for name in ("weight", "bias"))
    return any(p is not None and p.dtype.itemsize == 2 and p.dtype != call["input"].dtype for p in parameters)


def _on_the_host(text: str, advice: str = "keep it out of the hot path") -> Limit:
    return Limit(text, _SOURCE, advice, falls_back=True)


CONDITIONS = (
    Condition(
        "mm addmm",
        Limit(
            "a FRACTAL_NZ weight cannot have only one row or column",
            "github.com/vllm-project/vllm-ascend/issues/10014",
            "leave that weight in the ND format",
        ),
        _is_thin_nz_weight,
        on_internal_format=True,
    ),
    Condition(
        "native_layer_norm native_group_norm native_batch_norm",
        Limit(
            "weight and bias must have the input's dtype, or float32",
            "torch's CPU kernel refuses this too",
            "convert the input to the dtype of the parameters",
            raises=True,
        ),
        _has_narrow_parameters,
    ),
    Condition(
        "scatter_reduce",
        _on_the_host("the kernel takes only a sum in float32, with include_self"),
        lambda call: (
            (call["reduce"], call["self"].dtype, call.get("include_self", True)) != ("sum", torch.float32, True)
        ),
    ),
    Condition(
        "scatter_reduce",
        _on_the_host("this chip has no kernel for it"),
        chips=("950",),
    ),
    Condition(
        "std var std_mean var_mean",
        _on_the_host("the kernel takes only a whole number as the correction"),
        lambda call: (call.get("correction") or 0) % 1,
    ),
    Condition(
        "adaptive_max_pool3d adaptive_max_pool3d_backward",
        _on_the_host("the kernel does not take float64", "convert to float32 first"),
        lambda call: call["self"].dtype == torch.float64,
    ),
    Condition(
        "_embedding_bag_per_sample_weights_backward",
        _on_the_host("its kernel copies the tensors to the CPU"),
    ),
    Condition(
        "logit logit_backward unfold_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward",
        _on_the_host("this chip has no kernel for it"),
        chips=FIRST_GENERATION,
    ),
)
