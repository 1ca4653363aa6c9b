"""Both comparators against slow, plain statements of their rules, on seeded data that straddles limits and chunks."""

import math
import warnings

import numpy as np
import pytest
import torch

import npu_testkit as nt
from npu_testkit._compare import dtypes
from npu_testkit._compare.arrays import CHUNK, as_array
from npu_testkit._compare.diagnose.survey import Survey
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standards.linear_bound import LinearBound

SIZES = (1, 2, 7, 448, 1000, CHUNK - 1, CHUNK + 1, 4 * CHUNK + 3)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SPECIALS = (math.inf, -math.inf, math.nan, 0.0)


def draw(rng, dtype, allowance, *, specials):
    """Return two tensors that differ in a few places, chunk borders among them, by about the allowance there."""
    size = int(rng.choice(SIZES, p=[0.17] * 5 + [0.05] * 3))
    first = torch.from_numpy(rng.standard_normal(size) * 10.0 ** rng.integers(-6, 4)).to(dtype)
    borders = [0, size - 1, *(edge + side for edge in range(CHUNK, size, CHUNK) for side in (-1, 0))]
    places = np.unique(rng.choice(borders + list(rng.integers(0, size, 4)), rng.integers(1, 5)))
    shares = rng.choice([0.3, 0.99, 1.0, 1.001, 1.02, 3.0], places.size) * rng.choice([-1, 1], places.size)
    second = first.clone()
    near = first[places].double()
    second[places] = (near + torch.from_numpy(shares) * allowance(near.abs())).to(dtype)
    if specials and rng.random() < 0.3:
        for side in [(first,), (second,), (first, second)][rng.integers(3)]:
            side[places[0]] = float(rng.choice(SPECIALS))
    return first, second


def differing(first, second):
    """Return each two elements that are not the same, as Python floats."""
    places = (first != second) & ~(first.isnan() & second.isnan())
    return list(zip(first[places].tolist(), second[places].tolist(), strict=True))


def accepts(check, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nt.WeakCheckWarning)
        try:
            check(*arguments, **options)
        except nt.MismatchError:
            return False
    return True


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_allclose(dtype):
    rng, verdicts = np.random.default_rng(1), set()
    for _ in range(100):
        rtol, atol = rng.choice([0, 1e-3, 0.03]), rng.choice([0, 1e-5, 0.01])
        expected, actual = draw(rng, dtype, lambda size, r=rtol, a=atol: a + r * size, specials=True)
        off = sum(not abs(a - g) <= atol + rtol * abs(g) < math.inf for a, g in differing(actual, expected))
        (leaf,) = nt.compare(actual, expected, rtol=rtol, atol=atol).leaves
        assert (leaf.passed, leaf.mismatched or 0) == (not off, off)
        assert accepts(nt.assert_close, actual, expected, rtol=rtol, atol=atol) == (not off)
        verdicts.add(not off)
    assert verdicts == {False, True}


@pytest.mark.parametrize(
    ("dtype", "rtol", "of_scale"),
    [(torch.float16, 2**-9, 2**-9), (torch.bfloat16, 2**-6, 2**-6), (torch.float32, 2**-16, 2**-13)],
)
def test_the_default_standard(dtype, rtol, of_scale):
    rng, info, verdicts = np.random.default_rng(2), torch.finfo(dtype), set()
    for _ in range(100):
        expected, actual = draw(rng, dtype, lambda size: (rtol + 2 * of_scale) * size, specials=True)
        sizes = np.sort([*expected[expected.isfinite() & (expected != 0)].double().abs().numpy()] or [0.0])
        atol = of_scale * float(sizes[int(0.75 * (sizes.size - 1))]) + 2 * info.smallest_normal * info.eps
        shares = [abs(a - g) / (atol + rtol * abs(g)) for a, g in differing(actual, expected)]
        used = max([*shares, 2 * math.sqrt(sum(share**2 for share in shares) / expected.numel())])
        if expected.numel() > 4096 and abs(used - 1) < 0.05:  # the scale of so large an array is an estimate
            continue
        wanted = used <= 1 and not any(map(math.isnan, shares)) and bool(actual.any() or not expected.any())
        assert nt.compare(actual, expected).passed == wanted
        assert accepts(nt.assert_close, actual, expected) == wanted
        verdicts.add(wanted)
    assert verdicts == {False, True}


def tuned_rule(first, second, p):
    """The rule of assertRtolEqual, in fp64."""
    info, off = torch.finfo(first.dtype), 0
    for x, y in differing(first, second):
        if not math.isfinite(x - y):
            return False
        within = abs(x - y) <= p * max(abs(x), abs(y), 1)
        if first.dtype == torch.bfloat16:
            step = 2.0 ** math.floor(math.log2(max(min(abs(x), abs(y)), info.smallest_normal))) * info.eps
            within |= abs(x - y) <= max(step, p + p * max(abs(x), abs(y)))
        off += not within
    return off <= (0 if first.dtype == torch.bfloat16 else first.numel() * p)


