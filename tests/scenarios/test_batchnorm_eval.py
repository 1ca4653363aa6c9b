"""A frozen batch norm between two convolutions, with the gradient of the input and of every parameter."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import npu_testkit as nt
from tests.scenarios.faults import caught, scaled


@nt.dual_test
def test_with_decorators(device):
    model = nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 1)).eval().to(device)
    model[1].running_mean = model[1].running_var = (torch.arange(64) / 1000).to(device)
    x = torch.randn(32, 64, 14, 14).to(device).requires_grad_()
    y = model(x)
    y.backward(torch.randn(y.shape).to(device))
    return y, x.grad, {name: parameter.grad for name, parameter in model.named_parameters()}


def test_with_decorators_catches_a_fault():
    with caught("native_batch_norm_backward", scaled(1, 1.02), r"1\.weight"):
        test_with_decorators()


def frozen_model():
    model = nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 1)).eval()
    # Variances near zero magnify what the first convolution rounds away.
    model[1].running_mean, model[1].running_var = torch.arange(64) / 1000, torch.arange(64) / 1000
    return model


def test_as_one_call():
    nt.assert_parity(frozen_model(), (torch.randn(32, 64, 14, 14, requires_grad=True),))


def gradients(model, x):
    with nt.capture_gradients(model) as grads:
        model(x.requires_grad_()).sum().backward()
    return grads["input"], [grads[name] for name, _ in model.named_parameters()]


class TestBatchNormEval(nt.TestCase):
    def check(self, input_tolerance, parameter_tolerance):
        model = frozen_model()
        cpu_x, npu_x = nt.create_common_tensor([np.float32, -1, (32, 64, 14, 14)], -2, 2)
        actual = gradients(copy.deepcopy(model).to(nt.device()), npu_x)
        expected = gradients(model, cpu_x)
        self.assertRtolEqual(expected[0], actual[0], input_tolerance)
        self.assertRtolEqual(expected[1], actual[1], parameter_tolerance)

    def test_all_gradients(self):
        self.check(0.01, 0.1)

    def test_catches_a_fault(self):
        with caught("native_batch_norm_backward", scaled(0, 1.05), "off"):
            self.test_all_gradients()

    def switch_hf32(self, on):
        self.addCleanup(setattr, torch.npu.conv, "allow_hf32", torch.npu.conv.allow_hf32)
        torch.npu.conv.allow_hf32 = on

    @pytest.mark.ascend
    def test_fails_at_the_default_tolerance_with_hf32(self):
        self.switch_hf32(True)
        with self.assertRaises(nt.MismatchError):
            self.check(1e-4, 1e-4)

    @pytest.mark.ascend
    def test_passes_at_the_default_tolerance_without_hf32(self):
        self.switch_hf32(False)
        self.check(1e-4, 1e-4)
