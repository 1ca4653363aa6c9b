"""Upright bounding boxes: overlap, suppression and the codes that detectors regress."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import (
    has_dtype,
    has_shape,
    not_negative,
    one_of,
    refuse,
    require,
    rounded,
    same_shape,
    wide,
)

_TINY = 1e-9


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    require(boxes.shape[-1:] == (4,), f"a box has 4 coordinates, not {list(boxes.shape[-1:])}")
    values = wide(boxes)
    return values[..., :2], values[..., 2:]


def centre_and_size(boxes: Tensor, margin: float = 0) -> tuple[Tensor, Tensor]:
    low, high = _corners(boxes)
    return (low + high) / 2, high - low + margin


def from_centre(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def _area(boxes: Tensor, margin: float = 0) -> Tensor:
    return centre_and_size(boxes, margin)[1].prod(-1)


def _intersection(first: Tensor, second: Tensor) -> Tensor:
    (low, high), (other_low, other_high) = _corners(first), _corners(second)
    return (high.minimum(other_high) - low.maximum(other_low)).clamp(min=0).prod(-1)


def _union(first: Tensor, second: Tensor) -> Tensor:
    return _area(first) + _area(second) - _intersection(first, second) + _TINY


def _iou(first: Tensor, second: Tensor) -> Tensor:
    return _intersection(first, second) / _union(first, second)


def _hull_size(first: Tensor, second: Tensor) -> Tensor:
    return first[..., 2:].maximum(second[..., 2:]) - first[..., :2].minimum(second[..., :2])


def _diou(first: Tensor, second: Tensor) -> Tensor:
    distance = (centre_and_size(first)[0] - centre_and_size(second)[0]).square().sum(-1)
    return _iou(first, second) - distance / (_hull_size(first, second).square().sum(-1) + _TINY)


def _pairs(boxes: Tensor, targets: Tensor, trans: bool, is_cross: bool, mode: int) -> tuple[Tensor, Tensor]:
    """Turn two [4, n] inputs into corners that broadcast to [targets or 1, n, 4]."""
    refuse(mode=mode != 0)
    has_shape("self", boxes, 4, None)
    has_shape("gtboxes", targets, 4, None if is_cross else boxes.shape[1])
    first, second = wide(boxes).T, wide(targets).T
    if trans:
        first, second = from_centre(*_corners(first)), from_centre(*_corners(second))
    return first[None], second[:, None] if is_cross else second[None]


def _narrower(result: Tensor, boxes: Tensor, targets: Tensor) -> Tensor:
    return rounded(result, targets if targets.dtype == torch.float16 else boxes)


@operator("npu_iou", "npu_ptiou")
def npu_iou(bboxes: Tensor, gtboxes: Tensor, mode: int = 0) -> Tensor:
    """This kernel works in fp16, and widens each side by 0.01 where it takes a box's own area."""
    one_of("mode", mode, (0, 1))
    has_shape("bboxes", bboxes, None, 4)
    has_shape("gtboxes", gtboxes, None, 4)
    boxes, targets = bboxes.half()[None], gtboxes.half()[:, None]
    shared, whole = _intersection(boxes, targets), _area(targets, 0.01)
    return rounded((shared / (whole if mode else whole + _area(boxes, 0.01) - shared)).half(), bboxes)


@operator(differentiable=True)
def npu_giou(self: Tensor, gtboxes: Tensor, trans: bool = False, is_cross: bool = False, mode: int = 0) -> Tensor:
    require(trans and not is_cross, "npu_giou takes only trans=True and is_cross=False")
    first, second = _pairs(self, gtboxes, trans, is_cross, mode)
    hull = _hull_size(first, second).prod(-1) + _TINY
    return _narrower((_iou(first, second) - (hull - _union(first, second)) / hull).T, self, gtboxes)


@operator(differentiable=True)
def npu_diou(self: Tensor, gtboxes: Tensor, trans: bool = False, is_cross: bool = False, mode: int = 0) -> Tensor:
    return _narrower(_diou(*_pairs(self, gtboxes, trans, is_cross, mode)), self, gtboxes)


@operator(differentiable=True)
def npu_ciou(
    self: Tensor,
    gtboxes: Tensor,
    trans: bool = False,
    is_cross: bool = True,
    mode: int = 0,
    atan_sub_flag: bool = False,  # only keeps a term for the backward kernel
) -> Tensor:
    first, second = _pairs(self, gtboxes, trans, is_cross, mode)
    sizes = centre_and_size(first)[1], centre_and_size(second)[1]
    angle, other_angle = ((size[..., 0] / (size[..., 1] + _TINY)).atan() for size in sizes)
    misshape = (2 / math.pi * (angle - other_angle)).square()
    weight = (misshape / (1 - _iou(first, second) + misshape + _TINY)).detach()
    return _narrower(_diou(first, second) - weight * misshape, self, gtboxes)


def survivors(order: Tensor, overlap: Callable[[int, list[int]], Tensor], threshold: float) -> list[int]:
    """Go through boxes in order, and keep each one that overlaps no kept box by more than the threshold."""
    kept: list[int] = []
    for candidate in order.tolist():
        if not kept or not (overlap(candidate, kept) > threshold).any():
            kept.append(candidate)
    return kept


def by_score(scores: Tensor, threshold: float) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    return order[scores[order] > threshold]


def _suppress(boxes: Tensor, order: Tensor, threshold: float) -> list[int]:
    one, other = _corners(boxes)
    upright = torch.cat([one.minimum(other), one.maximum(other)], -1)  # either diagonal may be given
    return survivors(order, lambda candidate, kept: _iou(upright[candidate], upright[kept]), threshold)


