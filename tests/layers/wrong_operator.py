"""An operator whose device kernel is wrong on request, and a function of ten operators that uses it."""

import inspect

import torch


@torch.library.custom_op("testkit_tests::scale", mutates_args=())
def scale(x: torch.Tensor, forward_error: float, backward_error: float) -> torch.Tensor:
    return x * (2 if x.is_cpu else 2 + forward_error)


def _remember(ctx, inputs, output):
    ctx.error = inputs[2]


def _differentiate(ctx, gradient):
    return scale(gradient, ctx.error, 0.0), None, None  # wrong: backward


scale.register_autograd(_differentiate, setup_context=_remember)


def ten_operators(x, phase):
    x = torch.sigmoid(x + 1) * x
    x = x - x.mean(-1, keepdim=True)
    x = scale(x, 0.04 * (phase == "forward"), 0.04 * (phase == "backward"))  # wrong: forward
    return torch.softmax(x.exp().sqrt() / 3, -1)


def wrong_line(phase):
    lines = inspect.getsource(inspect.getmodule(wrong_line)).splitlines()
    return f"{__file__}:{1 + next(number for number, line in enumerate(lines) if line.endswith(f'# wrong: {phase}'))}"
