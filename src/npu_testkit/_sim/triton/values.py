"""Triton's values as NumPy arrays. The interpreter holds bf16 and fp8 as raw bits, which must not be computed on."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from npu_testkit._sim.triton import program, switches

Array: TypeAlias = "np.ndarray[Any, Any]"
Value: TypeAlias = Any
"""Whatever a kernel computes with: a `tl.tensor`, or a constant that is a plain Python object."""

TORCH_DTYPES = {
    "int1": torch.bool,
    **{f"{sign}int{bits}": getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
_STORED_AS = {"int1": "bool", "bf16": "uint16", "fp8e4nv": "uint8", "fp8e5": "uint8"}
_NUMPY_DTYPES = {name: np.dtype(_STORED_AS.get(name, name.replace("fp", "float"))) for name in TORCH_DTYPES}
_ADDRESS = np.dtype(np.uint64)
_SEQUENCES = (list, tuple, getattr(tl, "tuple", tuple))


def stored_dtype(dtype: tl.dtype) -> np.dtype[Any]:
    found = _NUMPY_DTYPES.get(dtype.name)
    if found is None and not dtype.is_ptr():
        raise NotImplementedError(f"The simulator does not model Triton's dtype {dtype}")
    return _ADDRESS if found is None else found


def decode(data: Array, dtype: tl.dtype) -> Array:
    """Return the numbers that stored data stands for. Narrow floats become fp32."""
    name = dtype.name
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    if name == "fp16":
        return data.astype(np.float32)
    if name.startswith("fp8"):
        return torch.from_numpy(data.copy()).view(TORCH_DTYPES[name]).float().numpy()
    return data


def encode(numbers: Array, dtype: tl.dtype) -> Array:
    """Return numbers as `dtype` stores them. Floats round to nearest even, and integers wrap."""
    name, stored = dtype.name, stored_dtype(dtype)
    if name == "bf16":
        single = numbers.astype(np.float32, copy=False)
        bits = single.view(np.uint32)
        return np.where(np.isnan(single), 0x7FC0, (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(stored)
    if name.startswith("fp8"):
        return torch.from_numpy(numbers.astype(np.float32)).to(TORCH_DTYPES[name]).view(torch.uint8).numpy()
    if numbers.dtype.kind == "f" and stored.kind in "iu" and stored.itemsize < 8:
        numbers = numbers.astype(np.int64)
    return numbers.astype(stored, copy=False)


def numbers_of(value: Value) -> Array:
    """Return a value's numbers. A scalar has the shape (1,), as everywhere in the interpreter."""
    return decode(value.handle.data, value.dtype) if isinstance(value, tl.tensor) else np.array([value])


def tensor_of(numbers: Any, dtype: tl.dtype, *, block: bool = True) -> tl.tensor:
    """Round numbers to a tensor. It is a scalar if they have no axis, or if `block` is false."""
    return wrap(TensorHandle(encode(np.atleast_1d(numbers), dtype), dtype), block=block and np.ndim(numbers) > 0)


def wrap(handle: TensorHandle, *, block: bool = True) -> tl.tensor:
    # Triton's constructor costs more than an operation on a small block, so a tensor of the same type is copied.
    tensor = object.__new__(tl.tensor)
    tensor.__dict__.update(_blank(handle.dtype, handle.data.shape if block else ()).__dict__, handle=handle)
    return tensor


_blanks: dict[tuple[str, tuple[int, ...]], tl.tensor] = {}


def _blank(dtype: tl.dtype, shape: tuple[int, ...]) -> tl.tensor:
    key = dtype.name, shape
    if key not in _blanks:
        _blanks[key] = tl.tensor(None, tl.block_type(dtype, list(shape)) if shape else dtype)
    return _blanks[key]


def is_block(value: Value) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def plain(value: Value) -> Value:
    """Return a value without its `tl.constexpr` wrappers."""
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    return tuple(map(plain, value)) if type(value) in _SEQUENCES else value


def integer(value: Value) -> int:
    if is_block(value) and value.handle.data.size != 1:
        raise TypeError(f"expected one integer, and got a block of shape {list(value.handle.data.shape)}")
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


def undefined(dtype: tl.dtype, *, is_zeroed: bool = True) -> Array:
    """Return the stored value of a lane that Triton leaves undefined. Huawei's compiler fills most with zero."""
    poison = switches.current.poison
    if watchers := switches.current.watchers:
        line = program.quoted(program.line())
        poison = poison if switches.current.poisoned_line in ("", line) else None
        for seen in watchers:
            seen.undefined.add(line)
    if dtype.is_ptr() or (is_zeroed and not poison):
        return encode(np.array([0]), dtype)
    return encode(
        np.array([poison(TORCH_DTYPES[dtype.name]) if poison else np.nan if dtype.is_floating() else 85]), dtype
    )


@functools.cache
def dtype_for(dtype: torch.dtype) -> tl.dtype:
    for name, candidate in TORCH_DTYPES.items():
        if candidate is dtype:
            return tl.dtype(name)
    raise TypeError(f"Triton has no type for {dtype}")
