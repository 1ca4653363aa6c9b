"""Masks and heavy rows must not loosen the check of the rest, and honest uneven results must still pass."""

import pytest
import torch
import torch.nn.functional as F

import npu_testkit as nt
from npu_testkit._compare import arrays
from npu_testkit._compare.limits import default_limits, typical_magnitudes
from tests.compare.test_default_standard import INF, NAN, each_dtype, normal, passes

SMALL_ERROR = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def with_error_at(actual, index):
    wrong = actual.clone()
    wrong[index] += SMALL_ERROR[actual.dtype]
    return wrong


@each_dtype
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("mask", [-30, -100, -1000, 1000, -5008, -1e4, -INF, "lowest"])
def test_a_mask_of_any_size_and_share(dtype, mask, added):
    scores = normal(128, 128)
    scores[0, 0] = 0.5
    fill = torch.finfo(dtype).min if mask == "lowest" else mask
    draws = normal(128, 128, seed=1).flatten().argsort().view(128, 128) / scores.numel()
    for masked in (*(draws < share for share in (0.01, 0.2, 0.5, 0.99, 0.999)), torch.ones(128, 128).triu().bool()):
        masked[0, 0] = False
        expected = torch.where(masked, scores * added + fill, scores)
        for reference in (expected, expected.to(dtype)):
            assert passes(expected.to(dtype), reference.clone())
            assert not passes(with_error_at(expected.to(dtype), (0, 0)), reference)


def test_masks_on_top_of_each_other():
    expected = normal(4, 100) + torch.tensor([0, -100, -1000, -1100])[:, None]
    assert typical_magnitudes(expected.flatten()) == pytest.approx(1.15, rel=0.2)


@each_dtype
@pytest.mark.parametrize("heavy", [1, 12, 20, 24])
@pytest.mark.parametrize("layout", ["rows", "columns", "channels", "among zeros"])
def test_heavy_rows(dtype, heavy, layout):
    left, right = normal(48, 256).to(dtype), (normal(256, 72, seed=1) / 16).to(dtype)
    left[1 + torch.arange(heavy) * 46 // heavy] *= 3000
    arrange = {
        "rows": lambda x: x,
        "columns": lambda x: x.T,
        "channels": lambda x: x.view(48, 8, 3, 3),
        "among zeros": lambda x: F.pad(x, (0, 0, 0, 9000)),
    }[layout]
    actual, expected = arrange((left.float() @ right.float()).to(dtype)), arrange(left.double() @ right.double())
    assert passes(actual, expected)
    assert not passes(with_error_at(actual, (0,) * actual.dim()), expected)


def test_a_baseline_does_not_lend_the_noise_of_heavy_rows_to_the_rest():
    weights = torch.where(torch.arange(50) < 20, 1000.0, 1.0)[:, None]
    expected = normal(50, 64) * weights
    actual, baseline = ((expected + 0.01 * weights * normal(50, 64, seed=seed)).float() for seed in (1, 2))
    assert passes(actual, expected, baseline=baseline)
    actual[-1, 0] += 1
    assert not passes(actual, expected, baseline=baseline)


@pytest.mark.parametrize("outlier", [-1000, 1000])
def test_a_row_is_not_heavy_by_its_mask_or_its_outliers(outlier):
    expected = normal(200, 32)
    expected[0, 1:] += outlier
    expected[1, 1:5] = torch.tensor([1000, -1000, 2000, -2000])
    for row in (0, 1):
        assert not passes(with_error_at(expected.float(), (row, 0)), expected)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


HONEST = {
    "softmax": (lambda x: x.softmax(-1), [normal(40, 200)]),
    "one large logit": (lambda x: x.log_softmax(-1), [normal(32, 16) + 20 * torch.eye(16)[0]]),
    "attention": (attention, [normal(1, 2, 64, 32, seed=seed) for seed in range(3)]),
    "attention to two tokens": (attention, [2 * normal(1, 8, 2, 32, seed=seed) for seed in range(3)]),
    "embedding": (lambda w: F.embedding((normal(600).abs() ** 4).long(), w), [normal(3000, 32)]),
    "relu": (lambda a, b: (a @ b).relu(), [normal(48, 64) * torch.logspace(-2, 1, 48)[:, None], normal(64, 40)]),
    "rows of every scale": (torch.mm, [normal(48, 256) * torch.logspace(-8, 8, 48)[:, None], normal(256, 40)]),
    "distances": (lambda a: 2 * a @ a.T - (a * a).sum(1) - (a * a).sum(1, True), [normal(16, 256)]),
    "half the rows cancel": (lambda x: torch.cat([(x - x.mean(0)).sum(0), x.sum(0)]), [normal(9, 8, 32)]),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_results_and_their_gradients_pass(name):
    function, inputs = HONEST[name]

    def run(dtype):
        leaves = [tensor.float().to(dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return output, torch.autograd.grad(output, leaves, normal(*output.shape, seed=9).float().to(dtype))

    assert passes(run(torch.float32), run(torch.float64))


@each_dtype
@pytest.mark.parametrize("heavy", [0, 1, 20])
def test_the_limits_that_other_checks_get_are_those_that_apply(dtype, heavy):
    expected = normal(48, 40)
    expected[:heavy] *= 100
    expected[-1, -1] = -INF
    actual, limits = expected.to(dtype), default_limits(expected, dtype)
    for row in (0, 47):
        index = row, int(expected[row].abs().argmin())
        for share in (0.95, 1.05):
            wrong = actual.clone()
            wrong[index] = expected[index] + share * limits[index]
            assert passes(wrong, expected) == (share < 1)
    assert not default_limits(torch.ones(3), torch.int32).any()


def test_a_failure_gives_the_range_of_the_scales():
    expected = normal(10, 64) * torch.tensor([100.0] * 4 + [1.0] * 6)[:, None]
    (leaf,) = nt.compare(with_error_at(expected.float(), (9, 0)), expected).failures
    assert (leaf.mismatched, leaf.worst_index) == (1, (9, 0))
    assert leaf.rule.endswith(", by row)")
    assert nt.compare(with_error_at(expected.float(), (9, 0)), expected, **leaf.passing_tolerance)


def test_a_reference_on_a_device_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr(arrays, "_SLAB", 500)
    expected = (normal(50, 64) * torch.where(torch.arange(50) < 20, 100, 1)[:, None]).float()
    assert torch.equal(typical_magnitudes(expected.to(nt.device())), typical_magnitudes(expected))
    assert nt.compare(with_error_at(expected, (49, 0)), expected.to(nt.device())).failures[0].worst_index == (49, 0)


@each_dtype
@pytest.mark.parametrize("values", [[INF] * 3, [NAN], [-INF, NAN, INF]])
def test_a_result_without_a_number_is_a_weak_check(dtype, values):
    actual = torch.tensor(values, dtype=dtype)
    with pytest.warns(nt.WeakCheckWarning, match="no number was compared"):
        nt.assert_close(actual, actual.clone())
    nt.assert_close(actual, values)
    nt.assert_close(*(torch.cat([actual.repeat(40_000), torch.ones(1, dtype=dtype)]) for _ in range(2)))


def test_so_is_one_that_overflowed_everywhere():
    (weakness,) = nt.compare(torch.full((4,), 1e6).half(), torch.full((4,), 1e6)).weaknesses
    assert weakness.kind == "nothing_compared"
