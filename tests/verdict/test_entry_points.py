"""The same module and input get the same verdict from every entry point."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import npu_testkit as nt
from tests.parity.kernels import with_backward
from tests.verdict.verdicts import Ported, draw, in_fp32, verdict


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.randn(32)

    def forward(self, x):
        return x + self.table


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(32, 32) for _ in "qkv")

    def forward(self, x):
        return functional.scaled_dot_product_attention(*(each(x)[None, None] for each in self.projections))


def normal(dtype=torch.float32, scale=1, mean=0):
    return lambda: (draw(48, 32) * scale + mean).to(dtype).requires_grad_()


def few_values():
    return torch.randint(-1, 2, (48, 32)).float().requires_grad_()


def unit(x):
    return x / x.square().sum(-1, True).sqrt()


def last_largest(x):
    values, indices = x.flip(-1).max(-1)
    return values, x.shape[-1] - 1 - indices


def ported(on_cpu, on_device):
    return lambda: Ported(on_cpu, on_device)


def times(function, factor):
    return in_fp32(lambda x: function(x) * factor)


BF16, FP16 = normal(torch.bfloat16), normal(torch.float16)
CASES = {
    "stock layers": (lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.LayerNorm(32)).bfloat16(), BF16, "passes"),
    "another formula": (ported(torch.tanh, in_fp32(lambda x: 2 * (2 * x).sigmoid() - 1)), FP16, "passes"),
    "1% in bf16": (ported(torch.sin, times(torch.sin, 0.99)), BF16, "fails"),
    "0.15% in fp16": (ported(torch.exp, times(torch.exp, 1.0015)), FP16, "fails"),
    "1% in a gradient": (
        ported(torch.sin, with_backward(torch.sin, lambda g, x: g * times(torch.cos, 1.01)(x))),
        BF16,
        "fails",
    ),
    "overflow on the CPU alone": (ported(unit, in_fp32(unit)), normal(torch.float16, 400), "passes"),
    "overflow on the device alone": (ported(in_fp32(unit), unit), normal(torch.float16, 400), "fails"),
    "overflow on both sides": (ported(unit, unit), normal(torch.float16, 400), "fails"),
    "all infinite": (ported(torch.exp, torch.exp), lambda: draw(4, 32, dtype=torch.float16) + 20, "warns"),
    "a tensor left behind": (Unregistered, normal(), "fails"),
    "a result on the CPU": (ported(torch.exp, lambda x: x.exp().cpu()), normal(), "fails"),
    "another dtype": (ported(torch.exp, lambda x: x.exp().float()), FP16, "fails"),
    "an aliased output": (ported(torch.clone, lambda x: x), normal(), "fails"),
    "a changed input": (ported(torch.exp, lambda x: x.data.exp_().clone()), lambda: draw(4, 32), "fails"),
    "another subgradient": (ported(torch.abs, lambda x: torch.where(x >= 0, x, -x)), few_values, "passes"),
    "no subgradient": (
        ported(torch.abs, with_backward(torch.abs, lambda g, x: g * (x + 3 * (x == 0)))),
        few_values,
        "fails",
    ),
    "a tie": (ported(lambda x: x.max(-1), lambda x: torch.return_types.max(last_largest(x))), few_values, "passes"),
    "no tie": (ported(lambda x: x.argmax(-1), lambda x: x.argmin(-1)), few_values, "fails"),
    "a flipped step": (ported(lambda x: (x / 0.3).floor(), lambda x: (x * 5 * (2 / 3)).floor()), BF16, "passes"),
    "another rounding mode": (
        ported(torch.round, lambda x: (x + 0.5).floor()),
        lambda: torch.arange(32) + 0.5,
        "fails",
    ),
    "attention with a shared mean": (lambda: Attention().bfloat16(), normal(torch.bfloat16, mean=2), "passes"),
}


def dual_execution(model, args, **options):
    nt.dual_execution(model, **options)(*args)


@pytest.mark.parametrize("check", [nt.assert_parity, dual_execution, nt.compare_layers])
@pytest.mark.parametrize(("build", "draw_input", "expected"), CASES.values(), ids=CASES)
def test_they_agree(check, build, draw_input, expected):
    assert verdict(check, build(), (draw_input(),)) == expected


@pytest.mark.parametrize("check", [nt.assert_parity, dual_execution, nt.compare_layers])
@pytest.mark.parametrize(("case", "name"), [("a tie", "ties"), ("another subgradient", "subgradients")])
def test_an_allowance_applies_only_if_it_is_chosen(check, case, name):
    build, draw_input, _ = CASES[case]
    args = (draw_input(),)
    assert verdict(check, build(), args, allowances=[name]) == "passes"
    assert verdict(check, build(), args, allowances=["same_as_cpu", "conditioning"]) == "fails"
    assert verdict(check, build(), args, allowances=()) == "fails"


@pytest.mark.parametrize("check", [nt.assert_parity, dual_execution, nt.compare_layers])
def test_allowances_that_do_not_exist(check):
    with pytest.raises(ValueError, match=r"no allowance 'tie'; valid names are all, same_as_cpu, .*ties"):
        check(nn.Tanh(), (draw(2),), allowances=["tie"])
    with pytest.raises(TypeError, match="list of names"):
        check(nn.Tanh(), (draw(2),), allowances=False)


@pytest.mark.parametrize("check", [nt.assert_parity, nt.compare_layers])
def test_a_standard_for_each_output(check):
    model = nn.Sequential(Ported(lambda x: (x * 2, x * 3), lambda x: (x * 2, x * 3.03)))
    model.forward = lambda x: model[0].forward(x)
    loose, options = nt.standards.allclose(0.02, 0), {"gradients": False}
    assert verdict(check, model, (draw(8),), standard=(None, loose), **options) == "passes"
    assert verdict(check, model, (draw(8),), standard=(loose, None), **options) == "fails"
    with pytest.raises(ValueError, match="matches no output"):
        check(model, (draw(8),), standard={"logits": loose})


def test_the_backward_of_a_layer_sees_the_output_that_it_saved():
    """Replacing that by the reference's would charge the reference's rounding to the truth and to the device."""
    exact = with_backward(torch.exp, lambda gradient, x: gradient * x.exp())
    model = nn.Sequential(Ported(lambda x: exact(x) + 0.004 * (x.dtype == torch.float32), torch.exp), nn.Tanh())
    assert nt.compare_layers(model, draw(16, 16) - 2, allowances=()).rows[1].input_gradient.passed