@operator()
def npu_nms_v4(
    self: Tensor,
    scores: Tensor,
    max_output_size: float,
    iou_threshold: Tensor,
    scores_threshold: Tensor,
    pad_to_max_output_size: bool = False,  # torch_npu allocates the full length either way
) -> tuple[Tensor, Tensor]:
    length = int(max_output_size)
    not_negative(max_output_size=[length])
    kept = _suppress(self, by_score(scores, float(scores_threshold)), float(iou_threshold))[:length]
    return torch.tensor(kept + [0] * (length - len(kept)), dtype=torch.int32), torch.tensor(len(kept)).int()


@operator()
def npu_nms_with_mask(input: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """The rows are boxes with their scores, best first."""
    order, mask = torch.arange(len(input), dtype=torch.int32), torch.zeros(len(input), dtype=torch.uint8)
    mask[_suppress(input[:, :4], order, iou_threshold)] = 1
    return input[:, :5], order, mask


@operator()
def npu_batch_nms(
    self: Tensor,
    scores: Tensor,
    score_threshold: float,
    iou_threshold: float,
    max_size_per_class: int,
    max_total_size: int,
    change_coordinate_frame: bool = False,
    transpose_box: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    refuse(change_coordinate_frame=change_coordinate_frame, transpose_box=transpose_box)
    has_shape("self", self, len(scores), None, None, 4)
    tables, counts = [], []
    for boxes, marks in zip(self.expand(*scores.shape, 4), scores, strict=True):
        labels = torch.arange(marks.shape[1]).expand_as(marks)
        rows = torch.cat([wide(boxes), wide(marks).unsqueeze(-1), labels.unsqueeze(-1)], -1)
        kept = [
            group[_suppress(group[:, :4], by_score(group[:, 4], score_threshold), iou_threshold)[:max_size_per_class]]
            for group in rows.unbind(1)
        ]
        table = torch.cat(kept)
        table = table[by_score(table[:, 4], score_threshold)[:max_total_size]]
        tables.append(functional.pad(table, (0, 0, 0, max_total_size - len(table))))
        counts.append(len(table))
    result = rounded(torch.stack(tables), self)
    return result[..., :4], result[..., 4], result[..., 5], torch.tensor(counts, dtype=torch.int32)


@operator()
def npu_bounding_box_encode(
    anchor_box: Tensor,
    ground_truth_box: Tensor,
    means0: float,
    means1: float,
    means2: float,
    means3: float,
    stds0: float,
    stds1: float,
    stds2: float,
    stds3: float,
) -> Tensor:
    has_shape("ground_truth_box", ground_truth_box, len(anchor_box), 4)
    same_shape(anchor_box=anchor_box, ground_truth_box=ground_truth_box)
    (centre, size), (true_centre, true_size) = centre_and_size(anchor_box, 1), centre_and_size(ground_truth_box, 1)
    deltas = torch.cat([(true_centre - centre) / size, (true_size / size).log()], -1)
    means, stds = deltas.new_tensor([[means0, means1, means2, means3], [stds0, stds1, stds2, stds3]])
    return rounded((deltas - means) / stds, anchor_box)


@operator()
def npu_bounding_box_decode(
    rois: Tensor,
    deltas: Tensor,
    means0: float,
    means1: float,
    means2: float,
    means3: float,
    stds0: float,
    stds1: float,
    stds2: float,
    stds3: float,
    max_shape: Sequence[int],
    wh_ratio_clip: float,
) -> Tensor:
    has_shape("rois", rois, None, 4)
    same_shape(rois=rois, deltas=deltas)
    centre, size = centre_and_size(rois, 1)
    means, stds = centre.new_tensor([[means0, means1, means2, means3], [stds0, stds1, stds2, stds3]])
    shift, growth = _corners(wide(deltas) * stds + means)
    limit = abs(math.log(wh_ratio_clip))
    boxes = from_centre(centre + size * shift, size * growth.clamp(-limit, limit).exp() - 1)
    height, width = max_shape
    return rounded(boxes.clamp(min=0).minimum(boxes.new_tensor([width - 1, height - 1] * 2)), rois)


@operator()
def npu_yolo_boxes_encode(
    self: Tensor,
    gt_bboxes: Tensor,
    stride: Tensor,
    performance_mode: bool = False,  # permits less precision, and does not demand it
) -> Tensor:
    has_shape("self", self, None, 4)
    same_shape(self=self, gt_bboxes=gt_bboxes)
    has_shape("stride", stride, len(gt_bboxes))
    has_dtype("stride", stride, torch.int32)
    (centre, size), (true_centre, true_size) = centre_and_size(self), centre_and_size(gt_bboxes)
    place = ((true_centre - centre) / stride.unsqueeze(-1) + 0.5).clamp(1e-6, 1 - 1e-6)
    return rounded(torch.cat([place, (true_size / size).clamp(min=1e-6).log()], -1), gt_bboxes)


@operator()
def npu_anchor_response_flags(
    self: Tensor, featmap_size: Sequence[int], stride: Sequence[int], num_base_anchors: int
) -> Tensor:
    has_shape("self", self, None, 4)
    has_dtype("self", self, torch.float16, torch.float32)
    require(len(featmap_size) == 2, f"featmap_size must have 2 entries, not {len(featmap_size)}")
    column, row = (centre_and_size(self)[0] / torch.tensor(stride)).floor().long().T
    flags = torch.zeros(*featmap_size, num_base_anchors, dtype=torch.uint8)
    flags[row, column] = 1
    return flags.flatten()
