"""The four properties of the default standard, its sensitivity, and the allowance that a baseline gives."""

import pytest
import torch

import npu_testkit as nt
from npu_testkit._compare.arrays import as_array
from npu_testkit._compare.scale import typical_magnitude

INF, NAN = float("inf"), float("nan")
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def passes(actual, expected, **options):
    """Return the verdict, which must be the same with the shortcuts of assert_close and without."""
    passed = nt.compare(actual, expected, **options).passed
    try:
        nt.assert_close(actual, expected, **options)
    except nt.MismatchError:
        assert not passed
    else:
        assert passed
    return passed


@each_dtype
def test_zeros_never_pass_for_a_reference_that_is_not(dtype):
    info = torch.finfo(dtype)
    step = info.smallest_normal * info.eps
    for size in (1.0, 1e-4, info.smallest_normal, 5 * step, step):
        lone = torch.zeros(50_000, dtype=torch.float64)
        lone[12_345] = size
        for expected in (torch.full((9,), size, dtype=torch.float64), normal(99).sign() * size, lone):
            assert not passes(torch.zeros_like(expected, dtype=dtype), expected.to(dtype))
            assert not passes(torch.zeros_like(expected, dtype=dtype), expected * 1e-60)
    assert passes(torch.zeros(3, dtype=dtype), torch.zeros(3, dtype=dtype))


@each_dtype
def test_one_wrong_element_in_a_million_fails(dtype):
    expected = normal(1_000_000).float()
    actual = expected.to(dtype, copy=True)
    assert passes(actual, expected)
    actual[654_321] += 0.1
    (leaf,) = nt.compare(actual, expected).failures
    assert (leaf.mismatched, leaf.worst_index) == (1, (654_321,))


@each_dtype
@pytest.mark.parametrize("offset", [0, 1])
def test_a_long_matmul_passes_in_any_order(dtype, offset):
    left, right = (normal(16, 4096, seed=1) + offset).to(dtype), (normal(4096, 24, seed=2) + offset).to(dtype)
    left[:4, 2048:], right[2048:] = -left[:4, :2048], right[:2048]  # four rows cancel exactly
    expected = left.double() @ right.double()
    terms = (left.float()[:, None] * right.float().T).numpy()
    ascending = torch.from_numpy(terms).sort().values.numpy()
    sums = [torch.from_numpy(order.cumsum(-1)[..., -1]) for order in (terms, terms[..., ::-1], ascending)]
    sums.append(left.float() @ right.float())
    sums.append(sum((left[:, k : k + 512].float() @ right[k : k + 512].float()).to(dtype) for k in range(0, 4096, 512)))
    assert [passes(total.to(dtype), expected) for total in sums] == [True] * 5
    assert passes(sums[0].to(dtype), sums[1].to(dtype))
    assert not passes((left[:, 64:].float() @ right[64:].float()).to(dtype), expected)


@each_dtype
@pytest.mark.parametrize("masked", [3, 5000, 19_000, 19_998])
@pytest.mark.parametrize("mask", ["-1e4", "lowest", "-inf", "added", "largest"])
def test_a_mask_does_not_loosen_the_rest(dtype, masked, mask):
    info, expected = torch.finfo(dtype), normal(20_000)
    fills = {"-1e4": -1e4, "lowest": max(info.min, -1e9), "-inf": -INF, "largest": info.max}
    expected[:masked] = fills.get(mask, expected[:masked] - 1e4)
    actual = expected.to(dtype)
    assert passes(actual, expected)
    actual[-1] += 0.2
    assert not passes(actual, expected)


