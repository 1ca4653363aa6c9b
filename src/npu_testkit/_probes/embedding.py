"""Building a tensor on the device as a view into a larger buffer, whose other cells are watched."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from npu_testkit._execution.bits import as_integers, on_host, same_bits
from npu_testkit._execution.setting import NotApplicableError, Placed, Placement

BAND = 128  # elements: more than a vector unit's block, and a multiple of every alignment

_TILE = 2048  # elements after a tensor: a whole one may be stored at its tail
_INTEGER_SENTINEL = 0x55
_LARGE = 3e4  # finite in fp16
_QUIET_BITS = {torch.bfloat16: 1 << 6, torch.float16: 1 << 9, torch.float32: 1 << 22, torch.float64: 1 << 51}
_MARKS = 31


def sentinel(dtype: torch.dtype, *, finite: bool) -> float:
    """Return a value that corrupts a result. NaN is not enough: a maximum may drop it, and a sum leaves it as is."""
    if dtype.is_floating_point or dtype.is_complex:
        return min(_LARGE, torch.finfo(dtype).max) if finite else torch.nan
    return not finite if dtype == torch.bool else _INTEGER_SENTINEL


def band_value(dtype: torch.dtype, *, finite: bool, mark: int = 0) -> torch.Tensor:
    """Return a sentinel for a guard band, as one element on the CPU, whose bits a stray write does not restore.

    Arithmetic changes a signalling NaN, and a copy from a band with another `mark` brings other low bits.
    """
    value = torch.full((1,), sentinel(dtype, finite=finite), dtype=dtype, device="cpu")
    if dtype in _QUIET_BITS or dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64):
        bits = as_integers(value)
        bits ^= mark % _MARKS + 1 | (0 if finite else _QUIET_BITS.get(dtype, 0))
    return value


def row_major(shape: Sequence[int]) -> list[int]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return strides[::-1]


def embed(
    values: torch.Tensor,
    device: torch.device,
    strides: Sequence[int],
    offset: int,
    *,
    finite: bool = False,
    room: int = 0,
) -> Placed:
    """Lay values out on the device with these strides, among sentinels, in at least `room` cells after the offset."""
    shape = values.shape
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if values.numel() else 0
    host = band_value(values.dtype, finite=finite).repeat(offset + max(span, room) + _TILE)
    host.as_strided(shape, tuple(strides), offset).copy_(values)
    # One flat transfer and a view, so that the layout does not depend on how the device copies strided tensors.
    buffer = host.to(device, copy=True)
    view = buffer.as_strided(shape, tuple(strides), offset).detach()
    if view.stride() != tuple(strides) or view.storage_offset() != offset:
        raise NotApplicableError("the layout did not take effect")

    def surroundings_intact() -> bool:
        after = on_host(buffer)
        if same_bits(after, host):
            return True
        host.as_strided(shape, tuple(strides), offset).copy_(after.as_strided(shape, tuple(strides), offset))
        return same_bits(after, host)

    return Placed(view, surroundings_intact)


def guarded(*, finite: bool, before: int = BAND) -> Placement:
    """Return the placement of a contiguous tensor between guard bands."""

    def place(values: torch.Tensor, device: torch.device) -> Placed:
        return embed(values, device, row_major(values.shape), before, finite=finite)

    return place
