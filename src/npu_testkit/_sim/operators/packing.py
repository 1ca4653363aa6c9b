"""Values narrower than their container: bits, 4-bit integers, and scales packed into 64-bit words."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators import dtypes
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import as_bytes, has_rank, not_modelled, one_of, require

_SCALE_BITS = 0xFFFFE000  # fp32's sign, exponent and first ten mantissa bits
_OFFSET_SHIFT = 37
_SIGNED_RESULT = 1 << 46


def pack_bits(flags: Tensor, *, padding: bool = False) -> Tensor:
    """Return eight flags to a byte, the first in the lowest bit."""
    padded = functional.pad(flags.flatten(), (0, -flags.numel() % 8), value=padding).view(-1, 8)
    return (padded.to(torch.uint8) << torch.arange(8, dtype=torch.uint8)).sum(1, dtype=torch.uint8)


def unpack_bits(packed: Tensor, count: int) -> Tensor:
    require(
        packed.dtype == torch.uint8 and 8 * packed.numel() >= count,
        f"a mask of {count} bits needs {-(-count // 8)} uint8 values, but has {packed.numel()} of {packed.dtype}",
    )
    return (packed.reshape(-1, 1) >> torch.arange(8, dtype=torch.uint8) & 1).flatten()[:count].bool()


def pack_int4(values: Tensor) -> Tensor:
    """Return eight values to an int32 along the last dimension, the first in the lowest bits."""
    require(values.shape[-1] % 8 == 0, f"int4 needs a last dimension that 8 divides, not {values.shape[-1]}")
    nibbles = (values.to(torch.int8) & 15).to(torch.uint8)
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)


def unpack_int4(packed: Tensor) -> Tensor:
    pairs = as_bytes(packed).view(torch.int8)
    return torch.stack([pairs << 4 >> 4, pairs >> 4], -1).view(*packed.shape[:-1], 8 * packed.shape[-1])


def unpack_weight(weight: Tensor, depth: int) -> Tensor:
    """Return a [..., depth, columns] weight as it is, or unpacked along whichever dimension is too short."""
    if weight.dtype != torch.int32:
        return weight
    return unpack_int4(weight) if weight.shape[-2] == depth else unpack_int4(weight.mT).mT


def unpack_scale(scale: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return a scale in fp32, and the offset that `npu_trans_quant_param` packed with it."""
    if scale.is_floating_point():
        return scale.float(), None
    require(scale.element_size() == 8, f"a scale holds floats or packed 64-bit words, not {scale.dtype}")
    words = scale.view(torch.int64)
    offset = (words >> _OFFSET_SHIFT & 511 ^ 256) - 256
    return words.to(torch.int32).view(torch.float32), offset.float()


@operator()
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0) -> Tensor:
    one_of("round_mode", round_mode, (None, 0, 1))
    require(scale.dtype == torch.float32, f"scale must be float32, but is {scale.dtype}")
    has_rank("scale", scale, 1, 2)
    if offset is not None:
        has_rank("offset", offset, 1, 2)
    require(scale.numel() and (offset is None or offset.numel()), "scale and offset must not be empty")
    bits = scale.view(torch.int32).long()
    if round_mode:
        bits = bits + 0xFFF + (bits >> 13 & 1)  # to nearest, ties to even
    words = bits & _SCALE_BITS | _SIGNED_RESULT
    return words if offset is None else words | (offset.round().clamp(-256, 255).long() & 511) << _OFFSET_SHIFT


@operator()
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """torch_npu never reads `inner_k_tiles`."""
    if weight.dtype == torch.float32:
        raise not_modelled("packing float32 into 4-bit floats")
    require(weight.dtype == torch.int32, f"weight must be int32, but is {weight.dtype}")
    has_rank("weight", weight, 2, 3)
    require(weight.numel(), "weight must not be empty")
    return pack_int4(weight)


@operator()
def npu_sign_bits_pack(self: Tensor, size: int) -> Tensor:
    has_rank("self", self, 1)
    return pack_bits(self >= 0).view(size, -1)


@operator()
def npu_sign_bits_unpack(input: Tensor, size: int, dtype: int) -> Tensor:
    has_rank("input", input, 1)
    return (2 * unpack_bits(input, 8 * len(input)).to(dtypes.decode(dtype)) - 1).view(size, -1)
