"""Memory that a kernel uses again while a result, or a saved tensor, still lies in it."""

import collections

import pytest
import torch

import npu_testkit as nt


def check(function, reference, probe):
    nt.assert_parity(function, (torch.randn(4, 8, requires_grad=True),), reference=reference, probes=[probe])


def sine(buffer=None, overwrites=False):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos() if buffer is None else buffer.setdefault(x.shape, x.cos()).copy_(x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, upstream):
            return ctx.slope.mul_(upstream).clone() if overwrites else ctx.slope * upstream

    return Sine.apply


def test_a_backward_pass_that_overwrites_what_it_saved():
    check(sine(), torch.sin, "repeat")
    with pytest.raises(nt.MismatchError, match="second backward pass"):
        check(sine(overwrites=True), torch.sin, "repeat: backward")


def test_the_next_call_overwrites_a_saved_tensor_or_a_result():
    with pytest.raises(nt.MismatchError, match="second call on other values"):
        check(sine(buffer={}), torch.sin, "repeat: calls")

    class Double(torch.nn.Module):
        def forward(self, x):
            self.__dict__.setdefault("_out", []).append(torch.empty_like(x))
            return torch.mul(x.detach(), 2, out=self._out[0])

    with pytest.raises(nt.MismatchError, match="second call on other values"):
        nt.assert_parity(Double(), (torch.randn(4, 8),), reference=lambda x: 2 * x, probes=["repeat: calls"])


def test_state_that_the_reference_keeps_too_is_no_fault():
    nt.assert_parity(torch.nn.BatchNorm1d(8), (torch.randn(4, 8),), probes=["repeat"])
    nt.assert_parity(lambda x: x.mul_(2), (torch.randn(4, 8),), probes=["repeat"])


def test_a_registry_that_builds_its_entries_is_left_alone():
    class Registry(collections.OrderedDict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

    registry = Registry(tanh=torch.nn.Tanh, unused=lambda: 1 / 0)
    nt.assert_parity(lambda x: registry["tanh"](x), (torch.randn(4, 8),))
