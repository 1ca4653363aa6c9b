"""Storage formats of tensors on the device under test."""

from __future__ import annotations

import warnings

import torch

from npu_testkit._device.selection import backend
from npu_testkit._layout.blocking import fits, require_tensor
from npu_testkit._layout.ids import PLAIN, Format, FormatLike, as_format


def format_of(tensor: torch.Tensor) -> Format:
    """Return the storage format of a tensor. Off an Ascend device every tensor is plain, so it is ND."""
    require_tensor(tensor)
    return backend().format_of(tensor) if tensor.device.type == "npu" else Format.ND


def cast(tensor: torch.Tensor, format: FormatLike) -> torch.Tensor:
    """Return a tensor with the same values, stored in another format; warn if the device gave a different one.

    Raises:
        ValueError: The format is unknown, or the tensor is not on the device under test.
    """
    require_tensor(tensor)
    return cast_or_warn(tensor, as_format(format), stacklevel=3)


def cast_or_warn(tensor: torch.Tensor, format: Format, *, stacklevel: int) -> torch.Tensor:
    device = backend()
    if tensor.device.type != device.device.type:
        raise ValueError(f"only a tensor on {device.device} has a storage format, and this one is on {tensor.device}")
    if format == Format.UNDEFINED:
        return tensor
    result = device.cast_format(tensor, format)
    actual = device.format_of(result)
    if actual != format and not (actual in PLAIN and format in PLAIN):
        if not device.has_formats:
            cause = f"Ascend formats are not applicable on {device.device}"
        elif tensor.dim() < (2 if format == Format.FRACTAL_NZ else 1) or not fits(tensor.dim(), format):
            cause = f"it does not fit a tensor with {tensor.dim()} dimensions"
        else:
            cause = "set torch.npu.config.allow_internal_format = True (the 950 has no internal formats)"
        problem = f"format {format} did not take effect, and the tensor is {actual}"
        warnings.warn(f"{problem}: {cause}", stacklevel=stacklevel)
    return result
