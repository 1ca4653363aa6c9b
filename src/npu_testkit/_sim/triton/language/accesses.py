"""Loads, stores and atomic operations, through blocks of pointers, block pointers and tensor descriptors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from npu_testkit._base import current_run
from npu_testkit._sim.limits import triton_kernels as limits
from npu_testkit._sim.triton import addresses, program
from npu_testkit._sim.triton.builder import builder, convert
from npu_testkit._sim.triton.language import sub_cores
from npu_testkit._sim.triton.language.registry import provides
from npu_testkit._sim.triton.values import (
    Array,
    Value,
    decode,
    encode,
    integer,
    is_block,
    numbers_of,
    plain,
    stored_dtype,
    undefined,
    wrap,
)

__tracebackhide__ = True

_PADDINGS = {"": 0, None: 0, "zero": 0, "nan": math.nan}  # Huawei's compiler pads with zero unless told otherwise


@dataclass(frozen=True)
class Window:
    """A block pointer or a tensor descriptor: a block at some offsets in a strided tensor."""

    base: tl.tensor
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    offsets: tuple[int, ...]
    block_shape: tuple[int, ...]
    padding: str | None = None  # only a descriptor has one

    def __post_init__(self) -> None:
        if not len(self.shape) == len(self.strides) == len(self.offsets) == len(self.block_shape):
            raise ValueError("shape, strides, offsets and block_shape must have the same length")

    @property
    def dtype(self) -> tl.dtype:
        return self.base.dtype if self.padding is None else self.base.dtype.element_ty

    @property
    def type(self) -> SimpleNamespace:
        return SimpleNamespace(element_ty=tl.block_type(self.base.dtype.element_ty, list(self.block_shape)))

    def lanes(self, checked: Sequence[int] | int | None) -> tuple[tl.tensor, tl.tensor | None]:
        """Return the block's pointers, and which of them are inside the tensor along the checked axes."""
        checked = [checked] if isinstance(checked, int) else checked or ()
        indices = np.ix_(*(np.arange(size) + at for size, at in zip(self.block_shape, self.offsets, strict=True)))
        inside = np.ones(self.block_shape, bool)
        for axis in checked:
            inside &= (indices[axis] >= 0) & (indices[axis] < integer(self.shape[axis]))
        return offset_by(self.base, indices, self.strides), wrap(TensorHandle(inside, tl.int1)) if checked else None

    def advance(self, offsets: Value) -> Window:
        steps = _integers(offsets)
        return replace(self, offsets=tuple(at + step for at, step in zip(self.offsets, steps, strict=True)))

    def load(self, offsets: Value, latency: object = None) -> tl.tensor:
        return load(self.advance(offsets), boundary_check=range(len(self.shape)), padding_option=self.padding)

    def store(self, offsets: Value, value: Value) -> None:
        store(self.advance(offsets), value, boundary_check=range(len(self.shape)))


provides("advance")(lambda base, offsets: base.advance(offsets))
provides("load_tensor_descriptor")(lambda desc, offsets: desc.load(offsets))
provides("store_tensor_descriptor")(lambda desc, offsets, value: desc.store(offsets, value))


def _sequence(value: Value) -> tuple[Value, ...]:
    value = plain(value)
    return value if isinstance(value, tuple) else (value,)


def _integers(values: Value) -> tuple[int, ...]:
    return tuple(map(integer, _sequence(values)))


def offset_by(base: tl.tensor, indices: Sequence[Array], strides: Sequence[Value]) -> tl.tensor:
    handle = base.handle
    for index, stride in zip(indices, strides, strict=True):
        offset = builder.create_mul(TensorHandle(index.astype(np.int64), tl.int64), convert(stride, tl.int64).handle)
        handle = builder.create_addptr(handle, offset)
    return wrap(handle)


