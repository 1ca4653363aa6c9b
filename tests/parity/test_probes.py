"""Choosing probes, what they skip, and what a failure tells."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_testkit as nt
from npu_testkit._device.selection import backend
from npu_testkit._sim import state
from tests.allowed import accepted
from tests.parity.kernels import read_as_contiguous
from tests.verdict.verdicts import in_fp32


def careless(x):
    return read_as_contiguous(x) * 2


def double(x):
    return x * 2


def failure(*args, **options):
    with pytest.raises(nt.MismatchError) as caught:
        nt.assert_parity(*args, **options)
    return str(caught.value)


def test_the_rerun_line_runs_just_that_case():
    args, seen = (torch.randn(8, 8),), []
    text = failure(careless, args, reference=double, probes="all", seed=7)
    assert "plain input passes; fails only with argument 0 transposed" in text
    assert "smallest failing shape found: argument 0 (2, 2)" in text
    line = re.search("rerun just this case: (.*)", text)[1]
    assert line == 'assert_parity(careless, args, reference=double, probes=["layouts: argument 0 transposed"], seed=7)'
    names = {"assert_parity": nt.assert_parity, "args": args, "double": double}
    with pytest.raises(nt.MismatchError, match="only with argument 0 transposed: "):
        eval(line, {**names, "careless": careless})
    eval(line, {**names, "careless": lambda x: seen.append(x.stride()) or x * 2})
    assert seen == [(8, 1), (1, 8)]


def test_a_probe_or_a_variant_can_be_left_out():
    x = torch.randn(8)
    nt.assert_parity(careless, (x,), reference=double, probes="all", skip_probes=[" Layouts "])
    left_out = ["layouts: argument 0 stepped", "layouts: argument 0 expanded"]
    nt.assert_parity(careless, (x,), reference=double, probes="layouts", skip_probes=left_out)


def test_a_plain_failure_is_shrunk_when_probing():
    text = failure(lambda x: x[:, :2].sum(1), (torch.randn(20, 40),), reference=lambda x: x.sum(1), probes="all")
    assert "argument 0 (1, 3)" in text and "the probes were not run" in text


def test_what_the_reference_refuses_is_listed(capsys):
    nt.assert_parity(lambda x: x.view(32) * 2, (torch.randn(4, 8),), probes="all")
    listed = capsys.readouterr().err
    assert "skipped [layouts] because the reference refuses it with RuntimeError: argument 0 transposed" in listed
    assert "the reference takes no other size: axis 0 of argument 0" in listed


def test_a_layout_that_only_the_device_refuses_fails():
    text = failure(
        lambda x: x.view(-1) * 2, (torch.randn(4, 8),), reference=lambda x: x.flatten() * 2, probes="layouts"
    )
    assert "transposed or as listed below: the device raised RuntimeError" in text


@pytest.mark.ascend
@pytest.mark.usefixtures("internal_formats")
def test_a_format_that_did_not_take_effect_is_listed(capsys, monkeypatch):
    def cast_format(tensor, format):
        if format == nt.Format.FRACTAL_Z:
            raise RuntimeError("unsupported cast")
        return tensor

    monkeypatch.setattr(backend(), "cast_format", cast_format)
    with accepted("unchecked", "formats tried nothing.*allow_internal_format"):
        nt.assert_parity(double, (torch.randn(4, 8, requires_grad=True),), probes=["formats"])
    listed = capsys.readouterr().err
    assert "argument 0 in format FRACTAL_NZ" in listed and "cannot make the format: unsupported cast" in listed


def test_formats_are_listed_as_not_applicable_elsewhere(capsys, monkeypatch):
    monkeypatch.setattr(backend(), "has_formats", False)
    nt.assert_parity(double, (torch.tensor(True),), probes="all")
    listed = capsys.readouterr().err
    assert "not applicable on" in listed and "skipped [values] because no input suits it" in listed


def test_a_saturating_chip_is_not_asked_for_infinities(monkeypatch, capsys):
    def saturating(x):
        return (x * 2).nan_to_num()

    x = torch.randn(8).half()
    assert "values   wrong" in failure(saturating, (x,), reference=double, probes=["values"])
    monkeypatch.setattr(backend(), "saturates", lambda: True)
    nt.assert_parity(saturating, (x,), reference=double, probes=["values"])
    assert "saturation mode" in capsys.readouterr().err
    assert "large values" in failure(lambda x: 2 * x.clamp(-99, 99), (x,), reference=double, probes=["values"])


@pytest.mark.simulator
def test_a_saturating_chip_is_not_asked_for_a_nan_that_an_operator_writes_in_place(monkeypatch, capsys):
    def normalise(x, mean, variance):
        return torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)[0]

    monkeypatch.setattr(state.switches, "saturate", True)
    monkeypatch.setattr(backend(), "saturates", lambda: True)
    args = torch.randn(4, 3).half(), torch.zeros(3).half(), torch.ones(3).half()
    nt.assert_parity(normalise, args, probes="sizes: one")  # the variance of one row is NaN
    assert "it leaves the range of fp16" in capsys.readouterr().err


def test_tied_dimensions_change_together():
    shapes = set()

    def product(a, b, bias):
        shapes.add((*a.shape, *b.shape, *bias.shape))
        return a @ b + bias

    tensors = torch.randn(8, 8), torch.randn(8, 8), torch.randn(8)
    nt.assert_parity(product, tensors, reference=lambda a, b, bias: torch.addmm(bias, a, b), probes=["sizes"])
    assert [shape for shape in shapes if 0 in shape] == [(0, 8, 8, 8, 8)]
    for size in (1, 15, 17, 31, 33, 192):
        assert {(size, 8, 8, 8, 8), (8, size, size, 8, 8), (8, 8, 8, size, size)} < shapes


def test_attention_keeps_keys_and_values_equally_long():
    def attention(q, k, v):
        assert k.shape[-2] == v.shape[-2]
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    tensors = [torch.randn(3, 2, 6, 8, requires_grad=True) for _ in range(3)]
    nt.assert_parity(attention, tensors, reference=F.scaled_dot_product_attention, probes=["sizes"])


def test_results_beyond_the_dtype_may_overflow_in_any_order():
    def in_halves(x, w):
        return (x[:, :8] @ w[:8] + x[:, 8:] @ w[8:]).relu()

    tensors = [torch.randn(16, 16).half().requires_grad_() for _ in range(2)]
    nt.assert_parity(in_halves, tensors, reference=lambda x, w: (x @ w).relu(), probes=["values"])


def test_an_operator_that_trusts_its_shapes_is_not_given_wrong_ones():
    def normalise(x, mean, variance):
        return torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)[0]

    shapes = set()

    def kernel(x, mean, variance):
        shapes.add((x.shape[1], len(mean), len(variance)))
        return (
            F.batch_norm(x, mean, variance, training=True) if len(x) > 1 and x.numel() else normalise(x, mean, variance)
        )

    nt.assert_parity(kernel, (torch.randn(40, 3), torch.zeros(3), torch.ones(3)), reference=normalise, probes=["sizes"])
    assert (17, 17, 17) in shapes and all(len(set(sizes)) == 1 for sizes in shapes)


def test_an_empty_reduction_may_give_anything_and_variants_do_not_warn(recwarn):
    x = torch.randn(4, 8)
    nt.assert_parity(
        lambda x: x.var(-1).nan_to_num() if not x.numel() else x.var(-1),
        (x,),
        reference=lambda x: x.var(-1),
        probes=["sizes"],
    )
    assert not recwarn.list


def test_values_that_overflow_the_reference_in_16_bits_are_still_judged(capsys):
    def reference(x):
        return (x * 1.5).softmax(-1)

    x = torch.rand(4, 8).half()
    nt.assert_parity(lambda x: reference(x.float()).to(x.dtype), (x,), reference=reference, probes=["values"])
    with pytest.raises(nt.MismatchError, match="very large values"):
        nt.assert_parity(lambda x: reference(x), (x,), reference=reference, probes=["values"])
    nt.assert_parity(reference, (x,), probes=["values"])
    assert "fails on the CPU too, in the device's dtype: very large values" in capsys.readouterr().err


def test_huge_integers_are_not_used_as_sizes(capsys):
    nt.assert_parity(torch.bincount, (torch.arange(6),), probes="all")
    assert "as sizes: integers past 2^24" in capsys.readouterr().err


def test_a_large_input_is_cut_for_most_variants():
    sizes = []
    kernel, x = lambda x: sizes.append(x.numel()) or x * 2, torch.randn(512, 260)
    nt.assert_parity(kernel, (x,), reference=double, probes=["sizes", "layouts"])
    assert sizes.count(x.numel()) == 2 and len(sizes) > 15


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_correct_modules_and_formulas_pass_every_probe(dtype):
    x = torch.randn(4, 16).to(dtype).requires_grad_()
    layers = [nn.Linear(16, 16), nn.GELU("tanh"), nn.LayerNorm(16), nn.Linear(16, 4), nn.LayerNorm(4)]
    nt.assert_parity(nn.Sequential(*layers).to(dtype), (x,), probes="all")
    by_logarithms = in_fp32(lambda x: (x - x.logsumexp(-1, True)).exp())
    nt.assert_parity(by_logarithms, (x,), reference=lambda x: x.softmax(-1), probes="all")
    nt.assert_parity(lambda x: (x.sum(), x.exp()), (x,), probes="all")
    nt.assert_parity(F.cross_entropy, (x, torch.tensor([0, 3, 1, 2])), probes="all")
