"""RMS, layer and group normalisation. Statistics come back in fp32 and carry no gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators import batch_norm
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import has_shape, plus, require, rounded, same_dtype, same_shape, times, wide


def _trailing_dims(x: Tensor, gamma: Tensor) -> list[int]:
    require(
        0 < gamma.dim() <= x.dim() and x.shape[-gamma.dim() :] == gamma.shape,
        f"gamma's shape {list(gamma.shape)} must be the end of the input's, {list(x.shape)}",
    )
    return list(range(-gamma.dim(), 0))


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the result, not yet rounded, and the reciprocal root mean square."""
    x = wide(x)
    rstd = (x.square().mean(_trailing_dims(x, gamma), keepdim=True) + epsilon).rsqrt()
    return x * rstd * wide(gamma), rstd.detach().float()


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x, _trailing_dims(x, gamma), correction=0, keepdim=True)
    rstd = (variance + epsilon).rsqrt()
    return (x - mean) * rstd * wide(gamma) + wide(beta), mean.detach().float(), rstd.detach().float()


def residual_sum(x1: Tensor, x2: Tensor) -> Tensor:
    same_shape(x1=x1, x2=x2)
    return wide(x1) + wide(x2)


def _group_norm(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    require(input.dim() >= 2, f"input must have at least 2 dimensions, but has shape {list(input.shape)}")
    x = wide(input).contiguous()
    affine = [None if tensor is None else tensor.to(x.dtype) for tensor in (weight, bias)]
    batch, channels, *space = x.shape
    y, mean, rstd = torch.native_group_norm(x, affine[0], affine[1], batch, channels, math.prod(space), groups, eps)
    return y, mean.detach(), rstd.detach()


@operator(differentiable=True)
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor]:
    y, rstd = rms_norm(self, gamma, epsilon)
    return rounded(y, self), rstd


@operator()
def npu_rms_norm_backward(dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    same_shape(dy=dy, self=self)
    require(rstd.dim() <= self.dim(), f"rstd {list(rstd.shape)} has more dimensions than the input")
    normalised, scaled = wide(self) * rstd, wide(dy) * wide(gamma)
    dx = rstd * (scaled - normalised * (scaled * normalised).mean(_trailing_dims(self, gamma), keepdim=True))
    return rounded(dx, self), (wide(dy) * normalised).sum_to_size(gamma.shape).float()


@operator()
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor]:
    return npu_rms_norm(self, 1 + wide(gamma), epsilon)


@operator()
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor, Tensor]:
    _, y, rstd, x = npu_add_rms_norm_cast(x1, x2, gamma, epsilon)
    return y, rstd, x


@operator()
def npu_add_rms_norm_cast(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    same_dtype(x1=x1, x2=x2)
    x = residual_sum(x1, x2)
    y, rstd = rms_norm(x, gamma, epsilon)
    return y.float(), rounded(y, x1), rstd, rounded(x, x1)


@operator(differentiable=True)
def npu_add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float = 1e-05, additional_output: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x = residual_sum(x1, x2)
    y, mean, rstd = _layer_norm(x, gamma, beta, epsilon)
    like = x1 if x1.dtype == x2.dtype else mean
    mean, rstd = (each.flatten(-gamma.dim()) for each in (mean, rstd))
    # A card leaves the sum unwritten unless it is asked for.
    return rounded(y, like), mean, rstd, rounded(x if additional_output else torch.full_like(x, math.nan), like)


@operator(differentiable=True)
def npu_deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float = 0.3, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, rstd = _layer_norm(residual_sum(alpha * wide(x), gx), gamma, beta, epsilon)
    return mean, rstd, rounded(y, x)


@operator()
def npu_layer_norm_eval(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-05,
) -> Tensor:
    return rounded(plus(times(functional.layer_norm(wide(input), normalized_shape, eps=eps), weight), bias), input)


@operator()
def npu_group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-05
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, rstd = _group_norm(input, group, weight, bias, eps)
    return rounded(functional.silu(y), input), rounded(mean, input), rounded(rstd, input)


@operator(differentiable=True)
def npu_group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float | None = 1e-05,
    swish_scale: float | None = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, rstd = _group_norm(input, num_groups, weight, bias, 1e-05 if eps is None else eps)
    output = rounded(y * torch.sigmoid(y if swish_scale is None else swish_scale * y), input)
    return output, rounded(mean, weight), rounded(rstd, weight)


@operator()
def batch_norm_reduce(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return each channel's sum and sum of squares, in which eps has no part."""
    rows = batch_norm.channel_rows(input)
    return rows.sum(1).float(), rows.square().sum(1).float()


@operator(mutates=("running_mean", "running_var"))
def batch_norm_gather_stats_update(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merge the replicas' results of `batch_norm_reduce`: despite their names, mean and invstd hold its sums."""
    has_shape("mean", mean, None, input.shape[1])
    total = wide(counts).sum()
    overall = wide(mean).sum(0) / total
    variance = wide(invstd).sum(0) / total - overall.square()
    batch_norm.move_towards(running_mean, overall, momentum)
    batch_norm.move_towards(running_var, variance, momentum)
    dtype = mean.dtype
    return overall.to(dtype), (variance + eps).rsqrt().to(dtype)
