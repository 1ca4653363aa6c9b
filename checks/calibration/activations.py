"""Activations, with approximated functions, and selections."""

import math

import torch
from torch.nn import functional

from checks.calibration.registry import draw, kernel, matrix, whole_blocks, with_backward


def series_exp(x, terms):
    """Reduce the range by powers of two, and sum a series for the rest."""
    powers = (x.detach() / math.log(2)).round().clamp(-200, 200)
    rest = (x - powers * math.log(2)).clamp(-1, 1)
    return sum(rest**n / math.factorial(n) for n in range(1, terms)).add(1) * torch.exp2(powers)


@kernel(torch.exp, matrix, "two terms", "input clamped")
def approximated_exp(fault, x):
    wide = x.float().clamp(max=2.5) if fault == "input clamped" else x.float()
    return series_exp(wide, 2 if fault == "two terms" else 8).to(x.dtype)


@kernel(lambda x: x * x.sigmoid(), matrix, "three terms", "slope of quick GELU")
def silu_by_approximated_exp(fault, x):
    wide = x.float() * (1.702 if fault == "slope of quick GELU" else 1)
    return (x.float() / (1 + series_exp(-wide, 3 if fault == "three terms" else 8))).to(x.dtype)


def tanh_gelu(x):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


@kernel(tanh_gelu, matrix, "cubic term lost", "constant mistyped")
def gelu_by_sigmoid(fault, x):
    wide, cubic = x.float(), {"cubic term lost": 0, "constant mistyped": 0.44715}.get(fault, 0.044715)
    return (wide * (1.5957691216057308 * wide * (1 + cubic * wide * wide)).sigmoid()).to(x.dtype)


@kernel(functional.gelu, matrix, "erf unscaled", "1% too large")
def gelu_in_16_bits(fault, x):
    result = 0.5 * x * (1 + torch.erf(x if fault == "erf unscaled" else x * 0.5**0.5))
    return result * 1.01 if fault == "1% too large" else result


def gated(dtype, rows=24, width=200):
    return draw(dtype, rows, width), draw(dtype, rows, width)


@kernel(lambda gate, up: gate * gate.sigmoid() * up, gated, "derivative of sigmoid only", "tail unwritten")
def swiglu_backward(fault, gate, up):
    def forward(gate, up):
        result = functional.silu(gate.float()).to(up.dtype) * up
        if fault == "tail unwritten":
            result[:, whole_blocks(up.shape[1], 16) :] = 0
        return result

    def backward(gradient, _, gate, up):
        wide, share = gate.float(), gate.float().sigmoid()
        slope = wide * share * (1 - share) + (0 if fault == "derivative of sigmoid only" else share)
        return (gradient.float() * up.float() * slope).to(up.dtype), (gradient.float() * wide * share).to(up.dtype)

    return with_backward(forward, backward)(gate, up)


@kernel(lambda x: x.exp().log1p(), matrix, "threshold of 2", "offset of 0.01")
def softplus(fault, x):
    result = functional.softplus(x.float(), threshold=2 if fault == "threshold of 2" else 20)
    return (result + (0.01 if fault == "offset of 0.01" else 0)).to(x.dtype)


def router_scores(dtype, tokens=200, experts=16):
    return (draw(dtype, tokens, experts),)


def route(scores):
    weights, experts = scores.softmax(-1).topk(2)
    return weights / weights.sum(-1, True), experts


@kernel(route, router_scores, "not renormalised", "last expert never chosen")
def router(fault, scores):
    seen = scores[:, :-1] if fault == "last expert never chosen" else scores
    best, experts = seen.float().flip(-1).topk(2)
    total = (scores.float() if fault == "not renormalised" else best).logsumexp(-1, True)
    return (best - total).exp().to(scores.dtype), seen.shape[-1] - 1 - experts


def maps(dtype, batch=2, height=8, width=10):
    return (draw(dtype, batch, 4, 2 * height, 2 * width),)


@kernel(lambda x: functional.max_pool2d(x, 2), maps, "starts from zero", "one corner missed")
def max_pool(fault, x):
    corners = [x[..., row::2, column::2] for row in (1, 0) for column in (1, 0)]
    result = torch.stack(corners[1:] if fault == "one corner missed" else corners).amax(0)
    return result.clamp(min=0) if fault == "starts from zero" else result
