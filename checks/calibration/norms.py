"""Norms and softmax."""

import torch
from torch.nn import functional

from checks.calibration.registry import draw, kernel, matrix, whole_blocks, with_backward


def weighted(dtype, rows=24, width=200):
    return draw(dtype, rows, width), draw(dtype, width, scale=0.2, mean=1)


def with_outliers(dtype, rows=8, width=1000):
    x = torch.randn(rows, width)
    x[:, :1] = 300
    return x.to(dtype).requires_grad_(), draw(dtype, width, scale=0.2, mean=1)


def small(dtype, rows=24, width=200):
    return draw(dtype, rows, width, scale=0.01), draw(dtype, width, scale=0.2, mean=1)


def shifted(dtype, rows=24, width=200):
    return draw(dtype, rows, width, mean=20), draw(dtype, width, scale=0.2, mean=1), draw(dtype, width)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, True) + 1e-5).rsqrt() * weight


@kernel(rms_norm, with_outliers, "squares in fp16", "padding counted")
def rms_norm_of_outliers(fault, x, weight):
    squares = (x.half() * x.half()).float() if fault == "squares in fp16" else x.float() * x.float()
    count = whole_blocks(x.shape[-1], 64) + 64 if fault == "padding counted" else x.shape[-1]
    return (x.float() / (squares.sum(-1, True) / count + 1e-5).sqrt() * weight.float()).to(x.dtype)


@kernel(rms_norm, small, "epsilon outside the root", "epsilon of 1e-6")
def rms_norm_rounded_twice(fault, x, weight):
    mean = x.float().pow(2).mean(-1, True)
    root = mean.sqrt() + 1e-5 if fault == "epsilon outside the root" else (mean + (1e-6 if fault else 1e-5)).sqrt()
    return weight * (x.float() / root).to(x.dtype)


@kernel(rms_norm, weighted, "projection left out", "last rows not summed")
def rms_norm_backward(fault, x, weight):
    def backward(gradient, _, x, weight):
        scale = (x.float().square().mean(-1, True) + 1e-5).rsqrt()
        unit, scaled = x.float() * scale, gradient.float() * weight.float()
        along = 0 if fault == "projection left out" else unit * (scaled * unit).mean(-1, True)
        rows = whole_blocks(len(x), 16) if fault == "last rows not summed" else len(x)
        return ((scaled - along) * scale).to(x.dtype), (gradient.float() * unit)[:rows].sum(0).to(x.dtype)

    return with_backward(lambda x, weight: rms_norm(x.float(), weight.float()).to(x.dtype), backward)(x, weight)


def with_residual(dtype, rows=24, width=200):
    return draw(dtype, rows, width), *weighted(dtype, rows, width)


@kernel(lambda r, x, w: (rms_norm(r + x, w), r + x), with_residual, "residual not added", "one plus the weight")
def add_rms_norm(fault, residual, x, weight):
    total = residual.float() + x.float()
    result = functional.rms_norm(total, total.shape[-1:], weight.float() + (fault == "one plus the weight"), 1e-5)
    return result.to(x.dtype), (x * 1 if fault == "residual not added" else total.to(x.dtype))


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, True)
    return centred / (centred.square().mean(-1, True) + 1e-5).sqrt() * weight + bias


def layer_norm_by_moments(x, weight, bias):
    mean = x.mean(-1, True)
    return (x - mean) * (x.square().mean(-1, True) - mean.square() + 1e-5).abs().rsqrt() * weight + bias


@kernel(layer_norm_by_moments, shifted, "moments in bf16", "blocks weighed alike")
def layer_norm_by_blocks(fault, x, weight, bias):
    blocks = x.float().split(64, -1)
    shares = [1 / len(blocks) if fault == "blocks weighed alike" else b.shape[-1] / x.shape[-1] for b in blocks]
    mean = sum(share * block.mean(-1, True) for share, block in zip(shares, blocks, strict=True))
    variance = sum(share * (block - mean).square().mean(-1, True) for share, block in zip(shares, blocks, strict=True))
    if fault == "moments in bf16":
        variance = (x.float().square().mean(-1, True).bfloat16() - mean.square().bfloat16()).float().abs()
    return ((x.float() - mean) * (variance + 1e-5).rsqrt() * weight.float() + bias.float()).to(x.dtype)


def narrow(dtype, rows=64, width=40):
    return *weighted(dtype, rows, width), draw(dtype, width)


@kernel(layer_norm, narrow, "unbiased variance", "bias before the weight")
def layer_norm_in_16_bits(fault, x, weight, bias):
    variance, mean = torch.var_mean(x, -1, correction=int(fault == "unbiased variance"), keepdim=True)
    unit = (x - mean) * (variance + 1e-5).rsqrt()
    return (unit + bias) * weight if fault == "bias before the weight" else torch.addcmul(bias, unit, weight)


def images(dtype, batch=4, height=6, width=7):
    return draw(dtype, batch, 8, height, width, mean=1), draw(dtype, 8, scale=0.2, mean=1), draw(dtype, 8)


def normalised(x, axes, weight, bias, shape):
    centred = x - x.mean(axes, True)
    unit = (centred / (centred.square().mean(axes, True) + 1e-5).sqrt()).reshape(shape)
    return unit * weight[:, None, None] + bias[:, None, None]


@kernel(lambda x, w, b: normalised(x.unflatten(1, (2, -1)), (2, 3, 4), w, b, x.shape), images, "4 groups", "no bias")
def group_norm(fault, x, weight, bias):
    return functional.group_norm(x, 4 if fault == "4 groups" else 2, weight, 0 * bias if fault == "no bias" else bias)


@kernel(lambda x, w, b: normalised(x, (0, 2, 3), w, b, x.shape), images, "mean detached", "last image left out")
def folded_batch_norm(fault, x, weight, bias):
    seen = x[:-1] if fault == "last image left out" else x
    variance, mean = torch.var_mean(seen.float(), (0, 2, 3), correction=0)
    scale = weight.float() * (variance + 1e-5).rsqrt()
    shift = bias.float() - (mean.detach() if fault == "mean detached" else mean) * scale
    return (x.float() * scale[:, None, None] + shift[:, None, None]).to(x.dtype)


def textbook_softmax(x):
    powers = (x - x.detach().amax(-1, True)).exp()
    return powers / powers.sum(-1, True)


@kernel(textbook_softmax, matrix, "padded with zeros", "tail not summed")
def softmax_by_blocks(fault, x):
    powers = torch.exp2((x.float() - x.detach().float().amax(-1, True)) * 1.4426950408889634)
    summed = powers[..., : whole_blocks(x.shape[-1], 64)] if fault == "tail not summed" else powers
    total = sum(block.sum(-1, True) for block in summed.split(64, -1))
    padding = -x.shape[-1] % 64 * (-x.detach().float().amax(-1, True)).exp() if fault == "padded with zeros" else 0
    return (powers * (1 / (total + padding))).to(x.dtype)


@kernel(lambda x: textbook_softmax(x).log(), matrix, "base 2 logarithm", "sum of the wrong axis")
def log_softmax_backward(fault, x):
    def forward(x):
        total = x.float().logsumexp(-1, True)
        return (x.float() - total * (1.442695 if fault == "base 2 logarithm" else 1)).to(x.dtype)

    def backward(gradient, output, _):
        total = gradient.float().sum(0 if fault == "sum of the wrong axis" else -1, True)
        return (gradient.float() - output.float().exp() * total).to(x.dtype)

    return with_backward(forward, backward)(x)
