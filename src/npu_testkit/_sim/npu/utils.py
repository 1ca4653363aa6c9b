"""Versions and overflow detection."""

from __future__ import annotations

import math
import os
import re
import warnings

import torch

from npu_testkit._sim.operators.support import not_modelled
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
    if not isinstance(module, str):
        raise RuntimeError(f"module must be a string such as 'CANN', not {type(module).__name__}")
    return _CANN_VERSION if module in _CANN_MODULES else ""


def _release(version: str) -> tuple[int, int, int] | None:
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    return found and (int(found[1]), int(found[2]), int(found[3] or -1))  # a release candidate precedes x.y.0


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    installed, wanted = _release(get_cann_version(module)), _release(version)
    if module == "DRIVER" or (wanted and wanted < (8, 1)):
        raise RuntimeError("torch_npu compares only versions from 8.1.RC1 on, and not the driver's")
    return bool(installed and wanted and installed >= wanted)


def is_support_inf_nan() -> bool:
    return not switches.saturate


def get_npu_overflow_flag() -> bool:
    if is_support_inf_nan():
        if os.environ.get("FORCE_OVERFLOW_CHECK") == "1":
            raise not_modelled("the overflow flag under FORCE_OVERFLOW_CHECK")
        raise RuntimeError("There is no overflow flag in INF_NAN mode; use npu_check_overflow")
    return switches.overflowed


def clear_npu_overflow_flag() -> None:
    if is_support_inf_nan():
        warnings.warn("There is no overflow flag to clear in INF_NAN mode", stacklevel=2)
    switches.overflowed = False


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    if is_support_inf_nan():
        if not isinstance(grad, torch.Tensor | float):
            raise RuntimeError(f"npu_check_overflow takes a tensor or a float, not {type(grad).__name__}")
        return not math.isfinite(grad if isinstance(grad, float) else grad.detach().cpu().float().sum())
    overflowed, switches.overflowed = switches.overflowed, False
    return overflowed
