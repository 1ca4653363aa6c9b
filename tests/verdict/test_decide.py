"""`decide` on evidence that is written out, with each limit from both sides."""

import dataclasses

import pytest
import torch

import npu_testkit as nt
from npu_testkit._execution.case import Rules
from npu_testkit._verdict import objections
from npu_testkit._verdict.decide import decide, decide_draws
from npu_testkit._verdict.evidence import CPU_IS_WRONG, Evidence, Noise, Value
from npu_testkit._verdict.measures import relative_errors
from npu_testkit._verdict.thresholds import GROSS, GROSS_IN_A_ROW, MEASURED, rounding
from tests.verdict.verdicts import draw

SIDES = pytest.mark.parametrize(("margin", "within"), [(0.85, True), (1.15, False)], ids=["within", "beyond"])
BF16 = 2.0**-8


def signs(*shape):
    return torch.randint(2, shape).double() * 2 - 1


def noisy(actual, truth, size):
    """Return evidence in which one rounding of the inputs moves each element by `size`."""
    runs = tuple(size * signs(*truth.shape) for _ in range(6))
    return Evidence(
        Value("x", actual, truth), noise=Noise(actual.dtype, inputs=runs, operators=(torch.zeros_like(runs[0]),))
    )


def test_a_rounding():
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.complex64, torch.float8_e4m3fn, torch.int32
    assert list(map(rounding, dtypes)) == [2**-11, 2**-8, 2**-21, 2**-21, 0, 0]


@SIDES
def test_gross(margin, within):
    truth = draw(400, 64).double()
    one_row = torch.zeros_like(truth).index_copy(0, torch.tensor([7]), truth[7:8])
    masked = truth.masked_fill(torch.arange(64) >= 6, -1000)
    assert (relative_errors(truth * 0.1 * margin, truth)[0] <= GROSS) == within
    assert (relative_errors(one_row * 0.5 * margin, truth)[1] <= GROSS_IN_A_ROW) == within
    assert (relative_errors((masked * (masked > -1000)) * 0.1 * margin, masked)[0] < 0.1) == within


@SIDES
@pytest.mark.parametrize(
    ("part", "limit"),
    [((...,), 1.5), ((3,), 2.84), ((..., 3), 2.84), ((3, 3), 10)],
    ids=["whole", "row", "column", "element"],
)
def test_errors_in_units_of_the_noise(part, limit, margin, within):
    truth, errors = draw(256, 256).double(), torch.zeros(256, 256).double()
    errors[part] = (signs(256, 256) * limit * margin)[part]
    assert (objections.too_large(errors.square(), MEASURED).excess <= 1) == within
    assert decide(noisy((truth + errors * 1e-3).half(), truth, 1e-3), Rules()).passed or not within


@pytest.mark.parametrize(
    ("part", "factor", "by_sample", "problem"),
    [
        ((...,), 1.02, True, "in a sample, the device's values are 1.0"),
        ((1,), 1.2, False, "at index 1 of axis 0"),
        ((9, 5), 1.5, False, "at index 9 of axis 0"),
        ((...,), 1.0, False, ""),
    ],
    ids=["everywhere", "a row outside the sample", "an element inside it", "nowhere"],
)
def test_a_sample_can_fail_a_large_value_but_never_pass_it(part, factor, by_sample, problem):
    truth = 1 + torch.rand(4096, 256)
    actual = truth + 0.01 * draw(4096, 256)
    actual[part] *= factor
    verdict = decide(noisy(actual.bfloat16(), truth, 0.01), Rules())
    assert (verdict.passed, verdict.is_of_sample) == (factor == 1, by_sample)
    assert problem in verdict.problem


@pytest.mark.parametrize("shape", [(4096, 256), (2, 4096, 128), (2**20,)], ids=str)
def test_a_sample_holds_the_heaviest_slices_and_their_noise(shape):
    truth = torch.zeros(shape).index_fill(shape.index(max(shape)), torch.tensor([1, 2]), 5)
    evidence = Evidence(Value("x", truth.half(), truth), noise=Noise(torch.float16, inputs=(truth.double() / 4,)))
    sample = evidence.sample()
    assert sample.value.actual.numel() < truth.numel() / 7
    assert sample.value.actual.float().sum() == truth.sum()
    assert torch.equal(sample.noise.inputs[0] * 4, sample.value.truth.double())


