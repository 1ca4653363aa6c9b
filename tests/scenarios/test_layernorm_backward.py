"""Layer norm's three gradients, over twelve combinations of dtype, storage format and shape."""

import numpy as np
import pytest
from torch import nn

import npu_testkit as nt
from npu_testkit import Format
from tests.scenarios.faults import caught, scaled

pytestmark = pytest.mark.ascend

ITEMS = {
    "fp32_5hd_32x11x112": [np.float32, Format.NC1HWC0, (1, 32, 11, 112)],
    "fp16_5hd_67x7x7": [np.float16, Format.NC1HWC0, (1, 67, 7, 7)],
    "fp16_5hd_88x14x14": [np.float16, Format.NC1HWC0, (1, 88, 14, 14)],
    "fp16_5hd_58x28x28": [np.float16, Format.NC1HWC0, (1, 58, 28, 28)],
    "fp16_5hd_116x14x14": [np.float16, Format.NC1HWC0, (1, 116, 14, 14)],
    "fp16_5hd_24x12x112": [np.float16, Format.NC1HWC0, (1, 24, 12, 112)],
    "fp16_nchw_5x56x56": [np.float16, Format.NCHW, (1, 5, 56, 56)],
    "fp16_nchw_5x56x56_other_values": [np.float16, Format.NCHW, (1, 5, 56, 56)],
    "fp16_nd_24x28x28": [np.float16, Format.ND, (1, 24, 28, 28)],
    "fp16_nd_16x28x28": [np.float16, Format.ND, (1, 16, 28, 28)],
    "fp16_nz_232x7x7": [np.float16, Format.FRACTAL_NZ, (1, 232, 7, 7)],
    "fp16_nz_23x14x14": [np.float16, Format.FRACTAL_NZ, (1, 23, 14, 14)],
}


@nt.cases(item=ITEMS)
def test_with_decorators(item):
    _, x = nt.create_common_tensor(item, 1, 100)
    norm = nt.dual_execution(nn.LayerNorm(x.shape[-1]))
    norm(x.requires_grad_())


def test_with_decorators_catches_a_backward_of_zeros():
    with caught("native_layer_norm_backward", scaled(0, 0), "gradient of argument 0"):
        test_with_decorators(item=ITEMS["fp16_nz_23x14x14"])


def gradients(x, upstream, dtype):
    norm = nn.LayerNorm(x.shape[-1]).to(x.device)
    norm(x.requires_grad_()).backward(upstream)
    return x.grad.cpu().to(dtype), norm.weight.grad.cpu().to(dtype), norm.bias.grad.cpu().to(dtype)


class TestLayerNormBackward(nt.TestCase):
    def check(self, item):
        cpu_x, npu_x = nt.create_common_tensor(item, 1, 100)
        cpu_upstream, npu_upstream = nt.create_common_tensor(item, -1, 1)
        expected = gradients(cpu_x.float(), cpu_upstream.float(), cpu_x.dtype)
        self.assertRtolEqual(expected, gradients(npu_x, npu_upstream, cpu_x.dtype))

    @nt.cases(item=ITEMS)
    def test_gradients(self, item):
        self.check(item)

    def test_catches_a_backward_of_zeros(self):
        with caught("native_layer_norm_backward", scaled(0, 0), r"\[0\]"):
            self.check(ITEMS["fp16_nz_23x14x14"])
