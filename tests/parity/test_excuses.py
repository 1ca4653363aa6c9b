"""Each reason to skip a failing variant, with a fault that it must not hide."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import npu_testkit as nt
from npu_testkit._device.selection import backend
from npu_testkit._execution.interception import Interceptor
from npu_testkit._execution.setting import NotApplicableError
from npu_testkit._probes.safety import refuse_crashing_on_nan
from tests.allowed import accepted
from tests.parity.test_derived_inputs import double, failure


def test_a_small_error_in_one_variant_counts():
    x = torch.rand(4, 64) + 1

    def kernel(y):
        return double(y) * (1.00025 if torch.equal(y.cpu(), -x) else 1)

    assert "signs flipped" in failure(kernel, (x,), reference=double, probes="values: signs")


@pytest.mark.ascend
def test_a_host_scalar_may_be_refused_by_torchs_functions_but_not_by_the_kernel():
    args = torch.randn(3), torch.tensor(2.0)
    with accepted("unchecked", "meshgrid does not take it"):
        nt.assert_parity(lambda a, b: torch.meshgrid(a, b, indexing="ij"), args, probes="values: scalars")

    def kernel(a, b):
        assert a.device == b.device
        return a * b

    assert "0-dim CPU tensor" in failure(kernel, args, probes="values: scalars")


def test_a_result_that_a_variant_makes_zero_is_judged_on_the_usual_scale():
    def centred(x):
        return x.log_softmax(-1)

    def with_residue(size):
        return lambda x: centred(x) + size * (x.shape[-1] == 1)

    x = torch.randn(4, 8)
    nt.assert_parity(with_residue(1e-8), (x,), reference=centred, probes="sizes: one")
    assert "shape (4, 1)" in failure(with_residue(1e-4), (x,), reference=centred, probes="sizes: one")


def test_a_gradient_that_large_values_make_vanish_in_part_is_still_checked_for_gross_errors():
    def clipped(x):
        return F.silu(x).detach() + F.silu(x.clamp(max=100)) - F.silu(x.clamp(max=100)).detach()

    x = torch.randn(8, 64, requires_grad=True)
    assert "large values" in failure(clipped, (x,), reference=F.silu, probes="values: large")


def test_a_small_error_that_comes_and_goes_on_one_input_is_a_race():
    launches = itertools.count()

    def racy(x):
        return double(x) * (1.00025 if len(x) == 1 and next(launches) % 2 else 1)

    x = torch.rand(4, 64) + 1
    with pytest.raises(nt.MismatchError, match=r"shape \(1, 64\)"):
        for _ in range(2):  # the first launch may be one in a copy of the process
            nt.assert_parity(racy, (x,), reference=double, probes=["sizes: argument 0 of shape (1, 64)"])


def test_a_gradient_that_shrinks_with_large_values_may_not_become_zero():
    def rms_norm(x):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6)

    def kernel(x):
        return torch.where(x.abs().max() > 256, rms_norm(x).detach(), rms_norm(x))

    x = torch.randn(4, 32).bfloat16().requires_grad_()
    assert "large values" in failure(kernel, (x,), reference=rms_norm, probes="values: large")


@pytest.mark.ascend
def test_a_result_on_the_host_does_not_hide_a_wrong_one():
    def kernel(x, scale):
        return x * (scale if scale.device == x.device else 0), scale

    args = torch.randn(4, 8), torch.tensor(1.5)
    assert "0-dim CPU" in failure(kernel, args, reference=lambda x, s: (x * s, s), probes="values: scalars")


def test_a_mask_is_no_overflow_on_a_saturating_chip(monkeypatch):
    def masked(x):
        return x.masked_fill(torch.arange(32, device=x.device) > 20, -torch.inf)

    def unstable(x):
        powers = masked(x).float().exp()
        return (powers / powers.sum(-1, True)).half()

    monkeypatch.setattr(backend(), "saturates", lambda: True)
    x = torch.randn(8, 32).half()
    assert "large values" in failure(unstable, (x,), reference=lambda x: masked(x).softmax(-1), probes="values: large")


def test_a_result_that_the_reference_leaves_uninitialised_for_an_empty_batch():
    def total(x):
        return x.sum() if len(x) else torch.empty(1, dtype=x.dtype, device=x.device)[0]

    def kernel(x):
        return x.sum() + 7 * (not len(x))

    x = torch.randn(4, 3)
    nt.assert_parity(kernel, (x,), reference=total, probes=["sizes: empty", "sizes: one"])
    assert "empty" in failure(kernel, (x,), reference=torch.sum, probes="sizes: empty")


def test_operators_that_crash_on_a_derived_input_are_not_given_it():
    factors, pivots = torch.linalg.lu_factor(torch.randn(6, 6))
    nt.assert_parity(torch.lu_unpack, (factors, pivots), probes="all", allow_cpu_fallback=True)
    with pytest.raises(NotApplicableError, match="may crash"), Interceptor(refuse_crashing_on_nan):
        torch.ops.aten._linalg_eigvals(torch.full((3, 3), torch.nan))