@each_dtype
@pytest.mark.parametrize(
    "values", [[6e4, 1], [-1e4, -1e4, 1], [-3e4, -3e4, 0], [5e4, 3e4, *[0] * 9], [5e4, *[0] * 9999], [500, 1, 1, 1, 1]]
)
def test_huge_values_beside_few_others(dtype, values):
    expected = torch.tensor(values, dtype=dtype)
    actual = expected.clone()
    actual[-1] += 0.2
    assert not passes(actual, expected)


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([1, 2, 3, 4, 5], 4),
        ([0, 0, 0, -2, INF, NAN], 2),
        ([0, 0], 0),
        ([1e5, 2e5, 3e5, 4e5, 5e5], 4e5),
        ([1e-3, 1e5, 2e5, 3e5, 4e5, 5e5], 3e5),
        ([1, 1e5, 2e5, 3e5, 4e5], 1),
        ([-1e5, -1e5], 1e5),
        ([-8000, -8000, 1], 1),
        ([-1e4, -1e4, 2000], 1e4),
        ([*[0] * 99_900, *range(1, 101)], 75),
        ([*[-1e9] * 2_000_000, *[3] * 20_000], 3),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_scale(values, wanted):
    assert typical_magnitude(as_array(torch.tensor(values, dtype=torch.float64))) == wanted


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 2e-10), (torch.float32, 2e-4), (torch.float16, 0.004), (torch.bfloat16, 0.025)]
)
@pytest.mark.parametrize("size", [1e-2, 1.0, 1e3])
def test_a_small_error_in_every_element_fails(dtype, error, size):
    for expected in (normal(2000) * size, torch.full((5,), size, dtype=torch.float64)):
        assert passes((expected * (1 + error / 8)).to(dtype), expected)
        assert not passes((expected * (1 + error)).to(dtype), expected)


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [(torch.float64, 9 * 2**-36), (torch.float32, 9 * 2**-16), (torch.float16, 2**-8), (torch.bfloat16, 2**-5)],
)
def test_the_documented_limits(dtype, limit):
    actual, expected = torch.ones(100, dtype=dtype), torch.ones(100, dtype=torch.float64)
    for share, wanted in ((0.95, True), (1.05, False)):
        one = expected.clone()
        one[0] -= share * limit
        assert passes(actual, one) == wanted
        assert passes(actual, expected - share * limit / 2) == wanted
        assert nt.compare(actual, expected - share * limit / 2).limit_used == pytest.approx(share, rel=0.03)


@each_dtype
def test_one_step_in_every_element_passes(dtype):
    for expected in (normal(300), normal(300) * torch.finfo(dtype).smallest_normal, torch.ones(3)):
        expected = expected.to(dtype)
        assert passes(torch.nextafter(expected, torch.tensor(INF, dtype=dtype)), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e5m2fnuz])
def test_fp8_gets_one_step(dtype):
    expected = torch.tensor([1.0, 2.0, 4.0]).to(dtype)
    assert passes((expected.view(torch.uint8) + 1).view(dtype), expected)
    assert not passes((expected.view(torch.uint8) + 2).view(dtype), expected)


@pytest.mark.parametrize(
    ("actual", "expected", "wanted"),
    [
        (NAN, NAN, True),
        (INF, INF, True),
        (INF, 1e5, True),
        (INF, 65_520.0, True),
        (INF, 65_519.0, False),
        (INF, -INF, False),
        (65_504.0, INF, False),
        (NAN, INF, False),
        (1.0, NAN, False),
    ],
)
def test_infinities_and_nans(actual, expected, wanted):
    assert passes(torch.tensor([1.0, actual]).half(), torch.tensor([1.0, expected])) == wanted


def test_the_ends_of_fp32():
    assert not passes(torch.tensor([3e38, 3e38]), torch.tensor([3e38, -3e38]))
    assert not passes(torch.tensor([3e38, 3.4e38]), torch.tensor([3e38, 3e38]))
    assert not passes(torch.tensor([1e-40]), torch.tensor([1.1e-40]))


