"""Three-dimensional average pooling, forward and backward, in fp32 and fp16."""

import numpy as np
import torch
import torch.nn.functional as F

import npu_testkit as nt
from tests.scenarios.faults import caught, last_column_unwritten

POOLS = {
    "large": ((20, 16, 50, 44, 31), (3, 2, 2), (2, 1, 2)),
    "overlapping": ((2, 1, 4, 4, 4), 3, 2),
    "tiled": ((2, 1, 4, 4, 4), 2, 2),
    "unbatched": ((2, 4, 4, 4), 2, 2),
}


@nt.cases(dtype=[torch.float32, torch.float16], pool=POOLS)
def test_with_decorators(dtype, pool):
    shape, window, stride = pool
    average = nt.dual_execution(F.avg_pool3d)
    average(torch.empty(shape).uniform_(1, 100).to(dtype).requires_grad_(), window, stride)


@nt.cases(dtype=[torch.float32, torch.float16])
def test_with_decorators_catches_a_fault(dtype):
    with caught("avg_pool3d_backward", last_column_unwritten, "gradient of argument 0"):
        test_with_decorators(dtype=dtype, pool=POOLS["tiled"])


def pooled(x, window, stride, dtype):
    y = F.avg_pool3d(x.requires_grad_(), window, stride)
    y.backward(torch.ones_like(y))
    return y.detach().to(dtype), x.grad.to(dtype)


class TestAvgPool3d(nt.TestCase):
    def check(self, dtype, pool):
        shape, window, stride = pool
        cpu_x, npu_x = nt.create_common_tensor([dtype, -1, shape], 1, 100)
        expected = pooled(cpu_x.float(), window, stride, npu_x.dtype)
        self.assertRtolEqual(expected, pooled(npu_x, window, stride, npu_x.dtype))

    @nt.cases(dtype=[np.float32, np.float16], pool=POOLS)
    def test_forward_and_backward(self, dtype, pool):
        self.check(dtype, pool)

    def test_catches_a_fault(self):
        with caught("avg_pool3d_backward", last_column_unwritten, r"\[1\]"):
            self.check(np.float16, POOLS["tiled"])
