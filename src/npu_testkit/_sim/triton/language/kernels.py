"""The ready-made kernels of `triton.language.extra.kernels`."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def gather_2d_simd(
    src_ptr: tl.tensor,
    idx_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    XBLOCK: tl.constexpr,
    XBLOCK_SUB: tl.constexpr,
) -> None:
    """out[m, k] = src[m, idx[m, k]], with XBLOCK rows for each program."""
    first = tl.program_id(0) * XBLOCK
    for row in range(first, min(first + XBLOCK, M)):
        cells = row * K + tl.arange(0, K)
        tl.store(out_ptr + cells, tl.load(src_ptr + row * N + tl.load(idx_ptr + cells)))
