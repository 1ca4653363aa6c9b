"""What must hold of the judge for any function, size and dtype."""

import functools

import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from torch.nn import functional

import npu_testkit as nt
from npu_testkit._verdict.evidence import ALLOWANCES
from tests.verdict.verdicts import Ported, parity, verdict

LINEAR = {"copy": torch.clone, "running sum": lambda x: x.cumsum(-1), "centred": lambda x: x - x.mean(-1, True)}
FUNCTIONS = {
    **LINEAR,
    "exp": torch.exp,
    "gelu": functional.gelu,
    "softmax": lambda x: x.softmax(-1),
    "norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "sum of squares": lambda x: x.square().sum(-1, True),
}
quick = functools.partial(
    settings, max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def cases(draw, functions=FUNCTIONS):
    """Return a function, its input, and relative errors of about one rounding for its result."""
    function = functions[draw(st.sampled_from(list(functions)))]
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    x = torch.randn(draw(st.integers(4, 40)), draw(st.integers(8, 70)), generator=generator).to(dtype)
    scattered = torch.randn(function(x).shape, generator=generator).double()
    shape = draw(st.sampled_from([scattered, torch.ones_like(scattered), scattered * (scattered > 2), scattered[:1]]))
    return function, x, shape.expand(scattered.shape) * max(torch.finfo(dtype).eps / 2, 2**-21)


SIZES = st.sampled_from([0, 0.5, 2, 8, 32, 128])


def erring(function, errors):
    """Return a kernel that computes exactly, errs by these shares, and rounds once."""
    return lambda x: (function(x.cpu().double()) * (1 + errors)).to(x.dtype).to(x.device)


def passes(function, x, errors, **options):
    return parity(erring(function, errors), x, reference=function, **options) != "fails"


@quick(max_examples=60)
@given(cases(), st.sampled_from([2.0**-6, 1, 3]))
def test_a_correctly_rounded_truth_passes(case, scale):
    function, x, _ = case
    assert passes(function, x * scale, 0, allowances=())


@quick()
@given(cases())
def test_larger_errors_never_turn_a_failure_into_a_pass(case):
    function, x, errors = case
    verdicts = [passes(function, x, errors * size) for size in (0, 1, 4, 16, 64, 1024)]
    assert verdicts == sorted(verdicts, reverse=True) and verdicts[0] and (not verdicts[-1] or not errors.any())


def is_clear(function, x, errors):
    """The noise is measured by random runs, so an error right at its limit may fall either way."""
    return passes(function, x, errors / 1.5) == passes(function, x, errors * 1.5)


@quick()
@given(cases(), SIZES, st.randoms(use_true_random=False))
def test_the_order_of_rows_does_not_matter(case, size, random):
    function, x, errors = case
    order, errors = torch.tensor(random.sample(range(len(x)), len(x))), errors * size
    is_same = passes(function, x, errors) == passes(function, x[order], errors[order])
    assert is_same or not is_clear(function, x, errors)


@quick()
@given(cases(LINEAR), SIZES, st.integers(-3, 8))
def test_a_power_of_two_does_not_matter(case, size, power):
    function, x, errors = case
    is_same = passes(function, x, errors * size) == passes(function, x * 2.0**power, errors * size)
    assert is_same or not is_clear(function, x, errors * size)


@quick()
@given(cases(), SIZES, st.permutations(ALLOWANCES), st.integers(1, len(ALLOWANCES)))
def test_fewer_allowances_never_pass_more(case, size, names, count):
    function, x, errors = case
    verdicts = [passes(function, x, errors * size, allowances=names[:kept]) for kept in (0, count - 1, count, 99)]
    assert verdicts == sorted(verdicts)


def dual_execution(model, args, **options):
    nt.dual_execution(model, **options)(*args)


@quick()
@given(cases(), SIZES)
def test_all_checks_agree_on_a_module(case, size):
    function, x, errors = case
    model = Ported(function, erring(function, errors * size))
    checks = nt.assert_parity, dual_execution, nt.compare_layers
    verdicts = {verdict(check, model, (x,), gradients=False) for check in checks}
    assert len(verdicts) == 1 or not is_clear(function, x, errors * size)
