"""The truth is the reference in higher precision, however the reference is written."""

import itertools

import pytest
import torch
from torch.nn import functional

import npu_testkit as nt
from tests.verdict.verdicts import DTYPES, HALVES, Ported, allowances_used, draw, heard, in_fp32, parity, verdict


def variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


def running_sum(x):
    return torch.stack(list(itertools.accumulate(x)))


def floored_norm(x):
    return x * (x.square().mean(-1, True) + torch.finfo(x.dtype).eps).rsqrt()


RUINED = {
    "squares overflow": (lambda x: x / x.square().sum(-1, True).sqrt(), lambda: draw(8, 64).mul(300).half()),
    "with a constant of the dtype": (floored_norm, lambda: draw(8, 64).mul(300).half()),
    "exp overflows": (lambda x: x.exp().sum(-1).log(), lambda: draw(32, 64).add(12).half()),
    "squares underflow": (lambda x: x.square().sum(-1).sqrt(), lambda: draw(32, 64).mul(5e-5).half()),
    "moments cancel": (variance, lambda: draw(32, 256).add(50).bfloat16()),
    "moments cancel in fp32": (variance, lambda: draw(32, 256).add(1e4)),
    "a sum stalls": (running_sum, lambda: torch.rand(800, 16).bfloat16()),
}


@pytest.mark.parametrize(("formula", "make"), RUINED.values(), ids=RUINED)
def test_a_reference_that_is_ruined_at_the_devices_dtype(formula, make):
    x = make()

    def right(x):
        return formula(x.cpu().double()).to(x.dtype).to(x.device)

    def written_out(x):
        return formula(x)

    assert parity(right, x, reference=formula) == "passes"
    assert parity(lambda x: right(x) * 0, x, reference=formula) == "fails"
    assert parity(lambda x: right(x) * 0.9, x, reference=formula) == "fails"
    assert parity(written_out, x, reference=formula) == "fails"
    assert parity(formula, x) == "fails"


def test_the_failure_says_how_far_both_sides_are():
    formula, make = RUINED["squares overflow"]
    with pytest.raises(nt.MismatchError, match=r"the device is 100% from .* and the CPU at the same dtype 100%"):
        nt.assert_parity(formula, make())
    with pytest.raises(nt.MismatchError, match=r"standards\.same_dtype\(\)"):
        nt.assert_parity(lambda x: formula(x), make(), reference=formula)


def test_the_cpu_at_the_same_dtype_can_be_asked_for_by_name():
    formula, x = variance, draw(32, 256).add(50).bfloat16().requires_grad_()
    options = {"reference": formula, "standard": nt.standards.same_dtype()}
    assert parity(lambda x: formula(x), x, **options) == "passes"
    assert parity(in_fp32(formula), x, **options) == "fails"


@HALVES
def test_noise_as_large_as_a_careless_references_is_no_excuse(dtype):
    x = draw(64, 256).add(6).to(dtype)
    error = (variance(x).float() - variance(x.float())).square().mean().sqrt()

    def noisy(x):
        return (variance(x.float()) + error.item() * (torch.arange(64, device=x.device) % 2 * 2 - 1)).to(x.dtype)

    assert [parity(noisy, x, reference=each) for each in (variance, in_fp32(variance))] == ["fails"] * 2


@HALVES
@pytest.mark.parametrize("floor", [lambda form: form.min, lambda form: form.min / 2])
def test_a_mask_of_the_dtypes_own_minimum(dtype, floor):
    def masked(x):
        return (x * 0.3).masked_fill(x < 0, floor(torch.finfo(x.dtype)))

    x = draw(16, 32, dtype=dtype)
    assert parity(lambda x: masked(x), x, reference=masked) == "passes"
    assert parity(lambda x: masked(x * 1.03), x, reference=masked) == "fails"


@DTYPES
def test_results_that_are_zero_whatever_the_input(dtype):
    x = draw(32, 100, dtype=dtype)
    options = {"reference": lambda x: (x - x.mean(-1, True)).sum(-1)}
    assert allowances_used(lambda x: (x - x.flip(-1).sum(-1, True) * 0.01).sum(-1), x, **options) == {
        "operator_rounding"
    }
    assert parity(lambda x: (x - x[:, 1:].mean(-1, True)).sum(-1), x, **options) == "fails"


