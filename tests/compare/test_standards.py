"""Each rule of nt.standards on both sides of its limits."""

import pytest
import torch

import npu_testkit as nt
from npu_testkit import standards

INF, NAN = float("inf"), float("nan")
EVERY = [
    standards.default(),
    standards.allclose(),
    standards.allclose(0, 1e-3, outliers=0.5, outlier_atol=0.5),
    standards.exact(),
    standards.ulp(2, outliers=0.5),
    standards.relative_rms(0.01),
    standards.cosine(),
    standards.mere_mare(),
    standards.mixed_tolerance(2),
    standards.mixed_tolerance(3),
    standards.dual_thousandth(),
    standards.three_way("L2"),
    standards.no_worse_than_baseline(),
    standards.no_worse_than_baseline(metric="rms"),
]


@pytest.mark.parametrize("standard", EVERY, ids=repr)
@pytest.mark.parametrize(
    ("actual", "expected", "wanted"),
    [
        ([], [], True),
        ([0, 0], [0, 0], True),
        ([0, 0], [1, 1], False),
        ([1, 1, 1], [0, 0, 0], False),
        ([1, INF, -INF, NAN], [1, INF, -INF, NAN], True),
        ([1, INF], [1, 1e9], True),
        *[
            ([*[1] * 2000, a], [*[1] * 2000, g], False)
            for a, g in ((NAN, 1), (1, NAN), (INF, 0), (1, INF), (INF, -INF))
        ],
    ],
)
def test_the_corner_cases_of_every_standard(standard, actual, expected, wanted):
    actual, expected = torch.tensor(actual, dtype=torch.float16), torch.tensor(expected, dtype=torch.float32)
    baseline = expected.half() if standard._needs_baseline else None
    assert nt.compare(actual, expected, standard=standard, baseline=baseline).passed == wanted


@pytest.mark.parametrize("standard", EVERY, ids=repr)
def test_every_standard_takes_complex_numbers_and_holds_integers_exact(standard):
    for first, second in ((1 + 1j, 1 - 1j), (10**6, 10**6 + 1)):
        same = {"standard": standard, "baseline": torch.tensor([first]) if standard._needs_baseline else None}
        assert nt.compare(torch.tensor([first]), torch.tensor([first]), **same)
        assert not nt.compare(torch.tensor([second]), torch.tensor([first]), **same)


def passes(standard, error, count=1000, *, dtype=torch.float32, value=1.0, baseline=None):
    """Judge 1000 elements, `count` of which are off by `error`. The reference bears it, since it is wide enough."""
    expected = torch.full((1000,), value, dtype=torch.float64)
    actual = expected.to(dtype, copy=True)
    expected[:count] += error
    return nt.compare(actual, expected, standard=standard, baseline=baseline).passed


