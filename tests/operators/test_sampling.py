import pytest
import torch
from torch.nn import functional

from tests.operators.harness import close, ops, same

pytestmark = pytest.mark.simulator


def test_deformable_convolution_with_one_shift_is_a_convolution_of_the_shifted_image(request):
    request.addfinalizer(lambda: setattr(torch.npu.conv, "allow_hf32", True))
    torch.npu.conv.allow_hf32 = False
    x, weight = torch.randn(2, 4, 7, 6, requires_grad=True), torch.randn(3, 4, 3, 2, requires_grad=True)
    offset = torch.tensor([0.25, 0, 2]).repeat_interleave(2 * 6).view(1, -1, 1, 1).expand(2, -1, 4, 5)
    options = {"kernel_size": [3, 2], "stride": [1, 1, 2, 1], "padding": [1, 1, 0, 0], "deformable_groups": 2}
    result, tiles = ops.npu_deformable_conv2d(x, weight, offset, None, **options)
    expected = functional.conv2d(2 * (0.75 * x + 0.25 * functional.pad(x, (-1, 1))), weight, None, (2, 1), (1, 0))
    close(result, expected)
    upstream = torch.randn_like(result)
    dx, dw, doffset, dbias = ops.npu_deformable_conv2dbk(x, upstream, tiles, weight, offset, **options)
    close((dx, dw), torch.autograd.grad(expected, (x, weight), upstream))
    close(dbias, upstream.sum((0, 2, 3)))
    close(doffset[:, 24:].sum(1) * 2, (result * upstream).sum(1), 1e-4)


def test_each_bin_of_a_region_averages_its_own_channel():
    maps = torch.randn(1, 4, 6, 6)
    pooled = ops.npu_ps_roi_pooling(maps, torch.tensor([0.0, 2, 0, 5, 3]).view(1, 5, 1), 1.0, 2, 1)
    bins = [maps[0, 2 * i + j, 2 * i : 2 * i + 2, 2 + 2 * j : 4 + 2 * j].mean() for i in (0, 1) for j in (0, 1)]
    close(pooled, torch.stack(bins).view(1, 1, 2, 2))


def test_only_responsible_boxes_are_assigned():
    overlaps = torch.tensor([[0.9, 0.1, 0.2, 0.8], [0.0, 0.3, 0.1, 0.0]])
    flags, start = torch.tensor([1, 1, 1, 0], dtype=torch.uint8), torch.full((4,), -1.0)
    for assign_all in (True, False):
        maxima = [
            each.to(kind)
            for dim in (0, 1)
            for each, kind in zip(overlaps.max(dim), (torch.float32, torch.int32), strict=True)
        ]
        assigned = ops.npu_grid_assign_positive(start, overlaps, flags, *maxima, 2, 0.5, 0.0, assign_all)
        assert assigned.tolist() == [1, 2, -1, -1]


def test_a_random_choice_takes_distinct_true_elements_and_pads():
    x = torch.arange(10) % 2 == 1
    places, used = ops.npu_random_choice_with_mask(x, 3, 7)
    assert used.all() and x[places.flatten()].all() and len(places.unique()) == 3
    places, used = ops.npu_random_choice_with_mask(x, 6)
    assert places[used].flatten().tolist() == [1, 3, 5, 7, 9] and not used[5]


def test_stride_add():
    x, y = torch.randn(2, 40, 3), torch.randn(2, 32, 3)
    same(ops.npu_stride_add(x, y, 2, 1, 1), functional.pad(x[:, 32:], (0, 0, 0, 8)) + y[:, 16:])
