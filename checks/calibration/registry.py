"""How a kernel of the calibration set is declared."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

KERNELS = {}


@dataclass(frozen=True)
class Kernel:
    """`body` takes the name of a fault, or None, and then the arguments. `inputs` takes a dtype and then sizes."""

    body: Callable
    naive: Callable
    inputs: Callable
    faults: tuple
    fp32_outputs: tuple

    def version(self, fault=None):
        return functools.partial(self.body, fault)

    def careful(self, *args):
        """The naive reference as a careful author writes it: in fp32, and cast back at the end."""
        dtype = next(arg.dtype for arg in args if is_float(arg))
        wide = [arg.float() if is_float(arg) else arg for arg in args]
        result = self.naive(*wide)
        if result is None:  # it works in place
            for arg, changed in zip(args, wide, strict=True):
                if is_float(arg):
                    arg.copy_(changed)
            return None
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        return tuple(y.to(dtype) if is_float(y) and n not in self.fp32_outputs else y for n, y in enumerate(result))


def kernel(naive, inputs, *faults, fp32_outputs=()):
    def register(body):
        KERNELS[body.__name__] = Kernel(body, naive, inputs, faults, fp32_outputs)
        return body

    return register


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def draw(dtype, *shape, scale=1.0, mean=0.0, grad=True):
    return (torch.randn(shape) * scale + mean).to(dtype).requires_grad_(grad)


def matrix(dtype, rows=24, width=200):
    return (draw(dtype, rows, width),)


def with_backward(forward, backward):
    """Return a function with a written backward, which takes the upstream gradient, the output and the inputs."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output = forward(*inputs)
            ctx.save_for_backward(output, *inputs)
            return output

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Fused.apply


def whole_blocks(length, block):
    """Return how many elements a loop covers that forgets the last, partial block."""
    return length // block * block
