"""Making the reference err as rounding may: by moving its inputs, or the results of its operators."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._base import operators
from npu_testkit._base.operands import tensors_in
from npu_testkit._device.backend import OperandBits
from npu_testkit._execution.bits import as_integers
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Proceed, Rule, family
from npu_testkit._execution.upstream import PERIOD, seeded_generator
from npu_testkit._verdict import measures, thresholds
from npu_testkit._verdict.thresholds import rounding

_SUMS = {"sum": (0,), "mean": (0,), **operators.CONVOLUTIONS, **operators.MATRIX_PRODUCTS}


@functools.cache
def _table() -> torch.Tensor:
    return torch.rand(PERIOD, generator=seeded_generator(0, "moves"), dtype=torch.float32, device="cpu")


class Jitter:
    """A source of random moves. They depend on its name and the values alone, so that two sides can share them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def uniform(self, values: torch.Tensor) -> torch.Tensor:
        """Return a number from 0 to 1 for each value."""
        count = values.numel()
        some = values.flatten()[:: count // 16 | 1].float()
        start = zlib.crc32(f"{self._name} {count}".encode() + as_integers(some.contiguous()).numpy().tobytes()) % PERIOD
        table = _table() if start + count <= PERIOD else _table().repeat((start + count) // PERIOD + 1)
        return table[start : start + count].view(values.shape)

    def signs(self, values: torch.Tensor) -> torch.Tensor:
        return (self.uniform(values) < 0.5) * 2 - 1

    def moved(self, values: torch.Tensor, size: float | torch.Tensor) -> torch.Tensor:
        """Return the values times `1 + size` or `1 - size`. A dtype that cannot show that moves by a step."""
        if values.is_complex():
            return torch.view_as_complex(self.moved(torch.view_as_real(values.resolve_conj()), size).contiguous())
        sizes = torch.as_tensor(size, dtype=values.dtype).clamp(min=torch.finfo(values.dtype).eps)
        moved = values + values * (self.signs(values) * sizes)
        # Other code may refuse a probability or a cosine just above 1.
        return torch.where(((values.abs() <= 1) & (moved.abs() > 1)) | ~moved.isfinite(), values, moved)

    def rounded(self, values: torch.Tensor, dtype: torch.dtype, coarser: float = 1.0) -> torch.Tensor:
        """Round up or down at random, as an operator in `dtype` may. What that dtype holds exactly stays."""
        if values.is_complex():
            parts = self.rounded(torch.view_as_real(values.resolve_conj()), dtype, coarser)
            return torch.view_as_complex(parts.contiguous())
        size = max(coarser * rounding(dtype), torch.finfo(values.dtype).eps) * 2 / torch.finfo(dtype).eps
        wide = values.to(torch.float64 if dtype.itemsize > 2 else torch.promote_types(values.dtype, torch.float32))
        step = measures.steps(wide, dtype) * 2.0 ** round(math.log2(size))
        rounded = ((wide / step + self.uniform(values)).floor_() * step).to(values.dtype)
        is_exact = values.to(dtype) == values if dtype.itemsize < values.itemsize else False
        return torch.where(is_exact | ~rounded.isfinite(), values, rounded)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _terms(operator: Any, operands: list[torch.Tensor], result: torch.Tensor) -> int:
    """Return about how many terms an operator may add up for one element."""
    if torch.Tag.pointwise in operator.tags:
        return 1
    if family(operator) == "convolution_backward" and result.shape != operands[1].shape:
        return operands[0][:, 0].numel()  # a parameter's gradient has one for each position in the batch
    return max((max(each.numel() // result.numel(), *each.shape, 1) for each in operands), default=1)


def _partial_sums(operator: Any, args: list[Any], kwargs: dict[str, Any], jitter: Jitter) -> list[torch.Tensor]:
    """Return each result for terms with random signs. A running sum rounds values that large, even if it cancels."""
    position, *_ = _SUMS.get(family(operator), (None,))
    if position is None or operator._schema.is_mutable or not args[position].is_floating_point():
        return []
    signed = args[position] * jitter.signs(args[position])
    return list(tensors_in(operator(*args[:position], signed, *args[position + 1 :], **kwargs)))


def _err_as_if_fused(name: str, args: list[Any], result: torch.Tensor, jitter: Jitter, dtype: torch.dtype) -> None:
    """A fused softmax rounds values that a whole row shares, and that the reference's operator never stores."""
    if name == "_softmax_backward_data":  # the row's sum, which attention takes from its rounded output
        terms = measures.finite(args[0]).square().mean(args[2], True).sqrt()
        result += args[1] * (jitter.moved(terms, 2 * thresholds.DEVIATION * rounding(dtype)) - terms)
    elif name in ("_softmax", "_log_softmax"):  # the logarithm of the row's sum, in fp32
        peak = measures.finite(args[0].amax(args[1], True))
        error = jitter.signs(peak) * peak * min(thresholds.CANCELLING, rounding(dtype))
        result += error.clamp(-thresholds.GROSS, thresholds.GROSS) * (result if name == "_softmax" else 1)


def rounded_results(jitter: Jitter, dtype: torch.dtype, *, tables_only: bool) -> Rule:
    """Round what each operator computes. Tables are the values that come from no float input, such as positions."""
    tables: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def rule(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result, name = proceed(*args, **kwargs), family(operator)
        operands = [each for each in tensors_in(args, kwargs) if rounding(each.dtype) and is_dense(each)]
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name
        if (operator.is_view and name != "lift_fresh") or torch.Tag.inplace_view in operator.tags:
            return result
        is_table = not is_random and (name == "lift_fresh" or all(x.untyped_storage() in tables for x in operands))
        written = args[0] if result is None and args else result  # as the `_foreach` operators write
        partial_sums = functools.cache(lambda: _partial_sums(operator, args, kwargs, jitter))
        for index, each in enumerate(tensors_in(written)):
            if not (rounding(each.dtype) and each.is_cpu and is_dense(each) and each.numel()) or each._is_zerotensor():
                continue
            (tables.add if is_table else tables.discard)(each.untyped_storage())
            is_moved = is_table or not tables_only
            if is_moved and not (is_random or "empty" in name or name in operators.EXACT or name in operators.STEPS):
                terms = _terms(operator, operands, each) if dtype.itemsize > 2 else 1
                sums = max(math.sqrt(terms / thresholds.TERMS_PER_ROUNDING), 1)
                with contextlib.suppress(RuntimeError):  # it cannot be written to, such as an expanded result
                    _err_as_if_fused(name, args, each, jitter, dtype)
                    each.copy_(jitter.rounded(each, dtype, sums))
                    if sums > 1 and partial_sums():
                        larger = measures.finite(partial_sums()[index].abs() - each.abs()).clamp(min=0)
                        each += jitter.signs(larger) * larger * (sums * thresholds.DEVIATION * rounding(dtype))
        return result

    return rule


def shortened_operands(
    bits: OperandBits, shorten: Callable[[torch.Tensor, int], torch.Tensor], dtype: torch.dtype
) -> Rule:
    """Apply `shorten` to the operands of `dtype` that the device multiplies with fewer bits: HF32, or TF32 on CUDA."""
    products = operators.MATRIX_PRODUCTS | operators.FUSED_PRODUCTS

    def rule(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        for table, kept in ((operators.CONVOLUTIONS, bits.conv), (products, bits.matmul)):
            for position in table.get(family(operator), ()) if kept else ():
                operand = args[position]
                if kept and operand.dtype in (dtype, torch.float32) and operand.is_cpu and is_dense(operand):
                    args[position] = shorten(operand, kept) if operand.numel() else operand
        return proceed(*args, **kwargs)

    return rule