def replaced_rule(first, second, p):
    """The rule of torch_npu.testing for finite floats: two counts over the whole array, in its own arithmetic."""
    if first.dtype == torch.bfloat16:
        return torch.allclose(first, second, p, p)
    x, y = first[first != second].numpy(), second[first != second].numpy()
    errors, guard = np.abs(y - x), 6e-8 if first.dtype == torch.float16 else 1e-9
    relative = errors / (np.maximum(np.abs(x), np.abs(y)) + guard)
    return min(np.sum(~(errors <= p)), np.sum(~(relative <= p))) <= first.numel() * p


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@nt.allow("outliers")
def test_assert_rtol_equal(dtype):
    rng, verdicts = np.random.default_rng(3), set()
    rounding = 4 * torch.finfo(dtype).eps + 1e-6
    for _ in range(200):
        p = float(rng.choice([1e-5, 1e-4, 1e-3, 2e-3, 0.03]))
        first, second = draw(rng, dtype, lambda size, p=p: p * size.clamp(min=1), specials=True)
        passed = accepts(nt.TestCase().assertRtolEqual, first, second, p, p)
        assert tuned_rule(first, second, p) <= passed <= tuned_rule(first, second, p * (1 + rounding) + 6e-8)
        if first.isfinite().all() and second.isfinite().all():
            assert passed or not replaced_rule(first, second, p)
        verdicts.add(passed)
    assert verdicts == {False, True}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("p", [1e-7, 1e-3, 5e-3, 0.1])
def test_no_two_nearby_16_bit_floats_that_passed_before_are_refused(dtype, p):
    codes = torch.arange(-(2**15), 2**15).short()
    for steps in (1, 2, 3, 7, 13, 150):
        first, second = codes.view(dtype), codes.roll(steps).view(dtype)
        if dtype == torch.bfloat16:
            passed = torch.isclose(first, second, p, p)
        else:
            with np.errstate(all="ignore"):
                x, y = first.numpy(), second.numpy()
                passed = (np.abs(y - x) <= p) | (np.abs(y - x) / (np.maximum(np.abs(x), np.abs(y)) + 6e-8) <= p)
        kept = torch.as_tensor(passed) & first.isfinite() & second.isfinite()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("npu_testkit._compare.standards.tuned.RtolRule._outliers", lambda *_: 0)
            assert accepts(nt.TestCase().assertRtolEqual, first[kept], second[kept], p, p)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_neighbouring_bits_that_are_no_neighbouring_numbers(dtype):
    infinity = torch.tensor(math.inf, dtype=dtype).view(torch.int16).item()
    for code in (infinity - 1, infinity, 0x7FFF, infinity + 0x7FFF, infinity + 0x8000, 0xFFFF):
        pair = torch.tensor([[code, 0x3C00], [code + 1, 0x3C00]]).short().view(dtype)
        for sides in (pair, pair.flip(0)):
            assert not accepts(nt.TestCase().assertRtolEqual, *sides)
            assert not accepts(nt.assert_close, *sides)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
@nt.allow("outliers")
def test_integers(dtype):
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, 0, 1, 2, info.max // 2, info.max - 1, info.max]
    for x in values:
        for y in values:
            first, second = np.array([x], dtype), np.array([y], dtype)
            assert accepts(nt.assert_close, first, second) == (x == y)
            assert accepts(nt.TestCase().assertEqual, first, second, 1) == (abs(x - y) <= 1)
            assert accepts(nt.TestCase().assertRtolEqual, first, second) == (abs(x - y) <= 1e-4 * max(abs(x), abs(y)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2], ids=str)
def test_rounding_is_that_of_torch(dtype):
    rng = np.random.default_rng(4)
    values = torch.from_numpy(np.ldexp(rng.integers(-(2**12), 2**12, 5000), rng.integers(-40, 8, 5000))).float()
    assert (dtypes.round_to(values.double().numpy(), dtypes.of_torch(dtype)) == values.to(dtype).double().numpy()).all()


@pytest.mark.parametrize("shape", [(), (70_001,), (3, 40_000), (9000, 5), (3, 7, 50, 70), (2, 2, 20_000, 1)], ids=str)
@pytest.mark.parametrize("share", [1e-4, 0.6])
def test_the_survey_of_a_failure(shape, share):
    rng = np.random.default_rng(5)
    expected = np.asarray(rng.standard_normal(shape), np.float32)
    noise = rng.standard_normal(shape) * np.where(rng.random(shape) < share, 1, 1e-3)
    actual = np.asarray(expected + noise, np.float32)
    actual.flat[actual.size // 2] += 1
    errors = np.abs(actual.astype(float) - expected)
    shares = errors / (0.01 + 0.01 * np.abs(expected.astype(float)))
    pair = Pair(as_array(actual), as_array(expected))
    found = Survey(pair, LinearBound(0.01, 0.01, pair.dtype))
    off = np.argwhere(shares > 1)
    assert (found.count, found.worst_position, found.worst_share) == (len(off), shares.argmax(), shares.max())
    assert (found.places.lowest, found.places.highest) == (off.min(0).tolist(), off.max(0).tolist())
    assert found.max_abs_error == errors.max()
    assert found.max_rel_error == pytest.approx((errors / np.abs(expected)).max())
    edges = found.histogram()["edges"]
    assert np.abs(found.histogram()["counts"] - np.histogram(shares, [0, *edges[1:-1], np.inf])[0]).max() <= 1
    table, drawn = np.reshape(shares, (-1, shape[-1] if shape else 1)), found.places.error_map()
    counts, worst = np.zeros_like(drawn["off"]), np.zeros_like(drawn["worst"])
    cells = tuple(
        at * n // total for at, n, total in zip(np.nonzero(table > 1), counts.shape, table.shape, strict=True)
    )
    np.add.at(counts, cells, 1)
    np.maximum.at(worst, cells, table[table > 1])
    assert counts.tolist() == drawn["off"]
    assert np.allclose(worst, drawn["worst"], rtol=0.01)