@DTYPES
def test_the_gradient_of_attention_over_one_key(dtype):
    def normalised_last(q, k, v):
        weights = (q @ k.mT / 4 - 1).exp()
        return weights @ v / weights.sum(-1, True)

    q, k, v = (draw(2, rows, 16, dtype=dtype, grad=True) for rows in (16, 1, 1))
    assert parity(normalised_last, q, k, v, reference=functional.scaled_dot_product_attention) == "passes"
    assert parity(lambda q, k, v: v + (q - q.detach()) / 4, q, k, v, reference=normalised_last) == "fails"


@DTYPES
def test_a_gradient_that_holds_only_the_truths_rounding_counts_as_zero(dtype):
    def scaled(x, w, share=0):
        return x * (w.exp() * (-w).exp()).float().to(x.dtype) + share * (w - w.detach())

    x, w = (draw(32, 16, dtype=dtype, grad=True) for _ in range(2))
    assert parity(lambda x, w: x + 0 * w, x, w, reference=scaled) == "passes"
    assert parity(lambda x, w: scaled(x, w, 0.2), x, w, reference=scaled) == "fails"


def test_a_tiny_gradient_beside_a_large_one_is_held_to_its_own_scale():
    x, w = (draw(32, 16, dtype=torch.bfloat16, grad=True) for _ in range(2))
    assert parity(lambda x, w: x + 1.2e-8 * w.exp(), x, w, reference=lambda x, w: x + 1e-8 * w.exp()) == "fails"


def test_an_ill_conditioned_input_excuses_no_gross_error():
    x = draw(16, 64).mul(2000).bfloat16()
    result = heard(nt.assert_parity, lambda x: (x.float() + 1).sin().to(x.dtype), (x,), reference=torch.sin)
    assert not result.passed
    assert parity(in_fp32(torch.sin), x, reference=torch.sin) == "passes"


@HALVES
def test_a_wider_result_is_held_to_its_own_dtype(dtype):
    x, options = draw(32, 300, dtype=dtype), {"reference": lambda x: (x.float() * 0.3).sum(-1)}
    assert allowances_used(lambda x: (x * 0.3).float().sum(-1), x, **options) == {"conditioning"}
    assert parity(lambda x: (x.float() * 0.3).sum(-1) + 1e-3, x, **options) == "fails"


@HALVES
@pytest.mark.parametrize(("rounded", "outcome"), [("terms", "passes"), ("sum", "fails")])
def test_a_wider_result_must_be_better_than_a_narrow_one(dtype, rounded, outcome):
    def kernel(x):
        terms = x.float().exp()
        total = terms.to(dtype).float().sum(-1).log() if rounded == "terms" else terms.sum(-1).log().to(dtype).float()
        return total - x[:, 0]

    inputs = [(torch.rand(32, 300) * 4).to(dtype) for _ in range(6)]
    assert {parity(kernel, x, reference=lambda x: x.float().logsumexp(-1) - x[:, 0]) for x in inputs} == {outcome}


def test_a_leaf_keeps_its_real_error_and_names_its_allowance():
    x = torch.tensor([-1.0, 0, 2], requires_grad=True)
    result = heard(nt.assert_parity, lambda x: torch.where(x >= 0, x, 0), (x,), reference=torch.relu)
    output, gradient = result.leaves
    assert (output.allowance, gradient.allowance, gradient.passed) == (None, "subgradients", True)
    assert gradient.limit_used > 100 and gradient.max_abs_error == abs(gradient.worst_actual) > 0


def test_a_golden_says_which_allowances_it_lacks(tmp_path):
    x, options = torch.zeros(4, requires_grad=True), {"reference": nt.golden(tmp_path)(lambda x: x.relu())}
    assert parity(torch.relu, x, **options) == "passes"
    with pytest.raises(nt.MismatchError, match=r"golden.*allowances that need further runs were not tried"):
        nt.assert_parity(lambda x: torch.where(x >= 0, x, 0), x, **options)


def test_a_failure_names_the_published_rules_that_it_would_meet():
    with pytest.raises(nt.MismatchError, match=r"would meet .*dual_thousandth"):
        nt.assert_parity(lambda x: x * 1.0002, draw(64), reference=torch.clone)


