"""A check leaves the process as it found it."""

import concurrent.futures
import gc
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt
from tests.device.like_a_card import backward_in_another_thread
from tests.verdict.verdicts import Ported, draw, verdict


def compiles():
    return eval_frame._stance.stance == "default"


def test_checks_in_two_threads_leave_the_warning_filters_alone():
    def check(_):
        nt.assert_parity(torch.tanh, draw(4, 8, grad=True), probes=["sizes", "values"])
        nt.compare_layers(nn.Tanh(), draw(4)).assert_passed()

    check(0)
    before = list(warnings.filters), warnings.showwarning
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(check, range(6)))
    assert (warnings.filters, warnings.showwarning) == before
    assert compiles() and not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("check", [nt.assert_parity, nt.compare_layers])
@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_an_interrupt_leaves_no_mode_active(monkeypatch, check, method):
    original = getattr(TorchDispatchMode, method)

    def interrupted(self, *failure):
        if method == "__enter__":
            original(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TorchDispatchMode, method, interrupted)
        check(Ported(torch.sin, torch.cos), (draw(8),))
    assert torch._C._len_torch_dispatch_stack() == 0
    assert compiles() and not is_in_torch_dispatch_mode()


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("check", [nt.assert_parity, nt.compare_layers])
def test_nesting_past_the_limit(check):
    class Wrapping(nn.Module):
        def forward(self, x, depth, unused=None):
            return nested(x * 2, depth)

    check(Wrapping(), (draw(2), 140, nested(draw(2), 140)))
    for args in [(draw(2), 2000), (draw(2), 1, nested(draw(2), 2000))]:
        with pytest.raises(ValueError, match="nested more than 150 deep"):
            check(Wrapping(), args)


@pytest.mark.simulator
def test_a_checked_kernel_under_checkpointing_where_backward_has_its_own_thread():
    kernel = nt.dual_execution(reference=torch.sin)(lambda x: (x - torch.pi / 2).cos())
    with backward_in_another_thread():
        nt.assert_parity(lambda x: checkpoint(kernel, x, use_reentrant=False), draw(8, grad=True))


def test_no_copy_of_the_weights_outlives_a_check():
    model = nn.Sequential(nn.Linear(37, 37), nn.ReLU(), Ported(torch.sin, torch.cos)).bfloat16()
    assert verdict(nt.compare_layers, model, (draw(4, 37, dtype=torch.bfloat16),)) == "fails"
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    assert [id(each) for each in tensors if not each.is_nested and each.shape == (37, 37)] == [id(model[0].weight)]
