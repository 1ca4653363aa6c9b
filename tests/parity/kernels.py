"""What the planted faults are built from: the things that a hand-written kernel can do and torch's operators cannot."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import npu_testkit as nt


@dataclass(frozen=True)
class Fault:
    """A kernel that is wrong when `broken` is true, and its own corrected twin when it is not.

    Attributes:
        kernel: Takes `broken`, then the arguments.
        probe: The probe that must find it from the ordinary input; None if the plain check must.
        says: A pattern that the failure must match.
    """

    kernel: Callable
    reference: Callable
    inputs: Callable
    probe: str | None
    says: str


FAULTS = {}


def plant(reference, inputs, probe, says):
    def register(kernel):
        FAULTS[kernel.__name__] = Fault(kernel, reference, inputs, probe, says)
        return kernel

    return register


def normal(*shapes, dtype=torch.float32, grad=False):
    def draw():
        generator = torch.Generator().manual_seed(1)
        return tuple(torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes)

    return draw


def integers(shape, dtype=torch.int64):
    return lambda: (torch.randint(1, 1000, shape, generator=torch.Generator().manual_seed(1), dtype=dtype),)


def memory_of(tensor):
    """Return the whole buffer behind a tensor, as a kernel with its address sees it."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def is_blocked(tensor):
    return nt.formats.format_of(tensor) not in (nt.Format.ND, nt.Format.NCHW, nt.Format.NHWC, nt.Format.NCDHW)


def read_as_contiguous(tensor):
    """Read consecutive cells from the tensor's address, whatever its strides."""
    if is_blocked(tensor):
        return tensor
    start = tensor.storage_offset()
    return memory_of(tensor)[start : start + tensor.numel()].view(tensor.shape)


def read_as_nd(tensor, formats):
    """Take the stored bytes of these formats for row-major ones."""
    if nt.formats.format_of(tensor) not in formats:
        return tensor
    return memory_of(tensor)[: tensor.numel()].view(tensor.shape)


def beyond(tensor, cells):
    """Return the cells just after a contiguous tensor (just before, if negative), as far as its buffer has them."""
    if is_blocked(tensor) or not tensor.is_contiguous():
        return tensor.new_zeros(0)
    start = tensor.storage_offset()
    end = start + tensor.numel()
    return memory_of(tensor)[end : end + cells] if cells > 0 else memory_of(tensor)[max(start + cells, 0) : start]


def with_backward(forward, backward):
    """Return a function with a hand-written backward, which takes the upstream gradients and then the inputs."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *gradients):
            return backward(*gradients, *ctx.saved_tensors)

    return Kernel.apply


launches = itertools.count()