HALF, BF16, E4M3, E5M2 = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
LIMITS = [  # standard, largest error, options
    (standards.allclose(0.01, 0.02), 0.12 / 0.99, {"value": 10.0, "count": 1}),
    (standards.allclose(), 1.13e-5, {}),
    (standards.allclose(), 1.01e-3, {"dtype": HALF}),
    (standards.allclose(), 1.63e-2, {"dtype": BF16}),
    (standards.allclose(), 2e-7, {"dtype": torch.float64, "count": 1}),
    (standards.allclose(0, 0.01, outliers=0.002, outlier_atol=0.1), 0.1, {"count": 2}),
    (standards.allclose(0, 0.01, outliers=0.002, outlier_atol=0.1), 0.01, {"count": 3}),
    (standards.exact(), 2**-11, {"dtype": HALF, "count": 1}),
    (standards.ulp(), 2**-10, {"dtype": HALF, "count": 1}),
    (standards.ulp(3), 3 * 2**-20, {"value": 15.0}),
    (standards.ulp(), 2**-24, {"dtype": HALF, "value": 0.0}),
    (standards.ulp(outliers=0.01), 2**-7, {"dtype": BF16, "count": 11}),
    (standards.relative_rms(0.001), 0.01, {"count": 10}),
    (standards.relative_rms(0.001), 1e197, {"dtype": torch.float64, "value": 1e200}),
    (standards.cosine(1 - 1e-6), 0.002832, {"count": 500}),
    (standards.mere_mare(), 2**-13, {}),
    (standards.mere_mare(), 10 * 2**-13, {"count": 1}),
    (standards.mere_mare(), 2**-13 * 1e-7, {"value": 0.0}),
    (standards.mere_mare(hf32=True), 2**-11, {}),
    (standards.mere_mare(hf32=True), 2**-10, {"dtype": HALF}),
    (standards.mere_mare(), 1 / 127, {"dtype": BF16}),
    (standards.mere_mare(), 1 / 7, {"dtype": E4M3}),
    (standards.mere_mare(), 1 / 3, {"dtype": E5M2}),
    (standards.mere_mare(0.001), 0.001, {}),
    (standards.mixed_tolerance(), 2**-12, {"count": 11}),
    (standards.mixed_tolerance(), 0.01, {"count": 10}),
    (standards.mixed_tolerance(), 32 * 2**-10, {"count": 1, "value": 8192.0}),
    (standards.mixed_tolerance(hf32=True), 2**-9, {}),
    (standards.mixed_tolerance(), 2**-9, {"dtype": HALF}),
    (standards.mixed_tolerance(), 0.1, {"dtype": HALF, "count": 1}),
    (standards.mixed_tolerance(), 2 / 127, {"dtype": BF16}),
    (standards.mixed_tolerance(), 0.25, {"dtype": BF16, "count": 1}),
    (standards.mixed_tolerance(), 2 / 7, {"dtype": E4M3}),
    (standards.mixed_tolerance(), 2 / 3, {"dtype": E5M2}),
    (standards.mixed_tolerance(2), 2**-10 + 2**-16, {}),
    (standards.mixed_tolerance(2), 2**-16, {"value": 0.0}),
    (standards.mixed_tolerance(2, hf32=True), 3 * 2**-10, {}),
    (standards.mixed_tolerance(2), 2**-8, {"dtype": HALF}),
    (standards.mixed_tolerance(2), 2 / 63, {"dtype": BF16}),
    (standards.mixed_tolerance(2), 1.0, {"dtype": BF16, "count": 1}),
    (standards.mixed_tolerance(2), 5 / 12, {"dtype": E4M3}),
    (standards.mixed_tolerance(2), 5 / 4, {"dtype": E5M2}),
    (standards.dual_thousandth(), 1e-3, {"count": 2}),
    (standards.dual_thousandth(), 1e-3 * 2**-8, {"dtype": BF16, "value": 0.0}),
    (standards.dual_thousandth(), 1e-3 * 2**-52, {"value": 0.0}),
]


@pytest.mark.parametrize(("standard", "limit", "options"), LIMITS)
def test_both_sides_of_a_limit(standard, limit, options):
    assert passes(standard, limit * 0.99, **options)
    assert not passes(standard, limit * 1.01, **options)


@nt.allow("outliers")
def test_outliers_without_a_cap():
    assert passes(standards.dual_thousandth(), 1e9, 1)
    assert passes(standards.ulp(outliers=0.01), 1e9, 10)


@pytest.mark.parametrize("standard", [standards.dual_thousandth(), standards.ulp(outliers=0.01), standards.three_way()])
@pytest.mark.parametrize(("error", "kinds"), [(0.49, []), (0.51, ["outlier"])])
def test_a_gross_outlier_that_a_published_rule_allows_fails(standard, error, kinds):
    actual, expected = torch.ones(1000), torch.ones(1000)
    actual[0], expected[0] = error, 0
    comparison = nt.compare(actual, expected, standard=standard, baseline=expected)
    assert comparison.passed == (not kinds)
    assert [weakness.kind for weakness in comparison.weaknesses] == kinds


