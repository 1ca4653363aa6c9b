"""Switches for formats, compilation and precision."""

from __future__ import annotations

import contextlib
import enum
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from npu_testkit._sim import state
from npu_testkit._sim.state import switches

__all__ = [
    "CubeMathType",
    "aclnn",
    "are_compatible_impl_enabled",
    "config",
    "conv",
    "get_mm_bmm_format_nd",
    "is_jit_compile_false",
    "matmul",
    "set_compile_mode",
    "set_mm_bmm_format_nd",
    "set_option",
    "use_compatible_impl",
]

_VALID_OPTION_VALUES = {
    "ACL_PRECISION_MODE": ("allow_fp32_to_fp16", "must_keep_origin_dtype"),
    "ACL_OP_SELECT_IMPL_MODE": ("high_performance", "high_precision"),
    "ACL_OP_COMPILER_CACHE_MODE": ("disable", "enable", "force"),
    "ACL_OP_DEBUG_LEVEL": tuple(map(str, range(5))),
    "ACL_AICORE_NUM": tuple(map(str, range(1, 33))),
}
_SWITCH_OF_OPTION = {
    "ALLOW_INTERNAL_FORMAT": "allow_internal_format",
    "ALLOW_CONV_HF32": "conv_hf32",
    "ALLOW_MATMUL_HF32": "matmul_hf32",
    "MM_BMM_ND_ENABLE": "matmul_in_nd",
    "jitCompile": "jit_compile",
}
_FIXED_OFF_ON_950 = ("allow_internal_format", "jit_compile")

ATTENTION_SWITCHES = {
    name: getattr(torch.backends.cuda, name)
    for kind in ("flash", "math", "mem_efficient")
    for name in (f"enable_{kind}_sdp", f"{kind}_sdp_enabled")
}
"""These set flags that torch keeps once for all devices."""


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    USE_FP32_ADD = 4
    FORCE_GRP_ACC_FOR_FP32 = 4


def _set_switch(name: str, on: bool) -> None:
    if on and name in _FIXED_OFF_ON_950 and not state.chip.family.internal_formats:
        warnings.warn(f"{name} cannot be turned on for {state.chip.name}, and stays off", stacklevel=3)
    else:
        setattr(switches, name, on)


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"npu option must be a dict, not {type(option).__name__}")
    for name, value in option.items():
        valid = _VALID_OPTION_VALUES.get(name)
        if valid and str(value) not in valid:
            raise ValueError(f"{name} is {value!r}; valid values are {', '.join(valid)}")
    for name, value in option.items():
        option[name] = switches.options[name] = str(value)
        if name in _SWITCH_OF_OPTION:
            _set_switch(_SWITCH_OF_OPTION[name], value == "enable")


def get_option(name: str) -> bytes | None:
    if name in _SWITCH_OF_OPTION:
        return b"enable" if getattr(switches, _SWITCH_OF_OPTION[name]) else b"disable"
    return switches.options[name].encode() if name in switches.options else None


def set_compile_mode(jit_compile: bool = False) -> None:
    _set_switch("jit_compile", bool(jit_compile))


def is_jit_compile_false() -> bool:
    return not switches.jit_compile


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    switches.matmul_in_nd = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return switches.matmul_in_nd


def use_compatible_impl(is_enable: bool) -> None:
    """The simulator's kernels are PyTorch's own either way."""
    switches.compatible_impl = bool(is_enable)


def are_compatible_impl_enabled() -> bool:
    return switches.compatible_impl


class _Config:
    """Write-only, as on a card: reading a name raises AttributeError."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_internal_format":
            _set_switch(name, bool(value))


class _Hf32Switch:
    def __init__(self, switch: str) -> None:
        self._switch = switch

    @property
    def allow_hf32(self) -> bool:
        return bool(getattr(switches, self._switch))

    @allow_hf32.setter
    def allow_hf32(self, on: bool) -> None:
        if not isinstance(on, bool):
            raise TypeError(f"allow_hf32 must be a bool, not {type(on).__name__}")
        setattr(switches, self._switch, on)


class _AclnnSwitches(_Hf32Switch):
    @contextlib.contextmanager
    def flags(self, allow_hf32: bool = True) -> Iterator[None]:
        before, self.allow_hf32 = self.allow_hf32, allow_hf32
        try:
            yield
        finally:
            self.allow_hf32 = before


class _MatmulSwitches(_Hf32Switch):
    @property
    def cube_math_type(self) -> CubeMathType | None:
        return None if switches.cube_math_type is None else CubeMathType(switches.cube_math_type)

    @cube_math_type.setter
    def cube_math_type(self, mode: CubeMathType) -> None:
        if not isinstance(mode, CubeMathType):
            raise TypeError(f"cube_math_type must be a torch.npu.CubeMathType, not {type(mode).__name__}")
        switches.cube_math_type = mode


config = _Config()
conv = _Hf32Switch("conv_hf32")
aclnn = _AclnnSwitches("conv_hf32")
matmul = _MatmulSwitches("matmul_hf32")
