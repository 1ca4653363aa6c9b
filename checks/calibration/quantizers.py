"""Quantisers, whose integers rounding may move by one."""

import torch

from checks.calibration.registry import draw, kernel


def activations(dtype, rows=24, width=256):
    return (draw(dtype, rows, width, grad=False),)


def per_token(x):
    scale = x.abs().amax(-1, True).float() / 127
    return (x / scale.to(x.dtype)).round().clamp(-127, 127).to(torch.int8), scale


@kernel(per_token, activations, "truncates", "no absolute value", fp32_outputs=(1,))
def per_token_int8(fault, x):
    peak = (x if fault == "no absolute value" else x.abs()).float().amax(-1, True)
    scaled = (x.float() * (127 / peak)).clamp(-127, 127)
    return (scaled if fault == "truncates" else scaled.round()).to(torch.int8), peak / 127


def static(x):
    return (x / 0.03 + 5).round().clamp(-128, 127).to(torch.int8), x.abs().amax()


@kernel(static, activations, "no clamp", "rounds down")
def static_int8(fault, x):
    scaled = x.float() * (1 / 0.03) + 5
    whole = (scaled + (0 if fault == "rounds down" else 0.5)).floor()
    return (whole.int() if fault == "no clamp" else whole.clamp(-128, 127)).to(torch.int8), x.abs().amax()


def grouped(dtype, rows=24, groups=8):
    return (draw(dtype, rows, 32 * groups, grad=False),)


def fake_int4(x):
    groups = x.unflatten(-1, (-1, 32))
    scale = groups.abs().amax(-1, True) / 7
    return ((groups / scale).round() * scale).flatten(-2)


@kernel(fake_int4, grouped, "8 levels", "groups of 64")
def fake_quantize_int4(fault, x):
    groups = x.float().unflatten(-1, (-1, 64 if fault == "groups of 64" else 32))
    inverse = (8 if fault == "8 levels" else 7) / groups.abs().amax(-1, True)
    return ((groups * inverse).round() / inverse).flatten(-2).to(x.dtype)


def weights(dtype, rows=24, inner=128, columns=48):
    integers = torch.randint(-127, 128, (inner, columns), dtype=torch.int8)
    return draw(dtype, rows, inner, grad=False), integers, (torch.rand(columns) / 200 + 0.005).to(dtype)


def quantized_product(x, integers, scales):
    rounded, scale = per_token(x)
    return (rounded.to(x.dtype) * scale.to(x.dtype)) @ (integers.to(x.dtype) * scales)


@kernel(quantized_product, weights, "scales shifted", "divides by 128")
def int8_product(fault, x, integers, scales):
    peak = x.abs().float().amax(-1, True)
    totals = (x.float() * (127 / peak)).round() @ integers.float()
    scales = scales.roll(1) if fault == "scales shifted" else scales
    return (totals * scales.float() * peak / (128 if fault == "divides by 128" else 127)).to(x.dtype)
