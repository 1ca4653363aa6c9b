"""Fused optimizer steps, which change their arguments in place."""

import torch

from checks.calibration.registry import draw, kernel


def state(dtype, rows=48, width=64):
    """The parameter, its gradient, and the first and second moment."""
    drawn = (draw(dtype, rows, width, scale=scale, grad=False) for scale in (0.05, 1, 0.3))
    return *drawn, (torch.rand(rows, width) + 0.2).to(dtype)


def store(*pairs):
    for tensor, values in pairs:
        tensor.copy_(values)


def adamw(parameter, gradient, first, second):
    parameter.mul_(1 - 1e-2 * 0.1)
    first.mul_(0.9).add_(gradient, alpha=0.1)
    second.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    parameter.addcdiv_(first / (1 - 0.9**10), (second / (1 - 0.999**10)).sqrt() + 1e-8, value=-1e-2)


@kernel(adamw, state, "beta2 of 0.99", "step off by one")
def fused_adamw(fault, parameter, gradient, first, second):
    step, beta = 9 if fault == "step off by one" else 10, 0.99 if fault == "beta2 of 0.99" else 0.999
    mean, square = first.float().lerp(gradient.float(), 0.1), second.float().lerp(gradient.float() ** 2, 1 - beta)
    update = mean / (1 - 0.9**step) / (square.sqrt() / (1 - 0.999**step) ** 0.5 + 1e-8)
    store((parameter, parameter.float() - 1e-2 * (update + 0.1 * parameter.float())), (first, mean), (second, square))


def nesterov(parameter, gradient, velocity, _):
    velocity.mul_(0.9).add_(gradient)
    parameter.sub_(gradient + 0.9 * velocity, alpha=1e-3)


@kernel(nesterov, state, "plain momentum", "old velocity")
def fused_nesterov(fault, parameter, gradient, velocity, _):
    new = 0.9 * velocity.float() + gradient.float()
    update = gradient.float() + 0.9 * (velocity.float() if fault == "old velocity" else new)
    store((parameter, parameter.float() - 1e-3 * (new if fault == "plain momentum" else update)), (velocity, new))


def lion(parameter, gradient, mean, _):
    parameter.sub_((0.9 * mean + 0.1 * gradient).sign(), alpha=1e-3)
    mean.mul_(0.99).add_(gradient, alpha=0.01)


@kernel(lion, state, "betas swapped", "wrong sign")
def fused_lion(fault, parameter, gradient, mean, _):
    fast, slow = (0.01, 0.1) if fault == "betas swapped" else (0.1, 0.01)
    direction = mean.lerp(gradient, fast).sign().float() * (-1 if fault == "wrong sign" else 1)
    store((parameter, parameter.float() - 1e-3 * direction), (mean, mean.float().lerp(gradient.float(), slow)))


def rmsprop(parameter, gradient, _, second):
    second.mul_(0.99).add_(0.01 * gradient * gradient)
    parameter.sub_(1e-2 * gradient / (second.sqrt() + 1e-8))


@kernel(rmsprop, state, "no root", "rate 5% off")
def fused_rmsprop(fault, parameter, gradient, _, second):
    square = second.float().lerp(gradient.float() ** 2, 0.01)
    update = gradient.float() / square if fault == "no root" else gradient.float() / (square.sqrt() + 1e-8)
    store((parameter, parameter.float() - (1.05e-2 if fault == "rate 5% off" else 1e-2) * update), (second, square))
