"""Quantisation, alone and fused with a normalisation or an activation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_testkit._sim.operators import activations, dtypes, norms, rearranging
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.packing import pack_int4, unpack_int4
from npu_testkit._sim.operators.support import (
    given,
    has_dtype,
    has_rank,
    has_shape,
    one_of,
    plus,
    refuse,
    require,
    rounded,
    running_to_sizes,
    same_dtype,
    times,
    unwritten,
    wide,
)

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def value_range(dtype: torch.dtype) -> tuple[float, float]:
    one_of("the quantised dtype", dtype, (torch.int8, torch.uint8, torch.int32, dtypes.INT4, *_FP8))
    if dtype == dtypes.INT4:
        return -8, 7
    info = torch.finfo(dtype) if dtype in _FP8 else torch.iinfo(dtype)
    return info.min, info.max


def quantize(values: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Round to nearest, ties to even, and saturate."""
    clamped = (values.double() if dtype == torch.int32 else values).clamp(*value_range(dtype))
    if dtype in _FP8:
        return clamped.to(dtype)
    whole = clamped.nan_to_num(0).round()
    return pack_int4(whole) if dtype == dtypes.INT4 else whole.to(dtype)


def quantize_rows(x: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Quantise each row by its own largest magnitude. Return the values and the scales that undo it."""
    scale = x.abs().amax(-1, keepdim=True) / value_range(dtype)[1]
    return quantize(x / scale.where(scale != 0, 1), dtype), scale.squeeze(-1).float()


def _per_row(table: Tensor | None, x: Tensor, ends: Tensor | None) -> Tensor | None:
    """Give each row of x the table entry of its group. Rows past the last group get zeros."""
    if table is None or ends is None:
        return table
    rows = x.shape[:-1].numel()
    sizes = running_to_sizes(ends.tolist(), rows, "group_index")
    require(len(table) == len(sizes), f"group_index has {len(sizes)} groups, but a scale has {len(table)}")
    table = table.reshape(len(sizes), -1)
    padded = torch.cat([table, table.new_zeros(1, table.shape[1])])
    return padded.repeat_interleave(torch.tensor([*sizes, rows - sum(sizes)]), 0).view(*x.shape[:-1], table.shape[1])


def _smoothed(input: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None) -> Tensor:
    require(input.dim() > 1, f"input must have at least 2 dimensions, but has shape {list(input.shape)}")
    require(input.is_floating_point(), f"input must hold floats, but is {input.dtype}")
    if smooth_scales is not None or group_index is not None:
        has_rank("smooth_scales", given("smooth_scales", smooth_scales), 1 if group_index is None else 2)
    return times(wide(input), _per_row(smooth_scales, input, group_index))


@operator()
def npu_quantize(
    self: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int = 1, div_mode: bool = True
) -> Tensor:
    if not div_mode:
        axis = min(axis, -1)  # this kernel knows only the last two axes

    def along_axis(values: Tensor) -> Tensor:
        if values.numel() == 1:
            return wide(values).reshape(())
        require(values.numel() == self.shape[axis], f"got {values.numel()} values for an axis of {self.shape[axis]}")
        return wide(values).reshape(-1, *[1] * (self.dim() - 1 - axis % self.dim()))

    scaled = wide(self) / along_axis(scales) if div_mode else wide(self) * along_axis(scales)
    target = dtypes.decode(dtype)
    require(div_mode or dtype != dtypes.QUINT8, "quint8 needs div_mode=True")
    require(not (div_mode and target == dtypes.INT4), "int4 needs div_mode=False")
    if not div_mode and target == torch.int32:
        target = dtypes.INT4
    return quantize(scaled if zero_points is None else scaled + along_axis(zero_points), target)


@operator(mutates=("self",))
def npu_quant_scatter_(
    self: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
    dst_type: int | None = None,
    round_mode: str | None = "rint",
) -> Tensor:
    refuse(quant_axis=quant_axis % self.dim() != self.dim() - 1, round_mode=round_mode not in (None, "rint"))
    one_of("reduce", reduce, ("update",))
    values = quantize(plus(wide(updates) / wide(quant_scales), quant_zero_points), dtypes.decode(dst_type))
    return rearranging.scatter_update_(self, indices, values, axis)


@operator("npu_quant_scatter")
@functools.wraps(npu_quant_scatter_)  # for its parameters
def _quant_scatter_into_copy(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return npu_quant_scatter_(self.clone(), *arguments, **options)


@operator()
def npu_anti_quant(
    x: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: int | None = None,
    src_dtype: int | None = None,
) -> Tensor:
    has_dtype("x", x, torch.int8, torch.uint8, torch.int32, *_FP8)
    stored = dtypes.INT4 if x.dtype == torch.int32 else x.dtype
    require(dtypes.decode(src_dtype, stored) == stored, f"src_dtype does not describe x, which holds {stored}")
    values = unpack_int4(x) if stored == dtypes.INT4 else x
    return times(plus(wide(values), offset), scale).to(dtypes.decode(dst_dtype, torch.float16))


@operator()
def npu_group_quant(
    x: Tensor, scale: Tensor, group_index: Tensor, *, offset: Tensor | None = None, dst_dtype: int | None = None
) -> Tensor:
    return quantize(plus(_smoothed(x, scale, group_index), offset), dtypes.decode(dst_dtype))


@operator()
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    return quantize_rows(_smoothed(input, smooth_scales, group_index), dtypes.decode(dst_type))


@operator()
def npu_dynamic_quant_asymmetric(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    x, dtype = _smoothed(input, smooth_scales, group_index), dtypes.decode(dst_type)
    lowest, highest = value_range(dtype)
    least, most = x.aminmax(dim=-1, keepdim=True)
    scale = (most - least) / (highest - lowest)
    offset = highest - most / scale
    return quantize(x / scale + offset, dtype), scale.squeeze(-1).float(), offset.squeeze(-1).float()


@operator()
def npu_ifmr(
    data: Tensor,
    data_min: Tensor,
    data_max: Tensor,
    cumsum: Tensor,
    min_percentile: float,
    max_percentile: float,
    search_start: float,
    search_end: float,
    search_step: float,
    with_offset: bool,
) -> tuple[Tensor, Tensor]:
    """Search for the int8 scale and offset that lose least, starting from percentiles of a cumulative histogram."""
    values, shares = data.float().flatten(), cumsum / data.numel()
    low, high = (
        torch.lerp(data_min.float(), data_max.float(), (shares < share).float().mean())
        for share in (1 - min_percentile, max_percentile)
    )
    stretches = torch.arange(search_start, search_end, search_step, dtype=torch.float32)
    if with_offset:
        scales = (high.clamp(min=0) * stretches - low.clamp(max=0)) / 255
    else:
        scales = high.abs().maximum(low.abs()) * stretches / 127
    scales = scales.where(scales >= torch.finfo(torch.float32).eps, 1)
    offsets = -128 - (low.clamp(max=0) / scales).round() if with_offset else torch.zeros_like(scales)
    losses = [
        ((quantize(values / scale + offset) - offset) * scale - values).square().sum()
        for scale, offset in zip(scales, offsets, strict=True)
    ]
    best = torch.stack(losses).argmin(keepdim=True, dim=0)
    scale, offset = (rounded(each[best], data_min).reshape(data_min.shape) for each in (scales, offsets))
    return scale, offset


@operator()
def npu_rms_norm_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    epsilon: float = 1e-06,
    *,
    dst_dtype: int | None = None,
) -> Tensor:
    y = norms.rms_norm(x, gamma.flatten(), epsilon)[0] + wide(beta).flatten()
    return quantize(y / wide(scale) + offset, dtypes.decode(dst_dtype))


@operator(mutates=("output",))
def _npu_quant_rms_norm(
    self: Tensor, gamma: Tensor, beta: Tensor, scale: Tensor, offset: Tensor, output: Tensor, eps: float = 1e-05
) -> None:
    output.copy_(npu_rms_norm_quant(self, gamma, beta, scale, offset, eps))


@operator()
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    epsilon: float = 1e-06,
    div_mode: bool = True,
    dst_type: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    x = norms.residual_sum(x1, x2)
    y = plus(norms.rms_norm(x, gamma, epsilon)[0], beta)

    def by(scales: Tensor, zero_points: Tensor | None) -> Tensor:
        return quantize(plus(y / wide(scales) if div_mode else y * wide(scales), zero_points), dtypes.decode(dst_type))

    y1 = by(scales1, zero_points1)
    y2 = unwritten(y1) if scales2 is zero_points2 is None else by(given("scales2", scales2), zero_points2)
    return y1, y2, rounded(x, x1)


@operator()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-06,
    output_mask: Sequence[bool] | None = None,
    y_dtype: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    has_rank("x1", x1, *range(2, 9))
    x, dtype = norms.residual_sum(x1, x2), dtypes.decode(y_dtype)
    y = plus(norms.rms_norm(x, gamma, epsilon)[0], beta)
    wanted = output_mask or (True, smooth_scale1 is not None and smooth_scale2 is not None)
    require(any(wanted), "output_mask must ask for at least one result")
    unused = unwritten(quantize(torch.zeros(8), dtype)[0]), unwritten(torch.empty((), dtype=torch.float32))
    (y1, scale1), (y2, scale2) = (
        quantize_rows(times(y, smoothing), dtype) if is_wanted else map(torch.clone, unused)
        for is_wanted, smoothing in zip(wanted, (smooth_scale1, smooth_scale2), strict=True)
    )
    return y1, y2, rounded(x, x1), scale1, scale2


@operator()
def npu_kronecker_quant(
    x: Tensor,
    kronecker_p1: Tensor,
    kronecker_p2: Tensor,
    clip_ratio: float | None = None,
    dst_dtype: int | None = None,
    dst_type_max: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Transform each matrix from both sides, and quantise it to int4 with one scale."""
    refuse(
        dst_type_max=bool(dst_type_max),
        dst_dtype=dtypes.decode(dst_dtype, torch.int32) not in (torch.int32, dtypes.INT4),
    )
    has_rank("x", x, 3)
    has_shape("kronecker_p1", kronecker_p1, x.shape[1], x.shape[1])
    has_shape("kronecker_p2", kronecker_p2, x.shape[2], x.shape[2])
    same_dtype(x=x, kronecker_p1=kronecker_p1, kronecker_p2=kronecker_p2)
    ratio = 1.0 if clip_ratio is None else clip_ratio
    require(0 < ratio <= 1, f"clip_ratio must be above 0 and at most 1, but is {ratio}")
    values = wide(kronecker_p1) @ wide(rounded(wide(x) @ wide(kronecker_p2), x))
    scale = values.abs().amax((1, 2), keepdim=True) / (ratio * value_range(dtypes.INT4)[1])
    return quantize(values / scale.where(scale != 0, 1), dtypes.INT4), scale.flatten().float()


@operator()
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: int | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    refuse(round_mode=bool(round_mode), activate_dim=activate_dim not in (None, -1), swiglu_mode=swiglu_mode > 1)
    require(swiglu_mode >= 0 and clamp_limit > 0, "swiglu_mode must not be negative, and clamp_limit must be positive")
    require(x.dim() > 1 and x.shape[-1] % 2 == 0, f"x must have rows of an even length, not shape {list(x.shape)}")
    one_of("quant_mode", quant_mode, (0, 1))
    refuse(**{"quant_offset with quant_mode=1": quant_offset if quant_mode else None})
    ends = None if group_index is None else group_index.cumsum(0)
    if ends is not None:  # one group's tables need no leading dimension
        weight_scale, bias, quant_scale, quant_offset = (
            None if table is None else table.reshape(len(ends), -1)
            for table in (weight_scale, bias, quant_scale, quant_offset)
        )
    values = wide(x)
    if x.dtype == torch.int32:
        early = bias is not None and not bias.is_floating_point()
        values = plus(values, _per_row(bias, x, ends) if early else None)
        values = times(values, _per_row(given("weight_scale", weight_scale), x, ends))
        values = times(values, None if activation_scale is None else activation_scale.reshape(*x.shape[:-1], 1))
        values = plus(values, None if early else _per_row(bias, x, ends))
    else:
        require(weight_scale is activation_scale is bias is None, "only an int32 x takes scales and a bias")
    if swiglu_mode:
        values = activations.clipped_swiglu(values[..., ::2], values[..., 1::2], glu_alpha, clamp_limit, glu_bias)
    else:
        values = activations.swiglu(values, activate_left=activate_left)
    factor, dtype = _per_row(quant_scale, x, ends), dtypes.decode(dst_type)
    if quant_mode:
        return quantize_rows(times(values, factor), dtype)
    values = values if factor is None else values / wide(factor)
    return quantize(plus(values, _per_row(quant_offset, x, ends)), dtype), unwritten(torch.empty(x.shape[:-1]))


@operator()
def npu_swiglu_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    group_list_type: int = 0,
    dst_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    one_of("quant_mode", quant_mode, (0, 1))
    one_of("group_list_type", group_list_type, (0, 1))
    ends = group_index.cumsum(0) if group_index is not None and group_list_type else group_index
    values = times(activations.swiglu(wide(x), activate_left=activate_left), _per_row(smooth_scales, x, ends))
    if quant_mode == 0:
        quantized = quantize(plus(values, _per_row(offsets, x, ends)), dtypes.decode(dst_type))
        return quantized, unwritten(torch.empty(x.shape[:-1]))
    quantized, scale = quantize_rows(values, dtypes.decode(dst_type))
    return quantized, 1 / scale  # this operator alone reports the factor that it applied