class TestBaseline:
    expected = normal(20_000)

    def noisy(self, size, seed):
        return (self.expected + size * normal(20_000, seed=seed)).float()

    @pytest.mark.parametrize(("times", "wanted"), [(1, True), (3, True), (5, False), (50, False)])
    def test_a_small_multiple_of_its_error_passes(self, times, wanted):
        actual = self.noisy(0.01 * times, 1)
        assert not passes(actual, self.expected)
        assert passes(actual, self.expected, baseline=self.noisy(0.01, 2)) == wanted
        assert bool(nt.compare(actual, self.expected, baseline=self.noisy(0.01, 2)).leaves[0].allowance) == wanted

    def test_one_wrong_element_still_fails(self):
        actual = self.noisy(0.01, 1)
        actual[self.expected.abs().argmin()] += 0.25
        assert not passes(actual, self.expected, baseline=self.noisy(0.01, 2))

    @pytest.mark.parametrize("freak", [1e3, INF, NAN])
    @pytest.mark.parametrize("size", [2, 5, 20_000])
    def test_one_huge_error_allows_only_its_own_element(self, freak, size):
        baseline, actual, expected = self.noisy(1e-6, 2)[:size], self.noisy(1e-6, 1)[:size], self.expected[:size]
        baseline[0] = actual[0] = freak
        assert passes(actual, expected, baseline=baseline)
        actual[1] += 0.01
        assert not passes(actual, expected, baseline=baseline)

    def test_a_baseline_that_is_not_finite_allows_nothing_else(self):
        assert not passes(torch.tensor([5.0]), torch.tensor([1.0]), baseline=torch.tensor([INF]))

    def test_one_error_among_zeros_does_not_spread(self):
        expected = torch.tensor([0.0, 0.0, 1.0])
        assert not passes(torch.tensor([0.5, 0.0, 1.0]), expected, baseline=torch.tensor([0.0, 0.0, 9.0]))

    @pytest.mark.parametrize("filler", [0.0, -1e9, -1.001e9])
    def test_masks_and_zeros_neither_loosen_nor_tighten(self, filler):
        sides = [self.noisy(0.01, 1), self.expected.clone(), self.noisy(0.01, 2)]
        for side in sides:
            side[:15_000] = filler
        assert passes(*sides[:2], baseline=sides[2])
        sides[0][-1] += 1
        assert not passes(*sides[:2], baseline=sides[2])

    def test_a_reference_of_zeros_takes_its_scale_from_the_baseline(self):
        noise = normal(2, 200_000).float() * 1e-7
        assert "no scale" in str(nt.compare(noise[0], torch.zeros(200_000)))
        assert passes(noise[0], torch.zeros(200_000), baseline=noise[1])
        assert not passes(noise[0] * 10, torch.zeros(200_000), baseline=noise[1])

    def test_an_underflow_that_the_baseline_shares(self):
        assert passes(torch.zeros(4).half(), torch.full((4,), 1e-10), baseline=torch.zeros(4).half())
        assert not passes(torch.zeros(4).half(), torch.full((4,), 2.0**-24), baseline=torch.full((4,), 2.0**-24))

    def test_it_follows_the_structure_and_spares_no_integer(self):
        actual, baseline = self.noisy(0.01, 1), self.noisy(0.01, 2)
        assert passes({"a": [actual]}, {"a": [self.expected]}, baseline={"a": [baseline]}, rtol=0, atol=0)
        assert passes(actual, self.expected, baseline=baseline, standard=nt.standards.relative_rms(1e-6))
        assert not passes([actual], [self.expected], baseline=[None])
        assert not passes(torch.tensor([2]), torch.tensor([1]), baseline=torch.tensor([2]))

    @pytest.mark.parametrize("baseline", [[torch.ones(3)], torch.ones(()), [None, None], ["text"]])
    def test_another_structure_is_a_misuse(self, baseline):
        with pytest.raises(ValueError, match="baseline"):
            nt.compare([torch.ones(2)], [torch.ones(2)], baseline=baseline)
