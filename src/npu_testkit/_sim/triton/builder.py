"""Triton's interpreter, with right arithmetic on narrow floats and a record of 32-bit integers that wrap."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from npu_testkit._sim.triton import addresses, program
from npu_testkit._sim.triton.values import Array, Value, decode, encode, plain, stored_dtype, wrap

_EXACT = "exact"
"""The attribute of a handle that has wrapped: what its lanes would hold in 64 bits. Hashes and random numbers wrap on
purpose, so nothing is reported until such a lane is used as an offset. A remainder or a bit mask ends the record."""

_WRAPPING = (np.add, np.subtract, np.multiply, np.left_shift)


def _numbers(handle: TensorHandle) -> Array:
    return decode(handle.data, handle.dtype)


def _rounded(numbers: Array, dtype: tl.dtype) -> TensorHandle:
    return TensorHandle(encode(numbers, dtype), dtype)


def _exact(handle: TensorHandle) -> Array:
    return handle.attr[_EXACT] if _EXACT in handle.attr else handle.data.astype(np.int64)  # type: ignore[no-any-return]


def _with_exact(handle: TensorHandle, exact: Array) -> TensorHandle:
    if (exact != handle.data).any():
        handle.attr[_EXACT] = exact
    return handle


def _moved(handle: TensorHandle, move: Callable[[Array], Array]) -> TensorHandle:
    result = TensorHandle(move(handle.data), handle.dtype.scalar)
    return _with_exact(result, move(handle.attr[_EXACT])) if _EXACT in handle.attr else result


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.options: Any = replace(self.options, sanitize_overflow=False)
        self.codegen_fns["min_dot_size"] = lambda *_: (1, 1, 1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("create_"):
            raise program.not_modelled(f"Triton's operation `{name.removeprefix('create_')}`")
        raise AttributeError(name)

    def get_bf16(self, value: float) -> TensorHandle:
        return _rounded(np.array([value]), tl.bfloat16)

    def get_all_ones_value(self, type: tl.dtype) -> TensorHandle:
        return _rounded(np.array([-1]), type)

    def get_block_ty(self, dtype: tl.dtype, shape: Any) -> SimpleNamespace:
        return SimpleNamespace(scalar=dtype, shape=plain(shape))

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: Callable[..., Array]) -> TensorHandle:
        dtype = lhs.dtype
        if op in _WRAPPING and (dtype.name in ("int32", "uint32") or _EXACT in lhs.attr or _EXACT in rhs.attr):
            return _with_exact(TensorHandle(op(lhs.data, rhs.data), dtype), op(_exact(lhs), _exact(rhs)))
        if dtype.name == "int1" and op is np.subtract:
            op = np.logical_xor
        result = op(_numbers(lhs), _numbers(rhs))
        return TensorHandle(result, tl.int1) if result.dtype == bool else _rounded(result, dtype)

    def unary_op(self, arg: TensorHandle, op: Callable[..., Array]) -> TensorHandle:
        return _rounded(op(_numbers(arg)), arg.dtype)

    def create_minnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_frem(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmod)

    create_mod = create_frem

    def create_ashr(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.right_shift)

    def create_clampf(self, arg: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
        above, below = (np.maximum, np.minimum) if nans == ir.PROPAGATE_NAN.ALL else (np.fmax, np.fmin)
        return self.binary_op(self.binary_op(arg, low, above), high, below)

    def create_select(self, condition: TensorHandle, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        result = TensorHandle(np.where(condition.data, lhs.data, rhs.data), lhs.dtype)
        if _EXACT in lhs.attr or _EXACT in rhs.attr:
            return _with_exact(result, np.where(condition.data, _exact(lhs), _exact(rhs)))
        return result

    def create_dot(self, a: TensorHandle, b: TensorHandle, total: TensorHandle, *_: object) -> TensorHandle:
        # NumPy's integer matmul is slow, and fp64 holds any sum of int8 products.
        wide = np.float32 if a.dtype.is_floating() and not a.dtype.is_fp64() else np.float64
        return _rounded(np.matmul(_numbers(a), _numbers(b), dtype=wide) + _numbers(total), total.dtype)

    def cast_impl(self, src: TensorHandle, dst_type: Any) -> TensorHandle:
        result = _rounded(_numbers(src), dst_type.scalar)
        may_be_offset = result.dtype.name in ("int32", "uint32", "int64")
        if may_be_offset and (_EXACT in src.attr or src.dtype.name == "int64"):
            return _with_exact(result, _exact(src))
        return result

    def create_fp_to_fp(self, src: TensorHandle, dst_type: Any, rounding: Any) -> TensorHandle:
        result = self.cast_impl(src, dst_type)
        if rounding == ir.ROUNDING_MODE.RTZ:
            bits = result.data.view(f"u{result.data.itemsize}") - (abs(_numbers(result)) > abs(_numbers(src)))
            result.data = bits.view(result.data.dtype)
        return result

    def create_bitcast(self, src: TensorHandle, dst_type: Any) -> TensorHandle:
        return TensorHandle(src.data.view(stored_dtype(dst_type.scalar)), dst_type.scalar)

    def create_int_to_ptr(self, src: TensorHandle, dst_type: Any) -> TensorHandle:
        return TensorHandle(addresses.from_host(src.data), dst_type.scalar)

    def create_ptr_to_int(self, src: TensorHandle, dst_type: Any) -> TensorHandle:
        return _rounded(addresses.to_host(src.data), dst_type.scalar)

    def create_addptr(self, pointer: TensorHandle, offset: TensorHandle) -> TensorHandle:
        step = np.uint64(stored_dtype(pointer.dtype.element_ty).itemsize)
        data = pointer.data + offset.data.astype(np.uint64) * step
        if _EXACT in offset.attr:
            data = np.where(offset.attr[_EXACT] != offset.data, data | addresses.WRAPPED, data)
        return TensorHandle(data, pointer.dtype)

    def create_splat(self, first: Any, second: Any) -> TensorHandle:
        # Triton 3.2 and 3.3 pass the value and the shape; later versions pass the type and the value.
        value, shape = (first, plain(second)) if isinstance(first, TensorHandle) else (second, first.shape)
        return _moved(value, lambda data: np.full(shape, data.reshape(())))

    def create_broadcast(self, arg: TensorHandle, shape: Any) -> TensorHandle:
        return _moved(arg, lambda data: np.broadcast_to(data, plain(shape)))

    def create_expand_dims(self, arg: TensorHandle, axis: int) -> TensorHandle:
        return _moved(arg, lambda data: data.reshape((*data.shape[:axis], 1, *data.shape[axis:])))

    def create_reshape(self, arg: TensorHandle, shape: Any, can_reorder: bool) -> TensorHandle:
        return _moved(arg, lambda data: data.reshape(plain(shape)))

    def create_trans(self, arg: TensorHandle, order: Any) -> TensorHandle:
        return _moved(arg, lambda data: data.transpose(plain(order)))

    def create_split(self, arg: TensorHandle) -> tuple[TensorHandle, ...]:
        return tuple(TensorHandle(np.atleast_1d(arg.data[..., half]), arg.dtype) for half in (0, 1))

    def create_extern_elementwise(self, library: str, path: str, symbol: str, *_: object) -> None:
        raise program.not_modelled(f"the external function `{symbol}`")

    def create_inline_asm(self, *_: object) -> None:
        raise program.not_modelled("`tl.inline_asm_elementwise`")


builder = Builder()
_semantic = getattr(tl.semantic, "TritonSemantic", None)
_CONTEXT = {"_semantic": _semantic(builder)} if _semantic else {"_builder": builder}
_GENERATOR = SimpleNamespace(call_JitFunction=lambda function, args, kwargs: function(*args, **kwargs))


@functools.lru_cache(maxsize=1024)
def front_end(builtin: Callable[..., Value]) -> Callable[..., Value]:
    """Return one of Triton's builtins, ready to check its arguments as the compiler would and then compute."""
    generator = {"_generator": _GENERATOR} if "_generator" in inspect.signature(builtin).parameters else {}
    return functools.partial(builtin, **_CONTEXT, **generator)


def to_tensor(value: Value) -> tl.tensor:
    if type(value) is int and -(2**31) <= value < 2**31:
        return wrap(builder.get_int32(value), block=False)
    return value if isinstance(value, tl.tensor) else front_end(tl.core.to_tensor)(value)


def convert(value: Value, dtype: tl.dtype) -> tl.tensor:
    tensor = to_tensor(value)
    return tensor if tensor.dtype.name == dtype.name else front_end(tl.core.cast)(tensor, dtype)
