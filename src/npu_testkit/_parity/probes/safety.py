"""Refusing, for the CPU operators that trust their caller, the variants that would crash the process."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._execution.interception import Interceptor, base_name

_HUGE = 2**24
_SIZED_BY_VALUE = ("bincount", "repeat_interleave", "_local_scalar_dense")
_UNCHECKED_OFFSETS = ("embedding_bag", "ctc_loss", "segment_reduce")


def _refuse_unchecked_offsets(name: str) -> None:
    if any(part in name for part in _UNCHECKED_OFFSETS):
        raise ValueError(f"{name} does not check its offsets and lengths")


class RefuseUnsafeShapes(Interceptor):
    """Stops a reference that would run past the end of a tensor."""

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = base_name(operator)
        _refuse_unchecked_offsets(name)
        if "flash_attention" in name and not all(arg.numel() for arg in args[:3]):
            raise ValueError(f"{name} divides by the number of heads")  # torch 2.10 lets an empty input reach it
        if "batch_norm" in name and "backward" not in name:
            per_channel = (arg for arg in args[1:] if isinstance(arg, torch.Tensor) and arg.dim() == 1 and arg.numel())
            if any(len(vector) != args[0].shape[1] for vector in per_channel):
                raise ValueError(f"{name} needs one value for each channel")
        return operator(*args, **kwargs)


class RefuseHugeSizes(Interceptor):
    """Stops a reference that takes a huge integer for a size or a count, before it fills the memory."""

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = base_name(operator)
        _refuse_unchecked_offsets(name)
        if name in _SIZED_BY_VALUE:
            operand = args[0]
            if operand.dtype in (torch.int32, torch.int64) and operand.numel() and operand.max() >= _HUGE:
                raise OverflowError(f"{name} would use the integers as sizes")
        return operator(*args, **kwargs)
