"""HF32 and TF32: fp32 with a shorter mantissa."""

from __future__ import annotations

import torch

_FP32_MANTISSA = 23


def round_mantissa(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    """Round fp32 values to `bits` mantissa bits, to nearest with ties away from zero. Not differentiable."""
    values = tensor.detach().resolve_neg()
    dropped = _FP32_MANTISSA - bits
    rounded = (values.view(torch.int32) + (1 << (dropped - 1))).bitwise_and_(-(1 << dropped)).view(torch.float32)
    # The carry could turn a NaN's bit pattern into an infinity or a zero. A sum finds NaNs far faster than a mask.
    return torch.where(values.isnan(), values, rounded) if values.sum().isnan() else rounded