def against_baseline(standard, own, others, value=1.0):
    expected = torch.full((len(own),), value, dtype=torch.float64)
    actual, baseline = (expected + torch.tensor(errors, dtype=torch.float64) for errors in (own, others))
    return nt.compare(actual, expected, standard=standard, baseline=baseline).passed


@pytest.mark.parametrize(("level", "worst", "mean"), [("L0", 10, 2), ("l1", 5, 1.5), ("L2", 2, 1.2)])
@pytest.mark.parametrize(("share", "wanted"), [(0.99, True), (1.01, False)])
def test_three_way(level, worst, mean, share, wanted):
    standard, even = standards.three_way(level), [1e-3] * 1000
    assert against_baseline(standard, [1e-3 * worst * share, *even[1:]], even) == wanted
    assert against_baseline(standard, [1e-3 * mean * share] * 1000, [2e-3, 0] * 500) == wanted
    assert against_baseline(standard, [1e-3 * mean * share * 2**0.5, 0] * 500, even) == wanted


@pytest.mark.parametrize(("own", "others", "wanted"), [(2, 0, True), (3, 0, False), (6, 3, True), (7, 3, False)])
def test_three_way_counts_errors_among_small_values(own, others, wanted):
    errors = [[2**-29] * count + [2**-31] * (10 - count) for count in (own, others)]
    assert against_baseline(standards.three_way(), *errors, value=2**-15) == wanted


def test_no_worse_than_baseline():
    rule = standards.no_worse_than_baseline
    assert against_baseline(rule(), [0.5, 0.5], [0.25, 0])
    assert not against_baseline(rule(), [0.51, 0], [0.25, INF])
    assert against_baseline(rule(3, atol=0.25), [1, 0], [0.25, 0])
    assert against_baseline(rule(metric="rms", atol=0.25), [1.5, 0, 0, 0], [0.25] * 4)
    assert not against_baseline(rule(metric="rms", atol=0.25), [1.51, 0, 0, 0], [0.25] * 4)


def test_integers_follow_integer_atol_alone():
    first = torch.tensor([100, -128], dtype=torch.int8)
    assert "integer_atol" in str(nt.compare(first, first + 1, rtol=0.5, atol=5))
    assert nt.compare(first, first + 1, standard=standards.allclose(integer_atol=1))
    assert not nt.compare(first, first - 1, standard=standards.allclose(integer_atol=1))


def test_a_published_rule_that_zeros_would_meet_warns():
    small = torch.full((1000,), 1e-4).half()
    with pytest.warns(nt.WeakCheckWarning, match="zeros"):
        nt.assert_close(small, small.clone(), standard=standards.mixed_tolerance())


def test_a_standard_without_arguments_may_be_given_bare():
    assert not nt.compare(torch.tensor(1.0), torch.tensor(1.0000001), standard=standards.exact)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: standards.allclose(rtol=0.1), "without atol"),
        (lambda: standards.allclose(outliers=0.1), "outlier_atol"),
        (lambda: standards.ulp(outliers=1), "outliers must be at least 0 and below 1"),
        (lambda: standards.cosine(1.5), "at most 1"),
        (lambda: standards.mere_mare(0), "above 0"),
        (lambda: standards.mixed_tolerance(1), "mere_mare"),
        (lambda: standards.three_way("L3"), "L0, L1, L2"),
        (lambda: standards.no_worse_than_baseline(metric="mean"), "max, rms"),
        (lambda: nt.compare([1.0], [1.5], standard=standards.three_way()), r"needs baseline= for \[0\]"),
        (lambda: passes(standards.three_way(), 0, dtype=E4M3, baseline=torch.ones(1000)), "no figures for float8"),
    ],
)
def test_misuse(make, text):
    with pytest.raises(ValueError, match=text):
        make()
