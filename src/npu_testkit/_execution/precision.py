"""The dtypes in which the CPU side runs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping

import torch

from npu_testkit._device.selection import backend

Dtypes = Mapping[torch.dtype, torch.dtype]

HALVES = (torch.float16, torch.bfloat16)
WIDER: Dtypes = {
    **dict.fromkeys(HALVES, torch.float32),
    torch.float32: torch.float64,
    torch.complex32: torch.complex64,
    torch.complex64: torch.complex128,
}
WIDEST: Dtypes = {**WIDER, **dict.fromkeys(HALVES, torch.float64)}

_NO_KERNEL = re.compile("not implemented|unsupported dtype|half|bfloat16|low precision", re.IGNORECASE)


def widenings(tensors: Iterable[torch.Tensor]) -> list[Dtypes]:
    """Return the conversions to try for a run in higher precision, cheapest first."""
    present = {tensor.dtype for tensor in tensors}
    # Operators that take 16-bit data with fp32 parameters take no other mixture.
    is_mixed = torch.float32 in present and not present.isdisjoint(HALVES)
    return [WIDER, WIDEST][: (not present.isdisjoint(WIDER)) + is_mixed]


def lacks_kernel(error: Exception) -> bool:
    """Tell whether the CPU refused a dtype. torch has no exception type for that."""
    return isinstance(error, NotImplementedError) or (
        isinstance(error, RuntimeError) and bool(_NO_KERNEL.search(str(error)))
    )


def autocast_dtype() -> torch.dtype | None:
    """Return the dtype to which the caller has the device autocast."""
    kind = backend().device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def cpu_autocast(*, wide: bool) -> contextlib.AbstractContextManager[object]:
    """Return a context in which the CPU autocasts as the device does; in higher precision, not at all."""
    dtype = autocast_dtype()
    return contextlib.nullcontext() if dtype is None else torch.autocast("cpu", dtype, enabled=not wide)