@provides("make_block_ptr")
def make_block_ptr(
    base: Value, shape: Value, strides: Value, offsets: Value, block_shape: Value, order: Value
) -> Window:
    if sorted(_sequence(order)) != list(range(len(_sequence(block_shape)))):
        raise ValueError(f"order is {order}; it must name each axis of the block once")
    if any(isinstance(at, tl.tensor) and at.dtype.primitive_bitwidth > 32 for at in _sequence(offsets)):
        raise TypeError("a block pointer takes only 32-bit offsets; add `.to(tl.int32)`, or move the base pointer")
    return Window(base, _sequence(shape), _sequence(strides), _integers(offsets), _sequence(block_shape))


@provides("make_tensor_descriptor")
def make_descriptor(
    base: Value, shape: Value, strides: Value, block_shape: Value, padding_option: str = "zero"
) -> Window:
    return Window(base, shape, strides, (0,) * len(shape), block_shape, padding_option)


def _element_type(pointer: Value, action: str) -> tl.dtype:
    if not (isinstance(pointer, tl.tensor) and pointer.dtype.is_ptr()):
        raise TypeError(f"tl.{action} needs a pointer, and got {getattr(pointer, 'dtype', pointer)}")
    return pointer.dtype.element_ty


def _lanes(pointer: tl.tensor, mask: Value, *operands: Value) -> tuple[Array, Array | None]:
    """Return the pointers in the shape of the whole access, and the mask in that shape unless every lane is on."""
    pointers = pointer.handle.data
    others = [value for value in (mask, *operands) if is_block(value) and value.handle.data.shape != pointers.shape]
    if others and not is_block(pointer) and any(value.handle.data.size > 1 for value in others):
        raise ValueError("the mask and the values cannot be blocks when the pointer is a scalar")
    if others:
        pointers = np.broadcast_arrays(pointers, *(value.handle.data for value in others))[0]
    if mask is None:
        return pointers, None
    active = numbers_of(mask).astype(bool, copy=False)
    is_full = bool(np.count_nonzero(active) == active.size)  # faster than all() on a block
    if not program.current.is_dry:
        _note_mask(program.line(), is_full)
    return pointers, None if is_full else _spread(active, pointers.shape)


@functools.cache
def _note_mask(line: program.Line, is_full: bool) -> None:
    for tally in (current_run.MASKS,) if is_full else (current_run.MASKS, current_run.FALSE_MASKS):
        current_run.tally(tally, program.quoted(line))


def _spread(data: Array, shape: tuple[int, ...]) -> Array:
    return data if data.shape == shape else np.broadcast_to(data, shape)


def _active(data: Array, active: Array | None) -> Array:
    return data.reshape(-1) if active is None else data[active]


@provides("load")
def load(
    pointer: Value,
    mask: Value = None,
    other: Value = None,
    boundary_check: Value = (),
    padding_option: str | None = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    care_padding: bool | None = None,
) -> tl.tensor:
    if isinstance(pointer, Window):
        if mask is not None or other is not None:
            raise ValueError("a load through a block pointer takes boundary_check, and neither mask nor other")
        (pointer, mask), other = pointer.lanes(boundary_check), _PADDINGS[padding_option]
    elif boundary_check or padding_option:
        raise ValueError("only a block pointer takes boundary_check and padding_option; use mask and other")
    elif mask is None and other is not None:
        raise ValueError("`other` was given without `mask`")
    dtype = _element_type(pointer, "load")
    pointers, active = _lanes(pointer, mask, other)
    data = addresses.read(_active(pointers, active), stored_dtype(dtype), "volatile load" if volatile else "load")
    if dtype.is_ptr():
        data = addresses.from_host(data)
    if active is not None:
        other = 0 if other is None and care_padding else other
        loaded, data = data, np.empty(pointers.shape, data.dtype)
        data[...] = undefined(dtype, is_zeroed=care_padding is None) if other is None else _stored(other, dtype)
        data[active] = loaded
    return wrap(TensorHandle(data.reshape(pointers.shape), dtype), block=is_block(pointer))


def _stored(value: Value, dtype: tl.dtype) -> Array:
    return convert(value, dtype).handle.data if isinstance(value, tl.tensor) else encode(np.array([value]), dtype)


