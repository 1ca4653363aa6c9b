import collections
import dataclasses
import sys

import numpy as np
import pytest
import torch
from torch import nn

import npu_testkit as nt

Point = collections.namedtuple("Point", "x y")


def values(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) + 0.5


def test_each_mode(tmp_path, set_mode):
    calls = []

    @nt.golden(tmp_path)
    def scaled(x, factor=2):
        calls.append(factor)
        return x * factor

    x = values(3)
    assert torch.equal(scaled(x), 2 * x)
    assert torch.equal(scaled(factor=2, x=x.to(nt.device())), 2 * x)
    assert calls == [2]
    set_mode(" Replay ")
    assert torch.equal(scaled(x, 2), 2 * x)
    with pytest.raises(ValueError, match=r"scaled\(x=float32\[3\], factor=3\) is missing.*1 other call"):
        scaled(x, 3)
    assert calls == [2]
    set_mode("record")
    scaled(x)
    assert calls == [2, 2]
    assert len(list(tmp_path.iterdir())) == 1
    set_mode("rerun")
    with pytest.raises(ValueError, match="auto, record, replay"):
        scaled(x)


def test_mode_argument_outranks_the_variable(tmp_path, set_mode):
    set_mode("record")
    with pytest.raises(ValueError, match="Nothing has been recorded"):
        nt.golden(tmp_path, mode="replay")(torch.sin)(values(1))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_results_keep_their_structure(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Local:
        value: torch.Tensor

    @dataclasses.dataclass
    class Keyed(collections.OrderedDict):
        logits: torch.Tensor
        loss: None = None

        def __post_init__(self):
            self["logits"] = self.logits

    plain = [None, True, 2**70, -0.1, float("inf"), 1j, "é", b"\0", torch.int8, slice(1, None), torch.Size([2])]

    @nt.golden(tmp_path)
    def everything(x):
        twice = x + 1
        return {
            ("key", 1): (twice, twice, Point(x * 2, 3)),
            "records": [Local(x * 3), Keyed(x * 4), x.max(0)],
            "numpy": [np.arange(4, dtype=">i4")[::-1], np.float32(2)],
            "sparse": torch.eye(2).to_sparse_csr(),
            "plain": plain,
        }

    x = values(3)
    result = everything(x)
    first, second, point = result["key", 1]
    assert first is second
    assert type(point) is Point
    assert torch.equal(point.x, x * 2)
    local, keyed, maximum = result["records"]
    assert (type(local), type(keyed), type(maximum)) == (Local, Keyed, torch.return_types.max)
    assert torch.equal(local.value, x * 3)
    assert list(keyed) == ["logits"]
    assert keyed["logits"] is keyed.logits
    assert maximum.indices == x.argmax()
    assert result["numpy"][0].tolist() == [3, 2, 1, 0]
    assert type(result["numpy"][1]) is np.float32
    assert result["sparse"].layout == torch.sparse_csr
    assert result["plain"] == plain


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.float8_e4m3fn, torch.uint16, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_every_dtype_comes_back(tmp_path, dtype, shape):
    x = (values(*shape) * 4).to(dtype)
    result = nt.golden(tmp_path)(lambda x: x.clone())(x)
    assert (result.dtype, result.shape, result.tolist()) == (dtype, x.shape, x.tolist())


def test_gradients_are_replayed_for_the_recorded_upstream_only(tmp_path, set_mode):
    weight = values(3, seed=1).requires_grad_()

    def formula(x, unused):
        return x.sin() * weight, x.detach() + 1, x * 5

    def gradients(function, upstream):
        x, unused = values(3).requires_grad_(), values(1).requires_grad_()
        product, detached, _ = function(x, unused)
        assert not detached.requires_grad
        return torch.autograd.grad(product, (x, weight, unused), upstream, allow_unused=True)

    recorded = nt.golden(tmp_path)(formula)
    recorded(values(3).requires_grad_(), values(1).requires_grad_())  # so that backward must rerun the forward pass
    for mode in ("auto", "replay"):
        set_mode(mode)
        torch.testing.assert_close(gradients(recorded, values(3, seed=2)), gradients(formula, values(3, seed=2)))
    with pytest.raises(ValueError, match="the gradients of formula"):
        gradients(recorded, values(3, seed=3))


def test_second_derivatives_are_refused(tmp_path):
    x = values(3).requires_grad_()
    with pytest.raises(ValueError, match="first derivatives only"):
        torch.autograd.grad(nt.golden(tmp_path)(torch.sin)(x).sum(), x, create_graph=True)


def test_changes_in_place_and_views_are_replayed(tmp_path, set_mode):
    @nt.golden(tmp_path)
    def update(x, y):
        return x.mul_(3), y.t()[1:]

    for mode in ("auto", "replay"):
        set_mode(mode)
        start, y = values(2).requires_grad_(), values(2, 3)
        x = start * 1
        same, view = update(x, y)
        assert same is x
        assert torch.equal(x, 3 * start)
        assert torch.autograd.grad(x.sum(), start)[0].tolist() == [3, 3]
        assert (view.data_ptr(), view.tolist()) == (y.t()[1:].data_ptr(), y.t()[1:].tolist())
    assert torch.equal(update(start * 1, y.t().contiguous().t())[1], y.t()[1:])


def test_module_arguments_get_their_gradients_and_statistics(tmp_path, set_mode):
    def train(function):
        norm = nn.BatchNorm1d(2)
        function(norm, values(4, 2)).backward(values(4, 2, seed=1))
        return norm.weight.grad, norm.state_dict()

    recorded = nt.golden(tmp_path)(lambda module, x: module(x))
    for mode in ("record", "replay"):
        set_mode(mode)
        torch.testing.assert_close(train(recorded), train(lambda module, x: module(x)))


def test_a_refusal_is_replayed_but_never_outranks_values(tmp_path, set_mode):
    has_gpu = False

    @nt.golden(tmp_path, ignore=["has_gpu"])
    def picky(x):
        if not has_gpu:
            raise NotImplementedError("no kernel")
        return x + 1

    for mode, files in [("auto", 0), ("record", 1), ("replay", 1)]:
        set_mode(mode)
        with pytest.raises(NotImplementedError, match="no kernel"):
            picky(1)
        assert len(list(tmp_path.iterdir())) == files
    has_gpu = True
    set_mode("auto")
    assert picky(1) == 2
    has_gpu = False
    set_mode("record")
    with pytest.raises(NotImplementedError):
        picky(1)
    set_mode("replay")
    assert picky(1) == 2


@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_cannot_be_replayed_is_refused(tmp_path):
    total = torch.zeros(1)
    with pytest.raises(ValueError, match="not among its arguments"):
        nt.golden(tmp_path)(lambda x: total.add_(x))(values(1))
    with pytest.raises(ValueError, match="changes its argument array"):
        nt.golden(tmp_path)(lambda array: array.fill(1))(np.zeros(2))
    with pytest.raises(TypeError, match=r"\[1\] is a set"):
        nt.golden(tmp_path)(lambda: (1, {2}))()
    with pytest.raises(TypeError, match="meta"):
        nt.golden(tmp_path)(lambda: torch.ones(1, device="meta"))()
    with pytest.raises(TypeError, match="layout"):
        nt.golden(tmp_path)(lambda: torch.eye(2).to_sparse_bsr((1, 1)))()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda: nt.golden(3), TypeError),
        (lambda: nt.golden("folder", mode="again"), ValueError),
        (lambda: nt.golden("folder", mode=True), TypeError),
        (lambda: nt.golden("folder", ignore="name"), TypeError),
        (lambda: nt.golden("folder")(dict), TypeError),
        (lambda: nt.golden(torch.sin), ValueError),
    ],
)
def test_misuse(misuse, error):
    with pytest.raises(error, match="golden"):
        misuse()


@pytest.mark.parametrize("first_mode", ["auto", "record"])
def test_as_the_reference_of_a_parity_check(tmp_path, set_mode, first_mode):
    calls = []

    @nt.golden(tmp_path)
    def reference(x):
        calls.append(1)
        return x.tanh()

    def wrong_gradient(x):
        return x.tanh() + (x - x.detach()) / 50

    x = values(3, 5).requires_grad_()
    set_mode(first_mode)
    nt.assert_parity(torch.tanh, (x,), reference=reference, probes=["layouts", "sizes"])
    calls.clear()
    set_mode("replay")
    nt.assert_parity(torch.tanh, (x,), reference=reference, probes=["layouts", "sizes"])
    with pytest.raises(nt.MismatchError, match="gradient"):
        nt.assert_parity(wrong_gradient, (x,), reference=reference)
    for unrecorded in ({"seed": 1}, {"probes": ["values"]}):
        with pytest.raises(ValueError, match="is missing"):
            nt.assert_parity(torch.tanh, (x,), reference=reference, **unrecorded)
    assert not calls


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(ImportError, match=r"\[golden\]"):
        nt.golden(tmp_path)(torch.sin)(values(1))
