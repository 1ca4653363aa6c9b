"""A case on each side of each threshold. The limits of the standards themselves are tested with those standards."""

import warnings

import pytest
import torch

import npu_testkit as nt
from npu_testkit._base import walker
from npu_testkit._base.walker import DEEPEST
from npu_testkit._compare.limits import typical_magnitudes
from tests.compare.test_default_standard import normal, passes


def wide(values):
    return torch.as_tensor(values, dtype=torch.float64)


def scale_of_last(values):
    return typical_magnitudes(wide(values)).flatten()[-1].item()


def rows(*sizes, length=8):
    return wide(sizes)[:, None].expand(-1, length)


def two_signs(size, count):
    return [[1] * 16] * 19 + [[size, -size] * count + [1] * (16 - 2 * count)]


def far_apart(count):
    return [1e4 * 3**power for power in range(count)]


def band(bottom, step, count=40):
    return [-(bottom + step * place) for place in range(count)]


# Each entry makes values from a figure. With the first figure the last value is its own scale; with the second, not.
SCALES = {
    "the upper quartile": (lambda count: [5] * count + [1] * (100 - count), 24, 26),
    "huge": (lambda size: [size, 2 * size, 1], 8200, 8180),
    "a handful of huge values": (lambda count: [*far_apart(count), 1], 4, 5),
    "a quarter of huge values": (lambda count: [*far_apart(count), *[0] * (39 - count), 1], 10, 11),
    "huge levels": (lambda count: [*far_apart(count) * 5, 1], 3, 5),
    "negative huge levels": (lambda count: [-value for value in far_apart(count)] + [1], 6, 7),
    "small levels": (lambda count: [-(9.0**power) for power in range(1, count + 1)] * 10 + [1], 3, 4),
    "the share of a mask": (lambda count: [-100] * count + [1.1] * 18 + [1] * (82 - count), 11, 9),
    "a mask stands apart": (lambda size: [-size] * 9 + [1], 8.1, 7.9),
    "the scores in a mask": (lambda spread: [*band(1000, spread / 18), 1], 31, 33),
    "heavy rows": (lambda size: rows(*[size] * 4, *[1] * 6), 2.1, 1.9),
    "the share of light rows": (lambda count: rows(*[5] * (100 - count), *[1] * count), 42, 38),
    "the fewest light rows": (lambda count: rows(5, 5, *[1] * count), 3, 2),
    "the shortest row": (lambda length: rows(5, 5, 5, 1, 1, 1, 1, length=length), 8, 7),
    "light rows are alike": (lambda size: rows(*[5] * 8, *[1 / size] * 4, *[1] * 8), 3.9, 4.1),
    "rows that cancel": (lambda size: rows(*[1e-9 * size] * 5, *[1e-9] * 5), 60_000, 70_000),
    "a row outgrows the rest": (lambda size: two_signs(size, 7), 1.9, 2.1),
    "a quarter of each sign": (lambda count: two_signs(5, count), 4, 5),
    "the smallest mask": (lambda size: [-size] * 9 + [0.01], 8.1, 7.9),
    "noise beside a positive band": (lambda size: [100] * 9 + [100 / size], 60_000, 70_000),
    "a narrow band": (lambda spread: [*band(300, spread / 19), 10], 46, 52),
}


@pytest.mark.parametrize("name", SCALES)
def test_the_scale(name):
    make, inside, outside = SCALES[name]
    for figure, wanted in ((inside, True), (outside, False)):
        last = abs(wide(make(figure)).flatten()[-1].item())
        assert (scale_of_last(make(figure)) == pytest.approx(last, abs=0)) == wanted


def test_the_gap_below_huge_values():
    assert scale_of_last([1e4, 2e4, 1e4 / 33]) == 1e4 / 33
    assert scale_of_last([1e4, 2e4, 1e4 / 31]) == 1e4


def test_the_band_of_a_mask():
    assert scale_of_last([-100] * 20 + [-76, 1, 2]) == 1
    assert scale_of_last([-100] * 20 + [-74, 1, 2]) == 2


@pytest.mark.parametrize(("error", "wanted"), [(0.039, True), (0.041, False)])
def test_the_multiple_of_a_baselines_error(error, wanted):
    ones = torch.ones(99, dtype=torch.float64)
    assert passes(ones + error, ones, baseline=ones + 0.01) == wanted


@pytest.mark.parametrize(("freak", "wanted"), [(0.031, True), (0.033, False)])
def test_a_freak_error_of_a_baseline(freak, wanted):
    expected = torch.ones(1000, dtype=torch.float64)
    actual, baseline = expected.clone(), expected + 0.001
    baseline[0], actual[1] = 1 + freak, 1.01
    assert passes(actual, expected, baseline=baseline) == wanted


@pytest.mark.parametrize(("error", "wanted"), [(0.0155, True), (0.0165, False)])
def test_the_peak_of_a_baseline(error, wanted):
    expected = torch.ones(50_000, dtype=torch.float64)
    actual, baseline = expected.clone(), expected + 0.001
    baseline[0], actual[1] = 1.02, 1 + error
    assert passes(actual, expected, baseline=baseline) == wanted


