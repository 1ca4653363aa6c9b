"""Rotated boxes, whose fifth number is an angle in degrees, and pooling over regions of interest."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_testkit._sim.operators import boxes
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import (
    has_rank,
    has_shape,
    one_of,
    pull_back,
    refuse,
    require,
    rounded,
    same_shape,
    wide,
)

_Polygon = list[complex]


def _outline(x: float, y: float, width: float, height: float, degrees: float) -> _Polygon:
    """Return the corners, anticlockwise."""
    turn = cmath.rect(1, math.radians(degrees))
    corner = complex(abs(width), abs(height)) / 2
    return [complex(x, y) + turn * point for point in (corner, -corner.conjugate(), -corner, corner.conjugate())]


def _edges(polygon: _Polygon) -> list[tuple[complex, complex]]:
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _cross(first: complex, second: complex) -> float:
    return (first.conjugate() * second).imag


def _shared_area(polygon: _Polygon, window: _Polygon) -> float:
    """Cut away what lies outside each edge of the window, and measure the rest."""
    for start, end in _edges(window):
        inside: _Polygon = []
        for here, there in _edges(polygon):
            depth, next_depth = _cross(end - start, here - start), _cross(end - start, there - start)
            if depth > 0:
                inside.append(here)
            if (depth > 0) != (next_depth > 0):
                inside.append(here + (there - here) * depth / (depth - next_depth))
        polygon = inside
    return abs(sum(_cross(*edge) for edge in _edges(polygon))) / 2


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """Return the areas that [n, 5] and [k, 5] boxes share, as [n, k]."""
    require(first.shape[-1] == second.shape[-1] == 5, "a rotated box has 5 numbers: x, y, width, height and angle")
    windows = [_outline(*box) for box in second.tolist()]
    areas = [_shared_area(_outline(*box), window) for box in first.tolist() for window in windows]
    return torch.tensor(areas, dtype=torch.float64).view(len(first), len(second))


def _ious(first: Tensor, second: Tensor) -> Tensor:
    shared = _overlaps(first, second)
    areas, other_areas = (group[:, 2:4].double().prod(-1) for group in (first, second))
    proper = (areas[:, None] > 0) & (other_areas > 0)
    return (shared / (areas[:, None] + other_areas - shared)).where(proper, 0)


@operator()
def npu_rotated_overlaps(self: Tensor, query_boxes: Tensor, trans: bool = False) -> Tensor:
    refuse(trans=trans)
    has_rank("self", self, 3)
    return rounded(torch.stack([_overlaps(*pair) for pair in zip(self, query_boxes, strict=True)]), self)


@operator()
def npu_rotated_iou(
    self: Tensor,
    query_boxes: Tensor,
    trans: bool = False,
    mode: int = 0,
    is_cross: bool = True,
    v_threshold: float = 0.0,
    e_threshold: float = 0.0,
) -> Tensor:
    refuse(trans=trans, mode=mode != 0, v_threshold=v_threshold != 0, e_threshold=e_threshold != 0)
    refuse(**{"is_cross=False": not is_cross})
    has_rank("self", self, 3)
    return rounded(torch.stack([_ious(*pair) for pair in zip(self, query_boxes, strict=True)]), self)


@operator()
def npu_nms_rotated(
    self: Tensor,
    scores: Tensor,
    iou_threshold: float,
    scores_threshold: float = 0.0,
    max_output_size: int = -1,
    mode: int = 0,
) -> tuple[Tensor, Tensor]:
    one_of("mode", mode, (0, 1))
    rows = torch.cat([*boxes.centre_and_size(self[:, :4]), -wide(self[:, 4:])], -1) if mode else self
    order = boxes.by_score(scores, scores_threshold)
    kept = boxes.survivors(order, lambda candidate, others: _ious(rows[[candidate]], rows[others]), iou_threshold)
    kept = kept if max_output_size < 0 else kept[:max_output_size]
    return torch.tensor(kept, dtype=torch.int32), torch.tensor([len(kept)], dtype=torch.int32)


def _parts(rotated: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the centre, size and slope of [batch, 5, n] boxes that are given by their corners."""
    centre, size = boxes.centre_and_size(rotated.mT[..., :4])
    return centre, size.clamp(min=1), wide(rotated).mT[..., 4:].deg2rad().tan()


@operator()
def npu_rotated_box_encode(self: Tensor, gt_bboxes: Tensor, weight: Tensor) -> Tensor:
    has_shape("self", self, None, 5, None)
    same_shape(self=self, gt_bboxes=gt_bboxes)
    (centre, size, slope), (true_centre, true_size, true_slope) = _parts(self), _parts(gt_bboxes)
    deltas = torch.cat([(true_centre - centre) / size, (true_size / size).log(), true_slope - slope], -1)
    return rounded((deltas * wide(weight)).mT, self)


@operator()
def npu_rotated_box_decode(self: Tensor, deltas: Tensor, weight: Tensor) -> Tensor:
    has_shape("self", self, None, 5, None)
    same_shape(self=self, deltas=deltas)
    centre, size, slope = _parts(self)
    shift, growth, tilt = (wide(deltas).mT / wide(weight)).split(2, -1)
    corners = boxes.from_centre(centre + size * shift, size * growth.exp())
    return rounded(torch.cat([corners, (slope + tilt).atan().rad2deg()], -1).mT, self)


def _sampling(start: float, end: float, bins: int, samples: int, length: int) -> Tensor:
    """Return the [bin, pixel] weights that average linearly interpolated samples along one axis."""
    extent = max(end - start, 1)
    samples = samples or math.ceil(extent / bins)
    places = start + (torch.arange(bins * samples, dtype=torch.float64)[:, None] + 0.5) * extent / (bins * samples)
    weights = (1 - (places.clamp(0, length - 1) - torch.arange(length)).abs()).clamp(min=0)
    return (weights * ((places >= -1) & (places <= length))).view(bins, samples, length).mean(1)


@operator()
def npu_roi_align(
    self: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sample_num: int,
    roi_end_mode: int,
) -> Tensor:
    """A region is an image's number and two corners. With `roi_end_mode` 1 the second corner is part of it."""
    refuse(**{f"roi_end_mode={roi_end_mode}": roi_end_mode not in (0, 1)})
    has_rank("self", self, 4)
    require(rois.shape[1:] == (5,), f"rois must be [n, 5], but is {list(rois.shape)}")
    images = wide(self)
    pooled = [images[:0, :, :1, :1].expand(-1, -1, pooled_height, pooled_width)]
    for image, left, top, right, bottom in rois.tolist():
        rows, columns = (
            _sampling(start * spatial_scale, (end + roi_end_mode) * spatial_scale, bins, sample_num, length).to(images)
            for start, end, bins, length in (
                (top, bottom, pooled_height, self.shape[2]),
                (left, right, pooled_width, self.shape[3]),
            )
        )
        pooled.append(rows @ images[int(image), None] @ columns.T)
    return rounded(torch.cat(pooled), self)


@operator()
def npu_roi_alignbk(
    self: Tensor,
    rois: Tensor,
    xdiff_shape: Sequence[int],
    pooled_width: int,
    pooled_height: int,
    spatial_scale: float,
    sample_num: int,
    roi_end_mode: int | None = None,
) -> Tensor:
    def forward(images: Tensor) -> Tensor:
        mode = 1 if roi_end_mode is None else roi_end_mode
        return npu_roi_align(images, rois, spatial_scale, pooled_height, pooled_width, sample_num, mode)

    return rounded(pull_back(forward, [self.new_zeros(xdiff_shape)], self)[0], self)
