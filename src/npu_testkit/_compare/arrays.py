"""One view of tensors, ndarrays and numbers, read in chunks so that memory does not grow with their size."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from npu_testkit._compare import dtypes
from npu_testkit._compare.dtypes import DType, Values

CHUNK = 32768
"""Elements read at a time: a few such arrays stay in the processor's cache."""

_SLAB = 1 << 19  # elements fetched from a device at a time
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_ROW_MAJOR_FORMATS = (0, 1, 2, 30)  # Ascend's NCHW, NHWC, ND and NCDHW

Shape = tuple[int, ...]
Index = tuple[int | slice, ...]


class Array:
    """Numbers of one dtype, in host memory or on a device.

    Attributes:
        data: An ndarray of the stored elements, or a tensor that is fetched piece by piece.
        dtype: What the stored elements mean.
        literal: Whether they are Python numbers, which have no dtype of their own to insist on.
        decoded: Whether `data` already holds plain numbers, not the stored form of a narrow dtype.
        label: The dtype as messages name it.
    """

    __slots__ = ("data", "decoded", "dtype", "label", "literal", "shape", "size")

    def __init__(
        self,
        data: Values | torch.Tensor,
        dtype: DType,
        *,
        literal: bool = False,
        decoded: bool = False,
        label: str = "",
    ) -> None:
        self.data = data
        self.dtype = dtype
        self.literal = literal
        self.decoded = decoded
        self.label = label or dtype.name
        self.shape: Shape = tuple(data.shape)
        self.size = math.prod(self.shape)

    def reshaped(self, shape: Shape) -> Array:
        return Array(self.data.reshape(shape), self.dtype, literal=self.literal, decoded=self.decoded, label=self.label)

    def take(self, positions: Values) -> Values:
        """Return the values at flat positions."""
        if isinstance(self.data, np.ndarray):
            return self.decode(_pick(self.data, positions))
        order = np.argsort(positions)
        ascending, parts, start = positions[order], [], 0
        layout = np.broadcast_to(0, self.shape)
        for index in blocks(self.shape, _SLAB):
            size = layout[index].size
            first, last = np.searchsorted(ascending, [start, start + size])
            if first < last or not (start or positions.size):
                parts.append(_pick(self.fetch(index), ascending[first:last] - start))
            start += size
        return self.decode(np.concatenate(parts)[np.argsort(order)])

    def fetch(self, index: Index) -> Values:
        return self.data[(*index, ...)] if isinstance(self.data, np.ndarray) else host_view(self.data[index])

    def decode(self, stored: Values) -> Values:
        if not stored.dtype.isnative:
            stored = stored.astype(stored.dtype.newbyteorder("="))
        return stored if self.decoded else dtypes.decode(stored, self.dtype)


def is_number(value: object) -> bool:
    return isinstance(value, (numbers.Complex, Decimal))


def as_array(value: object) -> Array | None:
    """Return a view of a tensor, an ndarray or a number; None for anything else."""
    if isinstance(value, torch.Tensor):
        return _from_tensor(value)
    if isinstance(value, (np.ndarray, np.generic)):
        dtype = dtypes.of_numpy(value.dtype)
        return None if dtype is None else Array(np.asarray(value), dtype)
    return from_numbers([value], ()) if is_number(value) else None


def from_numbers(values: list[Any], shape: Shape) -> Array:
    """Return Python numbers as an array, in a type that loses none of them."""
    kinds = set(map(type, values))
    if kinds == {bool}:
        data = np.array(values)
    elif all(issubclass(kind, numbers.Integral) for kind in kinds):
        try:
            data = np.array(values, np.int64)
        except OverflowError:
            data = np.array([int(value) for value in values], object)
    elif any(not issubclass(kind, (numbers.Real, Decimal)) for kind in kinds):
        data = np.array(values, np.complex128)
    else:
        data = np.array(values, np.float64)
    return Array(data.reshape(shape), dtypes.of_numpy(data.dtype) or dtypes.INT64, literal=True)


def require_data(tensor: torch.Tensor, path: str) -> None:
    if tensor.is_meta or (type(tensor) not in _PLAIN_TENSORS and hasattr(tensor, "fake_mode")):
        place = f" at {path}" if path else ""
        raise ValueError(f"the tensor{place} is a meta or fake tensor: it has a shape but no data to compare")


def _from_tensor(tensor: torch.Tensor) -> Array:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor._is_zerotensor():  # some derivatives return one; it has no memory to read
        tensor = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
    if tensor.is_quantized:
        return Array(tensor.dequantize().cpu().numpy(), dtypes.FLOAT32, label=str(tensor.dtype).removeprefix("torch."))
    if tensor.layout != torch.strided:
        tensor = tensor.cpu().to_dense()
    dtype = dtypes.of_torch(tensor.dtype)
    if dtype is dtypes.FP4:
        return Array(dtypes.unpack_fp4(host_view(tensor)), dtype, decoded=True)
    needs_copy = not tensor.is_cpu or tensor.is_conj() or tensor.is_neg()
    in_pieces = needs_copy and tensor.numel() > _SLAB and not _is_costly_to_slice(tensor)
    return Array(tensor if in_pieces else host_view(tensor), dtype)


