"""The `opcheck` probe, and guard bands inside a custom operator."""

import pytest
import torch

import npu_testkit as nt
from tests.parity.kernels import beyond


def operator(name, body, fake=torch.empty_like):
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return body(x)

    defined = torch.library.custom_op(f"probed::{name}", kernel, mutates_args=())
    if fake:
        defined.register_fake(lambda x: fake(x))
    return defined


def failure(function, probes, **options):
    with pytest.raises(nt.MismatchError) as caught:
        nt.assert_parity(function, (torch.randn(8),), probes=probes, **options)
    return str(caught.value)


def test_a_correct_operator_passes(capsys):
    nt.assert_parity(operator("right", torch.sin), (torch.randn(8),), probes=["opcheck", "memory"])
    nt.assert_parity(operator("eager", torch.sin, fake=None), (torch.randn(8),), probes="opcheck")
    assert "it has no fake kernel" in capsys.readouterr().err


def test_a_fake_kernel_that_fits_one_size_only_fails():
    text = failure(operator("one_size", torch.sin, lambda x: x.new_empty(8)), "opcheck")
    assert "only with the fake kernel of probed::one_size" in text


def test_an_undeclared_mutation_fails():
    mutating = operator("mutating", lambda x: x.add_(1).clone())
    assert "only with the declared mutations of probed::mutating" in failure(lambda x: mutating(x.clone()), "opcheck")


def test_allocations_inside_an_operator_get_guard_bands():
    def overrunning(x):
        beyond(y := x.sin(), 2).zero_()
        return y

    assert "wrote past the end" in failure(operator("overrunning", overrunning), "memory", reference=torch.sin)
