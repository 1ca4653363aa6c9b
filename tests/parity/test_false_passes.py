"""Ways in which a check could pass and prove nothing."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_testkit as nt
from tests.allowed import accepted


def weak(pattern):
    return pytest.warns(nt.WeakCheckWarning, match=pattern)


def test_nothing_returned_and_nothing_changed():
    with pytest.raises(ValueError, match="nothing to compare"):
        nt.assert_parity(lambda x: None, (torch.ones(3),))
    nt.assert_parity(lambda x: x.add_(1) is None or None, (torch.ones(3),))


def test_a_function_that_never_reaches_the_device():
    with pytest.raises(nt.MismatchError, match="wrong device"):
        nt.assert_parity(lambda: torch.ones(3))
    with pytest.raises(ValueError, match="ran no operator on"):
        nt.assert_parity(lambda: torch.ones(3).sum().item())


def test_a_function_that_always_reaches_the_device():
    with pytest.raises(ValueError, match="compared with itself"):
        nt.assert_parity(lambda x: x.to(nt.device()).exp(), (torch.ones(3),))


def test_one_buffer_handed_out_by_both_sides():
    store = {"out": torch.zeros(3, dtype=torch.int64)}

    def kernel(x):
        return store["out"].copy_(x + (not x.is_cpu)).to(x.device)

    with pytest.raises(nt.MismatchError):
        nt.assert_parity(kernel, (torch.arange(3),))


def test_a_reference_that_drifts_excuses_nothing():
    calls = itertools.count()
    with pytest.raises(nt.MismatchError, match="keeps state"):
        nt.assert_parity(lambda x: x + 0.01 * next(calls), (torch.randn(20),))


def test_probes_leave_a_compiled_function_compiled():
    def miscompile(graph, inputs):
        return lambda *args: [output * 1.01 for output in graph(*args)]

    kernel = torch.compile(lambda x: x.sin(), backend=miscompile)
    with pytest.raises(nt.MismatchError, match="the plain input fails"):
        nt.assert_parity(kernel, (torch.randn(1),), reference=torch.sin, probes=["memory"])


def test_results_that_are_all_nan_or_empty(monkeypatch):
    with weak("every value is NaN") as caught:
        nt.assert_parity(torch.log, (-torch.ones(3),))
    assert caught[0].filename == __file__
    with weak("every result is empty"):
        nt.assert_parity(lambda x: x[x > 9], (torch.ones(3),))
    nt.assert_parity(torch.exp, (torch.ones(0),))
    monkeypatch.setenv("NPU_TESTKIT_STRICT", "1")
    with pytest.raises(nt.MismatchError, match="strict mode"):
        nt.assert_parity(torch.log, (-torch.ones(3),))


def test_parts_that_were_left_out():
    x, layer = torch.randn(2, 4, requires_grad=True), nn.Linear(4, 3, bias=False)
    rows = layer.weight.tolist()
    with accepted("unchecked", "no counterpart of parameter weight"):
        nt.assert_parity(layer, (x,), reference=lambda x: x @ x.new_tensor(rows).t())
    with accepted("unchecked", "requires grad only on the device"):
        nt.assert_parity(lambda x: (x * 2, x * 3), (x,), reference=lambda x: (x * 2, x.detach() * 3))
    with accepted("unchecked", "object cannot be compared"):
        nt.assert_parity(lambda x: (x * 2, object()), (x,))


def test_a_standard_that_zeros_would_meet():
    with weak("all zeros would have passed"):
        nt.assert_parity(torch.neg, (torch.randn(9) * 1e-6,), standard=nt.standards.allclose(1e-3, 1e-3))


def test_a_named_probe_that_tried_nothing():
    with accepted("unchecked", "the probe values tried nothing"):
        nt.assert_parity(torch.logical_not, (torch.ones(3, dtype=torch.bool),), probes=["values"])


def test_random_numbers_get_a_message_of_their_own():
    x = torch.randn(100)
    with pytest.raises(ValueError, match="draws random numbers on the device"):
        nt.assert_parity(nn.Dropout(), (x,))
    with pytest.raises(nt.MismatchError, match="draws random numbers, and the reference does not"):
        nt.assert_parity(F.dropout, (x,), reference=torch.clone)
    nt.assert_parity(lambda x: x + torch.randn(x.shape, dtype=x.dtype).to(x.device), (x,), probes=["repeat"])


@pytest.mark.simulator
def test_a_fall_back_to_the_cpu_fails_every_time(new_library):
    library = new_library("parity_test")
    library.define("cpu_only(Tensor x) -> Tensor")
    library.impl("cpu_only", lambda x: x * 2, "CPU")
    x, operator = torch.randn(4, 4), torch.ops.parity_test.cpu_only
    with pytest.raises(nt.MismatchError, match=r"CPU fallback.*cpu_only"):
        nt.assert_parity(operator, (x,))
    with pytest.raises(nt.MismatchError, match="CPU fallback"):
        nt.assert_parity(operator, (x,))
    with pytest.raises(nt.MismatchError, match="CPU fallback"):
        nt.assert_parity(lambda x: x * 2 if x.is_contiguous() else operator(x), (x,), probes=["layouts"])
    with pytest.raises(nt.MismatchError, match=r"(?s)are off.*CPU fallback"):
        nt.assert_parity(operator, (x,), reference=torch.neg)
    nt.assert_parity(operator, (x,), allow_cpu_fallback=True)