@pytest.mark.simulator
def test_a_report_is_told_when_no_kernel_was_tested():
    x = draw(8)
    assert heard(nt.assert_parity, torch.nn.Linear(8, 2), (x,))._same_operators
    assert heard(nt.compare_layers, torch.nn.Linear(8, 2), (x,))._same_operators
    assert not heard(nt.assert_parity, lambda x: x * x, (x,), reference=torch.square)._same_operators


def test_a_function_that_uses_the_device_on_the_cpu_side_too():
    assert parity(lambda x: (x.to(nt.device()) * 2).to(x.device), draw(8)) == "fails"


@HALVES
@pytest.mark.parametrize("check", [nt.assert_parity, nt.compare_layers])
def test_a_careless_cpu_branch_does_not_excuse_another_formula_on_the_device(check, dtype):
    x = draw(64, 256).add(4).to(dtype)
    assert verdict(check, Ported(variance, in_fp32(lambda x: variance(x[:, :200]))), (x,), gradients=False) == "fails"


def test_one_percent_in_the_gradient_of_a_loss():
    def kernel(x, target):
        return functional.cross_entropy(x.float() * 1.01 - x.detach().float() * 0.01, target).to(x.dtype)

    args = draw(32, 100, dtype=torch.bfloat16, grad=True), torch.randint(100, (32,))
    assert parity(kernel, *args, reference=functional.cross_entropy) == "fails"


@pytest.mark.parametrize(
    "finish", [lambda y: y @ torch.eye(64, dtype=torch.float16), torch.nan_to_num], ids=["fixed dtype", "nan_to_num"]
)
def test_a_reference_that_depends_on_its_dtype_still_has_a_truth(finish):
    formula, make = RUINED["squares overflow"]
    options = {"reference": lambda x: finish(formula(x))}
    assert parity(in_fp32(formula), make(), **options) == "passes"
    assert parity(torch.zeros_like, make(), **options) == "fails"


def test_nan_to_num_keeps_the_limits_of_the_devices_dtype():
    x = torch.tensor([1, torch.inf, -torch.inf, torch.nan]).half()
    assert parity(lambda x: x.nan_to_num(), x, reference=torch.nan_to_num) == "passes"
    assert parity(lambda x: x.nan_to_num(0, 6e4), x, reference=torch.nan_to_num) == "fails"


@pytest.mark.simulator
@HALVES
@pytest.mark.parametrize("mean", [0, 3])
def test_a_port_to_fused_attention(dtype, mean):
    def fused(q, k, v, scale=1 / 8):
        return torch.ops.npu.npu_fusion_attention(q, k, v, 2, "BNSD", scale=scale)[0]

    args = [(draw(1, 2, 48, 64) + mean * draw(64)).to(dtype).requires_grad_() for _ in "qkv"]
    options = {"reference": functional.scaled_dot_product_attention}
    assert parity(fused, *args, **options) == "passes"
    assert parity(lambda q, k, v: fused(q, k, v, 1.1 / 8), *args, **options) == "fails"


def normalised_columns(x):
    return x.float() / x.float().norm(dim=0)


AFTER_A_CAST = {
    "a long sum": (lambda x: x / x.norm(dim=0), normalised_columns),
    "a constant of the dtype": (
        lambda x: x / x.norm(dim=0) + 1e3 * torch.finfo(torch.float32).eps,
        lambda x: normalised_columns(x) + 1e3 * torch.finfo(x.float().dtype).eps,
    ),
    "an operator that needs the cast": (
        lambda x: x.mean(0)[None],
        lambda x: torch.ones(1, len(x)) @ x.float() / len(x),
    ),
    "the bits": (
        lambda x: x.abs().sum(0),
        lambda x: (x.float().view(torch.int32) & (2**31 - 1)).view(torch.float32).sum(0),
    ),
}


@pytest.mark.parametrize(("formula", "reference"), AFTER_A_CAST.values(), ids=AFTER_A_CAST)
def test_a_cast_to_fp32_does_not_make_the_references_own_errors_the_truth(formula, reference):
    def kernel(factor):
        return lambda x: (formula(x.cpu().double()) * factor).float().to(x.device)

    x = draw(100_000, 8)
    verdicts = [parity(kernel(factor), x, reference=reference, gradients=False) for factor in (1, 1.0002)]
    assert verdicts == ["passes", "fails"]
