"""The per-channel sums of a batch norm's backward pass. The CPU has no kernel, so the maths is the reference."""

import numpy as np
import pytest
import torch

import npu_testkit as nt
from tests.scenarios.faults import caught, scaled

pytestmark = pytest.mark.ascend


def sums(dy, x, mean, invstd, weight, *wanted):
    dy, x = dy.to(mean.dtype), x.to(mean.dtype)
    total, centred = dy.sum((0, 2, 3)), (dy * (x - mean[:, None, None])).sum((0, 2, 3))
    return total, centred, centred * invstd, total


@nt.cases(dtype=[torch.float32, torch.float16])
def test_with_decorators(dtype):
    reduce = nt.dual_execution(reference=sums)(torch.batch_norm_backward_reduce)
    reduce(*(1 + 9 * torch.rand(2, 1, 3, 9, 9)).to(dtype), *(1 + 9 * torch.rand(3, 3)), True, True, True)


@nt.cases(dtype=[torch.float32, torch.float16])
def test_with_decorators_catches_a_fault(dtype):
    with caught("batch_norm_backward_reduce", scaled(2, 1.001), r"output\[2\]"):
        test_with_decorators(dtype=dtype)


class TestBatchNormBackwardReduce(nt.TestCase):
    def check(self, dtype):
        items = [[dtype, -1, (1, 3, 9, 9)]] * 2 + [[np.float32, -1, 3]] * 3
        cpu, npu = zip(*(nt.create_common_tensor(item, 1, 10) for item in items), strict=True)
        self.assertRtolEqual(sums(*cpu), torch.batch_norm_backward_reduce(*npu, True, True, True))

    def test_fp32(self):
        self.check(np.float32)

    def test_fp16_data_with_fp32_statistics(self):
        self.check(np.float16)

    def test_catches_a_fault(self):
        with caught("batch_norm_backward_reduce", scaled(2, 1.001), r"\[2\]"):
            self.test_fp32()
