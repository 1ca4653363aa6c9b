"""The dtypes in which the CPU side runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from npu_testkit._base.operands import HALVES, map_tensors, tensors_in
from npu_testkit._base.user_code import raised_by_user
from npu_testkit._device.selection import backend
from npu_testkit._execution.interception import Interceptor, Proceed

Dtypes = Mapping[torch.dtype, torch.dtype]

WIDER: Dtypes = {
    **dict.fromkeys(HALVES, torch.float32),
    torch.float32: torch.float64,
    torch.complex32: torch.complex64,
    torch.complex64: torch.complex128,
}
WIDEST: Dtypes = {**WIDER, **dict.fromkeys(HALVES, torch.float64)}
PROMOTING: Dtypes = dict(WIDER)
"""The same conversions, for code that makes tensors of a fixed dtype: operators that refuse the mixture widen those."""

AS_FP32: Dtypes = dict.fromkeys(HALVES, torch.float32)


def widenings(tensors: Iterable[torch.Tensor]) -> list[Dtypes]:
    """Return the conversions to try for a run in higher precision, cheapest first."""
    present = {tensor.dtype for tensor in tensors}
    # Operators that take 16-bit data with fp32 parameters take no other mixture.
    is_mixed = torch.float32 in present and not present.isdisjoint(HALVES)
    return [] if present.isdisjoint(WIDER) else [WIDER, *[WIDEST] * is_mixed, PROMOTING]


def lacks_kernel(error: Exception) -> bool:
    """Tell whether the CPU may have refused a dtype. torch has no exception type for that, so a wider run must tell."""
    return isinstance(error, NotImplementedError) or (isinstance(error, RuntimeError) and not raised_by_user(error))


def autocast_dtype(device: torch.device | None = None) -> torch.dtype | None:
    """Return the dtype to which the caller has a device autocast; by default the one under test."""
    kind = (device or backend().device).type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _promote(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return proceed(*args, **kwargs)
    except RuntimeError:
        floats = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point() and tensor.is_cpu}
        if len(floats) < 2:
            raise
    written = args[0] if operator._schema.is_mutable and isinstance(args[0], torch.Tensor) else None
    dtype = max(floats, key=lambda each: each.itemsize) if written is None else written.dtype
    return proceed(*map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, args), **kwargs)


def computing_in(dtypes: Dtypes) -> Iterator[contextlib.AbstractContextManager[object]]:
    """Yield the contexts that set the CPU up for these conversions. With none, it autocasts as the device does."""
    if dtype := autocast_dtype():
        yield torch.autocast("cpu", dtype, enabled=not dtypes)
    if dtypes is PROMOTING:
        yield Interceptor(_promote)
