"""Kernels that are correct but different pass. Each allowance has a neighbour that it must not excuse."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_testkit as nt
from tests.allowed import accepted
from tests.parity.kernels import with_backward

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def draw(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def fails(*args, match=None, **options):
    with pytest.raises(nt.MismatchError, match=match):
        nt.assert_parity(*args, **options)


def split_product(a, b):
    return sum(x @ y for x, y in zip(a.flip(1).chunk(4, 1), b.flip(0).chunk(4, 0), strict=True))


@DTYPES
def test_split_and_reordered_reductions(dtype):
    a, b = draw(16, 4096, dtype=dtype), draw(4096, 16, dtype=dtype)
    nt.assert_parity(split_product, (a, b), reference=torch.matmul)
    fails(lambda a, b: split_product(a, b) * 1.06, (a, b), reference=torch.matmul)


@DTYPES
def test_a_relu_that_rounding_flips(dtype):
    def layer(x, w):
        return (x @ w).relu()

    x, w = draw(256, 64, dtype=dtype), draw(64, 256, dtype=dtype)
    nt.assert_parity(lambda x, w: split_product(x, w).relu(), (x, w), reference=layer)
    leaky = with_backward(torch.relu, lambda g, y: g * torch.where(y > 0, 1, 0.2).to(g.dtype))
    fails(lambda x, w: leaky(x @ w), (x, w), reference=layer, match="gradient")


@DTYPES
def test_a_floor_that_rounding_flips(dtype):
    x = (torch.arange(-60, 60) * 0.1).to(dtype)
    nt.assert_parity(lambda x: (x * (1 / 0.3)).floor(), (x,), reference=lambda x: (x / 0.3).floor())
    nt.assert_parity(lambda x: (x * 5 * (2 / 3)).floor().int(), (x,), reference=lambda x: (x / 0.3).floor().int())
    fails(lambda x: (x / 0.3).trunc(), (x,), reference=lambda x: (x / 0.3).floor())
    fails(lambda x: (x / 0.3).round().int(), (x,), reference=lambda x: (x / 0.3).floor().int())


def test_a_step_on_an_exact_input_gets_no_allowance():
    fails(lambda x: (x + 0.5).floor(), (torch.arange(8) + 0.5,), reference=torch.round)


def test_any_slope_at_a_kink_but_no_other():
    x = torch.tensor([-1.0, 0.0, 0.0, 2.0], requires_grad=True)
    nt.assert_parity(with_backward(torch.relu, lambda g, x: g * (x >= 0)), (x,), reference=torch.relu)
    fails(
        with_backward(torch.relu, lambda g, x: g * (x.sign() + 1) * 2 / (1 + 3 * x.abs().sign())),
        (x,),
        reference=torch.relu,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_textbook_softmax_in_16_bits(dtype):
    def textbook(x):
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)

    def one_cell_off(x, factor):
        y = textbook(x)
        return torch.where(y == y.max(), y * factor, y)

    x, options = draw(64, 33, dtype=dtype), {"reference": lambda x: x.softmax(-1)}
    nt.assert_parity(textbook, (x,), **options)
    small = 1 + 6 * torch.finfo(dtype).eps
    fails(lambda x: one_cell_off(x, small), (x,), match="output", **options)
    fails(lambda x: one_cell_off(x, 1.5 if x.dtype == dtype else 1), (x,), match="output", **options)
    fails(lambda x: textbook(x) * (small if x.dtype == dtype else 1), (x,), match="output", **options)


def from_the_back(select):
    """The same selection, but ties go to the last index."""

    def kernel(x):
        values, indices = select(x.flip(-1))
        return values, x.shape[-1] - 1 - indices

    return kernel


SELECTIONS = {
    "topk": lambda x: x.topk(3),
    "unsorted": lambda x: x.topk(3, sorted=False),
    "sort": torch.sort,
    "max": lambda x: x.max(-1),
    "min_kept": lambda x: x.min(1, keepdim=True),
    "median": lambda x: x.median(-1),
    "argmax": lambda x: (x.amax(-1), x.argmax(-1)),
    "pool": lambda x: F.adaptive_max_pool1d(x[None], 1, return_indices=True),
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_tied_indices_are_judged_by_what_they_select(select):
    x = torch.randint(4, (6, 12)).bfloat16().requires_grad_()
    kernel = from_the_back(select)
    assert not torch.equal(kernel(x)[1], select(x)[1])
    nt.assert_parity(kernel, (x,), reference=select)
    fails(lambda x: (kernel(x)[0], (kernel(x)[1] + 1) % 12), (x,), reference=select, match=r"output\[1\]")


def test_ties_that_only_the_gradient_shows():
    x = torch.randint(2, (6, 12)).float().requires_grad_()
    nt.assert_parity(lambda x: x.flip(-1).max(-1).values, (x,), reference=lambda x: x.max(-1).values, gradients=False)
    pair = torch.ones(6, 2, requires_grad=True)
    nt.assert_parity(lambda x: x.flip(-1).max(-1).values, (pair,), reference=lambda x: x.amax(-1))
    nt.assert_parity(lambda x: x.flip(-1).max(-1).values, (pair,), reference=lambda x: x.max(-1).values)


def test_ties_that_rounding_makes():
    x = draw(64, 128, dtype=torch.bfloat16)
    nt.assert_parity(from_the_back(lambda x: x.sigmoid().topk(8)), (x,), reference=lambda x: x.sigmoid().topk(8))


def test_a_router_whose_scores_carry_earlier_error():
    x, w = draw(512, 32, dtype=torch.bfloat16, grad=False), draw(32, 16, dtype=torch.bfloat16, grad=False)

    def route(x, w):
        return (x @ w).softmax(-1).topk(2).indices

    nt.assert_parity(lambda x, w: split_product(x, w).softmax(-1).topk(2).indices, (x, w), reference=route)
    fails(lambda x, w: (x @ w).softmax(-1).topk(3).indices[:, ::2], (x, w), reference=route)


@pytest.mark.parametrize("descending", [False, True])
def test_a_stable_sort_keeps_the_order_of_equal_computed_values(descending):
    x = (torch.randint(1, 4, (4, 16)) * 0.37).half()

    def stable(x):
        return (x * 1.3).argsort(stable=True, descending=descending)

    fails(lambda x: 15 - stable(x.flip(-1)), (x,), reference=stable)
    close = torch.randn(4, 2048).half()  # rounding makes some of these equal, and swaps none that were equal
    nt.assert_parity(lambda x: (x * 1.3 + 9).argsort(stable=True, descending=descending), (close,), allowances=["ties"])


def test_indices_that_no_tie_explains():
    ones = torch.ones(2, 4)

    def zeros(x):
        return torch.zeros(x.shape, dtype=torch.int64, device=x.device)

    fails(lambda x: zeros(x), (ones,), reference=lambda x: x.topk(4).indices)
    fails(lambda x: zeros(x) + 9, (ones,), reference=lambda x: x.topk(4).indices)
    fails(lambda x: x.argsort(stable=True).flip(-1), (ones,), reference=lambda x: x.argsort(stable=True))
    nt.assert_parity(zeros, (ones,), reference=lambda x: x.cummax(-1).indices)
    fails(lambda x: zeros(x) + 3, (ones,), reference=lambda x: x.cummax(-1).indices)
    fails(lambda x: zeros(x[:, :2]), (ones,), reference=lambda x: F.max_pool1d(x, 2, return_indices=True)[1])
    nt.assert_parity(lambda x: zeros(x).sum() + 7, (ones,), reference=torch.argmax)


@DTYPES
def test_a_gradient_that_cancels_to_nothing(dtype):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).to(dtype)
    nt.assert_parity(model, (draw(8, 3, 10, 10, dtype=dtype),))


def test_hf32_is_allowed_for_and_no_more():
    x, w = draw(2, 16, 8, 8), draw(8, 16, 3, 3)
    nt.assert_parity(F.conv2d, (x, w))
    fails(lambda x, w: F.conv2d(x, w) * 1.005, (x, w), reference=F.conv2d)
    fails(lambda x, w: F.conv2d(x.bfloat16(), w.bfloat16()).float(), (x, w), reference=F.conv2d)


@pytest.mark.ascend
def test_hf32_products_are_allowed_for_only_when_switched_on(request):
    a, b = draw(16, 64), draw(64, 16)
    fails(lambda a, b: a.half().float() @ b.half().float(), (a, b), reference=torch.matmul)
    request.addfinalizer(lambda: setattr(torch.npu.matmul, "allow_hf32", False))
    torch.npu.matmul.allow_hf32 = True
    nt.assert_parity(torch.matmul, (a, b))


@pytest.mark.ascend
def test_a_given_standard_that_only_the_baseline_rescues_is_reported():
    with accepted("outliers", "misses the given standard"):
        nt.assert_parity(F.conv2d, (draw(1, 16, 4, 4), draw(4, 16, 3, 3)), standard=nt.standards.allclose(1e-6, 1e-6))


def test_given_standards():
    x = draw(8, 300, grad=False)
    nt.assert_parity(torch.neg, (x,), standard=nt.standards.exact)
    fails(lambda x: x.flip(1).sum(1), (x,), reference=lambda x: x.sum(1), standard=nt.standards.exact())
    nt.assert_parity(lambda x: x * 1.01, (x,), reference=torch.clone, standard=nt.standards.allclose(0.02, 0))
    fails(lambda x: x * 1.00001, (x,), reference=torch.clone, standard=nt.standards.allclose(1e-6, 0))
    nt.assert_parity(lambda x: x * 3.3, (x,), standard=nt.standards.no_worse_than_baseline(2))
    fails(lambda x: x * 3.3001, (x,), reference=lambda x: x * 3.3, standard=nt.standards.no_worse_than_baseline(2))


def test_bit_views_use_the_same_dtype():
    def exponent(x):
        return (x.view(torch.int32) >> 23 & 255).flatten()[: x.numel()].float()

    nt.assert_parity(lambda x: x.view(torch.int32), (draw(8, grad=False),))
    nt.assert_parity(exponent, (draw(8, grad=False),))
    fails(lambda x: exponent(x) + 1, (draw(8, grad=False),), reference=exponent)


def test_constants_of_the_dtype_use_the_same_dtype():
    def floor_at(x, dtype=None):
        return x.clamp(min=torch.finfo(dtype or x.dtype).eps).log()

    x = draw(32, dtype=torch.float16)
    nt.assert_parity(floor_at, (x,))
    fails(lambda x: floor_at(x, torch.float32), (x,), reference=floor_at)


def test_a_reference_that_takes_one_precision_only():
    def only(dtypes):
        def reference(x):
            if x.dtype not in dtypes:
                raise NotImplementedError(f"not implemented for {x.dtype}")
            return x.exp()

        return reference

    for dtype in (torch.float32, torch.float16):
        nt.assert_parity(torch.exp, (draw(8, dtype=dtype),), reference=only([torch.float32]))
        fails(lambda x: x.exp() * 1.02, (draw(8, dtype=dtype),), reference=only([torch.float32]))


def test_mixed_precision_and_saved_statistics():
    nt.assert_parity(nn.BatchNorm1d(4), (draw(8, 4, dtype=torch.float16),))
    x, stats = draw(8, 4, dtype=torch.float16), torch.ones(4).half()
    nt.assert_parity(torch.native_layer_norm, (x, [4], None, None, 1e-5))
    nt.assert_parity(torch.native_batch_norm, (x, None, None, stats, stats.clone(), False, 0.1, 1e-5))


def test_complex_values():
    z = torch.randn(40, dtype=torch.cfloat, requires_grad=True)
    nt.assert_parity(lambda z: z * z, (z,), reference=torch.square)
    fails(lambda z: z * z.conj(), (z,), reference=torch.square)
