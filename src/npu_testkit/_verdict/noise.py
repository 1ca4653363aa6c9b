"""Making the reference err as rounding may: by moving its inputs, or the operands of its operators."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._base import operators
from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._device.backend import OperandBits
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Proceed, Rule, family
from npu_testkit._execution.precision import WIDER, WIDEST
from npu_testkit._execution.upstream import PERIOD, seeded_generator
from npu_testkit._verdict.measures import finite
from npu_testkit._verdict.thresholds import rounding

_MANY_ROWS = 4


@functools.cache
def _sign_table() -> torch.Tensor:
    bits = torch.randint(2, (PERIOD,), generator=seeded_generator(0, "signs"), dtype=torch.int8, device="cpu")
    return bits * 2 - 1


class Jitter:
    """A source of moves of at most one rounding. Runs with the same name get the same moves."""

    def __init__(self, name: str) -> None:
        self._random = random.Random(name)

    def signs(self, shape: tuple[int, ...]) -> torch.Tensor:
        count, start = torch.Size(shape).numel(), self._random.randrange(PERIOD)
        return _sign_table().repeat((start + count) // PERIOD + 1)[start : start + count].view(shape)

    def __call__(self, values: torch.Tensor, size: float) -> torch.Tensor:
        """Half of the move is each element's own. Half is shared by its row, as that of a rounded sum or norm is."""
        if not size or not values.numel():
            return values
        factors = self.signs(values.shape)
        if values.dim() > 1 and values.numel() >= _MANY_ROWS * values.shape[-1]:
            factors = factors + self.signs((*values.shape[:-1], 1))
        moved = torch.addcmul(values, values, factors, value=size / 2)
        # Other code may refuse a probability or a cosine just above 1.
        return torch.where(((values.abs() == 1) & (factors > 0)) | values.isinf(), values, moved)


def _computes(operator: Any, operands: list[torch.Tensor]) -> bool:
    return (
        not operator.is_view
        and not {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(operator.tags)
        and "empty" not in family(operator)
        and any(rounding(operand.dtype) for operand in operands)
        and all(operand.is_cpu and is_dense(operand) for operand in operands)
    )


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def noisy_operands(jitter: Jitter, size: float, *, forward: bool) -> Rule:
    """In a run in higher precision, move what each operator reads, as if that had been stored in the device's dtype."""

    def rule(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = family(operator)
        if not (name and (forward or in_backward())) or name in operators.STEPS or name in operators.EXACT:
            return proceed(*args, **kwargs)
        if _computes(operator, tensors_in(args, kwargs)):
            for position, argument in enumerate(operator._schema.arguments[: len(args)]):
                moved = map_tensors(lambda x: jitter(x, size if rounding(x.dtype) else 0), args[position])
                is_written = argument.alias_info and argument.alias_info.is_write
                if not (is_written or argument.name in operators.WRITTEN_UNDECLARED):
                    args[position] = moved
                elif torch.Tag.pointwise in operator.tags:
                    args[position].copy_(moved)
        return proceed(*args, **kwargs)

    return rule


def rounded_once(jitter: Jitter | None = None) -> Rule:
    """Where a whole run has no higher precision, give each operator that. With `jitter`, round either way."""

    def rule(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in(args, kwargs)
        if not _computes(operator, operands) or family(operator) in (
            "_to_copy",
            "nan_to_num",
            *operators.DEFINED_BY_DTYPE,
        ):
            return proceed(*args, **kwargs)
        wider = WIDEST if any(operand.dtype == torch.float32 for operand in operands) else WIDER
        copy = operator._schema.is_mutable
        wide_args, wide_kwargs = map_tensors(lambda x: x.to(wider.get(x.dtype, x.dtype), copy=copy), (args, kwargs))
        result = precise = proceed(*args, **kwargs)
        with contextlib.suppress(RuntimeError):  # there is no kernel in the wider dtype
            precise = proceed(*wide_args, **wide_kwargs)
        for narrow, wide in zip(tensors_in(result), tensors_in(precise), strict=False):
            if (size := rounding(narrow.dtype)) and narrow.is_cpu and is_dense(narrow) and narrow.shape == wide.shape:
                if jitter:  # twice the move, since the cast below takes about half of it back
                    is_exact = (wide.to(narrow.dtype) == wide) & (wide.dtype != narrow.dtype)
                    wide = torch.where(is_exact, wide, jitter(wide, 2 * size))
                with contextlib.suppress(RuntimeError):  # it cannot be written to, such as an expanded result
                    narrow.copy_(wide)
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
                    args[position] = shorten(operand, kept)
        return proceed(*args, **kwargs)

    return rule


def mean_squares(moves: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([finite(move) for move in moves]).square().mean(0)