def _is_costly_to_slice(tensor: torch.Tensor) -> bool:
    """Tell whether a device would convert the whole tensor for each slice, so that it is better fetched at once."""
    return tensor.device.type == "npu" and torch.ops.npu.get_npu_format(tensor) not in _ROW_MAJOR_FORMATS


def host_view(tensor: torch.Tensor) -> Values:
    """Return a dense tensor's stored elements as an ndarray, without a copy if they are on the CPU."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.is_cpu:
        tensor = tensor.cpu()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    stored = dtypes.storage_type(tensor.dtype)
    try:
        return (tensor if stored is tensor.dtype else tensor.view(stored)).numpy()
    except RuntimeError as error:
        raise TypeError(f"cannot read a {type(tensor).__name__}; pass a plain tensor instead ({error})") from error


def _pick(data: Values, positions: Values) -> Values:
    if data.flags.c_contiguous:
        return data.reshape(-1)[positions]
    return data[np.unravel_index(positions, data.shape)]


def blocks(shape: Shape, limit: int) -> Iterator[Index]:
    """Yield indices that cover a shape in row-major order, at most `limit` elements each."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    rows = limit // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], rows):
            yield (*outer, slice(start, start + rows))


def stored_chunks(*arrays: Array, any_order: bool, limit: int) -> Iterator[list[Values]]:
    """Yield matching flat runs of arrays of one shape, not yet decoded, in row-major order or in the fastest."""
    if not arrays[0].size:
        return
    on_host = [array.data for array in arrays if isinstance(array.data, np.ndarray)]
    if len(on_host) == len(arrays):
        yield from _split(on_host, any_order, limit)
    else:
        for index in blocks(arrays[0].shape, _SLAB):
            yield from _split([array.fetch(index) for array in arrays], any_order, limit)


def _split(slabs: list[Values], any_order: bool, limit: int) -> Iterator[list[Values]]:
    if slabs[0].size <= limit:
        yield [slab.ravel() for slab in slabs]
        return
    if any_order:
        axes = np.argsort([-abs(stride) for stride in slabs[0].strides], kind="stable")
        slabs = [slab.transpose(axes) for slab in slabs]
    if all(slab.flags.c_contiguous for slab in slabs):
        slabs = [slab.reshape(-1) for slab in slabs]
    for index in blocks(slabs[0].shape, limit):
        yield [slab[index].ravel() for slab in slabs]


def chunks(*arrays: Array, any_order: bool = False, limit: int = CHUNK) -> Iterator[list[Values]]:
    """Yield matching flat runs of the values of arrays of one shape."""
    for stored in stored_chunks(*arrays, any_order=any_order, limit=limit):
        yield [array.decode(run) for array, run in zip(arrays, stored, strict=True)]


def block_chunks(*arrays: Array, limit: int) -> Iterator[list[Values]]:
    """Yield the same as `chunks`, but each run is one of `blocks`: whole rows, or a piece of one row."""
    for index in blocks(arrays[0].shape, limit) if arrays[0].shape else [()]:
        yield [array.decode(np.ravel(array.fetch(index))) for array in arrays]


def broadcast(values: Values | float, shape: Shape) -> Array:
    return Array(np.broadcast_to(values, shape), dtypes.FLOAT64)


@functools.lru_cache(maxsize=32)
def spread(size: int, count: int) -> Values:
    """Return up to `count` flat positions, the same each time, that favour no row or column. Never write to them."""
    if size <= count:
        return np.arange(size)
    golden_ratio = (math.sqrt(5) - 1) / 2
    return ((np.arange(count) * golden_ratio % 1) * size).astype(np.int64)


def same_memory(first: object, second: object) -> bool:
    """Tell whether two tensors or ndarrays of one shape are the very same elements."""
    if not (isinstance(first, (torch.Tensor, np.ndarray)) and isinstance(second, (torch.Tensor, np.ndarray))):
        return False
    return first is second or (_address(first) == _address(second) != 0 and _reading(first) == _reading(second))


def _address(value: torch.Tensor | Values) -> int:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value.data_ptr() if value.layout is torch.strided else 0


def _reading(value: torch.Tensor | Values) -> tuple[object, ...]:
    """Return all that, beside its address, decides which values an array holds."""
    if isinstance(value, np.ndarray):
        return "cpu", value.strides, value.dtype.name, False, False
    strides = tuple(stride * value.element_size() for stride in value.stride())
    return str(value.device), strides, str(value.dtype).removeprefix("torch."), value.is_conj(), value.is_neg()
