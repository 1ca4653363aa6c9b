"""Making, slicing, ordering and multiplying blocks, whose sizes need not be powers of two on Ascend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from npu_testkit._layout.rounding import round_mantissa
from npu_testkit._sim import state
from npu_testkit._sim.triton import program
from npu_testkit._sim.triton.builder import convert, front_end
from npu_testkit._sim.triton.language import sub_cores
from npu_testkit._sim.triton.language.registry import provides
from npu_testkit._sim.triton.values import Array, Value, integer, numbers_of, tensor_of, undefined, wrap


@provides("arange")
def arange(start: Value, end: Value) -> tl.tensor:
    if not (isinstance(start, int) and isinstance(end, int)):
        raise ValueError("arange's arguments must be of type tl.constexpr")
    if not 0 < end - start <= tl.TRITON_MAX_TENSOR_NUMEL:
        raise ValueError(f"arange({start}, {end}) must have from 1 to {tl.TRITON_MAX_TENSOR_NUMEL} elements")
    return wrap(TensorHandle(np.arange(start, end, dtype=np.int32), tl.int32))


def _slice(data: Array, offsets: Value, sizes: Sequence[int], strides: Sequence[int]) -> tuple[Any, Any]:
    """Return the lanes of a slice that are inside the block: as an index into the block, and into the slice."""
    if not data.ndim == len(offsets) == len(sizes) == len(strides):
        raise ValueError(f"a slice of a block with {data.ndim} axes needs as many offsets, sizes and strides")
    spans = [integer(at) + np.arange(size) * step for at, size, step in zip(offsets, sizes, strides, strict=True)]
    inside = [np.flatnonzero((span >= 0) & (span < length)) for span, length in zip(spans, data.shape, strict=True)]
    return np.ix_(*(span[lanes] for span, lanes in zip(spans, inside, strict=True))), np.ix_(*inside)


@provides("extract_slice")
def extract_slice(ful: tl.tensor, offsets: Value, sizes: Value, strides: Value) -> tl.tensor:
    in_block, in_slice = _slice(ful.handle.data, offsets, sizes, strides)
    data = ful.handle.data[in_block]
    if data.shape != sizes:
        inside, data = data, np.full(sizes, undefined(ful.dtype))
        data[in_slice] = inside
    return wrap(TensorHandle(data, ful.dtype))


@provides("insert_slice")
def insert_slice(ful: tl.tensor, sub: tl.tensor, offsets: Value, sizes: Value, strides: Value) -> tl.tensor:
    if sub.handle.data.shape != sizes or sub.dtype != ful.dtype:
        raise ValueError(f"insert_slice expects a block of {ful.dtype} with shape {list(sizes)}, and got {sub.type}")
    data = ful.handle.data.copy()
    in_block, in_slice = _slice(data, offsets, sizes, strides)
    data[in_block] = sub.handle.data[in_slice]
    return wrap(TensorHandle(data, ful.dtype))


@provides("get_element")
def get_element(src: tl.tensor, indice: Value) -> tl.tensor:
    ones = (1,) * len(indice)
    return wrap(TensorHandle(extract_slice(src, indice, ones, ones).handle.data.reshape(1), src.dtype), block=False)


@provides("gather")
def gather(src: tl.tensor, index: tl.tensor, axis: int) -> tl.tensor:
    data, indices = src.handle.data, numbers_of(index)
    inside = (indices >= 0) & (indices < data.shape[axis])
    taken = np.take_along_axis(data, np.where(inside, indices, 0), axis)
    return wrap(TensorHandle(taken if inside.all() else np.where(inside, taken, undefined(src.dtype)), src.dtype))


@provides("flip")
def flip(x: tl.tensor, dim: int | None = None) -> tl.tensor:
    return wrap(TensorHandle(np.flip(x.handle.data, -1 if dim is None else dim), x.dtype))


@provides("sort")
def sort(x: tl.tensor, dim: int | None = None, descending: bool = False) -> tl.tensor:
    if dim not in (None, -1, len(x.shape) - 1):
        raise ValueError(f"only the last axis can be sorted, and dim is {dim}")
    return tensor_of(np.sort(numbers_of(x))[..., :: -1 if descending else 1], x.dtype)


@provides("topk")
def topk(x: tl.tensor, k: int, dim: int | None = None, descending: bool = True) -> tl.tensor:
    return wrap(TensorHandle(sort(x, dim, descending).handle.data[..., :k], x.dtype))


@provides("histogram")
def histogram(input: tl.tensor, num_bins: int, mask: Value = None) -> tl.tensor:
    numbers = numbers_of(input)
    counted = (numbers >= 0) & (numbers < num_bins) & numbers_of(True if mask is None else mask)
    return tensor_of(np.bincount(numbers[counted].astype(np.intp), minlength=num_bins), tl.int32)


def _to_hf32(operand: tl.tensor) -> tl.tensor:
    bits = state.chip.family.hf32_bits
    if bits is None:
        raise program.not_modelled(f"HF32 on {state.chip.name}")
    return tensor_of(round_mantissa(torch.from_numpy(numbers_of(operand).copy()), bits).numpy(), tl.float32)


@provides("dot")
def dot(
    input: tl.tensor,
    other: tl.tensor,
    acc: Value = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: tl.dtype = tl.float32,
) -> tl.tensor:
    sub_cores.used.add("cube")
    if input_precision not in (None, "ieee", "hf32", "tf32"):
        raise ValueError(f"input_precision is {input_precision!r}; valid values on Ascend are ieee, hf32, tf32")
    if (allow_tf32 or input_precision in ("hf32", "tf32")) and input.dtype.is_fp32() and other.dtype.is_fp32():
        input, other = _to_hf32(input), _to_hf32(other)
    input, other = (convert(operand, tl.int8) if operand.dtype.is_bool() else operand for operand in (input, other))
    return front_end(tl.core.dot)(input, other, acc, input_precision="ieee", out_dtype=out_dtype)


@provides("dot_scaled")
def dot_scaled(
    lhs: tl.tensor,
    lhs_scale: Value,
    lhs_format: str,
    rhs: tl.tensor,
    rhs_scale: Value,
    rhs_format: str,
    acc: Value = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: tl.dtype = tl.float32,
) -> tl.tensor:
    """On Ascend a scale is a signed exponent of two, for a group of elements along the inner axis."""
    sub_cores.used.add("cube")
    scales = [scale for scale in (lhs_scale, rhs_scale) if scale is not None]
    unsigned = any(not scale.dtype.is_int8() for scale in scales)
    if unsigned or not (lhs_k_pack and rhs_k_pack and {lhs_format, rhs_format} <= {"fp16", "bf16"}):
        raise program.not_modelled("`tl.dot_scaled` other than on fp16 or bf16 with int8 scales")

    def scaled(numbers: Array, scale: Value) -> Array:
        if scale is None:
            return numbers
        exponents = numbers_of(scale)
        return np.ldexp(numbers, exponents.repeat(numbers.shape[-1] // exponents.shape[-1], -1))

    product = scaled(numbers_of(lhs), lhs_scale) @ scaled(numbers_of(rhs).swapaxes(-1, -2), rhs_scale).swapaxes(-1, -2)
    return tensor_of(product if acc is None else product + numbers_of(acc), out_dtype)
