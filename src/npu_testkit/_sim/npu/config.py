"""Switches for formats, compilation and precision."""

from __future__ import annotations

import contextlib
import enum
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_testkit._sim import environment, state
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
_OTHER_OPTIONS = """ACL_DEBUG_DIR ACL_OPTYPELIST_FOR_IMPLMODE ACL_OP_COMPILER_CACHE_DIR ACL_OP_DEBUG_OPTION
    CUBE_MATH_TYPE FORCE_ACLNN_OP_LIST NPU_FUZZY_COMPILE_BLACKLIST OP_HOOK_ENABLE STRONG_CONSISTENCY
    TORCH_NPU_USE_COMPATIBLE_IMPL autotune autotunegraphdumppath bmmv2_enable jitCompileInit mdldumpconfigpath
    mdldumpswitch"""
_OPTIONS = sorted([*_VALID_OPTION_VALUES, *_SWITCH_OF_OPTION, *_OTHER_OPTIONS.split()])
_DEPRECATED_OPTIONS = ("ACL_OP_SELECT_IMPL_MODE", "ACL_OPTYPELIST_FOR_IMPLMODE")
_FIXED_OFF_ON_950 = ("allow_internal_format", "jit_compile")


def _without_effect(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def warning(*args: Any, **kwargs: Any) -> Any:
        warnings.warn("This flag is torch's, for all devices. It chooses no kernel on an NPU.", stacklevel=2)
        return function(*args, **kwargs)

    return warning


ATTENTION_SWITCHES = {
    name: _without_effect(getattr(torch.backends.cuda, name))
    for kind in ("flash", "math", "mem_efficient")
    for name in (f"enable_{kind}_sdp", f"{kind}_sdp_enabled")
}


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


def _set_switch(name: str, on: bool) -> None:
    if on and name in _FIXED_OFF_ON_950 and not state.chip.family.internal_formats:
        warnings.warn(f"{name} cannot be turned on for {state.chip.name}, and stays off", stacklevel=3)
    elif on and name == "jit_compile" and not (switches.jit_compile or environment.has_jit_compiler):
        raise RuntimeError("jit_compile cannot be turned on under ACL_OP_INIT_MODE=2; set that variable to 0 or 1")
    else:
        setattr(switches, name, on)


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"npu option must be a dict, not {type(option).__name__}")
    for name, value in option.items():
        valid = _VALID_OPTION_VALUES.get(name)
        if valid and str(value) not in valid:
            raise ValueError(f"{name} is {value!r}; valid values are {', '.join(valid)}")
        if name in _DEPRECATED_OPTIONS:
            warnings.warn(f"torch_npu has deprecated the option {name}", stacklevel=2)
        option[name] = str(value)
    set_native_options(option)


def set_native_options(options: dict[str, str]) -> None:
    for name, value in options.items():
        if not isinstance(value, str):
            raise TypeError(f"the value of {name} must be a string, not {type(value).__name__}")
        if name not in _OPTIONS:
            raise RuntimeError(f"invalid npu option name: {name}; valid ones are {', '.join(_OPTIONS)}")
        if name in _SWITCH_OF_OPTION:
            _set_switch(_SWITCH_OF_OPTION[name], value == "enable")
        elif name == "CUBE_MATH_TYPE":
            switches.cube_math_type = int(value) if value else None
        elif name == "TORCH_NPU_USE_COMPATIBLE_IMPL":
            switches.compatible_impl = value == "1"
        switches.options[name] = value


def get_option(name: str) -> bytes | None:
    if name in _SWITCH_OF_OPTION:
        return b"enable" if getattr(switches, _SWITCH_OF_OPTION[name]) else b"disable"
    return switches.options.get(name, "").encode() if name in _OPTIONS else None


def set_compile_mode(jit_compile: bool = False) -> None:
    _set_switch("jit_compile", bool(jit_compile))


def is_jit_compile_false() -> bool:
    return not switches.jit_compile


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    switches.matmul_in_nd = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return switches.matmul_in_nd


def use_compatible_impl(is_enable: bool) -> None:
    set_native_options({"TORCH_NPU_USE_COMPATIBLE_IMPL": "1" if is_enable else "0"})


def are_compatible_impl_enabled() -> bool:
    return switches.compatible_impl


class _Config:
    """Write-only, as on a card: reading a name raises AttributeError."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_internal_format":
            _set_switch(name, bool(value))


class _Precision:
    """As on a card, setting an unknown name does nothing, and reading one gives None."""

    def __init__(self, switch: str) -> None:
        vars(self)["_switch"] = switch

    def __getattr__(self, name: str) -> object:
        if name == "cube_math_type" and self is matmul and switches.cube_math_type is not None:
            return CubeMathType(switches.cube_math_type)
        return getattr(switches, vars(self)["_switch"]) if name == "allow_hf32" else None

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_hf32":
            if not isinstance(value, bool):
                raise TypeError(f"allow_hf32 must be a bool, not {type(value).__name__}")
            setattr(switches, vars(self)["_switch"], value)
        elif name == "cube_math_type" and self is matmul:
            if not isinstance(value, CubeMathType):
                raise TypeError(f"cube_math_type must be a torch.npu.CubeMathType, not {type(value).__name__}")
            set_native_options({"CUBE_MATH_TYPE": str(value.value)})


class _Aclnn:
    """Another way to the switch of convolutions."""

    @property
    def allow_hf32(self) -> bool:
        return switches.conv_hf32

    @allow_hf32.setter
    def allow_hf32(self, on: bool) -> None:
        switches.conv_hf32 = bool(on)

    @contextlib.contextmanager
    def flags(self, allow_hf32: bool | None = True) -> Iterator[None]:
        before = self.allow_hf32
        self.allow_hf32 = before if allow_hf32 is None else allow_hf32
        try:
            yield
        finally:
            self.allow_hf32 = before


config = _Config()
conv = _Precision("conv_hf32")
aclnn = _Aclnn()
matmul = _Precision("matmul_hf32")
