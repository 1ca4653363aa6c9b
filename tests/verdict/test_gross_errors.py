"""Wrong results that an allowance, a standard or the lack of a run in higher precision could let through."""

import pytest
import torch
from torch.nn import functional

import npu_testkit as nt
from tests.allowed import accepted
from tests.verdict.verdicts import Ported, draw, in_fp32, parity, verdict

CHECKS = pytest.mark.parametrize("check", [nt.assert_parity, nt.compare_layers])


def unit(x):
    return x * x.square().mean(-1, True).rsqrt()


def overflowing(rows=slice(None), width=256):
    x = draw(32, width, dtype=torch.float16)
    x[rows, 5] = 400
    return x


@CHECKS
@pytest.mark.parametrize("width", [64, 4096])
def test_one_token_that_overflows(check, width):
    assert verdict(check, Ported(unit, unit), (overflowing(3, width),)) == "fails"
    assert parity(lambda x: unit(x), overflowing(3, width), reference=unit) == "fails"


def test_one_value_of_a_vector_that_overflows():
    def scale(x):
        return x.square().mean(-1).rsqrt()

    x = draw(500, 4096, dtype=torch.float16)
    x[3, 5] = 260
    assert parity(lambda x: scale(x), x, reference=scale) == "fails"


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: unit(x.half()),
        lambda x: unit(x) * (x.view(torch.int16 if x.itemsize == 2 else torch.int32) != 0),
        lambda x: functional.dropout(unit(x), 0.1),
    ],
    ids=["casts to fp16", "reads bits", "draws"],
)
def test_an_overflow_that_no_wider_run_can_show(reference):
    with accepted("outliers", "overflows fp16 in pow"):
        nt.assert_parity(torch.zeros_like, overflowing(), reference=reference)


@pytest.mark.parametrize("standard", [nt.standards.exact(), nt.standards.no_worse_than_baseline()], ids=repr)
def test_a_stated_standard_does_not_make_a_ruined_run_the_truth(standard):
    assert parity(torch.zeros_like, overflowing(), reference=unit, standard=standard) == "fails"


def test_a_dual_test_of_an_ill_conditioned_formula():
    x = draw(32, 64).add(300).bfloat16()
    model = Ported(lambda x: x - x.mean(-1, True), lambda x: x.mean(-1, True) - x)
    assert verdict(nt.dual_test(lambda device: model(x.to(device)))) != "passes"


def test_a_gradient_that_cancels_in_a_dual_test():
    @nt.dual_test
    def body(device):
        x, bias = draw(64, 8).half().to(device), torch.zeros(8, dtype=torch.half, device=device, requires_grad=True)
        shifted = x + bias
        centred = shifted - (shifted.mean(0) if x.is_cpu else (shifted * 0.3).sum(0) / 19.2)
        centred.backward(draw(64, 8).half().to(device))
        return bias.grad

    assert verdict(body) == "passes"


def quantizer(top, inverse=False):
    def quantize(x):
        peak = x.abs().amax(-1, True)
        return (x * (top / peak) if inverse else x / (peak / top)).round().clamp(-128, 127).to(torch.int8)

    return quantize


@pytest.mark.parametrize("standard", [None, nt.standards.integers(), nt.standards.exact()], ids=str)
@pytest.mark.parametrize("top", [126, 128])
def test_a_quantizer_whose_scale_is_a_little_off(top, standard):
    x, options = draw(16, 64, dtype=torch.bfloat16), {"reference": lambda x: quantizer(127)(x.float())}
    assert parity(lambda x: quantizer(top)(x.float()), x, standard=standard, **options) == "fails"
    assert parity(quantizer(127, inverse=True), x, standard=standard, **options) == ("fails" if standard else "passes")


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_change_beside_an_infinity(dtype):
    table, step = torch.randn(2, 16, 16, dtype=dtype).unbind()
    args = table.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(-torch.inf, dtype=dtype)), step.clone()
    assert parity(lambda p, g: p.add_(1e-5 * g), *args, reference=lambda p, g: p.sub_(1e-5 * g)) == "fails"


HEADS, COLUMNS = torch.arange(8)[:, None, None], torch.arange(136)


@pytest.mark.parametrize(
    "error",
    [0.015 * (HEADS == 3), 0.015 * (COLUMNS >= 128), 0.01 * (COLUMNS % 2), 0.01 - 0.02 * (COLUMNS % 2)],
    ids=["one head", "the tail", "odd columns", "both signs"],
)
def test_a_common_error_in_a_part_that_a_kernel_treats_apart(error):
    kernel = in_fp32(lambda x: x.tanh() * (1 + error.to(x.device)))
    assert parity(kernel, draw(2, 8, 32, 136, dtype=torch.bfloat16), reference=torch.tanh) == "fails"


@pytest.mark.parametrize(
    ("function", "make", "factor"),
    [
        (lambda x: functional.layer_norm(x, (64,)), lambda: draw(32, 64) + 30, 1.03),
        (lambda x: x.mean(0), lambda: torch.rand(1024, 64), 1.01),
    ],
    ids=["under much noise", "in nearly equal values"],
)
def test_a_common_factor_that_is_hard_to_see(function, make, factor):
    assert parity(in_fp32(lambda x: function(x) * factor), make().bfloat16(), reference=function) == "fails"


def test_autocast_allows_only_its_own_dtype():
    with torch.autocast(nt.device().type, torch.float16):
        assert parity(Ported(torch.tanh, lambda x: x.tanh().bfloat16()), draw(8, 8)) == "fails"
        assert parity(Ported(torch.tanh, lambda x: x.tanh().half()), draw(8, 8)) == "passes"


def test_a_complex_result_that_is_all_nan():
    assert parity(lambda x: torch.fft.fft(x * torch.nan), draw(4, 8)) == "warns"


@pytest.mark.parametrize(("factor", "expected"), [(3, "passes"), (4.5, "fails")])
def test_an_fp8_result(factor, expected):
    def scaled(x, factor=3):
        return (x * factor).to(torch.float8_e4m3fn)

    assert parity(lambda x: scaled(x, factor), draw(8, 8), reference=scaled) == expected


@CHECKS
@pytest.mark.parametrize("order", [1, -1])
def test_many_equal_values_share_a_gradient_in_another_way(check, order):
    forms = [lambda x: x.max(-1).values, lambda x: x.amax(-1)][::order]
    assert verdict(check, Ported(*forms), (torch.randint(3, (8, 16)).float().requires_grad_(),)) == "passes"


def test_a_sum_that_comes_out_as_exactly_zero():
    assert parity(lambda x: (x - x.mean()).sum(), draw(5, 7, grad=True)) == "passes"


def test_a_flip_reaches_the_result_through_a_later_exact_step():
    x, options = torch.tensor([1.125, 0.1, 0.7]).half(), {"reference": lambda x: (x.float() / 0.03 + 5).round().char()}
    assert parity(lambda x: (x.float() / 0.03 + 5.501).floor().char(), x, **options) == "passes"
    assert parity(lambda x: (x.float() / 0.03 + 5.7).floor().char(), x, **options) == "fails"


def test_rows_of_a_gradient_that_nearly_cancel_are_not_gross():
    args = [(torch.rand(4, 4, rows, 8) * 18 - 9).requires_grad_() for rows in (3, 6, 6)]
    assert parity(functional.scaled_dot_product_attention, *args) == "passes"
