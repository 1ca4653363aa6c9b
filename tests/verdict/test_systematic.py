"""Where rounding cannot be the cause, the judge sees far less than the limit of one element."""

import pytest
import torch
from torch.nn import functional

import npu_testkit as nt
from tests.verdict.verdicts import DTYPES, HALVES, draw, in_fp32, parity

FUNCTIONS = {
    "gelu": functional.gelu,
    "softmax": lambda x: x.softmax(-1),
    "norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "product": lambda x: x @ x.mT.flip(0),
    "relu": torch.relu,
    "masked": lambda x: x * 0.7 - 1000 * torch.ones_like(x).triu(-20),
}


@pytest.mark.parametrize("factor", [0.99, 1.01])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_percent_in_bf16(name, factor):
    function, x = FUNCTIONS[name], draw(64, 64, dtype=torch.bfloat16)
    assert parity(in_fp32(function), x, reference=function) == "passes"
    assert (
        parity(in_fp32(lambda x: function(x).where(function(x) < -500, function(x) * factor)), x, reference=function)
        == "fails"
    )


@pytest.mark.parametrize("part", [slice(48, None), (..., slice(32))], ids=["rows", "columns"])
def test_one_percent_in_a_part(part):
    def kernel(x):
        x = x.tanh()
        x[part] *= 1.01
        return x

    with pytest.raises(nt.MismatchError, match="also when the kernel is given fp32"):
        nt.assert_parity(in_fp32(kernel), draw(64, 64, dtype=torch.bfloat16), reference=torch.tanh)


@HALVES
def test_a_rounded_scale_is_no_fault_but_a_cut_off_mantissa_is(dtype):
    def truncated(x):
        wide = x.float() * 0.37
        return torch.where(wide.to(dtype).abs() > wide.abs(), wide * (1 - torch.finfo(dtype).eps / 2), wide).to(dtype)

    x, options = draw(64, 64, dtype=dtype), {"reference": lambda x: x * 0.37, "allowances": ()}
    assert parity(lambda x: x * x.new_tensor(0.37), x, **options) == "passes"
    with pytest.raises(nt.MismatchError, match="rounded towards zero, and not to the nearest"):
        nt.assert_parity(truncated, x, **options)


STEPS = {
    "no step": lambda p, g, rate: p.mul_(1).add_(g * (p.abs() < 0.1), alpha=-rate),
    "wrong sign": lambda p, g, rate: p.add_(g, alpha=rate),
    "twice": lambda p, g, rate: p.add_(g, alpha=-2 * rate),
    "5% more": lambda p, g, rate: p.add_(g, alpha=-1.05 * rate),
}


@DTYPES
@pytest.mark.parametrize("name", STEPS)
def test_an_update_far_below_the_parameters_tolerance(dtype, name):
    rate = {torch.float32: 1e-5, torch.float16: 3e-4, torch.bfloat16: 3e-3}[dtype]
    args, options = (draw(64, 64, dtype=dtype), draw(64, 64, dtype=dtype)), {"reference": lambda p, g: p.sub_(rate * g)}
    assert parity(lambda p, g: p.add_(g, alpha=-rate), *args, **options) == "passes"
    assert parity(lambda p, g: STEPS[name](p, g, rate), *args, **options) == "fails"


@DTYPES
def test_an_update_that_rounds_twice(dtype):
    def fused(p, g):
        return p.copy_(p.float() * 0.9995 - 1e-3 * g.float())

    args = draw(64, 64, dtype=dtype), draw(64, 64, dtype=dtype)
    assert parity(lambda p, g: p.mul_(0.9995).sub_(g, alpha=1e-3), *args, reference=fused) == "passes"


@HALVES
def test_heavy_rows_do_not_hide_the_rest(dtype):
    x = (draw(64, 64) * torch.where(torch.arange(64) % 3 == 0, 1000, 1)[:, None]).to(dtype)
    assert parity(lambda x: x * 0.3, x, reference=in_fp32(lambda x: x * 0.3)) == "passes"
    assert parity(lambda x: x * 0.3 * (x.abs().amax(-1, True) > 100), x, reference=lambda x: x * 0.3) == "fails"


@pytest.mark.parametrize("shape", [(), (3,), (2, 5)])
@pytest.mark.parametrize("function", [torch.cos, torch.sum, lambda x: x.mean().expand(40)], ids=["cos", "sum", "equal"])
def test_two_percent_in_a_few_values(function, shape):
    x = torch.rand(shape).bfloat16()
    assert parity(lambda x: function(x) * 1.02, x, reference=function) == "fails"
    assert parity(lambda x: function(x * 0.3 / 0.3), x, reference=function) == "passes"
