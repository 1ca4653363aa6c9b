"""Small pieces that most operator bodies need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from npu_testkit._base import chips

_Value = TypeVar("_Value")


def wide(tensor: Tensor) -> Tensor:
    """Return the tensor in the precision that the device computes in."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def unwritten(like: Tensor) -> Tensor:
    """Return what stands for memory that a card leaves as it was. Zeros would let code pass that relies on it."""
    is_float = like.is_floating_point() and like.itemsize > 1
    return torch.full(like.shape, torch.nan if is_float else 85).to(like.dtype)


def rounded(result: Tensor, like: Tensor) -> Tensor:
    """Round a result to its input's dtype."""
    require(like.is_floating_point(), f"expected a tensor of floats, but got {like.dtype}")
    return result.to(like.dtype)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a copy of the elements' bytes in logical order."""
    return tensor.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def plus(tensor: Tensor, term: Tensor | None) -> Tensor:
    """As in a kernel, only the second operand is broadcast."""
    return tensor if term is None else tensor + wide(term).expand_as(tensor)


def times(tensor: Tensor, factor: Tensor | None) -> Tensor:
    return tensor if factor is None else tensor * wide(factor).expand_as(tensor)


def require(condition: object, message: str) -> None:
    """Refuse input that a card refuses too. torch_npu reports such input as RuntimeError."""
    if not condition:
        raise RuntimeError(message)


def given(name: str, value: _Value | None) -> _Value:
    """Return an optional argument that the other arguments have made necessary."""
    if value is None:
        raise RuntimeError(f"{name} is required with these arguments")
    return value


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def same_dtype(**tensors: Tensor | None) -> None:
    dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    listed = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
    require(len(set(dtypes.values())) <= 1, f"the dtypes must be equal, but {listed}")


def same_shape(**tensors: Tensor | None) -> None:
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items() if tensor is not None}
    first = next(iter(shapes.values()))
    require(all(shape == first for shape in shapes.values()), f"the shapes must be equal, but are {shapes}")


def has_shape(name: str, tensor: Tensor | None, *sizes: int | None) -> None:
    """None stands for any size."""
    if tensor is not None and not (
        tensor.dim() == len(sizes) and all(size in (None, real) for size, real in zip(sizes, tensor.shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise RuntimeError(f"{name} must have shape [{wanted}], but has {list(tensor.shape)}")


def has_dtype(name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    one_of(f"the dtype of {name}", tensor.dtype, dtypes)


def not_negative(**sequences: Sequence[int]) -> None:
    """Unlike torch's own operators, these do not count from the end, or work a size out."""
    for name, numbers in sequences.items():
        require(min(numbers, default=0) >= 0, f"{name} must hold no negative number, but is {list(numbers)}")


def has_rank(name: str, tensor: Tensor, *ranks: int) -> None:
    wanted = " or ".join(map(str, ranks))
    require(tensor.dim() in ranks, f"{name} must have {wanted} dimensions, but has shape {list(tensor.shape)}")


def running_to_sizes(ends: Sequence[int], total: int, name: str) -> list[int]:
    """Turn running totals into sizes. They may stop short of `total`."""
    sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    require(
        min(sizes, default=0) >= 0 and sum(sizes) <= total,
        f"{name} must give running totals that never fall and end at {total} at most, not {list(ends)}",
    )
    return sizes


def is_on(family: str) -> bool:
    """Tell whether the device is of a family. As the CPU's reference, a body also runs beside a real card."""
    chip = chips.identify(npu.get_device_name()) if (npu := getattr(torch, "npu", None)) else None
    return chip is not None and chip.family.label == family


def not_modelled(what: str) -> NotImplementedError:
    return NotImplementedError(f"the simulator does not model {what}")


def refuse(**options: object) -> None:
    """Raise for the first of these unmodelled options that is in use, which is neither None nor False."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise not_modelled(f"the option {name}")


def pull_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of `function(*inputs)` in full precision, whatever the autograd mode."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [wide(tensor.detach()).clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return torch.autograd.grad(output, leaves, gradient.to(output.dtype, copy=True))


def write_out(out: Tensor, result: Tensor) -> Tensor:
    """Deliver a result through an `out=` argument."""
    require(out.dtype == result.dtype, f"out must have dtype {result.dtype}, but has {out.dtype}")
    return out.resize_(result.shape).copy_(result)
