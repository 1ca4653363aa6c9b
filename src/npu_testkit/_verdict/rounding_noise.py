"""Rerunning the reference as another correct implementation might round.

Each operator is computed in higher precision and rounded once, up or down at random. How far the results then move
shows what rounding can do to each element: cancellation, and steps such as floor or ReLU that it can flip.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.copying import WIDER, is_dense
from npu_testkit._execution.interception import Interceptor, base_name, map_operands, writes
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict.operands import rounded_operands

# The error of one operator, relative to its result. Vector maths in fp32 is good to a few steps, not to half of one.
NOISE = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8, torch.float32: 2.0**-22, torch.float64: 2.0**-51}

_SUMS = frozenset({"sum", "nansum", "cumsum", "dot", "mv", "mm", "bmm"})
_ACCUMULATING = _SUMS | {"mean", "addmm", "addmv", "addbmm", "baddbmm", "convolution", "convolution_backward"}
_NORMALISING = ("layer_norm", "batch_norm", "group_norm")
_NEAR_ZERO = 4  # roundings: a sum taken in parts is rounded several times, and so near zero its sign is open
_SAMPLE = 4096


def typical_size(tensor: torch.Tensor) -> float:
    """Return the median magnitude of the finite values that are not zero, from a sample."""
    sizes = sample(tensor.detach(), _SAMPLE).double().abs()
    sizes = sizes[sizes.isfinite() & (sizes != 0)]
    return float(sizes.median()) if sizes.numel() else 0.0


def random_signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randint(0, 2, like.shape, generator=generator, dtype=torch.int8, device="cpu").mul_(2).sub_(1)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)


def _has_exact_reciprocal(divisor: torch.Tensor | complex) -> torch.Tensor:
    return torch.as_tensor(abs(divisor), dtype=torch.float64, device="cpu").frexp().mantissa == 0.5


class RoundedOnce(Interceptor):
    """Every CPU operator computes in higher precision and rounds its result once."""

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = list(_tensors([args, list(kwargs.values())]))
        dtypes = {operand.dtype for operand in operands}
        if (
            operator.is_view
            or {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(operator.tags)
            or "empty" in base_name(operator)
            or not dtypes & NOISE.keys()
            or not all(operand.is_cpu and is_dense(operand) for operand in operands)
        ):
            return operator(*args, **kwargs)
        wider = {**WIDER, **dict.fromkeys(NOISE, torch.float64)} if torch.float32 in dtypes else WIDER

        def widen(operand: torch.Tensor) -> torch.Tensor:
            return operand.to(wider.get(operand.dtype, operand.dtype), copy=writes(operator))

        wide_args = map_operands(widen, args)
        wide_kwargs = {key: map_operands(widen, value) for key, value in kwargs.items()}
        result = operator(*args, **kwargs)
        try:
            precise = operator(*wide_args, **wide_kwargs)
        except Exception:  # no kernel in the wider dtype
            precise = result
        for narrow, wide in zip(_tensors(result), _tensors(precise), strict=False):
            if narrow.dtype in NOISE and narrow.is_cpu and is_dense(narrow) and narrow.shape == wide.shape:
                with contextlib.suppress(RuntimeError):  # a result that cannot be written to, such as an expanded one
                    narrow.copy_(self.adjust(wide, narrow.dtype, operator, wide_args, kwargs))
        return result

    def adjust(
        self, precise: torch.Tensor, dtype: torch.dtype, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        return precise


class RoundedAtRandom(RoundedOnce):
    """As `RoundedOnce`, but a result that needs rounding goes either way. `direction` -1 mirrors the run with 1."""

    def __init__(self, generator: torch.Generator, direction: int) -> None:
        super().__init__()
        self._generator, self._direction = generator, direction
        self._bits = backend().operand_bits()

    def adjust(
        self, precise: torch.Tensor, dtype: torch.dtype, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        name, noise = base_name(operator), NOISE[dtype]
        signs = random_signs(precise, self._generator)
        inexact = precise.to(dtype) != precise
        precise = precise.to(torch.promote_types(precise.dtype, WIDER.get(dtype, dtype)))
        size = precise.abs()
        if name in _ACCUMULATING or any(part in name for part in _NORMALISING):
            if dtype == torch.float32 and (bits := rounded_operands(name, self._bits)[1]):
                noise = 2.0**-bits
            # Exact zeros are padding and masks. The rest err by the size of their terms, not of their sum.
            inexact = (precise != 0) & (inexact.any() | (dtype == torch.float64))
            if name in _SUMS:
                size = torch.maximum(size, operator(*map_operands(torch.square, args), **kwargs).sqrt())
            else:
                size = size.clamp(min=typical_size(precise))
            size = torch.where(precise.abs() < _NEAR_ZERO * noise * size, _NEAR_ZERO * size, size)
        elif torch.Tag.pointwise in operator.tags and not kwargs:
            if name in ("div", "div_"):  # it may be a product with the reciprocal
                inexact = inexact | ~_has_exact_reciprocal(args[1])
            if dtype == torch.float64:  # there is nothing wider to tell by
                inexact = torch.ones_like(inexact)
        moved = precise + size * signs * (noise * self._direction)
        return torch.where(inexact & moved.isfinite(), moved, precise)
