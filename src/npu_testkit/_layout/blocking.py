"""The shape and element order of each storage format."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from npu_testkit._layout.ids import BASE_OF, NZ_BLOCK_WIDTHS, PLAIN, Format, FormatLike, as_format

BLOCK = 16


@dataclass(frozen=True)
class _Plan:
    """Packing is: lift to `lifted`, pad to `padded`, split into `split`, permute by `order`, merge into `stored`."""

    lifted: tuple[int, ...]
    padded: tuple[int, ...]
    split: tuple[int, ...]
    order: tuple[int, ...]
    stored: tuple[int, ...]


def fits(rank: int, format: Format) -> bool:
    """Tell whether a tensor of this rank can be stored in the format."""
    if format == Format.NHWC:
        return rank == 4
    if BASE_OF.get(format) == Format.NCHW:
        return rank <= 4
    if BASE_OF.get(format) == Format.NCDHW:
        return rank == 5
    return format in BASE_OF


def _blocks(size: int, width: int = BLOCK) -> int:
    return -(-size // width)


def _lift_to_nchw(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) == 4 else (1, *shape, 1, 1, 1)[:4]


def _nz_plan(shape: tuple[int, ...], width: int) -> _Plan:
    lifted = shape if len(shape) >= 2 else (*shape, 1, 1)[:2]
    *batch, rows, columns = lifted
    m1, k1, first = _blocks(rows), _blocks(columns, width), len(batch)
    order = (*range(first), first + 2, first, first + 1, first + 3)
    padded = (*batch, m1 * BLOCK, k1 * width)
    return _Plan(lifted, padded, (*batch, m1, BLOCK, k1, width), order, (*batch, k1, m1, BLOCK, width))


def _channel_plan(lifted: tuple[int, ...], format: Format) -> _Plan:
    n, c, *space = lifted
    *depth, h, w = space
    c1, n1 = _blocks(c), _blocks(n)
    order: tuple[int, ...]
    if format in (Format.NC1HWC0, Format.NDC1HWC0):
        order = (0, 3, 1, 4, 5, 2) if depth else (0, 1, 3, 4, 2)
        return _Plan(lifted, (n, c1 * BLOCK, *space), (n, c1, BLOCK, *space), order, (n, *depth, c1, h, w, BLOCK))
    order = (4, 2, 5, 6, 0, 1, 3) if depth else (2, 4, 5, 0, 1, 3)
    stored = (c1 * math.prod(space), n1, BLOCK, BLOCK)
    return _Plan(lifted, (n1 * BLOCK, c1 * BLOCK, *space), (n1, BLOCK, c1, BLOCK, *space), order, stored)


def _plan(sizes: Sequence[int], format: Format, dtype: torch.dtype) -> _Plan:
    shape = tuple(operator.index(size) for size in sizes)
    if any(size < 0 for size in shape):
        raise ValueError(f"shape {list(shape)} has a negative size")
    if format not in BASE_OF:
        raise ValueError(f"{format} ({format:d}) has no storage layout")
    if not fits(len(shape), format):
        wanted = {Format.NHWC: "4", Format.NCHW: "at most 4", Format.NCDHW: "5"}[BASE_OF[format]]
        raise ValueError(f"{format} needs {wanted} dimensions, but shape {list(shape)} has {len(shape)}")
    if format in PLAIN:
        stored = _lift_to_nchw(shape) if format == Format.NCHW else shape
        return _Plan(shape, shape, shape, tuple(range(len(shape))), stored)
    if format == Format.NDHWC:
        return _Plan(shape, shape, shape, (0, 2, 3, 4, 1), (shape[0], *shape[2:], shape[1]))
    if BASE_OF[format] == Format.ND:
        return _nz_plan(shape, NZ_BLOCK_WIDTHS.get(format, 32 if dtype.itemsize == 1 else BLOCK))
    return _channel_plan(shape if len(shape) == 5 else _lift_to_nchw(shape), format)


def storage_shape(shape: Sequence[int], format: FormatLike, dtype: torch.dtype = torch.float16) -> tuple[int, ...]:
    """Return the blocked, padded shape in which a format stores a tensor.

    Args:
        shape: The logical shape.
        format: A Format, its id or its name.
        dtype: Matters only to FRACTAL_NZ, whose blocks are 32 wide for 1-byte types and 16 wide for the others.

    Raises:
        ValueError: The format is unknown, or does not fit the rank.
    """
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    return _plan(shape, as_format(format), dtype).stored


def pack(tensor: torch.Tensor, format: FormatLike) -> torch.Tensor:
    """Return a new tensor of `storage_shape` that holds the values in the format's order, padded with zeros."""
    require_tensor(tensor)
    plan = _plan(tensor.shape, as_format(format), tensor.dtype)
    padded = tensor.new_zeros(plan.padded)
    padded[tuple(slice(size) for size in plan.lifted)] = tensor.reshape(plan.lifted)
    return padded.view(plan.split).permute(plan.order).contiguous().view(plan.stored)


def unpack(storage: torch.Tensor, format: FormatLike, shape: Sequence[int]) -> torch.Tensor:
    """Undo `pack`: return a new tensor of the logical `shape`. `storage` has the storage shape, or is flat."""
    require_tensor(storage)
    format = as_format(format)
    plan = _plan(shape, format, storage.dtype)
    if tuple(storage.shape) not in (plan.stored, (math.prod(plan.stored),)):
        raise ValueError(
            f"{format} stores shape {list(shape)} as {list(plan.stored)}, but the storage has {list(storage.shape)}"
        )
    inverse = sorted(range(len(plan.order)), key=plan.order.__getitem__)
    padded = storage.reshape([plan.split[axis] for axis in plan.order]).permute(inverse).reshape(plan.padded)
    values = padded[tuple(slice(size) for size in plan.lifted)]
    return values.clone(memory_format=torch.contiguous_format).view(tuple(shape))


def require_tensor(value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(value).__name__}")
