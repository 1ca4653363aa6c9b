"""Versions and overflow detection."""

from __future__ import annotations

import re
import warnings

import torch

from npu_testkit._sim.state import switches

__all__ = [
    "_is_gte_cann_version",
    "clear_npu_overflow_flag",
    "get_cann_version",
    "get_npu_overflow_flag",
    "is_support_inf_nan",
    "npu_check_overflow",
]

_CANN_VERSION = "9.1.0"
_CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL", "DRIVER")


def get_cann_version(module: str = "CANN") -> str:
    """Return the release of CANN whose behaviour the simulator follows; empty for an unknown module."""
    return _CANN_VERSION if module in _CANN_MODULES else ""


def _release(version: str) -> tuple[int, int, int]:
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    if found is None:
        raise RuntimeError(f"{version!r} is not a CANN version such as 8.3.RC1 or 9.0.0")
    return int(found[1]), int(found[2]), int(found[3] or -1)  # a release candidate precedes x.y.0


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return _release(get_cann_version(module)) >= _release(version)


def is_support_inf_nan() -> bool:
    return not switches.saturate


def get_npu_overflow_flag() -> bool:
    if is_support_inf_nan():
        raise RuntimeError("There is no overflow flag in INF_NAN mode; use npu_check_overflow")
    return switches.overflowed


def clear_npu_overflow_flag() -> None:
    if is_support_inf_nan():
        warnings.warn("There is no overflow flag to clear in INF_NAN mode", stacklevel=2)
    switches.overflowed = False


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    if is_support_inf_nan():
        return not torch.as_tensor(grad).cpu().float().sum().isfinite()
    overflowed, switches.overflowed = switches.overflowed, False
    return overflowed