@provides("store")
def store(
    pointer: Value,
    value: Value,
    mask: Value = None,
    boundary_check: Value = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    if isinstance(pointer, Window):
        if mask is not None:
            raise ValueError("a store through a block pointer takes boundary_check, and no mask")
        block = pointer.type.element_ty
        if pointer.padding is None and is_block(value) and value.type != block:
            raise TypeError(f"element type or shape mismatch: the block pointer takes {block}, and got {value.type}")
        pointer, mask = pointer.lanes(boundary_check)
    elif boundary_check:
        raise ValueError("only a block pointer takes boundary_check; use mask")
    dtype = _element_type(pointer, "store")
    pointers, active = _lanes(pointer, mask, value)
    if pointers.size != pointer.handle.data.size:
        shapes = f"{list(pointers.shape)} through pointers of shape {list(pointer.handle.data.shape)}"
        raise ValueError(f"cannot store a block of shape {shapes}")
    data = _active(_spread(_stored(value, dtype), pointers.shape), active)
    addresses.write(_active(pointers, active), addresses.to_host(data) if dtype.is_ptr() else data)


def _update(name: str, pointer: Value, mask: Value, combine: Any, operands: tuple[Value, ...], is_used: bool) -> Value:
    """Replace each cell by `combine(cell, *operands)`, and return what the cells held."""
    sub_cores.used.add("atomic")
    dtype = _element_type(pointer, "atomic")
    pointers, active = _lanes(pointer, mask, *operands)
    targets = _active(pointers, active)
    numbers = [decode(_active(_spread(_stored(value, dtype), pointers.shape), active), dtype) for value in operands]
    shares_cells = is_used and not program.current.is_dry and len(np.unique(targets)) < len(targets)
    limits.check(f"tl.atomic_{name}", dtype=dtype.name, returns_for_shared_cells=shares_cells)

    def change(cells: Array, lanes: Array) -> Array:
        return encode(combine(decode(cells, dtype), *(operand[lanes] for operand in numbers)), dtype)

    before = addresses.update(targets, stored_dtype(dtype), change, is_used=is_used)
    result = before.reshape(pointers.shape) if active is None else np.zeros(pointers.shape, before.dtype)
    if active is not None:
        result[...] = undefined(dtype) if is_used else 0
        result[active] = before
    return wrap(TensorHandle(result, dtype), block=is_block(pointer))


def _atomic(
    name: str,
    combine: Any,
    pointer: Value,
    val: Value,
    mask: Value = None,
    sem: object = None,
    scope: object = None,
    *,
    _is_used: bool = True,
) -> Value:
    return _update(name, pointer, mask, combine, (val,), _is_used)


for _name, _combine in {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda old, new: new,
}.items():
    provides(f"atomic_{_name}")(functools.partial(_atomic, _name, _combine))


@provides("atomic_cas")
def atomic_cas(
    pointer: Value, cmp: Value, val: Value, sem: object = None, scope: object = None, *, _is_used: bool = True
) -> tl.tensor:
    def swap(old: Array, expected: Array, new: Array) -> Array:
        return np.where(old == expected, new, old)

    return _update("cas", pointer, None, swap, (cmp, val), _is_used)


@provides("index_select_simd")
def index_select_simd(
    src: Value, dim: int, index: Value, src_shape: Value, src_offset: Value, read_shape: Value
) -> Value:
    """Load the slices that `index` names along `dim`. The other axes are cut at the end of the tensor."""
    sizes = _integers(src_shape)
    spans = zip(_integers(src_offset), _integers(read_shape), strict=True)
    indices = np.ix_(*(numbers_of(index) if i == dim else np.arange(at, at + n) for i, (at, n) in enumerate(spans)))
    pointers = offset_by(src, indices, [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])
    inside = np.ones(pointers.handle.data.shape, bool)
    for axis in set(range(len(sizes))) - {dim}:
        inside &= indices[axis] < sizes[axis]
    return load(pointers, wrap(TensorHandle(inside, tl.int1)))
