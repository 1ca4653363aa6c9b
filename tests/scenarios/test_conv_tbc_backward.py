"""A time-batch-channel convolution in fp16, with its gradients taken through hooks."""

import numpy as np
import torch

import npu_testkit as nt
from tests.scenarios.faults import caught

SHAPES = {"input": (5, 1, 2), "weight": (1, 2, 2), "bias": (2,)}


@nt.dual_test
def test_with_decorators(device):
    shapes = {"input": (5, 1, 2), "weight": (1, 2, 2), "bias": (2,)}
    tensors = {name: (10 * torch.rand(shape)).half().to(device).requires_grad_() for name, shape in shapes.items()}
    with nt.capture_gradients(tensors) as grads:
        y = torch.conv_tbc(*tensors.values(), 0)
        y.backward(torch.rand(y.shape).half().to(device))
    return y, grads


def test_with_decorators_catches_a_fault():
    with caught("conv_tbc", lambda result: result.flip(0), r"output\[0\]"):
        test_with_decorators()


def convolve(*tensors):
    recorders = [nt.GradientRecorder() for _ in tensors]
    for tensor, recorder in zip(tensors, recorders, strict=True):
        tensor.requires_grad_().register_hook(recorder)
    y = torch.conv_tbc(*tensors, 0)
    y.backward(torch.ones_like(y))
    return [value.detach().cpu().half() for value in (y, *(recorder.last for recorder in recorders))]


class TestConvTbcBackward(nt.TestCase):
    def test_fp16(self):
        pairs = [nt.create_common_tensor([np.float16, -1, shape], 0, 10) for shape in SHAPES.values()]
        self.assertRtolEqual(convolve(*(cpu.float() for cpu, _ in pairs)), convolve(*(npu for _, npu in pairs)))

    def test_catches_a_fault(self):
        with caught("conv_tbc", lambda result: result.flip(0), r"\[0\]"):
            self.test_fp16()
