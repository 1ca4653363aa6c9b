"""Verdicts at the very limit, and where only one chunk or one element decides them."""

import pytest
import torch

import npu_testkit as nt
from npu_testkit import standards
from npu_testkit._compare.arrays import CHUNK
from tests.compare.test_default_standard import passes


def wide(*values):
    return torch.tensor(values, dtype=torch.float64)


def ones_but_first(value, size=CHUNK + 9, dtype=torch.float32):
    made = torch.ones(size, dtype=dtype)
    made[0] = value
    return made


STRICT_RULES = [
    standards.default(),
    standards.exact(),
    standards.allclose(),
    standards.ulp(),
    standards.mere_mare(),
    standards.mixed_tolerance(),
    standards.relative_rms(1e-3),
    standards.cosine(1 - 1e-6),
    standards.three_way(),
    standards.no_worse_than_baseline(),
]


@pytest.mark.parametrize("standard", STRICT_RULES, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_clean_chunk_does_not_hide_a_wrong_one(standard, dtype):
    wrong, right = ones_but_first(3, dtype=dtype), ones_but_first(1, dtype=dtype)
    assert not passes(wrong, right, standard=standard, baseline=right)
    assert not passes(wrong.flip(0), right, standard=standard, baseline=right)


@pytest.mark.parametrize(
    ("standard", "error", "used"),
    [
        (standards.default(), 2**-14, 4 / 9),
        (standards.exact(), 0, 0),
        (standards.allclose(0, 0.5), 0.125, 0.25),
        (standards.ulp(8), 2**-22, 0.25),
        (standards.allclose(0, 0.01, outliers=4 / CHUNK, outlier_atol=1), 0.125, 0.25),
        (standards.allclose(0, 0.01, outliers=4 / CHUNK, outlier_atol=0.25), 0.125, 0.5),
        (standards.mere_mare(0.1), 0.125, 0.125),
        (standards.mixed_tolerance(), 2**-8, 2**-8 / 0.01),
    ],
)
def test_the_share_of_the_limit_is_that_of_the_worst_chunk(standard, error, used):
    comparison = nt.compare(ones_but_first(1 + error), ones_but_first(1), standard=standard)
    assert comparison.passed
    assert comparison.limit_used == pytest.approx(used, rel=1e-3)


def test_exactly_at_a_limit_passes():
    assert passes(wide(1.5), wide(1), rtol=0.25, atol=0.25)
    assert passes(wide(1.5, 2), wide(1, 1), standard=standards.allclose(0, 0.5, outliers=0.5, outlier_atol=1))
    assert passes(wide(1.5), wide(1), standard=standards.relative_rms(0.5))
    assert passes(torch.tensor([1 + 2**-23]), torch.ones(1), standard=standards.ulp())


def test_a_wide_reference_is_not_rounded_where_that_would_decide():
    assert not passes(torch.ones(1), wide(1 + 1e-8), rtol=1e-9, atol=1e-9)
    assert not passes(torch.tensor([2.0**-149]), wide(1.4 * 2**-149), rtol=0.1, atol=2.0**-151)
    assert not passes(torch.ones(1), wide(1 + 2**-16 + 2**-26), rtol=2**-16, atol=1e-30)


def test_one_step_is_not_waved_through_a_tighter_tolerance():
    assert not passes(torch.tensor([1 + 2**-10]).half(), torch.ones(1).half(), rtol=1e-4, atol=1e-4)
    assert not passes(torch.tensor([2**-23]).half(), torch.tensor([2**-24]).half(), rtol=0.01, atol=0)


def test_the_narrowest_floats():
    e4m3 = torch.tensor([1.0, 1.0, 1.0, 2**-6]).to(torch.float8_e4m3fn)
    assert passes(e4m3, wide(1, 1, 1, 0))
    assert not passes(e4m3, wide(1, 1, 1, -(2**-7)))
    assert not passes(e4m3, wide(1, 1, 1.01, 2**-6), standard=standards.allclose())
    if hasattr(torch, "float8_e8m0fnu"):
        assert not passes(torch.ones(1).to(torch.float8_e8m0fnu), wide(2))


def test_the_defaults_for_large_and_small_values():
    assert not passes(wide(1, 1, 1, 1, 1e3 * (1 + 2**-35)), wide(1, 1, 1, 1, 1e3))
    assert passes(wide(1, 1, 1, 1, 1e3 * (1 + 2**-37)), wide(1, 1, 1, 1, 1e3))
    assert not passes(torch.tensor([1, 1.5e-5]).bfloat16(), wide(1, 0), standard=standards.allclose())


class TestBaseline:
    expected = torch.ones(1000, dtype=torch.float64)

    def test_the_error_as_a_whole_is_bounded_though_each_element_is_within_the_peak(self):
        baseline = self.expected + 0.001
        baseline[::10] += 0.009
        comparison = nt.compare(self.expected + 0.02, self.expected, baseline=baseline)
        assert "as a whole" in comparison.failures[0].problem
        assert nt.compare(self.expected + 0.01, self.expected, baseline=baseline).limit_used == pytest.approx(
            0.72, 0.02
        )

    @pytest.mark.parametrize(
        ("freak", "error", "wanted"), [(0.03, 0.02, True), (0.03, 0.03, False), (0.04, 0.01, False)]
    )
    def test_a_rare_large_error_raises_the_peak_only_a_little(self, freak, error, wanted):
        actual, baseline = self.expected.clone(), self.expected + 0.001
        baseline[0], actual[1] = 1 + freak, 1 + error
        assert passes(actual, self.expected, baseline=baseline) == wanted

    def test_an_exact_baseline_rescues_nothing(self):
        assert not passes(torch.full((9,), 1.0001), torch.ones(9), baseline=torch.ones(9))

    def test_two_elements_share_their_noise_and_one_has_only_its_own(self):
        assert passes(wide(1.1, 1.3), wide(1, 1), baseline=wide(1.1, 1.01))
        assert not passes(wide(1, 0.1), wide(1, 0), baseline=wide(1.1, 0))
        assert not passes(wide(1, 1e-3, 0), wide(1, 0, 0), baseline=wide(1.1, 0, 0))

    def test_infinite_errors_do_not_count_as_noise(self):
        inf = float("inf")
        assert not passes(wide(inf, inf, inf, 5, 1), wide(1, 1, 1, 1, 1), baseline=wide(inf, inf, inf, 1.01, 1.01))

    def test_errors_in_a_minority_do_not_spread_to_the_exact_majority(self):
        assert not passes(wide(9, 9, 9, 9, 9.1), wide(*[9] * 5), baseline=wide(9.1, 9.1, 9, 9, 9))

    def test_a_small_error_in_all_is_not_rescued_by_a_better_baseline(self):
        assert not passes(torch.full((9,), 1.0001), torch.ones(9), baseline=torch.full((9,), 1.000001))
