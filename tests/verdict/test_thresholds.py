"""Each threshold of the judge, from both sides. The figures are written out, so that changing one fails here."""

import pytest
import torch
from npu_testkit._verdict.systematic import common_error
from npu_testkit._verdict.value import Miss, Value

import npu_testkit as nt
from npu_testkit._compare.limits import typical_magnitudes
from npu_testkit._verdict.choices import Choice
from npu_testkit._verdict.measures import deviation, is_gross, limits, relative_errors
from npu_testkit._verdict.thresholds import rounding
from tests.parity.kernels import with_backward
from tests.verdict.verdicts import allowances_used, draw, heard, in_fp32, parity

SIDES = pytest.mark.parametrize(("margin", "within"), [(0.85, True), (1.15, False)], ids=["within", "beyond"])
BF16 = 2.0**-8


def signs(like):
    return (torch.arange(like.numel()).view(like.shape) * 7919 % 13 % 2 * 2 - 1).to(like.device)


def miss_with(errors, truth, noise=0.0):
    miss = Miss(Value("x", truth.float(), truth.double()), nt.standards.default())
    miss.errors, miss.noise = errors.double(), torch.full(truth.shape, noise, dtype=torch.float64)
    return miss


def test_a_rounding():
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.complex64, torch.float8_e4m3fn, torch.int32
    assert list(map(rounding, dtypes)) == [2**-11, 2**-8, 2**-22, 2**-22, 0, 0]


@SIDES
def test_gross(margin, within):
    truth = draw(400, 64).double()
    one_row = torch.zeros_like(truth).index_copy(0, torch.tensor([7]), truth[7:8])
    masked = truth.masked_fill(torch.arange(64) >= 6, -1000)
    assert is_gross(*relative_errors(truth * 0.1 * margin, truth)) != within
    assert is_gross(*relative_errors(one_row * 0.5 * margin, truth)) != within
    assert (relative_errors((masked * (masked > -1000)) * 0.1 * margin, masked)[0] < 0.1) == within


@pytest.mark.parametrize(("size", "counts"), [(28, True), (40, False)])
def test_what_is_taken_for_a_mask(size, counts):
    truth = torch.ones(1000, dtype=torch.float64).index_fill(0, torch.arange(50), size) * signs(torch.ones(1000))
    whole, _ = relative_errors(truth * (truth.abs() == 1) * 0.05, truth)
    assert (whole < 0.049) == counts


@SIDES
def test_a_common_factor(margin, within):
    truth = draw(64, 64)
    assert (common_error((truth * (1 + 2 * BF16 * margin)).bfloat16(), truth)[0] <= 1) == within
    assert (common_error(truth * (1 + 2**-10 * margin), truth.double())[0] <= 1) == within


@SIDES
def test_a_common_offset(margin, within):
    truth = draw(64, 64)
    offset = 1.5 * BF16 * margin * (truth.abs() + truth.abs().quantile(0.75))
    assert (common_error((truth + offset).bfloat16(), truth)[0] <= 1) == within


@SIDES
def test_the_common_factor_that_perturbed_runs_show(margin, within):
    truth = draw(64, 64)
    assert (
        common_error(
            (truth * (1 + 3 * (0.01**2 - (1.5 * BF16) ** 2) ** 0.5 * margin)).bfloat16(),
            truth,
            [truth * 1.01, truth * 0.99],
        )[0]
        <= 1
    ) == within


@SIDES
def test_the_chance_in_a_median(margin, within):
    truth, spread = torch.linspace(1, 1.5, 31), 0.02
    scatter = torch.special.ndtri((torch.arange(31) * 12 % 31 + 0.5) / 31) * spread
    chance = 5 * 1.253 * spread / 31**0.5
    assert (common_error(truth * (1 + scatter + chance * margin), truth.double())[0] <= 1) == within


@pytest.mark.parametrize(("count", "seen"), [(15, False), (16, True)])
def test_the_fewest_elements_with_a_common_factor(count, seen):
    truth = torch.linspace(1, 1.5, count)
    assert (common_error((truth * 1.03).bfloat16(), truth)[0] > 1) == seen


@SIDES
def test_a_change_in_place(margin, within):
    def kernel(p):
        return p.add_(torch.where(torch.arange(64, device=p.device) == 3, 2.0**-16 + 4 * 2.0**-22 * margin, 2.0**-16))

    result = parity(kernel, torch.ones(64), reference=lambda p: p.add_(2.0**-16), allowances=())
    assert result == ("passes" if within else "fails")


@SIDES
def test_noise(margin, within):
    truth = draw(100, 100)
    one = torch.zeros(100, 100).index_put((torch.tensor(3), torch.tensor(4)), torch.tensor(8 * 0.01 * margin))
    assert miss_with(one, truth, noise=0.01).fits() == within
    assert miss_with(signs(truth) * 2 * 0.01 * margin, truth, noise=0.01).fits() == within


def test_the_estimate_of_noise_is_local():
    moves = draw(64, 256).double() * torch.where(torch.arange(64) == 5, 100, 1)[:, None]
    estimate = deviation(moves.square(), torch.ones_like(moves))
    assert 80 < estimate[5].median() < 150
    assert 0.9 < estimate[40:].median() < 1.5


@SIDES
def test_the_uncertainty_of_an_operand(margin, within):
    operand = torch.ones(4, 32)
    uncertainty = Choice(0, "floor", 0, operand, moves=[operand * 0.005] * 2).uncertainty(torch.bfloat16)
    estimate = 0.005 / 0.822**2
    assert bool((uncertainty > (4 * estimate + 2 * BF16) * margin).all()) == within
    assert Choice(0, "floor", 0, operand, moves=[operand * 0]).uncertainty(torch.bfloat16) is None
    assert Choice(0, "floor", 0, operand, moves=[operand * 9]).uncertainty(torch.bfloat16).max() == pytest.approx(0.2)


