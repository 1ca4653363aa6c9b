import inspect
import unittest

import pytest
import torch
from torch import nn

import npu_testkit as nt
from tests.parity.kernels import read_as_contiguous


def off(x, factor):
    return x if x.is_cpu else x * factor


def test_every_call_is_checked_and_returns_the_devices_result():
    @nt.dual_execution
    def scale(x, factor=1.0):
        """Its own docstring."""
        return off(x * 2, factor)

    x = torch.randn(4, requires_grad=True)
    y = scale(x)
    y.sum().backward()
    assert (y.device, x.grad.tolist(), scale.__doc__) == (nt.device(), [2.0] * 4, "Its own docstring.")
    with pytest.raises(nt.MismatchError, match="parity of scale"):
        scale(x, factor=1.01)


def test_a_call_on_the_device_has_its_effect_once():
    x = torch.zeros(3, device=nt.device())
    assert nt.dual_execution(lambda x: x.add_(1))(x) is x
    assert x.tolist() == [1, 1, 1]


def test_methods_nesting_and_no_grad():
    @nt.dual_execution(reference=torch.relu)
    def forward_only(x):
        return x.detach().relu()

    class Net(nn.Linear):
        @nt.dual_execution
        def forward(self, x, factor):
            return off(self.twice(super().forward(x)), factor)

        @nt.dual_execution
        @staticmethod
        def twice(x):
            return x * 2

    net, x = Net(4, 3), torch.randn(2, 4, requires_grad=True)
    assert net(x, 1.0).device == nt.device() and net.weight.is_cpu
    with pytest.raises(nt.MismatchError, match=r"gradient of argument 0\.weight"):
        net(x, 1.01)
    with torch.no_grad():
        forward_only(x)
    with pytest.raises(nt.MismatchError, match="missing on the device"):
        forward_only(x)


def test_a_function_that_runs_its_own_backward_leaves_cpu_arguments_alone():
    @nt.dual_execution
    def gradient(layer, x):
        x.requires_grad = True
        layer(x).square().sum().backward()
        return x.grad, layer.weight.grad

    layer, x = nn.Linear(4, 3), torch.randn(2, 4, requires_grad=True)
    assert all(value.device == nt.device() for value in gradient(layer, x))
    assert x.grad is None and layer.weight.grad is None


def test_dual_execution_takes_probes():
    kernel = nt.dual_execution(reference=torch.neg, probes="all")(lambda x: -read_as_contiguous(x))
    with pytest.raises(
        nt.MismatchError, match=r"@dual_execution\(reference=..., probes=\[.layouts: argument 0 transposed"
    ):
        kernel(torch.randn(4, 4))


@nt.dual_test
@nt.cases(dtype=[torch.float32, torch.bfloat16])
def test_above_cases_with_a_fixture(device, dtype, tmp_path):
    assert tmp_path.is_dir()
    return torch.randn(8).to(device, dtype).exp()


@nt.cases(dtype=[torch.float32, torch.bfloat16])
@nt.dual_test(probes="all")
def test_below_cases(dtype, device="npu"):
    x = torch.randn(4, 8).to(device, dtype).requires_grad_()
    (y := x.tanh()).sum().backward()
    return y, x.grad


class TestMethods(nt.TestCase):
    def setUp(self):
        self.layer = nn.Linear(8, 8)

    @nt.dual_test
    @nt.cases(rows=[1, 3])
    def test_above_cases(self, device, rows):
        self.layer.to(device)(torch.randn(rows, 8).to(device)).sum().backward()
        return self.layer.weight.grad

    @nt.cases(rows=[1, 3])
    @nt.dual_test
    def test_below_cases(self, rows, device):
        return torch.randn(rows, 8).to(device).sum().item()

    def tearDown(self):
        assert self.layer.weight.is_cpu and self.layer.weight.grad is None


def test_a_test_runs_on_both_sides_and_hides_its_device():
    devices = []

    class Holder:
        @nt.dual_test(msg="note")
        @staticmethod
        def run(before, device, factor):
            devices.append(device)
            return {"y": off(torch.randn(8).to(device) + before, factor).cpu()}

    assert list(inspect.signature(Holder.run).parameters) == ["before", "factor"]
    assert Holder.run(1, 1.0) is None
    assert set(devices) == {torch.device("cpu"), nt.device()}
    with pytest.raises(nt.MismatchError, match=r"note: parity of run: output\['y'\]"):
        Holder.run(1, factor=1.01)
    with pytest.raises(TypeError, match="leave that argument out"):
        Holder.run(1, factor=1.0, device="cpu")


def test_probes_vary_what_a_test_puts_on_its_device():
    @nt.dual_test(probes=["layouts"])
    def run(device):
        x = torch.randn(4, 4).to(device) + 0 * torch.zeros(1, requires_grad=True).to(device)
        y = torch.arange(16.0).view(4, 4).to(device)
        return x + (y if y.is_cpu else read_as_contiguous(y))

    with pytest.raises(nt.MismatchError, match="only with argument 2 transposed"):
        run()


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        (lambda device: None, "nothing to compare"),
        (lambda device: [{}, "done"], "nothing to compare"),
        (lambda device: torch.ones(3), "ran no operator on"),
        (lambda device: torch.ones(3, device=nt.device()), "use its `device` parameter"),
        (lambda device: torch.randn(9, device=device), r"draws random numbers.*\.to\(device\)"),
    ],
)
def test_a_test_that_would_prove_nothing_is_an_error(body, pattern):
    with pytest.raises(ValueError, match=pattern):
        nt.dual_test(body)()


def test_a_test_needs_a_device_parameter():
    with pytest.raises(TypeError, match="needs a parameter named device"):
        nt.dual_test(lambda: None)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_skip_passes_through_from_either_side(on_cpu):
    @nt.dual_test
    def run(device):
        if (device.type == "cpu") == on_cpu:
            raise unittest.SkipTest("not here")
        return torch.ones(1, device=device)

    with pytest.raises(unittest.SkipTest):
        run()
