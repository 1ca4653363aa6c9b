"""Reductions and scans, on whole blocks. The built-in ones accumulate narrow floats in fp32 and round once."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from npu_testkit._base.errors import PortabilityWarning
from npu_testkit._sim.triton import program
from npu_testkit._sim.triton.builder import convert
from npu_testkit._sim.triton.language.control import BlockConditionError
from npu_testkit._sim.triton.language.registry import provides
from npu_testkit._sim.triton.values import Array, Value, is_block, numbers_of, tensor_of, wrap


def _reduced(operation: Any, numbers: Array, axis: int | None, keep_dims: bool) -> Any:
    return operation.reduce(numbers, axis, keepdims=bool(keep_dims))


@provides("sum")
def total(input: Value, axis: int | None = None, keep_dims: bool = False, dtype: tl.dtype | None = None) -> Value:
    """Huawei's sum keeps the input's type, where other Tritons widen narrow integers and obey `dtype`."""
    exact = _reduced(np.add, numbers_of(input), axis, keep_dims)
    result = tensor_of(exact, input.dtype)
    has_wrapped = _is_narrow_int(input.dtype) and (numbers_of(result) != exact).any()
    if has_wrapped or (dtype is not None and dtype != input.dtype):
        warnings.warn(
            f"tl.sum gives {input.dtype} here: on Ascend it ignores dtype= and does not widen its input. "
            f"Convert the block with .to() first.{program.kernel_lines()}",
            PortabilityWarning,
            stacklevel=1,
        )
    return result


def _is_narrow_int(dtype: tl.dtype) -> bool:
    return bool(dtype.is_int() and dtype.primitive_bitwidth < 32)


def _accumulate(operation: np.ufunc, input: Value, axis: int, reverse: bool, dtype: tl.dtype | None) -> Value:
    if dtype is not None or input.dtype.is_bf16():
        input = convert(input, tl.float32 if dtype is None else dtype)
    ordered = np.flip if reverse else lambda numbers, axis: numbers
    return tensor_of(ordered(operation.accumulate(ordered(numbers_of(input), axis), axis), axis), input.dtype)


@provides("cumsum")
def running_total(input: Value, axis: int = 0, reverse: bool = False, dtype: tl.dtype | None = None) -> Value:
    if dtype is None and _is_narrow_int(input.dtype):
        dtype = tl.int32 if input.dtype.is_int_signed() else tl.uint32
    return _accumulate(np.add, input, axis, reverse, dtype)


@provides("cumprod")
def running_product(input: Value, axis: int = 0, reverse: bool = False) -> Value:
    return _accumulate(np.multiply, input, axis, reverse, None)


def _extreme(
    largest: bool,
    input: Value,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
    propagate_nan: Any = False,
) -> Value:
    numbers, dtype = numbers_of(input), input.dtype
    if dtype.is_bf16() or (dtype.is_fp16() and not return_indices):
        dtype = tl.float32
    propagates = return_indices or propagate_nan in (True, tl.PropagateNan.ALL)
    operation = ((np.fmin, np.minimum), (np.fmax, np.maximum))[largest][propagates]
    result = tensor_of(_reduced(operation, numbers, axis, keep_dims), dtype)
    return (result, _position(largest, input, axis, keep_dims=keep_dims)) if return_indices else result


def _position(largest: bool, input: Value, axis: Any, tie_break_left: bool = True, keep_dims: bool = False) -> Value:
    find: Any = np.argmax if largest else np.argmin
    return tensor_of(find(numbers_of(input), axis, keepdims=keep_dims), tl.int32)


@provides("min")
def _smallest(
    input: Value,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Value:
    """Only Huawei's `max` has `propagate_nan`."""
    return _extreme(False, input, axis, return_indices, return_indices_tie_break_left, keep_dims)


provides("max")(functools.partial(_extreme, True))
provides("argmax")(functools.partial(_position, True))
provides("argmin")(functools.partial(_position, False))


def _combine(function: Callable[..., Value], dtypes: Sequence[tl.dtype], *operands: Array) -> list[Array]:
    """Call the user's function on whole arrays of left and right operands, or lane by lane if it has an `if`."""
    shape = operands[0].shape
    pairs = zip(operands, [*dtypes, *dtypes], strict=True)
    try:
        results = function(*(wrap(TensorHandle(data.reshape(-1), dtype), block=data.size > 1) for data, dtype in pairs))
    except BlockConditionError:
        lanes = [_combine(function, dtypes, *(data[at][None] for data in operands)) for at in np.ndindex(shape)]
        return [np.concatenate(parts).reshape(shape) for parts in zip(*lanes, strict=True)]
    results = [results] if len(dtypes) == 1 and not isinstance(results, tuple) else results
    flat = [convert(result, dtype).handle.data for result, dtype in zip(results, dtypes, strict=True)]
    return [np.broadcast_to(data, operands[0].size).reshape(shape) for data in flat]


def _results(input: Value, arrays: Sequence[Array], dtypes: Sequence[tl.dtype]) -> Value:
    pairs = zip(arrays, dtypes, strict=True)
    tensors = tuple(wrap(TensorHandle(np.atleast_1d(data), dtype), block=data.ndim > 0) for data, dtype in pairs)
    return tensors if isinstance(input, tuple) else tensors[0]


def _unpack(input: Value, axis: int | None) -> tuple[list[Array], list[tl.dtype]]:
    """Return each input's data with the axis first, and its dtype."""
    tensors = input if isinstance(input, tuple) else (input,)
    if not all(map(is_block, tensors)):
        raise TypeError("a reduction or a scan needs blocks")
    arrays = [tensor.handle.data for tensor in tensors]
    moved = [data.reshape(-1) if axis is None else np.moveaxis(data, axis, 0) for data in arrays]
    return moved, [tensor.dtype for tensor in tensors]


@provides("reduce")
def reduce(input: Value, axis: int | None, combine_fn: Callable[..., Value], keep_dims: bool = False) -> Value:
    arrays, dtypes = _unpack(input, axis)
    while (length := len(arrays[0])) > 1:
        paired = length // 2 * 2
        halves = [data[start:paired:2] for start in (0, 1) for data in arrays]
        combined = _combine(combine_fn, dtypes, *halves)
        arrays = [np.concatenate([new, old[paired:]]) for new, old in zip(combined, arrays, strict=True)]
    rank = len((input[0] if isinstance(input, tuple) else input).shape)
    kept = (tuple(range(rank)) if axis is None else axis) if keep_dims else ()
    return _results(input, [np.expand_dims(data[0], kept) for data in arrays], dtypes)


@provides("associative_scan")
def associative_scan(input: Value, axis: int, combine_fn: Callable[..., Value], reverse: bool = False) -> Value:
    arrays, dtypes = _unpack(input, axis)
    step = -1 if reverse else 1
    arrays = [data[::step].copy() for data in arrays]
    for at in range(1, len(arrays[0])):
        operands = [data[start : start + 1] for start in (at - 1, at) for data in arrays]
        for data, combined in zip(arrays, _combine(combine_fn, dtypes, *operands), strict=True):
            data[at] = combined[0]
    return _results(input, [np.moveaxis(data[::step], 0, axis) for data in arrays], dtypes)
