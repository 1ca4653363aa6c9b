"""Kernels that compute as a card does: functions that err by a few steps of fp32, other sum orders, and HF32."""

import contextlib

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from checks.calibration.registry import draw, kernel, matrix, whole_blocks

APPROXIMATED = ("exp", "exp2", "log", "rsqrt", "sqrt", "reciprocal", "div", "sigmoid", "tanh", "erf", "sin", "cos")


def coarse(exact, lean=0):
    """Move fp32 values by up to three steps either way, or by `lean` steps. The move depends on the value alone."""
    bits = exact.detach().cpu().contiguous().view(torch.int32)
    moved = (bits + (lean or bits * 40503 % 8191 % 7 - 3)).view(torch.float32).to(exact.device)
    is_inexact = moved.isfinite() & (exact.detach().abs() > 1e-30) & (exact.detach().half() != exact.detach())
    return exact + torch.where(is_inexact, moved - exact.detach(), 0)


class _Approximating(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        applies = func.overloadpacket.__name__ in APPROXIMATED and not (kwargs or {}).get("rounding_mode")
        return coarse(result) if applies and result.dtype == torch.float32 else result


@contextlib.contextmanager
def approximated_functions():
    """A `port` that gives any kernel a card's functions, forward and backward."""
    with _Approximating():
        yield


def in_order(values):
    """Add along the last axis in one running fp32 sum, which is the least exact order."""
    return sum(values.unbind(-1))[..., None]


@kernel(lambda x: x.softmax(-1), matrix, "sum leaves out the tail", "base 2")
def softmax_on_a_card(fault, x):
    shifted = x.float() - x.detach().float().amax(-1, True)
    powers = coarse(shifted.exp2() if fault == "base 2" else shifted.exp())
    summed = powers[:, : whole_blocks(x.shape[1], 16)] if fault == "sum leaves out the tail" else powers
    return (powers * coarse(1 / in_order(summed), lean=3)).to(x.dtype)


@kernel(lambda x: x * (x.square().mean(-1, True) + 1e-6).rsqrt(), matrix, "one Newton step", "epsilon of 0.1")
def rms_norm_on_a_card(fault, x):
    mean = coarse(in_order(x.float().square()) / x.shape[-1]) + (0.1 if fault == "epsilon of 0.1" else 1e-6)
    root = 0.75 * (1.5 - 0.5 * mean * 0.75**2) if fault == "one Newton step" else coarse(mean.rsqrt(), lean=-3)
    return (x.float() * root).to(x.dtype)


@kernel(torch.tanh, matrix, "input clamped at 2", "factor lost")
def tanh_on_a_card(fault, x):
    wide = x.float().clamp(-2, 2) if fault == "input clamped at 2" else x.float().clamp(-20, 20)
    powers = coarse((wide * (1 if fault == "factor lost" else 2)).exp(), lean=3)
    return coarse((powers - 1) / (powers + 1)).to(x.dtype)


@kernel(functional.silu, matrix, "sign lost", "reciprocal of 5 bits")
def silu_on_a_card(fault, x):
    share = coarse(1 / (1 + coarse((x.float() * (1 if fault == "sign lost" else -1)).exp())))
    lost = (share * 32).floor() / 32 - share if fault == "reciprocal of 5 bits" else 0 * share
    return (x.float() * (share + lost.detach())).to(x.dtype)


def long_rows(dtype, rows=20, width=2048):
    return (draw(dtype, rows, width, mean=1),)


@kernel(lambda x: x.mean(-1), long_rows, "last block lost", "divided by the padded length")
def running_mean(fault, x):
    terms = x[:, :-128] if fault == "last block lost" else x
    length = x.shape[-1] + 64 * (fault == "divided by the padded length")
    return coarse(in_order(terms.float())[:, 0] / length).to(x.dtype)


def images(dtype, batch=2, height=8, width=9):
    return draw(dtype, batch, 12, height, width), draw(dtype, 10, 12, 3, 3, scale=0.1)


@kernel(lambda x, w: functional.conv2d(x, w), images, "one channel lost", "weights of 4 bits")
def convolution_in_hf32(fault, x, weight):
    """The simulated card shortens the operands of an fp32 convolution by default, as cuDNN does."""
    if fault == "weights of 4 bits":
        weight = weight + ((weight * 32).round() / 32 - weight).detach()
    parts = list(zip(x.float().split(1, 1), weight.float().split(1, 1), strict=True))
    return sum(functional.conv2d(*part) for part in parts[fault == "one channel lost" :]).to(x.dtype)
