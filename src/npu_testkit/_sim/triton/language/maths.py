"""Element-wise maths. Huawei's functions also take 16-bit floats, which are computed in fp32 and rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from npu_testkit._sim.triton.builder import builder, convert, front_end, to_tensor
from npu_testkit._sim.triton.language.registry import provides
from npu_testkit._sim.triton.values import Array, Value, encode, is_block, numbers_of, stored_dtype, tensor_of, wrap


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
    return lambda x: function(torch.from_numpy(x.copy())).numpy()


def _gamma(x: Array) -> Array:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1, 1)
    magnitude = np.exp(_from_torch(torch.lgamma)(x.astype(np.float64)))
    return np.where((x < 0) & (x == np.floor(x)), np.nan, sign * magnitude)


_SAME_IN_NUMPY = """exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil trunc rint hypot
    copysign fmod reciprocal isnan isinf signbit"""
FORMULAS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()},
    **{name: _from_torch(getattr(torch, name)) for name in "erf erfc erfinv lgamma sigmoid".split()},
    **{f"fast_{name}f": getattr(np, name) for name in "exp log log2 log10 sin cos tan tanh".split()},
    **dict.fromkeys(("div_rn", "fast_dividef"), np.divide),
    **dict.fromkeys(("isfinited", "finitef"), np.isfinite),
    **dict.fromkeys(("gamma", "tgamma"), _gamma),
    "cyl_bessel_i0": _from_torch(torch.i0),
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
    "ldexp": lambda x, exponent: np.ldexp(x, exponent.astype(np.int32)),
    "nearbyint": np.rint,
    "pow": np.power,
    "relu": lambda x: np.maximum(x, 0),
    "round": lambda x: np.trunc(x.astype(np.float64) + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt_rn": np.sqrt,
}
_TAKE_INTEGERS = ("ceil", "pow", "fma")


def _elementwise(name: str, *args: Value, **kwargs: Value) -> tl.tensor:
    operands = (*args, *(value for _, value in sorted(kwargs.items())))  # x, y, z or arg0, arg1
    tensors = [value for value in operands if isinstance(value, tl.tensor)] or list(map(to_tensor, operands))
    floats = [tensor.dtype for tensor in tensors if tensor.dtype.is_floating()]
    if not floats and name not in _TAKE_INTEGERS:
        raise ValueError(f"{name}: Expected dtype fp16, bf16 or fp32 but got {tensors[0].dtype}")
    if not floats and any(isinstance(value, float) for value in operands):
        floats = [tl.float32]
    dtype = max(floats or [tensor.dtype for tensor in tensors], key=lambda dtype: dtype.primitive_bitwidth)
    wide = np.float32 if floats and not dtype.is_fp64() else np.float64
    result = FORMULAS[name](*(numbers_of(value).astype(wide, copy=False) for value in operands))
    return tensor_of(result, tl.int1 if result.dtype == bool else dtype, block=any(map(is_block, operands)))


for _name in FORMULAS:
    provides(_name)(functools.partial(_elementwise, _name))


@provides("nextafter")
def nextafter(arg0: tl.tensor, arg1: Value) -> tl.tensor:
    x, towards = np.broadcast_arrays(numbers_of(arg0), numbers_of(convert(arg1, arg0.dtype)))
    stored = stored_dtype(arg0.dtype)
    bits = encode(np.where(x == 0, np.copysign(x, towards), x), arg0.dtype).view(f"u{stored.itemsize}")
    stepped = np.where((x == 0) | ((towards > x) == (x > 0)), bits + 1, bits - 1).view(stored)
    unmoved = encode(np.where(np.isnan(x), x, towards), arg0.dtype)
    data = np.where((x < towards) | (x > towards), stepped, unmoved)
    return wrap(TensorHandle(data, arg0.dtype), block=is_block(arg0) or is_block(arg1))


@provides("ilogb")
def ilogb(arg0: tl.tensor) -> tl.tensor:
    return tensor_of(np.floor(np.log2(abs(numbers_of(arg0).astype(np.float64)))), arg0.dtype, block=is_block(arg0))


@provides("float_as_int")
def float_as_int(arg0: tl.tensor) -> tl.tensor:
    return cast(arg0, tl.int32, bitcast=True)


@provides("cdiv")
def cdiv(x: Value, div: Value) -> Value:
    if not isinstance(x, tl.tensor) and not isinstance(div, tl.tensor):
        return -(-x // div) if isinstance(x + div, int) else math.ceil(x / div)
    x, div = to_tensor(x), to_tensor(div)
    if x.dtype.is_floating() or div.dtype.is_floating():
        return tensor_of(np.ceil(numbers_of(x) / numbers_of(div)), x.dtype, block=is_block(x) or is_block(div))
    total = front_end(tl.tensor.__add__)(x, front_end(tl.tensor.__sub__)(div, 1))
    return front_end(tl.tensor.__floordiv__)(total, div)


@provides("cast", "to")
def cast(
    input: Value,
    dtype: Any,
    fp_downcast_rounding: str | None = None,
    bitcast: bool = False,
    overflow_mode: str | None = None,
) -> tl.tensor:
    if overflow_mode not in (None, "trunc", "saturate"):
        raise ValueError(f"overflow_mode is {overflow_mode!r}; valid values are trunc, saturate")
    input, dtype = to_tensor(input), dtype.scalar
    if bitcast or fp_downcast_rounding or input.dtype.is_ptr() or dtype.is_ptr():
        return front_end(tl.core.cast)(input, dtype, fp_downcast_rounding, bitcast)
    if overflow_mode == "saturate" and dtype.is_int() and not dtype.is_bool():
        numbers, limits = numbers_of(input), np.iinfo(stored_dtype(dtype))
        data = encode(numbers, dtype).copy()
        wide = numbers.astype(np.float64)
        data[wide >= limits.max], data[wide <= limits.min], data[np.isnan(wide)] = limits.max, limits.min, 0
        return wrap(TensorHandle(data, dtype), block=is_block(input))
    return (
        input if input.dtype.name == dtype.name else wrap(builder.cast_impl(input.handle, dtype), block=is_block(input))
    )
