"""A stand-in as dispatch modes see it, and as a reference on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.operators.harness import close, same
from tests.processes import run_code

pytestmark = pytest.mark.simulator
npu = torch.ops.npu


class Watch(TorchDispatchMode):
    def __init__(self, run=lambda operator, *args, **kwargs: operator(*args, **kwargs)):
        super().__init__()
        self.run, self.seen = run, []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator.name())
        return self.run(operator, *args, **kwargs or {})


def leaf(*shape):
    return torch.randn(shape).npu().requires_grad_()


@pytest.mark.parametrize("name", ["npu_rms_norm", "npu_linear"])
def test_every_mode_sees_one_operator_and_the_gradient_is_kept(name):
    x, weight = leaf(8, 8), leaf(8, 8)

    def first():
        return torch.utils._pytree.tree_leaves(getattr(npu, name)(x, weight))[0]

    with Watch() as outer, Watch() as inner:
        watched = first()
    assert outer.seen == inner.seen == [f"npu::{name}"]
    same(*(torch.autograd.grad(y.square().sum(), x)[0].cpu() for y in (watched, first())))


@pytest.mark.parametrize("run", [lambda operator, x: operator(x) + 1, lambda operator, x: operator(x.clone()) + 1])
def test_a_mode_may_change_the_result_or_the_arguments(run):
    x = leaf(2, 8)
    with Watch(run):
        changed = npu.npu_swiglu(x)
    plain = npu.npu_swiglu(x)
    same(changed.cpu(), plain.cpu() + 1)
    same(*(torch.autograd.grad(y.sum(), x)[0].cpu() for y in (changed, plain)))


def test_a_mode_sees_the_arguments_before_they_are_written():
    x, before = torch.ones(2).npu(), []
    with Watch(lambda operator, x: before.append(x.tolist()) or operator(x)):
        npu.npu_silu_(x)
    assert before == [[1, 1]] and x[0] < 1 and x._version > 0


def test_a_body_may_use_autograd_and_a_missing_derivative_still_raises():
    x = leaf(2, 8)
    with Watch():
        gradient = npu.npu_swiglu_backward(torch.ones(2, 4).npu(), x)
    close(gradient.cpu(), torch.autograd.grad(npu.npu_swiglu(x).sum(), x)[0].cpu())
    with pytest.raises(RuntimeError, match="derivative for npu::npu_swiglu_backward"):
        gradient.sum().backward()


def test_a_mode_that_takes_operators_apart_gets_the_result():
    x = leaf(4, 4)
    with FlopCounterMode(display=False):
        result = npu.npu_linear(x, x)
    assert result.requires_grad
    same(result.cpu(), npu.npu_linear(x, x).cpu())


def test_a_reference_needs_no_simulator():
    run_code("""
        import sys, torch
        from npu_testkit._sim import stand_ins

        x = torch.randn(2, 8, dtype=torch.float64)
        y, _ = stand_ins.cpu_reference("npu_rms_norm")(x, torch.ones(8, dtype=torch.float64))
        torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, [8], eps=1e-6))
        assert stand_ins.cpu_reference("npu_unknown") is None
        assert "npu_testkit._sim.state" not in sys.modules and not hasattr(torch, "npu")
    """)
