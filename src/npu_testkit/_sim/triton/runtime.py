"""What a rewritten kernel calls for each expression. It decides as Triton's compiler does, where Python would not."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from npu_testkit._sim.triton.builder import builder, convert, front_end, to_tensor
from npu_testkit._sim.triton.language import control
from npu_testkit._sim.triton.language.control import device_assert, goes_on, truth
from npu_testkit._sim.triton.language.registry import FUNCTIONS
from npu_testkit._sim.triton.values import Value, integer, is_block, plain, wrap

__all__ = [
    "assigned",
    "attribute",
    "binary",
    "boolean",
    "device_assert",
    "function",
    "goes_on",
    "method",
    "subscript",
    "truth",
    "unary",
    "unpacked",
]
__tracebackhide__ = True

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_ON_CONSTANTS: dict[str, Callable[[Any, Any], Any]] = {
    "is": operator.is_,
    "is_not": operator.is_not,
    "in": lambda item, items: item in items,
    "not_in": lambda item, items: item not in items,
}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
_WITHOUT_PROMOTION: dict[str, dict[str, Any]] = {
    "int1": {"and": np.bitwise_and, "or": np.bitwise_or},
    "int32": _ARITHMETIC | _COMPARISONS,
    "int64": _ARITHMETIC | _COMPARISONS,
    "fp32": _ARITHMETIC | _COMPARISONS | {"truediv": np.divide},
}


def binary(name: str, lhs: Value, rhs: Value) -> Value:
    lhs, rhs = _constant(lhs), _constant(rhs)
    if name in _ON_CONSTANTS:
        return _ON_CONSTANTS[name](lhs, plain(rhs))
    if not isinstance(lhs, tl.tensor) and not isinstance(rhs, tl.tensor):
        return getattr(operator, f"__{name}__")(plain(lhs), plain(rhs))
    if (handle := _directly(name, lhs, rhs)) is not None:
        return wrap(handle, block=is_block(lhs) or is_block(rhs))
    if isinstance(lhs, tl.tensor):
        return front_end(getattr(tl.tensor, f"__{name}__"))(lhs, rhs)
    return front_end(getattr(tl.tensor, f"__{_MIRRORED.get(name, 'r' + name)}__"))(rhs, lhs)


def _constant(value: Value) -> Value:
    return value.value if type(value) is tl.constexpr else value


def _directly(name: str, lhs: Value, rhs: Value) -> TensorHandle | None:
    """Compute the common cases, in which no operand is promoted. Triton's front end takes several times as long."""
    dtype = (lhs if isinstance(lhs, tl.tensor) else rhs).dtype
    if dtype.is_ptr():
        offset = _handle_as(rhs, getattr(rhs, "dtype", tl.int64))
        if name == "add" and offset is not None and offset.dtype.is_int():
            return builder.create_addptr(lhs.handle, offset)
    elif operation := _WITHOUT_PROMOTION.get(dtype.name, {}).get(name):
        left, right = _handle_as(lhs, dtype), _handle_as(rhs, dtype)
        if left is not None and right is not None:
            return builder.binary_op(left, right, operation)
    return None


def _handle_as(value: Value, dtype: tl.dtype) -> TensorHandle | None:
    if isinstance(value, tl.tensor):
        return value.handle if value.dtype.name == dtype.name else None
    fits = type(value) is int and dtype.name != "int1" and -(2**31) <= value < 2**31
    return getattr(builder, f"get_{dtype.name}")(value) if fits or (type(value) is float and dtype.is_fp32()) else None


def unary(name: str, operand: Value) -> Value:
    operand = _constant(operand)
    if not isinstance(operand, tl.tensor):
        return getattr(operator, f"__{name}__")(operand)
    if name == "pos":
        return operand
    # Huawei's `not` inverts every bit of an integer.
    return front_end(tl.tensor.__neg__ if name == "neg" else tl.tensor.__invert__)(operand)


def boolean(name: str, *operands: Callable[[], Value]) -> Value:
    """`and` and `or` work lane by lane on tensors. Only a constant ends the evaluation early."""
    tensors = []
    for operand in operands:
        value = _constant(operand())
        if isinstance(value, tl.tensor):
            tensors.append(convert(value, tl.int1))
        elif bool(value) == (name == "or"):
            return value
    return functools.reduce(functools.partial(binary, name), tensors) if tensors else value


def assigned(value: Value) -> Value:
    """A number becomes a tensor when it is given a name, unless the name is declared `tl.constexpr`."""
    value = _constant(value)
    return to_tensor(value) if isinstance(value, int | float) else value


def unpacked(values: Value) -> tuple[Value, ...]:
    return tuple(map(assigned, values))


def subscript(owner: Value, index: Value) -> Value:
    owner, index = _constant(owner), plain(index)
    if not isinstance(owner, tl.tensor):
        return owner[integer(index) if isinstance(index, tl.tensor) else index]
    handle, block = owner.handle, is_block(owner)
    for axis, part in enumerate(index if isinstance(index, tuple) else (index,)):
        if part is None:
            handle, block = builder.create_expand_dims(handle, axis) if block else handle, True
        elif not isinstance(part, slice) or part != slice(None):
            raise ValueError(f"unsupported tensor index: {part}; only `:` and None can index a block")
    return wrap(handle, block=block)


def attribute(owner: Value, name: str) -> Value:
    owner = _constant(owner)
    if name == "T" and isinstance(owner, tl.tensor):
        return front_end(tl.core.permute)(owner, (1, 0))
    return getattr(owner, name, owner) if name == "value" else getattr(owner, name)


def method(owner: Value, name: str) -> Callable[..., Value]:
    owner = assigned(owner) if name == "to" else _constant(owner)
    if not isinstance(owner, tl.tensor):
        return function(getattr(owner, name))
    if name in ("logical_and", "logical_or"):
        return lambda other: boolean(name.removeprefix("logical_"), lambda: owner, lambda: other)
    return functools.partial(function(FUNCTIONS.get(name) or getattr(tl.tensor, name)), owner)


def _extremum(on_tensors: Callable[..., Value], on_constants: Callable[..., Value], *args: Value) -> Value:
    tensors = any(isinstance(value, tl.tensor) for value in args)
    return functools.reduce(front_end(on_tensors), args) if tensors else on_constants(*args)


_PYTHON_NAMES: dict[str, Callable[..., Value]] = {
    "range": control.loop,
    "print": control.device_print,
    "max": functools.partial(_extremum, tl.core.maximum, max),
    "min": functools.partial(_extremum, tl.core.minimum, min),
}


def function(callee: Any) -> Callable[..., Value]:
    """Return what a call runs."""
    callee = _constant(callee)
    name, module = getattr(callee, "__name__", ""), getattr(callee, "__module__", None) or ""
    if callee is tl.constexpr:
        return plain
    if name in _PYTHON_NAMES and callee is getattr(builtins, name):
        callee = _PYTHON_NAMES[name]
    elif module.startswith("triton.") and name in FUNCTIONS:
        callee = FUNCTIONS[name]
    elif module.startswith("triton.") and module.endswith(".libdevice"):
        # Stock Triton's are placeholders that return None.
        callee = {"abs": front_end(tl.abs)}.get(name) or functools.partial(control.refuse, f"libdevice.{name}")
    elif tl.core.is_builtin(callee):
        return front_end(callee)
    return lambda *args, **kwargs: callee(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})