def one_off(error, size=2000):
    actual = torch.ones(size, dtype=torch.float64)
    actual[0] -= error
    return actual, torch.ones_like(actual)


@pytest.mark.parametrize(("error", "weak"), [(0.49, False), (0.51, True)])
def test_a_gross_outlier_of_a_published_rule(error, weak):
    assert bool(nt.compare(*one_off(error), standard=nt.standards.dual_thousandth()).weaknesses) == weak


@nt.allow("outliers")
def warns(*arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nt.TestCase().assertRtolEqual(*arguments)
    return bool(caught)


@pytest.mark.parametrize(("p", "gross"), [(5e-4, 0.01), (0.01, 0.1), (0.1, 0.5)])
def test_a_gross_outlier_of_assert_rtol_equal(p, gross):
    assert not warns(*one_off(0.98 * gross), p)
    assert warns(*one_off(1.02 * gross), p)


def test_noise_beside_zeros():
    assert not warns(wide([0, 0]), wide([0, 1.9e-6]))
    assert warns(wide([0, 0]), wide([0, 2.1e-6]))


def some_off(count, change, size=100):
    expected = normal(size) + 5
    return torch.cat(
        [change(expected[:count]), expected[count:] - 3 * normal(size - count, seed=1).abs() - 1]
    ), expected


def in_last_block(count):
    actual = torch.ones(20)
    actual[20 - count :] = torch.tensor([7.0, -3, 2, 9])[:count]
    return actual, torch.ones(20)


def noisy(dtype, error):
    signs = torch.tensor([1.0, -1.0], dtype=torch.float64).repeat(16)
    return torch.ones(32, dtype=dtype), 1 + signs * error * torch.linspace(0.5, 1, 32)


def saturated(count):
    return torch.tensor([65504.0] * count + [1.0] * (10 - count)).half(), torch.full((10,), 1e5)


def swapped(error):
    expected = wide([[0, 1], [2, 0]])
    return expected.T + error * wide([[0, 1], [0, 0]]), expected


PATTERNS = {
    "nearly all": ("factor", lambda count: some_off(count, lambda x: 2 * x), 96, 94),
    "the fit of a factor": ("factor", lambda by: some_off(100, lambda x: x * (2 + by * (x > 5.5))), 0.019, 0.021),
    "the fit of an offset": ("offset", lambda by: some_off(100, lambda x: x + 1 + by * (x > 5.5)), 0.009, 0.011),
    "most are saturated": ("saturated", saturated, 5, 4),
    "chance": ("tail_block", in_last_block, 3, 2),
    "swapped": ("transposed", swapped, 0.1, 0.11),
    "fp64 noise": ("noise", lambda steps: noisy(torch.float64, steps * 2.0**-52), 0.9 * 2**20, 1.1 * 2**20),
    "fp16 noise": ("noise", lambda steps: noisy(torch.float16, steps * 2.0**-10), 15, 17),
    "bf16 noise": ("noise", lambda steps: noisy(torch.bfloat16, steps * 2.0**-7), 3.8, 4.3),
    "noise of 11 bits": ("noise", lambda error: noisy(torch.float32, error), 0.9 * 2**-8, 1.1 * 2**-8),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name):
    pattern, make, inside, outside = PATTERNS[name]
    found = [nt.compare(*make(figure), rtol=0, atol=0).failures[0].pattern for figure in (inside, outside)]
    assert found[0] == pattern != found[1]


@pytest.mark.parametrize(("steps", "text"), [(240, "plain rounding noise"), (270, "HF32")])
def test_fp32_noise(steps, text):
    assert text in nt.compare(*noisy(torch.float32, steps * 2.0**-23), rtol=0, atol=0).failures[0].reading


@pytest.mark.parametrize(("count", "pattern"), [(3, "noise"), (4, "one_slice")])
def test_enough_elements_to_prefer_a_place_to_noise(count, pattern):
    actual = torch.ones(50, 8)
    actual[7, :count] += torch.tensor([1, -2, 3, -4])[:count] * 1e-6
    assert nt.compare(actual, torch.ones(50, 8), rtol=0, atol=0).failures[0].pattern == pattern


@pytest.mark.parametrize(("length", "leaves"), [(32, 32), (33, 1)])
def test_a_long_list_is_an_array(length, leaves):
    assert len(nt.compare([1.0] * length, [1.0] * length).leaves) == leaves


@pytest.mark.parametrize(
    "walk",
    [
        lambda value: nt.compare(value, value),
        lambda value: list(walker.leaves(value)),
        lambda value: walker.map_leaves(lambda _, leaf: leaf, value),
    ],
)
@nt.allow("unchecked")
@pytest.mark.filterwarnings("ignore::npu_testkit.WeakCheckWarning")
def test_the_deepest_nesting(walk):
    value = torch.ones(1)
    for _ in range(DEEPEST):
        value = [value]
    assert walk(value)
    with pytest.raises(ValueError, match="nested more than 150 deep"):
        walk([value])
