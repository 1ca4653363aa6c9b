"""Verdicts at the very limit, and where only one chunk or one element decides them."""

import numpy as np
import pytest
import torch

import npu_testkit as nt
from npu_testkit import standards
from npu_testkit._compare.arrays import CHUNK, as_array
from npu_testkit._compare.scale import typical_magnitude
from tests.allowed import accepted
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [3, CHUNK + 1])
def test_no_shortcut_takes_a_negation_for_a_match(dtype, size):
    values = torch.full((size,), 3.0, dtype=dtype)
    opposite_bits = (-values.view(torch.int16)).view(dtype) if dtype.itemsize == 2 else -values
    for other in (-values, opposite_bits):
        assert not passes(values, other)
        for check in (nt.TestCase().assertRtolEqual, nt.TestCase().assertEqual):
            with pytest.raises(nt.MismatchError):
                check(values, other)


@pytest.mark.parametrize(
    ("first", "second", "p"),
    [
        (np.ones(1, ">f2"), np.full(1, 2, ">f2"), 1e-3),
        (np.array([0x3C], "<u2").view(">f2"), np.array([0x3D], "<u2").view(">f2"), 1e-3),
        (np.array([0x3C00], "<u2").view("<f2"), np.array([0x3C00], "<u2").view(">f2"), 1e-3),
        (np.ones(1, np.float32), np.ones(1), 1e-4),
        (wide(0.5), wide(0.25 - 1e-8), 0.25),
        (wide(8), wide(6 - 1e-7), 0.25),
        (wide(6 - 1e-7), wide(8), 0.25),
        (2**70, -(2**70), 1e-4),
        (torch.ones(1).half(), torch.ones(1).half() + 2**-10, 9e-4),
    ],
)
def test_no_shortcut_clears_what_is_just_off(first, second, p):
    with pytest.raises(nt.MismatchError):
        nt.TestCase().assertRtolEqual(first, second, p, p)


@pytest.mark.parametrize(
    ("values", "p"), [([0.25], 0.25), ([1, 0, 0, 0], 0.25), ([0, 0, 0, 1, 1, 0, 0, 0], 0.25), ([0, 0.25], 0.25)]
)
def test_no_shortcut_hides_a_weak_check(values, p):
    with pytest.warns(nt.WeakCheckWarning, match="zeros"):
        nt.TestCase().assertRtolEqual(wide(*values), wide(*values), p)


def test_empty_and_meta_arrays_get_past_the_shortcut():
    with pytest.warns(nt.WeakCheckWarning, match="empty"):
        nt.TestCase().assertRtolEqual(np.ones(0), np.ones(0))
    for sides in ((torch.ones(1, device="meta"), torch.ones(1)), (torch.ones(1), torch.ones(1, device="meta"))):
        with pytest.raises(ValueError, match="no data"):
            nt.TestCase().assertRtolEqual(*sides)


def test_no_error_is_within_a_tolerance_of_zero_beside_one_that_is_not():
    assert nt.compare(wide(0, 1, 0), wide(0, 2, 0), rtol=0, atol=0).failures[0].mismatched == 1
    assert not passes(wide(0, 1), wide(0, float("inf")), rtol=0.1, atol=0)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no fp4")
