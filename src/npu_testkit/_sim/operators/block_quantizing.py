"""Quantisation with one scale for each block of elements."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators import dtypes
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.quantizing import quantize, value_range
from npu_testkit._sim.operators.support import has_rank, not_modelled, one_of, require, wide

# The magnitudes of the two 4-bit floats, in the order of their codes. The fourth bit is the sign.
_FP4_VALUES = {
    dtypes.CONSTANTS["float4_e2m1fn_x2"]: (0, 0.5, 1, 1.5, 2, 3, 4, 6),
    dtypes.CONSTANTS["float4_e1m2fn_x2"]: (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75),
}
_SCALE_BIAS, _SCALE_NAN = 127, 255  # an MX scale is a bare 8-bit exponent


def _largest_in_blocks(magnitudes: Tensor, dim: int, size: int) -> Tensor:
    last = magnitudes.movedim(dim, -1)
    padded = functional.pad(last, (0, -last.shape[-1] % size))
    return padded.reshape(*last.shape[:-1], padded.shape[-1] // size, size).amax(-1).movedim(-1, dim)


def _spread(scales: Tensor, dim: int, size: int, length: int) -> Tensor:
    return scales.repeat_interleave(size, dim).narrow(dim, 0, length)


@operator()
def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
) -> tuple[Tensor, Tensor]:
    has_rank("x", x, 2, 3)
    one_of("round_mode", round_mode, ("rint",))
    require(min(row_block_size, col_block_size) > 0, "row_block_size and col_block_size must be positive")
    if min_scale:  # the manual's formula for it contradicts the vendor's test of the scale
        raise not_modelled("the option min_scale")
    values, dtype = wide(x), dtypes.decode(dst_type)
    largest = _largest_in_blocks(_largest_in_blocks(values.abs(), -1, col_block_size), -2, row_block_size)
    scale = largest / value_range(dtype)[1]
    divisor = _spread(_spread(scale, -1, col_block_size, x.shape[-1]), -2, row_block_size, x.shape[-2])
    return quantize(values / divisor.where(divisor != 0, 1), dtype), scale.float()


def _to_fp4(values: Tensor, magnitudes: tuple[float, ...], round_mode: str) -> Tensor:
    """Return two codes to a byte, the first in the low half."""
    require(values.shape[-1] % 2 == 0, f"4-bit floats need an even last dimension, not {values.shape[-1]}")
    grid, size = torch.tensor(magnitudes, dtype=values.dtype), values.abs().nan_to_num(0).contiguous()
    middles = (grid[1:] + grid[:-1]) / 2
    tie_down, tie_up = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    codes = tie_up if round_mode == "round" else torch.where(tie_down % 2 == 0, tie_down, tie_up)
    codes = codes + 8 * values.signbit()
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


@operator()
def npu_dynamic_mx_quant(
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: int = 296,
    block_size: int = 32,
    scale_alg: int | None = 0,
) -> tuple[Tensor, Tensor]:
    """The conversion of the OCP Microscaling specification: each block shares one power of two."""
    require(-input.dim() <= axis < input.dim(), f"axis {axis} does not exist in shape {list(input.shape)}")
    one_of("block_size", block_size, range(32, 1025, 32))
    magnitudes = _FP4_VALUES.get(dst_type)
    if scale_alg or round_mode == "floor":
        raise not_modelled("a scale_alg other than 0, and the round_mode 'floor'")
    one_of("round_mode", round_mode, ("rint", "round") if magnitudes else ("rint",))
    dtype = torch.uint8 if magnitudes else dtypes.decode(dst_type)
    require(magnitudes or (dtype.is_floating_point and dtype.itemsize == 1), "dst_type must be a 4-bit or 8-bit float")

    values, axis = wide(input), axis % input.dim()
    largest = _largest_in_blocks(values.abs(), axis, block_size)
    headroom = math.floor(math.log2(magnitudes[-1] if magnitudes else value_range(dtype)[1]))
    exponent = (largest.frexp().exponent - 1 - headroom).where(largest != 0, -_SCALE_BIAS).clamp(min=-_SCALE_BIAS)
    scaled = values.double() / _spread(exponent.double().exp2(), axis, block_size, input.shape[axis])
    result = _to_fp4(scaled, magnitudes, round_mode) if magnitudes else quantize(scaled, dtype)

    # Scales come in pairs along the axis, and the two of a pair lie in a new last dimension.
    stored = (exponent + _SCALE_BIAS).where(largest.isfinite(), _SCALE_NAN).movedim(axis, -1)
    padded = functional.pad(stored, (0, stored.shape[-1] % 2))
    return result, padded.unflatten(-1, (padded.shape[-1] // 2, 2)).movedim(-2, axis).to(torch.uint8)
