"""The detection operators, against geometry that can be worked out on paper."""

import math

import pytest
import torch
from torch.nn import functional

from tests.operators.harness import close, ops, same

pytestmark = pytest.mark.simulator
# The first two overlap by half of each, and the third stands apart.
BOXES = torch.tensor([[0.0, 0, 20, 10], [10, 0, 30, 10], [50, 50, 60, 70]])
SCORES = torch.tensor([0.5, 0.9, 0.7])


def test_plain_overlap():
    close(ops.npu_iou(BOXES, BOXES[:1]), torch.tensor([[1, 1 / 3, 0]]), 3e-3)
    close(ops.npu_ptiou(BOXES, torch.tensor([[0.0, 0, 40, 10]]), 1), torch.tensor([[0.5, 0.5, 0]]), 3e-3)


@pytest.mark.parametrize("centred", [True, False])
def test_overlap_with_penalties(centred):
    boxes = torch.tensor([[1.0, 1, 2, 2], [2.5, 2, 3, 2]] if centred else [[0.0, 0, 2, 2], [1, 1, 4, 3]])
    pair = boxes[:1].T, boxes[1:].T, centred, False
    distance, misshape = (1.5**2 + 1) / 25, 4 / math.pi**2 * (math.atan(1.5) - math.pi / 4) ** 2
    assert not centred or ops.npu_giou(*pair).item() == pytest.approx(1 / 9 - 3 / 12)
    assert ops.npu_diou(*pair).item() == pytest.approx(1 / 9 - distance, abs=1e-6)
    assert ops.npu_ciou(*pair).item() == pytest.approx(1 / 9 - distance - misshape**2 / (8 / 9 + misshape), abs=1e-6)
    close(ops.npu_diou(boxes.T, boxes[1:].T, centred, True), torch.tensor([[1 / 9 - distance, 1]]))


@pytest.mark.parametrize(("threshold", "kept"), [(0.3, [1, 2]), (0.4, [1, 2, 0])])
def test_suppression(threshold, kept):
    chosen, count = ops.npu_nms_v4(BOXES, SCORES, 4, torch.tensor(threshold), torch.tensor(0.1))
    assert chosen[:count].tolist() == kept and len(chosen) == 4
    rows = torch.cat([BOXES, SCORES[:, None]], 1)[[1, 2, 0]]
    assert ops.npu_nms_with_mask(rows, threshold)[2].tolist() == [1, 1, len(kept) == 3]
    assert ops.npu_nms_rotated(functional.pad(BOXES, (0, 1)), SCORES, threshold, mode=1)[0].tolist() == kept
    centred = torch.tensor([[10.0, 5, 10, 20, 90], [20, 5, 20, 10, 0], [55, 60, 10, 20, 30]])
    assert ops.npu_nms_rotated(centred, SCORES, threshold, 0.8, 2)[0].tolist() == [1]


def test_suppression_within_each_class():
    scores = torch.stack([SCORES, torch.tensor([0.8, 0.6, 0.0])], 1)
    boxes, best, classes, count = ops.npu_batch_nms(BOXES[None, :, None], scores[None], 0.1, 0.3, 2, 4)
    same((boxes[0, :3], best[0]), (BOXES[[1, 0, 2]], torch.tensor([0.9, 0.8, 0.7, 0])))
    assert classes.tolist() == [[0, 1, 0, 0]] and count.tolist() == [3]


def test_codes():
    anchor, truth = torch.tensor([[0.0, 0, 9, 19]]), torch.tensor([[5.0, 0, 24, 19]])
    norms = 0.5, 0, 0, 0, 0.1, 0.1, 0.2, 0.2
    code = ops.npu_bounding_box_encode(anchor, truth, *norms)
    close(code, torch.tensor([[5, 0, 5 * math.log(2), 0]]))
    close(ops.npu_bounding_box_decode(anchor, code, *norms, [16, 99], 0.01), torch.tensor([[5.0, 0, 24, 15]]))
    close(
        ops.npu_yolo_boxes_encode(anchor, truth, torch.tensor([40]).int()),
        torch.tensor([[0.75, 0.5, math.log(19 / 9), 0]]),
    )
    assert ops.npu_anchor_response_flags(truth, [2, 3], [10, 8], 2).nonzero().flatten().tolist() == [8, 9]


def test_rotated_codes():
    anchor, truth = torch.tensor([[0.0, 0, 10, 20, 0], [5, 0, 25, 20, 45]]).view(2, 1, 5, 1)
    weight = torch.tensor([2.0, 1, 1, 1, 3])
    code = ops.npu_rotated_box_encode(anchor, truth, weight)
    close(code.flatten(), torch.tensor([2, 0, math.log(2), 0, 3]))
    close(ops.npu_rotated_box_decode(anchor, code, weight), truth)


def test_a_square_and_its_eighth_turn_share_an_octagon():
    square = torch.tensor([[[3.0, 4, 2, 2, 10]]])
    others = torch.tensor([[[3.0, 4, 2, 2, 55], [3, 4, 2, 2, 10], [9, 4, 2, 2, 0]]])
    close(ops.npu_rotated_overlaps(square, others), torch.tensor([[[8 * (2**0.5 - 1), 4, 0]]]))
    close(ops.npu_rotated_iou(square, others), torch.tensor([[[2**-0.5, 1, 0]]]))


@pytest.mark.parametrize(("samples", "end_mode"), [(2, 0), (0, 1)])
def test_roi_align_is_an_average_of_bilinear_samples(samples, end_mode):
    images, rois = torch.randn(2, 3, 9, 9), torch.tensor([[1, 1.0, 2.5, 11 - end_mode, 8.5 - end_mode]])

    def reference(images):
        x, y = 0.5 + (torch.arange(6) + 0.5) * 5 / 6, 1.25 + (torch.arange(4) + 0.5) * 3 / 4
        grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1) / 4 - 1
        return functional.avg_pool2d(functional.grid_sample(images[1:], grid[None], align_corners=True), 2)

    expected, pull = torch.func.vjp(reference, images)
    close(ops.npu_roi_align(images, rois, 0.5, 2, 3, samples, end_mode), expected)
    close(ops.npu_roi_alignbk(expected, rois, images.shape, 3, 2, 0.5, samples, end_mode), pull(expected)[0])
