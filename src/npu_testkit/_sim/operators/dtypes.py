"""The integers that torch_npu operators take for a dtype: torch's own numbering, and Ascend's from 256 on."""

from __future__ import annotations

import torch

from npu_testkit._sim.operators.support import not_modelled

INT4 = torch.quint4x2  # torch_npu's way to ask for signed 4-bit integers, eight to an int32

QUINT8 = 13

_ASCEND_IDS = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7, "uint32": 8, "int64": 9,
    "uint64": 10, "float64": 11, "bool": 12, "string": 13, "complex64": 16, "complex128": 17, "bfloat16": 27,
    "int4": 29, "uint1": 30, "complex32": 33, "hifloat8": 34, "float8_e5m2": 35, "float8_e4m3fn": 36,
    "float8_e8m0fnu": 37, "float6_e3m2": 38, "float6_e2m3": 39, "float4_e2m1fn_x2": 40, "float4_e1m2fn_x2": 41,
}  # fmt: skip
_TORCH_IDS = {
    "uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5, "float32": 6, "float64": 7,
    "complex32": 8, "complex64": 9, "complex128": 10, "bool": 11, "qint8": 12, "quint8": 13, "qint32": 14,
    "bfloat16": 15, "quint4x2": 16, "float8_e5m2": 23, "float8_e4m3fn": 24, "uint16": 27, "uint32": 28, "uint64": 29,
    "int4": 40,
}  # fmt: skip
_PLAIN = {"qint8": torch.int8, "quint8": torch.uint8, "qint32": torch.int32, "int4": INT4}

CONSTANTS = {name: 256 + number for name, number in _ASCEND_IDS.items()}
_NAMES = {number: name for table in (_TORCH_IDS, CONSTANTS) for name, number in table.items()}


def decode(number: int | torch.dtype | None, default: torch.dtype = torch.int8) -> torch.dtype:
    """Return the dtype that an argument asks for."""
    if number is None:
        return default
    name = str(number).removeprefix("torch.") if isinstance(number, torch.dtype) else _NAMES.get(number)
    if name is None or name not in _TORCH_IDS:
        raise not_modelled(f"the dtype {name or number}")
    dtype: torch.dtype = _PLAIN.get(name) or getattr(torch, name)
    return dtype
