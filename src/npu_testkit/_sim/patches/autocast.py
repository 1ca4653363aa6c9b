"""torch.autocast on the device, with the policies of torch_npu's AutoCastOps.cpp."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._sim import dispatch
from npu_testkit._sim.signature import find_operator

_KEY = "AutocastPrivateUse1"
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]

_IN_LOW_PRECISION = """_convolution _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm
    chain_matmul conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot linear
    lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention"""
_IN_FP32 = """acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity dist erfinv
    exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log log10 log1p
    log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss
    nll_loss2d norm.Scalar norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan
    triplet_margin_loss"""
_IN_FP32_UNLESS_TOLD = """cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm
    log_softmax.int prod prod.dim_int softmax.int sum sum.dim_IntList"""
_IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot"

Policy = Callable[[list[Any]], torch.dtype | None]
"""Chooses the dtype in which to run from all of a call's arguments; None leaves them alone."""


def _eligible(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "npu" and tensor.is_floating_point() and tensor.dtype != torch.float64


def _widest(values: list[Any]) -> torch.dtype | None:
    dtypes = {tensor.dtype for tensor in tensors_in(*values) if _eligible(tensor)}
    return torch.float32 if len(dtypes) > 1 else None


def _fp32_unless_told(values: list[Any]) -> torch.dtype | None:
    return None if any(isinstance(value, torch.dtype) for value in values) else torch.float32


def _refuse(values: list[Any]) -> None:
    raise RuntimeError("binary_cross_entropy is unsafe to autocast: use binary_cross_entropy_with_logits")


_POLICIES: dict[str, Policy] = {
    _IN_LOW_PRECISION: lambda values: torch.get_autocast_dtype("npu"),
    _IN_FP32: lambda values: torch.float32,
    _IN_FP32_UNLESS_TOLD: _fp32_unless_told,
    _IN_WIDEST: _widest,
    "binary_cross_entropy": _refuse,
}


def _kernel(qualified_name: str, policy: Policy) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        dtype = policy([*args, *kwargs.values()])

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if dtype is not None and _eligible(tensor) else tensor

        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            options = {name: map_tensors(cast, value) for name, value in kwargs.items()}
            return find_operator(qualified_name)(*[map_tensors(cast, value) for value in args], **options)

    return run


def install() -> None:
    dispatch.library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    for names, policy in _POLICIES.items():
        for name in names.split():
            dispatch.register(f"aten::{name}", _KEY, _kernel(f"aten::{name}", policy))
