"""Cheap tests that clear most elements, so that an exact rule need judge only the rest. None ever clears a doubt."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from npu_testkit._compare import arrays, dtypes, elements
from npu_testkit._compare.dtypes import DType, Values
from npu_testkit._compare.pairs import Pair

_TIGHTER = 1 - 1e-6  # more than the rounding of the screens' fp32 arithmetic
_SMALLEST_ATOL, _LARGEST_ATOL = 1e-37, 1e38  # what fp32 holds to full precision
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SIGN_BIT = 0x8000
_RUN = 4 * arrays.CHUNK
_SMALL_ENOUGH = arrays.CHUNK
_PLAIN_NAMES = ("float16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
_PLAIN_TORCH = {getattr(torch, name): dtypes.of_torch(getattr(torch, name)) for name in (*_PLAIN_NAMES, "bfloat16")}
_PLAIN_NUMPY = {np.dtype(name): _PLAIN_TORCH[getattr(torch, name)] for name in _PLAIN_NAMES}


def suspects(pair: Pair, atol: float, rtol: float, *, one_step: bool = False) -> Iterator[tuple[Values, Values]]:
    """Yield the elements not clearly within `atol`, nor `rtol` of the second side, nor (if asked) one 16-bit step."""
    left, right = pair.actual, pair.expected
    same_bits = left.dtype is right.dtype and not left.decoded
    infinity = _INFINITY_BITS.get(left.dtype.name) if one_step and same_bits else None
    for stored in arrays.stored_chunks(left, right, any_order=True, limit=_RUN):
        if infinity and _within_one_step(stored[0], stored[1], infinity):
            continue
        for start in range(0, stored[0].size, arrays.CHUNK):
            piece = slice(start, start + arrays.CHUNK)
            first, second = left.decode(stored[0][piece]), right.decode(stored[1][piece])
            if (unclear := _unclear(first, second, atol, rtol)) is not None:
                places = np.flatnonzero(unclear)
                yield first[places], second[places]


def plainly_sound(x: object, y: object, p: float, p16: float) -> bool:
    """Tell, at the least fixed cost, whether `assertRtolEqual` has nothing to say of two small arrays.

    That is so if they are distinct, every element is within its bound, and zeros would not be.
    """
    if type(x) is np.ndarray and type(y) is np.ndarray:
        dtype = _PLAIN_NUMPY.get(x.dtype)
        if not dtype or x.dtype != y.dtype or not 0 < x.size <= _SMALL_ENOUGH or np.may_share_memory(x, y):
            return False
        sides = x, y
    elif type(x) is torch.Tensor and type(y) is torch.Tensor:
        dtype = _PLAIN_TORCH.get(x.dtype)
        if not dtype or x.dtype is not y.dtype or not _are_small_and_distinct(x, y):
            return False
        sides = _on_host(x, dtype), _on_host(y, dtype)
    else:
        return False
    p = p16 if dtype.bits == 16 and dtype.inexact else p
    if p >= 1 or sides[0].shape != sides[1].shape:
        return False
    first, second = sides[0].ravel(), sides[1].ravel()
    if first.itemsize == 2:
        first, second = dtypes.decode(first, dtype), dtypes.decode(second, dtype)
    with np.errstate(all="ignore"):
        if _unclear(first, second, p, p) is not None:
            return False
    outliers = 0 if dtype.name == "bfloat16" else first.size * p
    if outliers < 1 and abs(first.item(0)) > p:
        return True
    return bool(np.count_nonzero(np.abs(first) > p / _TIGHTER) > outliers)


def _on_host(tensor: torch.Tensor, dtype: DType) -> Values:
    if dtype.bits == 16 and dtype.inexact:
        tensor = (tensor if tensor.is_cpu else tensor.cpu()).float()
    return (
        tensor.numpy() if tensor.is_cpu and not (tensor.requires_grad or tensor.is_neg()) else arrays.host_view(tensor)
    )


def _are_small_and_distinct(x: torch.Tensor, y: torch.Tensor) -> bool:
    if x.is_nested or y.is_nested or not (x.layout is y.layout is torch.strided):
        return False
    return 0 < x.numel() == y.numel() <= _SMALL_ENOUGH and 0 != x.data_ptr() != y.data_ptr() != 0  # meta has 0


def _unclear(first: Values, second: Values, atol: float, rtol: float) -> Values | None:
    """Return a mask of the elements that are not clearly within a bound; None if all are."""
    clear: Values
    if first.dtype.kind == second.dtype.kind == "f":
        errors = first - second
        np.abs(errors, out=errors)
        atol = min(atol * _TIGHTER, _LARGEST_ATOL) if atol > _SMALLEST_ATOL else 0
        if errors.item(errors.argmax()) <= atol:  # cheaper to call than max(), and it too stops at a NaN
            return None
        if rtol:
            allowances = np.abs(second)
            allowances *= min(rtol * _TIGHTER, 1)
            clear = errors < np.maximum(allowances, atol, out=allowances)  # strictly, so that no infinity is cleared
        else:
            clear = errors <= atol
    else:
        clear = first == second if first.dtype == second.dtype else elements.distance(first, second) == 0
    return None if np.count_nonzero(clear) == clear.size else ~clear


def _within_one_step(first: Values, second: Values, infinity: int) -> bool:
    """Tell from their bits whether two runs of 16-bit floats are finite and at most one rounding step apart."""
    if not (first.dtype.isnative and second.dtype.isnative):
        return False
    first, second = first.view(np.int16), second.view(np.int16)
    steps = first - second
    steps += 1
    if steps.view(np.uint16).max() > 2:
        return False
    return all(side.max() < infinity and side.view(np.uint16).max() < _SIGN_BIT + infinity for side in (first, second))
