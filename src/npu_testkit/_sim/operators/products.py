"""Matrix products and convolutions. They run on the device, so that HF32 and its switches apply."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import has_dtype, has_rank, has_shape, one_of, require, same_dtype, wide


@operator(differentiable=True, on_device=True)
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    has_rank("input", input, 2)
    has_rank("weight", weight, 2)
    same_dtype(input=input, weight=weight, bias=bias)
    return torch.mm(input, weight.T) if bias is None else torch.addmm(bias, input, weight.T)


@operator(differentiable=True, on_device=True)
def npu_bmmV2(self: Tensor, mat2: Tensor, output_sizes: Sequence[int]) -> Tensor:
    product = self @ mat2
    return product.reshape(output_sizes) if output_sizes else product


@operator(on_device=True)
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:
    perm_x1, perm_x2, perm_y = list(perm_x1 or [0, 1, 2]), list(perm_x2 or [0, 1, 2]), list(perm_y or [1, 0, 2])
    one_of("perm_x1", perm_x1, ([0, 1, 2], [1, 0, 2]))
    one_of("perm_x2", perm_x2, ([0, 1, 2], [0, 2, 1]))
    one_of("perm_y", perm_y, ([1, 0, 2],))
    product = torch.bmm(input.permute(perm_x1), weight.permute(perm_x2)).permute(perm_y)
    if batch_split_factor is not None and batch_split_factor != 1:
        require(
            batch_split_factor > 0 and product.shape[1] % batch_split_factor == 0,
            f"batch_split_factor {batch_split_factor} must divide the batch of {product.shape[1]}",
        )
        product = product.reshape(len(product), batch_split_factor, -1).transpose(0, 1)
    return product.contiguous()


@operator(mutates=("C",))
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    same_dtype(x=x, weight=weight)
    has_dtype("C", C, torch.float32, torch.float64)
    has_shape("C", C, *(product := wide(x).mT @ wide(weight)).shape)
    C.add_(product)


def _check_window(input: Tensor, **options: Sequence[int]) -> None:
    """Unlike torch, a card does not let one number stand for every dimension."""
    has_rank("input", input, 4, 5)
    for name, numbers in options.items():
        require(len(numbers) >= input.dim() - 2, f"{name} must have {input.dim() - 2} entries, not {len(numbers)}")


@operator(differentiable=True, on_device=True)
def npu_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    _check_window(input, stride=stride, padding=padding, dilation=dilation)
    padding = padding[: input.dim() - 2]  # a card reads no further
    return torch.convolution(input, weight, bias, stride, padding, dilation, False, [0], groups)


@operator(differentiable=True, on_device=True)
def npu_convolution_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    output_padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    _check_window(input, stride=stride, padding=padding, dilation=dilation)
    return torch.convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


operator("npu_conv2d", "npu_conv3d", on_device=True)(npu_convolution)
operator("npu_conv_transpose2d", on_device=True)(npu_convolution_transpose)


@operator(on_device=True)
def npu_conv2d_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    _check_window(input, stride=stride, padding=padding, dilation=dilation)
    grad_input, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
        grad_output, input, weight, [len(weight)], stride, padding[:2], dilation, False, [0], groups, output_mask
    )
    return grad_input, None if grad_weight is None else wide(grad_weight), grad_bias
