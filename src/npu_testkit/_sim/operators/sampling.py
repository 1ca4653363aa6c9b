"""Detection operators that sample a feature map, or choose among anchors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import (
    has_dtype,
    has_rank,
    has_shape,
    pull_back,
    refuse,
    require,
    rounded,
    same_shape,
    wide,
)

_CHANNEL_BLOCK = 16


def _allocated(values: Tensor) -> Tensor:
    """A view would carry the format label of the tensor that it was made from."""
    return values.new_empty(values.shape).copy_(values)


def _sample(
    input: Tensor,
    offset: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Return each output position's bilinear samples as one tile of the kernel's size."""
    has_rank("input", input, 4)
    has_rank("offset", offset, 4)
    require(len(stride) == len(padding) == len(dilation) == 4, "stride, padding and dilation must have 4 entries")
    require(offset.shape[1] == 3 * groups * math.prod(kernel), "offset must hold x, y and a weight for each sample")
    (batch, channels, height, width), (rows, columns) = input.shape, offset.shape[2:]
    x, y, weight = offset.view(batch, 3, groups, 1, *kernel, rows, columns).unbind(1)

    def places(axis: int, count: int) -> Tensor:
        starts = torch.arange(count, device=input.device) * stride[2 + axis] - padding[2 * axis]
        return torch.arange(kernel[axis], device=input.device).unsqueeze(1) * dilation[2 + axis] + starts

    y, x = y + places(0, rows)[:, None, :, None], x + places(1, columns)[None, :, None, :]
    pixels, total = input.reshape(batch, groups, channels // groups, -1), torch.zeros((), device=input.device)
    for row in (y.detach().floor(), y.detach().floor() + 1):
        for column in (x.detach().floor(), x.detach().floor() + 1):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = (row.long() * width + column.long()).where(inside, 0).flatten(3).expand(*pixels.shape[:3], -1)
            share = torch.where(row > y, y - row + 1, row + 1 - y) * torch.where(
                column > x, x - column + 1, column + 1 - x
            )
            total = total + pixels.gather(3, index).unflatten(3, y.shape[3:]) * (share * inside)
    return (total * weight).flatten(1, 2).permute(0, 1, 4, 2, 5, 3).reshape(batch, channels, rows * kernel[0], -1)


@operator(differentiable=True, on_device=True)
def npu_deformable_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> tuple[Tensor, Tensor]:
    refuse(**{"modulated=False": not modulated})
    tiles = _sample(wide(input), wide(offset).contiguous(), kernel_size, stride, padding, dilation, deformable_groups)
    # Both results are fp32, whatever the operands are.
    return torch.conv2d(
        tiles, wide(weight), None if bias is None else wide(bias), kernel_size, groups=groups
    ), _allocated(tiles)


@operator(on_device=True)
def npu_deformable_conv2dbk(
    input: Tensor,
    grad_output: Tensor,
    offset_out: Tensor,  # the samples, which the stand-in takes again
    weight: Tensor,
    offset: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    has_rank("offset_out", offset_out, 4)

    def forward(input: Tensor, weight: Tensor, offset: Tensor, bias: Tensor) -> Tensor:
        options = kernel_size, stride, padding, dilation, groups, deformable_groups, modulated
        return npu_deformable_conv2d(input, weight, offset, bias, *options)[0]

    gradients = pull_back(forward, [input, weight, offset, weight.new_zeros(len(weight))], grad_output)
    return tuple(map(_allocated, gradients))  # type: ignore[return-value]


@operator(differentiable=True)
def npu_ps_roi_pooling(self: Tensor, rois: Tensor, spatial_scale: float, group_size: int, output_dim: int) -> Tensor:
    """R-FCN's pooling: each bin of a region averages a channel of its own. `rois` is [image, 5, region]."""
    has_rank("self", self, 4)
    require(rois.shape[:2] == (len(self), 5), f"rois must be [{len(self)}, 5, regions], not {list(rois.shape)}")
    require(self.shape[1] == output_dim * group_size**2, "self must have output_dim * group_size ** 2 channels")
    corners = (wide(rois.detach()[:, 1:]) + 0.5).floor()

    def bins(first: Tensor, last: Tensor, length: int) -> Tensor:
        """Return, for each image, region, bin and pixel, that pixel's share of the bin."""
        size = ((last + 1 - first) * spatial_scale).clamp(min=0.1) / group_size
        edges = (first * spatial_scale).unsqueeze(-1) + size.unsqueeze(-1) * torch.arange(group_size + 1)
        pixels = torch.arange(length)
        inside = (pixels >= edges[..., :-1, None].floor()) & (pixels < edges[..., 1:, None].ceil())
        return inside.to(corners.dtype) / inside.sum(-1, keepdim=True).clamp(min=1)

    rows, columns = bins(corners[:, 1], corners[:, 3], self.shape[2]), bins(corners[:, 0], corners[:, 2], self.shape[3])
    maps = wide(self).unflatten(1, (output_dim, group_size, group_size))
    return rounded(torch.einsum("bcijhw,brih,brjw->brcij", maps, rows, columns).flatten(0, 1), self)


@operator()
def npu_grid_assign_positive(
    self: Tensor,
    overlaps: Tensor,
    box_responsible_flags: Tensor,
    max_overlaps: Tensor,
    argmax_overlaps: Tensor,
    gt_max_overlaps: Tensor,
    gt_argmax_overlaps: Tensor,
    num_gts: int,
    pos_iou_thr: float,
    min_pos_iou: float,
    gt_max_assign_all: bool,
) -> Tensor:
    """YOLO's assignment of boxes to true boxes, which are numbered from 1."""
    has_dtype("argmax_overlaps", argmax_overlaps, torch.int32)
    has_dtype("gt_argmax_overlaps", gt_argmax_overlaps, torch.int32)
    has_shape("overlaps", overlaps, None, self.numel())
    same_shape(self=self, flags=box_responsible_flags, max_overlaps=max_overlaps, argmax_overlaps=argmax_overlaps)
    responsible = box_responsible_flags.bool()
    assigned = torch.where(responsible & (max_overlaps > pos_iou_thr), (argmax_overlaps + 1).to(self.dtype), self)
    for number, (row, best, place) in enumerate(
        zip(overlaps[:num_gts], gt_max_overlaps, gt_argmax_overlaps, strict=False)
    ):
        chosen = row == best if gt_max_assign_all else torch.arange(len(row)) == place
        assigned = assigned.masked_fill(chosen & responsible & (best > min_pos_iou), number + 1)
    return assigned


@operator()
def npu_random_choice_with_mask(x: Tensor, count: int = 256, seed: int = 0, seed2: int = 0) -> tuple[Tensor, Tensor]:
    """Return the places of up to `count` true elements, and which rows of that result are in use."""
    require(x.dtype == torch.bool and count > 0, f"x must be bool and count positive, not {x.dtype} and {count}")
    has_rank("x", x, 1, 2, 3, 4, 5)
    places = x.nonzero().int()
    if count < len(places):
        generator = torch.Generator().manual_seed(seed or seed2) if seed or seed2 else None
        places = places[torch.randperm(len(places), generator=generator)[:count]]
    unused = max(count - len(places), 0)
    return torch.cat([places, places.new_zeros(unused, x.dim())]), torch.arange(len(places) + unused) < len(places)


@operator()
def npu_stride_add(self: Tensor, other: Tensor, offset1: float, offset2: float, c1_len: float) -> Tensor:
    """Add two runs of channels. The offsets and the length count blocks of 16, and missing channels are zeros."""

    def run(tensor: Tensor, offset: float) -> Tensor:
        start, length = int(offset) * _CHANNEL_BLOCK, int(c1_len) * _CHANNEL_BLOCK
        part = wide(tensor[:, start : start + length])
        return torch.cat([part, part.new_zeros(len(part), length - part.shape[1], *part.shape[2:])], 1)

    return rounded(run(self, offset1) + run(other, offset2), self)
