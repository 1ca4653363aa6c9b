"""Kernels that several test files launch."""

import torch
import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def _apply(x, out, FUNCTION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    result = FUNCTION(tl.load(x + at))
    if len(result.shape) == 0:
        tl.store(out, result)
    else:
        tl.store(out + tl.arange(0, result.numel), tl.reshape(result, [result.numel]))


def assert_computes(function, x, expected, **tolerances):
    """Hand a matrix to a `@triton.jit` function as one block. The result must be exact, unless tolerances are given."""
    out = torch.zeros(expected.shape, dtype=expected.dtype, device="npu")
    _apply[(1,)](x.npu(), out, function, *x.shape)
    torch.testing.assert_close(out.cpu(), expected, equal_nan=True, **tolerances or {"rtol": 0, "atol": 0})