def test_the_values_of_fp4():
    packed = torch.tensor([0x10, 0x32, 0x54, 0x76, 0xFE], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert passes(packed, [[0, 0.5], [1, 1.5], [2, 3], [4, 6], [-4, -6]], rtol=0, atol=0)
    assert not passes(packed, [[0, 0.5], [1, 1.5], [2, 3], [4, 6], [-4, -4.6]])


@pytest.mark.parametrize(
    ("revision", "dtype", "hf32", "cap"),
    [
        (2, torch.float32, False, 0.01),
        (2, torch.float32, True, 0.1),
        (2, torch.float16, False, 0.1),
        (2, torch.float8_e4m3fn, False, 1),
        (2, torch.float8_e5m2, False, 0.1),
        (3, torch.float32, True, 0.1),
        (3, torch.bfloat16, False, 0.1),
        (3, torch.float8_e4m3fn, False, 1),
        (3, torch.float8_e5m2, False, 1),
    ],
)
def test_the_caps_of_the_mixed_tolerance(revision, dtype, hf32, cap):
    standard, expected = standards.mixed_tolerance(revision, hf32=hf32), ones_but_first(0, 200, torch.float64)
    assert passes(ones_but_first(0.9 * cap, 200).to(dtype), expected, standard=standard)
    assert not passes(ones_but_first(1.2 * cap, 200).to(dtype), expected, standard=standard)


@pytest.mark.parametrize("size", [300, CHUNK + 9])
def test_a_tie_for_the_worst_error_takes_the_tighter_cap(size):
    expected = ones_but_first(2**20, size)
    actual = expected.clone()
    actual[[0, -1]] += 0.5
    for order in (lambda side: side, lambda side: side.flip(0)):
        assert not passes(order(actual), order(expected), standard=standards.mixed_tolerance())


@pytest.mark.parametrize(
    ("dtype", "small", "error"), [(torch.float16, 2**-11, 2**-16), (torch.bfloat16, 2**-8, 2**-16)]
)
def test_the_small_values_of_three_way(dtype, small, error):
    def judge(value, by):
        actual, expected = torch.full((3,), value, dtype=dtype), wide(*[value + by] * 3)
        return nt.compare(actual, expected, standard=standards.three_way(), baseline=expected).passed

    assert judge(small / 2, error)
    assert not judge(small / 2, 1.1 * error)
    assert not judge(small, error / 2)


def test_three_way_weighs_an_error_against_its_value():
    expected = wide(1, 100)
    assert not passes(wide(1.1, 100), expected, standard=standards.three_way(), baseline=wide(1, 100.1))


@pytest.mark.parametrize("standard", [standards.three_way("L2"), standards.no_worse_than_baseline(1.1)], ids=repr)
def test_a_rule_that_uses_the_baseline_gives_no_further_allowance(standard):
    assert not passes(wide(1.2, 1.2), wide(1, 1), standard=standard, baseline=wide(1.1, 1.1))


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([*[1e4, 2e4, 3e4] * 3, 1], 1),
        ([*[1e4, 2e4, 3e4, 4e4] * 3, 1], 3e4),
        ([*[-1e4 - i for i in range(9)], 300], 300),
        ([*[-1e4 - i for i in range(9)], 1e4, 1], 1),
        ([*[1e4] * 9, 0], 0),
        ([*[0] * 9000, 1e9, 2e9, 3e9, 1], 1),
        ([*[1e4 + i for i in range(10)], *[0] * 30], 0),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_counts_as_a_mask(values, scale):
    assert typical_magnitude(as_array(wide(*values))) == scale


def test_cosine_at_its_ends():
    assert passes(wide(0.1, 0.2, 0.7) * 3, wide(0.1, 0.2, 0.7), standard=standards.cosine(1))
    assert not passes(wide(0, 0), wide(1, 2), standard=standards.cosine(0))


def test_a_reference_with_the_same_range_or_the_same_precision_may_be_wider():
    assert passes(torch.ones(1).to(torch.float8_e4m3fnuz), torch.ones(1).to(torch.float8_e4m3fn))


def test_a_scale_is_not_taken_from_rare_huge_values_that_the_sample_missed():
    values = torch.zeros(1_000_000)
    values[1:4] = torch.tensor([1e9, 2e9, 3e9])
    assert typical_magnitude(as_array(values)) == 0
    assert typical_magnitude(as_array(wide(*[-1e9] * 3, *[5] * 2))) == 5


def test_tuned_tolerances_keep_their_rounding():
    case = nt.TestCase()
    case.assertRtolEqual(torch.tensor([100.2]), torch.tensor([100.0]).bfloat16(), prec16=0, auto_trans_dtype=True)
    case.assertRtolEqual(torch.tensor([1.3e-6, 1]), torch.tensor([1.31e-6, 1]).half(), 0, 0, True)
    with pytest.raises(nt.MismatchError):
        case.assertEqual(torch.tensor([1000.1]), np.array([1000.1]), 1e-7)
    with pytest.raises(nt.MismatchError):
        case.assertRtolEqual(torch.tensor([1 + 1e-9], dtype=torch.cdouble), torch.ones(1).cfloat(), 0, 0, True)


def test_one_of_several_integers_allowed_by_the_relative_bound_is_enough():
    first, second = ones_but_first(50_000, 10_000, torch.int64), ones_but_first(50_001, 10_000, torch.int64)
    second[1] = 2
    with accepted("outliers", "(?s)unequal integers.*first 50000, second 50001"):
        nt.TestCase().assertRtolEqual(first, second)


def test_an_infinity_beside_an_integer_is_no_outlier():
    with pytest.raises(nt.MismatchError, match="an infinity on one side is never allowed"):
        nt.TestCase().assertRtolEqual(ones_but_first(1, dtype=torch.int8), ones_but_first(torch.inf), 0.1, 0.1, True)
