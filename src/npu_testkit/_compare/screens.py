"""Cheap tests that clear most elements, so that an exact rule need judge only the rest. None ever clears a doubt."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from npu_testkit._compare import arrays, dtypes
from npu_testkit._compare.dtypes import Values
from npu_testkit._compare.pairs import Pair

_TIGHTER = 1 - 1e-6  # more than the rounding of the screens' fp32 arithmetic
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SIGN_BIT = 0x8000
_RUN = 4 * arrays.CHUNK
_NUMPY_FLOATS = {np.dtype(f"float{bits}"): dtypes.of_torch(getattr(torch, f"float{bits}")) for bits in (16, 32, 64)}


def suspects(pair: Pair, atol: float, rtol: float, *, one_step: bool = False) -> Iterator[tuple[Values, Values]]:
    """Yield the elements that are not clearly within `atol`, nor within `rtol`, nor (if asked) one 16-bit step."""
    sides = pair.actual, pair.expected
    infinity = _INFINITY_BITS.get(pair.dtype.name) if one_step and sides[0].dtype == sides[1].dtype else None
    atol, rtol = min(atol * _TIGHTER, 1e38), min(rtol * _TIGHTER, 1)
    for stored in arrays.stored_chunks(*sides, any_order=True, limit=_RUN):
        if infinity and _within_one_step(*stored, infinity):
            continue
        for start in range(0, stored[0].size, arrays.CHUNK):
            first, second = (side.decode(run[start : start + arrays.CHUNK]) for side, run in zip(sides, stored))
            unclear = _unclear(first, second, atol, rtol)
            if unclear is not None and (places := np.flatnonzero(unclear)).size:
                yield first[places], second[places]


def _unclear(first: Values, second: Values, atol: float, rtol: float) -> Values | None:
    unclear: Values
    if first.dtype.kind != "f" or second.dtype.kind != "f":
        unclear = first != second if first.dtype == second.dtype else dtypes.widen(first) != dtypes.widen(second)
        return np.ones(first.shape, bool) if "O" in (first.dtype.kind, second.dtype.kind) else unclear
    errors = first - second
    np.abs(errors, out=errors)
    if errors.max() <= atol:
        return None
    clear = errors <= atol
    if rtol:
        sizes = np.abs(first)
        sizes *= rtol
        clear |= errors < sizes  # strictly, so that an infinity is not cleared
    unclear = ~clear
    return unclear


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
