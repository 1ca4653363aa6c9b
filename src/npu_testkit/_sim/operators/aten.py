"""Bodies for the aten operators that Ascend has and the CPU lacks. They take and return host tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_testkit._sim.operators import batch_norm, recurrent_cells
from npu_testkit._sim.operators.support import require, same_dtype, wide, write_out


def _product_as(product: Callable[..., Tensor], *arguments: Any, out: Tensor | None = None, **factors: float) -> Tensor:
    """Run mm, bmm, addmm or baddbmm with the result's dtype as last argument."""
    *_, left, right, dtype = arguments
    same_dtype(left=left, right=right)
    require(left.is_floating_point(), f"out_dtype needs floating operands, but they are {left.dtype}")
    widens = dtype == torch.float32 and left.dtype.itemsize == 2
    require(widens or dtype == left.dtype, f"out_dtype must be {left.dtype}, or float32 for 16-bit floats, not {dtype}")
    result = product(*map(wide, arguments[:-1]), **factors).to(dtype)
    return result if out is None else write_out(out, result)


def _matmul_backward(
    grad: Tensor, left: Tensor, right: Tensor, mask: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """A gradient keeps the dimensions that were broadcast, for autograd to sum, unless its operand is one matrix."""
    upstream, rows, columns = wide(grad), wide(left), wide(right)
    if right.dim() == 1:
        upstream, columns = upstream.unsqueeze(-1), columns.unsqueeze(-1)
    if left.dim() == 1:
        upstream, rows = upstream.unsqueeze(-2), rows.unsqueeze(-2)

    def finished(gradient: Tensor, operand: Tensor, matrix: Tensor, other: Tensor) -> Tensor:
        if other.dim() > 2 and matrix.shape[:-2].numel() == 1:
            gradient = gradient.sum_to_size(matrix.shape).reshape(operand.shape)
        return gradient.to(operand.dtype)

    of_left = finished(upstream @ columns.mT, left, rows, columns) if mask[0] else None
    of_right = finished(rows.mT @ upstream, right, columns, rows) if mask[1] else None
    return of_left, of_right.squeeze(-1) if of_right is not None and right.dim() == 1 < of_right.dim() else of_right


def _conv_depthwise2d(
    input: Tensor,
    weight: Tensor,
    kernel_size: Sequence[int],
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    *,
    out: Tensor | None = None,
) -> Tensor:
    same_dtype(input=input, weight=weight, bias=bias)
    require(list(weight.shape[2:]) == list(kernel_size), f"weight {list(weight.shape)} has no kernel of {kernel_size}")
    offsets = None if bias is None else wide(bias)
    result = torch.conv2d(wide(input), wide(weight), offsets, stride, padding, dilation, input.shape[1]).to(input.dtype)
    return result if out is None else write_out(out, result)


def _masked_scale(input: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (wide(input) * mask * scale).to(input.dtype)


BODIES: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": batch_norm.stats,
    "batch_norm_elemt": batch_norm.elemt,
    "batch_norm_elemt.out": batch_norm.elemt,
    "batch_norm_backward_reduce": batch_norm.backward_reduce,
    "batch_norm_backward_elemt": batch_norm.backward_elemt,
    "batch_norm_gather_stats_with_counts": batch_norm.gather_stats_with_counts,
    "_thnn_fused_lstm_cell": recurrent_cells.lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": recurrent_cells.lstm_cell_backward,
    "_thnn_fused_gru_cell": recurrent_cells.gru_cell,
    "_thnn_fused_gru_cell_backward": recurrent_cells.gru_cell_backward,
    "_conv_depthwise2d": _conv_depthwise2d,
    "_conv_depthwise2d.out": _conv_depthwise2d,
    "_masked_scale": _masked_scale,
    "matmul_backward": _matmul_backward,
    **{
        f"{name}.{overload}": partial(_product_as, getattr(torch, name))
        for name in ("mm", "bmm", "addmm", "baddbmm")
        for overload in ("dtype", "dtype_out")
    },
}
