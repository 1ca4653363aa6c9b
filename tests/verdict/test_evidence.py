"""Faults that are no larger than rounding in any one place, and kernels that compute as a card does."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import npu_testkit as nt
from tests.verdict.verdicts import DTYPES, HALVES, Ported, draw, heard, in_fp32, parity, verdict


def stepped(values, steps):
    """Move fp32 values by so many steps."""
    return (values.cpu().view(torch.int32) + steps).view(torch.float32).to(values.device)


@HALVES
@pytest.mark.parametrize(
    ("step", "expected"), [(torch.round, "passes"), (torch.floor, "fails"), (torch.trunc, "fails")]
)
def test_a_quantiser_with_another_step(dtype, step, expected):
    kernel = in_fp32(lambda x: step(x * 41.3) / 41.3)
    assert parity(kernel, draw(64, 64, dtype=dtype), reference=lambda x: (x * 41.3).round() / 41.3) == expected


@pytest.mark.parametrize(("kept", "expected"), [(5, "passes"), (6, "fails")])
def test_a_filter_that_keeps_one_too_many(kept, expected):
    def keep(x, count=5):
        return x * (x >= x.topk(count).values[:, -1:])

    assert parity(lambda x: keep(x, kept), draw(32, 200, dtype=torch.bfloat16), reference=keep) == expected


@HALVES
def test_a_small_tail_has_its_own_scale(dtype):
    x = draw(64, 64, dtype=dtype) * 3
    flushed = in_fp32(lambda x: functional.softplus(x) * (x > -6))
    assert parity(in_fp32(lambda x: x.exp().log1p()), x, reference=functional.softplus) == "passes"
    assert parity(flushed, x, reference=functional.softplus) == "fails"


@pytest.mark.parametrize(("rate", "expected"), [(2e-5, "passes"), (0, "fails"), (3e-5, "fails")])
def test_a_returned_update_is_judged_on_its_change(rate, expected):
    def lion(weights, gradient, rate=2e-5):
        return weights - rate * gradient.sign()

    assert parity(lambda w, g: lion(w, g, rate), draw(48, 48), draw(48, 48), reference=lion) == expected


@pytest.mark.parametrize("lean", [-3, 3])
def test_a_norm_whose_root_errs_by_a_few_steps_is_no_wrong_update(lean):
    def kernel(x):
        return x * stepped(x.square().mean(-1, True).rsqrt(), lean)

    assert parity(kernel, draw(32, 512), reference=lambda x: functional.rms_norm(x, [512], eps=0)) == "passes"


@pytest.mark.parametrize(("steps", "expected"), [(4, "passes"), (400, "fails")])
def test_an_approximate_exp(steps, expected):
    moves = torch.randint(-steps, steps + 1, (64, 64), dtype=torch.int32)
    assert parity(lambda x: stepped(x.exp(), moves), draw(64, 64), reference=torch.exp) == expected


@pytest.mark.parametrize(("shift", "expected"), [(0, "passes"), (1e-3, "fails")])
def test_coordinates_in_fp32_as_the_cpus_resize_has_them(shift, expected):
    def kernel(x):
        at = ((torch.arange(301, device=x.device) + 0.5) * (90 / 301) - 0.5 + shift).clamp(0, 89)
        return torch.lerp(x[..., at.long()], x[..., (at.long() + 1).clamp(max=89)], at.frac())

    assert parity(kernel, draw(2, 8, 90), reference=lambda x: functional.interpolate(x, 301, mode="linear")) == expected


@DTYPES
def test_a_term_of_a_gradient_that_a_centred_upstream_would_cancel(dtype):
    def centre(x, keep=torch.clone):
        return x - keep(x.mean(-1, True))

    x = draw(3, 16384, dtype=dtype, grad=True)
    assert parity(in_fp32(centre), x, reference=centre) == "passes"
    assert parity(in_fp32(lambda x: centre(x, torch.detach)), x, reference=centre) == "fails"


@pytest.mark.parametrize(("share", "expected"), [(0.005, "passes"), (0.05, "fails")])
def test_the_share_of_integers_that_the_user_states(share, expected):
    off = (torch.arange(4000) < 4000 * share).int()
    options = {"reference": lambda x: (x * 20).int(), "standard": nt.standards.integers(1, 0.01)}
    assert parity(lambda x: (x * 20).int() + off.to(x.device), draw(4000), **options) == expected


@pytest.mark.parametrize(("gains", "expected"), [((0.997, 1.003), "passes"), ((0.997, 0.997), "fails")])
def test_a_gain_that_grows_through_the_layers(gains, expected):
    turn = torch.linalg.qr(draw(64, 64)).Q

    def layer(gain):
        def kernel(x):  # only its code for 16 bits is off, so a run in fp32 shows nothing
            return (x.float() @ turn.to(x.device) * (gain if x.itemsize == 2 else 1)).to(x.dtype)

        return Ported(lambda x: (x.double() @ turn.double()).to(x.dtype), kernel)

    model = nn.Sequential(*(layer(gain) for gain in gains * 20))
    assert verdict(nt.compare_layers, model, (draw(32, 64, dtype=torch.bfloat16),)) == expected


@pytest.mark.parametrize(("sample", "passed"), [(torch.rand_like, True), (lambda x: torch.rand_like(x) ** 2, False)])
def test_a_layer_that_samples(sample, passed):
    model = nn.Sequential(Ported(lambda x: x * torch.rand_like(x), lambda x: x * sample(x)))
    assert nt.compare_layers(model, draw(32, 32)).passed == passed


def test_dual_execution_checks_the_call_whose_result_it_returns():
    calls = []

    @nt.dual_execution(reference=torch.sin)
    def warms_up(x):
        calls.append(None)
        return x.sin() * (1 if len(calls) == 1 else 1.5)

    with pytest.raises(nt.MismatchError, match="keeps state"):
        warms_up(draw(8, 8))


def test_the_seed_chooses_the_upstream_gradient():
    def sent(check, seed):
        seen = []

        def function(x):
            y = 2 * x
            y.register_hook(lambda gradient: seen.append(gradient.cpu().float()))
            return y

        assert heard(check, Ported(function, function), torch.ones(4, 4, requires_grad=True), seed=seed).passed
        return seen[0]

    for check in (nt.assert_parity, nt.compare_layers):
        assert sent(check, 1).equal(sent(check, 1)) and not sent(check, 1).equal(sent(check, 2))
        with pytest.raises(TypeError, match="seed must be a whole number"):
            check(nn.Tanh(), draw(2), seed="1")


@HALVES
def test_the_first_row_of_causal_attention_whose_gradient_is_only_noise(dtype):
    def attention(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def kernel(q, k, v):
        scores = q.float() @ k.float().mT / 8 + torch.full((32, 32), -torch.inf, device=q.device).triu(1)
        return (scores.softmax(-1).to(dtype) @ v).to(dtype)

    args = [(draw(1, 8, 32, 64) * size).to(dtype).requires_grad_() for size in (0.4, 0.4, 30)]
    assert parity(kernel, *args, reference=attention) == "passes"


def test_the_upstream_gradient_does_not_overflow_a_long_sum_in_fp16():
    x, bias = draw(2**18, 2, dtype=torch.float16), draw(2, dtype=torch.float16, grad=True)
    assert parity(lambda x, bias: x + bias, x, bias, reference=torch.add) == "passes"
    assert parity(lambda x, bias: x + (2 * bias - bias.detach()), x, bias, reference=torch.add) == "fails"


@HALVES
@pytest.mark.parametrize(("rounds_the_angle", "expected"), [(False, "passes"), (True, "fails")])
def test_a_kernel_may_not_round_where_its_reference_shows_that_it_matters(dtype, rounds_the_angle, expected):
    def kernel(x):
        angle = x.float() * 12.3
        return (angle.to(dtype).float() if rounds_the_angle else angle).sin().to(dtype)

    assert parity(kernel, draw(48, 48, dtype=dtype), reference=in_fp32(lambda x: (12.3 * x).sin())) == expected


@DTYPES
@pytest.mark.parametrize(("gain", "expected"), [(1, "passes"), (1.25, "fails")])
def test_saturated_rows_of_attention_cancel_in_its_gradient(dtype, gain, expected):
    def attention(q, k, v):
        return functional.scaled_dot_product_attention(q + (gain - 1) * (q - q.detach()), k, v)

    heads = [(draw(2, 4, length, 8) * 5).to(dtype).requires_grad_() for length in (192, 6, 6)]
    assert parity(attention, *heads, reference=functional.scaled_dot_product_attention) == expected


def test_a_subnormal_result_needs_no_further_run():
    calls = []

    def reference(x):
        calls.append(x.dtype)
        return x * 3e-5

    nt.assert_parity(in_fp32(lambda x: x * 1e-5 * 3.0001), (draw(64, 64, dtype=torch.float16),), reference=reference)
    assert calls == [torch.float16, torch.float32]


def test_a_running_sum_errs_by_its_partial_sums_where_the_whole_sum_is_small():
    def running(x):
        return torch.from_numpy(x.cpu().numpy().cumsum(0)[-1]).to(x.device)

    x = draw(65536, 16)
    x -= 0.99 * x.mean(0)
    kernels = running, lambda x: running(x[1:]), lambda x: running(x.half().float()), lambda x: running(x) * 1.01
    verdicts = [parity(kernel, x, reference=lambda x: x.sum(0), gradients=False) for kernel in kernels]
    assert verdicts == ["passes", "fails", "fails", "fails"]


def test_a_step_that_cannot_flip_costs_a_hopeless_fault_no_runs():
    def runs(mask):
        calls = []
        assert parity(lambda x: x * 1.5, draw(64), reference=lambda x: calls.append(x) or x * mask(x)) == "fails"
        return len(calls)

    assert runs(lambda x: torch.ones_like(x) > 0) == runs(torch.ones_like)


@pytest.mark.parametrize("seed", range(4))
def test_logits_may_be_stored_between_operators(seed):
    def reference(a, b):
        return -(12 * functional.normalize(a) @ functional.normalize(b).T).log_softmax(1).diagonal()

    def kernel(a, b):
        a, b = (each / each.norm(dim=1, keepdim=True) for each in (a, b))
        return -(a @ b.T * 12).log_softmax(1).diagonal()

    torch.manual_seed(seed)
    common = draw(64, 256) * 0.6
    assert parity(kernel, *((common + draw(64, 256)).half() for _ in range(2)), reference=reference) == "passes"