def test_without_the_noise_only_about_one_rounding_passes():
    truth = draw(64, 64)
    actual = (truth + 0.02 * draw(64, 64)).bfloat16()
    assert decide(Evidence(Value("x", truth.bfloat16(), truth)), Rules()).passed
    assert not decide(Evidence(Value("x", actual, truth)), Rules()).passed
    assert decide(noisy(actual, truth, 0.02), Rules()).allowance == "conditioning"
    assert not decide(noisy(actual, truth, 0.02), Rules(allowances=frozenset({"ties"}))).passed
    assert not decide(noisy(actual, truth, 0.005), Rules()).passed


def test_each_column_has_its_own_noise():
    units = torch.tensor([1000.0, 1, 1000, 1000]).double()
    truth = draw(256, 4).double() * units
    errors = 0.004 * signs(256, 4)
    assert decide(noisy((truth + errors * units).half(), truth, 0.004 * units), Rules()).passed
    verdict = decide(noisy((truth + errors * 10).half(), truth, 0.004 * units), Rules())
    assert not verdict.passed and "error" in verdict.problem


@SIDES
def test_a_common_factor(margin, within):
    truth = draw(128, 128)
    verdict = decide(noisy((truth * (1 + 2 * BF16 * margin)).bfloat16(), truth, BF16 * truth.abs().double()), Rules())
    assert verdict.passed == within and ("times the reference's" in verdict.problem) != within


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: x * 1.02, "are 1.02 times"),
        (lambda x: x * 2, "are 2 times"),
        (lambda x: x.flip(0), "the error is"),
        (lambda x: x * (x > -1), "the error is"),
    ],
    ids=["2%", "double", "other rows", "some zeros"],
)
def test_a_failure_gives_the_real_factor_or_none(fault, words):
    truth = draw(64, 64).double()
    assert words in decide(noisy(fault(truth).float(), truth, 2**-21 * truth.abs()), Rules()).problem


@pytest.mark.parametrize(("direct", "words"), [(torch.trunc, "towards zero"), (torch.ceil, "up"), (torch.round, "")])
def test_directed_rounding(direct, words):
    truth = (torch.rand(4096).double() + 1) * signs(4096)
    found = objections.directed_rounding(direct(truth * 128) / 128 - truth, truth, torch.bfloat16)
    assert (found.excess > 1) == bool(words) and words in found.text


@pytest.mark.parametrize(("up", "down", "is_fault"), [(95, 5, True), (85, 15, False), (20, 0, False), (0, 30, True)])
def test_flips_on_one_side(up, down, is_fault):
    flips = torch.tensor([1.0] * up + [-1.0] * down).double()
    assert (objections.one_sided([flips], signs(up + down)).excess > 1) == is_fault


def test_the_cpus_own_error_is_allowed_unless_it_is_gross():
    truth = draw(64, 64)

    def verdict(size, **rules):
        both = (truth + size * draw(64, 64)).bfloat16()
        evidence = noisy(both, truth, 1e-3)
        return decide(dataclasses.replace(evidence, value=Value("x", both, truth, both.clone())), Rules(**rules))

    assert verdict(0.04).allowance == "same_as_cpu"
    assert not verdict(0.04, allowances=frozenset()).passed
    assert not verdict(0.3).passed and verdict(0.3).pattern == CPU_IS_WRONG


def test_noise_does_not_loosen_a_standard_that_the_cpu_meets():
    truth = draw(64, 64)
    evidence = noisy((truth + 0.02 * draw(64, 64)).bfloat16(), truth, 0.02)
    assert not decide(evidence, Rules(nt.standards.allclose(1e-2, 1e-3))).passed


@pytest.mark.parametrize("count", [1, 64])
def test_draws(count):
    on_cpu = [draw(512) for _ in range(max(count, 8))]
    assert decide_draws([draw(512) for _ in range(count)], on_cpu).passed
    assert not decide_draws([2 * draw(512) for _ in range(count)], on_cpu).passed
    assert not decide_draws([draw(512).abs() for _ in range(count)], on_cpu).passed
