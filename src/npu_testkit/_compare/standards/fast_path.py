"""Cheap tests that pass most elements, so that an exact rule need judge only the rest. They pass no wrong one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from npu_testkit._compare import arrays, dtypes, elements
from npu_testkit._compare.dtypes import DType, Values
from npu_testkit._compare.pairs import Pair

SMALL = 2 * arrays.CHUNK
"""Up to this many elements, the fixed cost of a check matters."""

_TIGHTER = 1 - 1e-6  # more than the rounding of their fp32 arithmetic
_SMALLEST_ATOL, _LARGEST_ATOL = 1e-37, 1e38  # what fp32 holds to full precision
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_RUN = 8 * arrays.CHUNK
_ONE = np.array(1, np.int16)  # numpy takes longer over a Python int
_PLAIN_NAMES = ("float16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
_PLAIN_TORCH = {getattr(torch, name): dtypes.of_torch(getattr(torch, name)) for name in (*_PLAIN_NAMES, "bfloat16")}
_PLAIN_NUMPY = {np.dtype(name): _PLAIN_TORCH[getattr(torch, name)] for name in _PLAIN_NAMES}


def unclear_elements(
    pair: Pair, atol: float, rtol: float, *, one_step: bool = False
) -> Iterator[tuple[Values, Values]]:
    """Yield the elements not clearly within `atol`, nor `rtol` of the second side, nor (if asked) one 16-bit step."""
    left, right = pair.actual, pair.expected
    same_bits = left.dtype is right.dtype and not left.decoded
    infinity = _INFINITY_BITS.get(left.dtype.name) if one_step and same_bits else None
    for stored in arrays.stored_chunks(left, right, any_order=True, limit=_RUN):
        if infinity and stored[0].dtype.isnative and stored[1].dtype.isnative:
            stored = _beyond_one_step(stored[0].view(np.int16), stored[1].view(np.int16), infinity)
        for start in range(0, stored[0].size, arrays.CHUNK):
            piece = slice(start, start + arrays.CHUNK)
            first, second = left.decode(stored[0][piece]), right.decode(stored[1][piece])
            if (unclear := _unclear(first, second, atol, rtol)) is not None:
                places = np.flatnonzero(unclear)
                yield first[places], second[places]


FEW = 100  # values are few if they are one in so many


class SmallPair(NamedTuple):
    """The flat values of two small, distinct arrays of one shape, for checks that cost little more than reading."""

    first: Values
    second: Values
    dtype: DType
    second_dtype: DType

    def is_within(self, atol: float, rtol: float) -> bool:
        """Tell whether every element is finite, and clearly within `atol` or `rtol` of the second side."""
        with np.errstate(all="ignore"):
            return _unclear(self.first, self.second, atol, rtol) is None


def small_pair(x: object, y: object) -> SmallPair | None:
    """Return two plain tensors or ndarrays, of which the second may be the wider float; None for all else."""
    if type(x) is np.ndarray and type(y) is np.ndarray:
        dtype, other = _PLAIN_NUMPY.get(x.dtype), _PLAIN_NUMPY.get(y.dtype)
        if not (dtype and other and 0 < x.size <= SMALL and x.shape == y.shape) or np.may_share_memory(x, y):
            return None
        first, second = dtypes.decode(x.ravel(), dtype), dtypes.decode(y.ravel(), other)
    elif type(x) is torch.Tensor and type(y) is torch.Tensor:
        dtype, other = _PLAIN_TORCH.get(x.dtype), _PLAIN_TORCH.get(y.dtype)
        if not (dtype and other and _are_small_and_distinct(x, y)):
            return None
        first, second = _on_host(x, dtype), _on_host(y, other)
    else:
        return None
    return SmallPair(first, second, dtype, other) if dtype is other or other.holds(dtype) else None


def plainly_sound(x: object, y: object, p: float, p16: float) -> bool:
    """Tell whether `assertRtolEqual` has nothing to say: every element is within its bound, and zeros would not be."""
    small = small_pair(x, y)
    if not small or small.dtype is not small.second_dtype:
        return False
    p = p16 if small.dtype.bits == 16 and small.dtype.inexact else p
    if p >= 1 or not small.is_within(p, p):
        return False
    return has_more_above(small.first, p, int(small.first.size * max(p, 1 / FEW)))


def has_more_above(values: Values, size: float, count: int) -> bool:
    """Tell from the first values whether more than `count` are clearly larger than `size`."""
    size /= _TIGHTER
    if not count and abs(values.item(0)) > size:
        return True
    return bool(np.count_nonzero(np.abs(values[: 4 * count + 256]) > np.float64(size)) > count)


def _on_host(tensor: torch.Tensor, dtype: DType) -> Values:
    if dtype.bits == 16 and dtype.inexact:
        if tensor.numel() > dtypes.SERIAL_LIMIT:
            return dtypes.decode(arrays.host_view(tensor).ravel(), dtype)
        tensor = (tensor if tensor.is_cpu else tensor.cpu()).float()
    plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_neg())
    return (tensor.numpy() if plain else arrays.host_view(tensor)).ravel()


def _are_small_and_distinct(x: torch.Tensor, y: torch.Tensor) -> bool:
    if x.is_nested or y.is_nested or not (x.layout is y.layout is torch.strided):
        return False
    return 0 < x.numel() <= SMALL and x.shape == y.shape and 0 != x.data_ptr() != y.data_ptr() != 0  # meta has 0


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
            limits = np.abs(second)
            limits *= min(rtol * _TIGHTER, 1)
            clear = errors < limits  # strictly, so that no infinity is cleared
            if clear.item(clear.argmin()):
                return None
            clear |= errors <= atol
        else:
            clear = errors <= atol
    else:
        clear = first == second if first.dtype == second.dtype else elements.distance(first, second) == 0
    return None if np.count_nonzero(clear) == clear.size else ~clear


def _beyond_one_step(first: Values, second: Values, infinity: int) -> list[Values]:
    """Return two runs of the bits of 16-bit floats, less elements that are the same or finite neighbours."""
    steps = first - second
    lowest, highest = steps.item(steps.argmin()), steps.item(steps.argmax())
    if not (lowest or highest):
        return [first[:0], second[:0]]
    far = None
    if lowest < -1 or highest > 1:
        steps += _ONE
        far = steps.view(np.uint16) > 2
        if np.count_nonzero(far) > far.size // 4:  # picking so many out costs more than it saves
            return [first, second]
    # In the sum of neighbours the sign bits cancel, and twice the magnitude is left. A NaN beside a zero gives 0xFFFF.
    sums = np.add(first, second, out=steps).view(np.uint16)
    if sums.item(sums.argmax()) >= 2 * infinity - 1:
        odd = (sums >= 2 * infinity - 1) & (first != second)
        far = odd if far is None else far | odd
    places = slice(0) if far is None else np.flatnonzero(far)
    return [first[places], second[places]]