@SIDES
def test_how_far_a_flip_may_move_a_result(margin, within):
    x = torch.tensor([0.3 * 3 + 1e-8, 0.45, 1.0])
    error = torch.tensor([2 * margin, 0, 0])
    result = parity(
        lambda x: (x.cpu().double() / 0.3).floor().add(error).to(x), x, reference=lambda x: (x / 0.3).floor()
    )
    assert result == ("passes" if within else "fails")


@pytest.mark.parametrize(("distance", "expected"), [(2.0**-22, "passes"), (2.0**-17, "fails")])
def test_how_near_a_subgradient_is_taken(distance, expected):
    kernel = with_backward(lambda x: x.clamp(min=1), lambda gradient, x: gradient * 0)
    x = torch.tensor([1 + distance], requires_grad=True)
    assert parity(kernel, x, reference=lambda x: x.clamp(min=1), allowances=["subgradients"]) == expected


@SIDES
def test_the_smallest_jump_of_a_gradient(margin, within):
    slope = 1 + 2 * 2.0**-10 / margin
    kernel = with_backward(lambda x: x * 1, lambda gradient, x: gradient * slope)
    options = {"reference": lambda x: torch.where(x > 0, x * slope, x), "allowances": ["subgradients"]}
    assert parity(kernel, torch.zeros(1, requires_grad=True), **options) == ("passes" if within else "fails")


@SIDES
def test_how_well_shares_must_add_up(margin, within):
    total = 1 - 8 * 2.0**-11 * margin
    kernel = with_backward(torch.amax, lambda gradient, x: gradient * x.new_tensor([0.25, total - 0.25]))
    assert parity(kernel, torch.ones(2, requires_grad=True), reference=torch.amax) == ("passes" if within else "fails")


@pytest.mark.parametrize(
    ("count", "excess", "expected"), [(5, 7, "passes"), (5, 9, "fails"), (90, 1.3, "passes"), (110, 1.3, "fails")]
)
def test_what_an_unfused_kernel_may_miss_by(count, excess, expected):
    x = (torch.rand(1000) + 1).half()
    errors = signs(x) * (torch.arange(1000) * 7 % 1000 < count) * excess * limits(x.float(), x.dtype)

    def kernel(x):
        return (x.float() + errors.to(x.device, torch.float32) * (x.dtype == torch.float16)).to(x.dtype)

    assert parity(kernel, x, reference=torch.clone, allowances=["unfused"]) == expected


@pytest.mark.parametrize(("truth", "expected"), [(2.0**-16, "passes"), (2.0**-9, "fails")])
def test_how_small_a_cancelled_gradient_is(truth, expected):
    """The two terms of the gradient cancel but for `truth`, and the kernel errs by less than one rounding of them."""
    kernel = with_backward(lambda x: x * truth, lambda gradient, x: gradient * signs(x) * 2.0**-9)
    x = draw(16, 16, dtype=torch.bfloat16, grad=True)
    result = heard(
        nt.assert_parity, kernel, (x,), reference=lambda x: x * (1 + truth) - x, allowances=["operator_rounding"]
    )
    assert ("passes" if result.leaves[-1].passed else "fails") == expected


def test_a_hopeless_miss_is_given_up_after_a_few_runs():
    def runs_of(error):
        calls = []
        kernel, x = (lambda x: x + signs(x) * error), torch.rand(16, 16) + 1
        assert parity(kernel, x, reference=lambda x: calls.append(1) or x * 1) == "fails"
        return len(calls)

    limit = 0.5 * float(limits(torch.full((4,), 1.6), torch.float32)[0])
    assert runs_of(2.6 * limit) < 6 < 8 < runs_of(1.6 * limit)


@pytest.mark.ascend
def test_each_allowance_is_named():
    image, weight = draw(2, 16, 8, 8), draw(8, 16, 3, 3)
    assert allowances_used(torch.conv2d, image, weight) == {"hf32"}
    assert parity(torch.conv2d, image, weight, allowances=["same_as_cpu", "conditioning"]) == "fails"
    x = draw(16, 64).add(4).bfloat16()
    assert allowances_used(lambda x: x - x.mean(-1, True) * 0.99, x) <= {"same_as_cpu"}


@pytest.mark.parametrize(("elsewhere", "expected"), [(0.8 * 2.0**-8, "fails"), (1.25 * 2.0**-8, "passes")])
def test_an_error_that_stays_in_fp32_is_not_noise_if_the_kernel_is_accurate_there(elsewhere, expected):
    x = (torch.rand(2, 200) / 8 + 8).half()
    limit = limits(x.float().exp(), x.dtype).float()
    errors = signs(x) * elsewhere * limit
    errors[1, 7] = 3.2 * limit[1, 7]
    kernel = in_fp32(lambda x: x.exp() + errors.to(x.device))
    assert parity(kernel, x, reference=torch.exp) == expected


@SIDES
def test_how_light_a_row_counts(margin, within):
    truth = signs(torch.ones(16, 64)).double() * torch.where(torch.arange(16) == 3, 0, 1)[:, None]
    miss = miss_with(torch.zeros(16, 64), truth)
    errors = torch.zeros_like(truth).index_fill(0, torch.tensor(3), 0.5 / 8 * margin / 2)
    errors *= float(typical_magnitudes(truth).expand_as(truth)[3, 0])
    assert miss.is_gross(errors) != within
