"""The memory that a launch can reach. Every access is checked here, before it touches a byte.

A kernel never holds a host address. Each storage gets a range of its own, far from the others, so a pointer still names
its argument after any arithmetic, and one that leaves its storage cannot land in the next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from npu_testkit._sim import unfilled, usage
from npu_testkit._sim.triton import program, shadow, switches
from npu_testkit._sim.triton.shadow import Action, Shadow
from npu_testkit._sim.triton.values import Array
from npu_testkit._sim.unsafe.addresses import bytes_of

__tracebackhide__ = True

WRAPPED = np.uint64(1 << 63)
"""Set in a pointer to which an offset was added that had overflowed 32 bits."""

_SPACING = 1_000_000_000_039 * 512  # above every host address; no power of two, which a wild offset often is
_MOST_REGIONS = (1 << 63) // _SPACING - 1


@dataclass
class _Region:
    """A storage as one argument sees it. `first` is the byte at which the argument points."""

    name: str
    storage: torch.UntypedStorage
    base: int
    first: int
    shadow: Shadow
    tensor: torch.Tensor | None
    _cells: dict[np.dtype[Any], Array] = field(default_factory=dict)

    def element(self, itemsize: int, byte: int) -> str:
        """Name an element by the argument's own indices, if it is one of them."""
        index, tensor = (byte - self.first) // itemsize, self.tensor
        if tensor is not None and tensor.itemsize == itemsize and tensor.dim() and tensor.numel():
            rest, indices = index, [0] * tensor.dim()
            for axis in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
                if tensor.stride(axis) and rest >= 0:
                    indices[axis] = min(rest // tensor.stride(axis), tensor.shape[axis] - 1)
                    rest -= indices[axis] * tensor.stride(axis)
            if not rest:
                return f"element {indices} of {self.name}"
        return f"index {index} of {self.name}"

    def cells(self, dtype: np.dtype[Any]) -> Array:
        """Return an array whose element i is the one that starts at byte i."""
        if dtype not in self._cells:
            buffer = bytes_of(self.storage)
            self._cells[dtype] = np.ndarray(max(len(buffer) - dtype.itemsize + 1, 0), dtype, buffer, strides=(1,))
        return self._cells[dtype]


_regions: list[_Region] = []


def clear() -> None:
    _regions.clear()
    shadow.clear()


def note_accesses() -> None:
    """Tell the detector of races between streams which bytes the launch has read and written."""
    from npu_testkit._sim import memory, queue  # they need the device, which may start after Triton is imported

    for own, region in {region.shadow: region for region in _regions}.items():
        for writes, part in own.footprints() if region.storage.device.type == "npu" else ():
            queue.touch_memory(memory.memory_of(region.storage), writes, part)


def add(name: str, storage: torch.UntypedStorage, first: int = 0, tensor: torch.Tensor | None = None) -> int:
    """Make a storage reachable, and return the pointer to one of its bytes."""
    if len(_regions) == _MOST_REGIONS:
        raise program.not_modelled(f"a launch that reaches more than {_MOST_REGIONS} storages")
    if not program.current.is_dry:
        unfilled.refuse(storage)
    base = (len(_regions) + 1) * _SPACING + _SPACING // 2
    extent = storage.data_ptr(), storage.nbytes()
    same = (each.shadow for each in _regions if (each.storage.data_ptr(), each.storage.nbytes()) == extent)
    _regions.append(_Region(name, storage, base, first, next(same, None) or Shadow(storage.nbytes()), tensor))
    return base + first


def _region_of(pointer: int) -> _Region | None:
    number = (pointer & ~int(WRAPPED)) // _SPACING
    return _regions[number - 1] if 0 < number <= len(_regions) else None


def to_host(pointers: Array) -> Array:
    """Return the addresses that `Tensor.data_ptr` would give."""
    shifts = [0, *((region.storage.data_ptr() - region.base) % (1 << 64) for region in _regions), 0]
    numbers = np.minimum((pointers & ~WRAPPED) // np.uint64(_SPACING), np.uint64(len(shifts) - 1))
    return pointers + np.array(shifts, np.uint64)[numbers.astype(np.intp)]


def from_host(addresses: Array) -> Array:
    """Return pointers for addresses that a kernel got as integers. Those in no device storage stay as they are."""
    pointers = addresses.astype(np.uint64)
    unknown = (pointers > 0) & (pointers < np.uint64(_SPACING))
    candidates = _reachable()
    while unknown.any() and (candidate := next(candidates, None)):
        storage, region = candidate
        offsets = pointers - np.uint64(storage.data_ptr())
        inside = unknown & (offsets < storage.nbytes())
        if inside.any():
            base = region.base if region else add("a tensor reached by its address", storage)
            pointers[inside] = offsets[inside] + np.uint64(base)
            unknown &= ~inside
    return pointers


def _reachable() -> Iterator[tuple[torch.UntypedStorage, _Region | None]]:
    from npu_testkit._sim import memory

    yield from [(region.storage, region) for region in _regions]
    yield from ((memory.storage_of(held), None) for held in usage.live())


def read(pointers: Array, dtype: np.dtype[Any], action: Action = "load") -> Array:
    """Return the elements behind a flat array of pointers."""
    result = np.zeros(pointers.size, dtype)
    for lanes, region, offsets in _checked(pointers, dtype, action):
        if action != "load":
            region.shadow.synchronize(offsets, acquires=True, releases=False)
        region.shadow.note(action, offsets, dtype.itemsize, None, functools.partial(region.element, dtype.itemsize))
        result[lanes] = region.cells(dtype)[offsets]
    return result


def write(pointers: Array, data: Array) -> None:
    bits = data.view(f"u{data.itemsize}")
    for lanes, region, offsets in _checked(pointers, bits.dtype, "store"):
        cells, name = region.cells(bits.dtype), functools.partial(region.element, data.itemsize)
        region.shadow.note("store", offsets, data.itemsize, cells[offsets] != bits[lanes], name)
        cells[offsets] = bits[lanes]


def update(pointers: Array, dtype: np.dtype[Any], change: Callable[[Array, Array], Array], *, is_used: bool) -> Array:
    """Replace each cell by `change(cell, lane)`, and return what the lanes found. Lanes of one cell take turns."""
    found = np.zeros(pointers.size, dtype)
    for chosen, region, offsets in _checked(pointers, dtype, "atomic operation"):
        cells, lanes = region.cells(dtype), np.arange(pointers.size)[chosen]
        region.shadow.synchronize(offsets, acquires=is_used, releases=True)
        name = functools.partial(region.element, dtype.itemsize)
        region.shadow.note("atomic operation", offsets, dtype.itemsize, np.ones(len(offsets), bool), name)
        waiting = np.arange(len(offsets))[:: -1 if switches.current.reverse else 1]
        while waiting.size:
            firsts = np.unique(offsets[waiting], return_index=True)[1]
            now, waiting = waiting[firsts], np.delete(waiting, firsts)
            found[lanes[now]] = before = cells[offsets[now]]
            cells[offsets[now]] = change(before, lanes[now])
    return found


def _checked(pointers: Array, dtype: np.dtype[Any], action: Action) -> list[tuple[Any, _Region, Any]]:
    """Return for each storage its lanes, its region and their offsets, or raise if any lane is outside.

    The offsets of a plain load or store without gaps are a slice, which is much faster.
    """
    if not pointers.size:
        return []
    region = _region_of(int(pointers[0]))
    if program.current.is_dry:  # what was loaded is unknown, so an offset that depends on it may be outside
        if (wrapped := pointers[pointers >= WRAPPED]).size and _region_of(int(wrapped[0])):
            raise program.fault(_describe(int(wrapped[0]), len(wrapped), dtype.itemsize, action))
        if region and "load" not in action:
            unfilled.mark_written(region.storage, f"{region.name} of the Triton kernel {program.current.kernel}")
        return []
    if region:
        first, last, step = int(pointers[0]) - region.base, int(pointers[-1]) - region.base, dtype.itemsize
        is_dense = last - first == (pointers.size - 1) * step and 0 <= first <= last < len(region.cells(dtype))
        if is_dense and action in ("load", "store") and not np.count_nonzero(pointers[1:] - pointers[:-1] != step):
            return [(slice(None), region, slice(first, last + 1, step))]
        offsets = pointers - np.uint64(region.base)
        if int(offsets.max()) < len(region.cells(dtype)):  # unsigned, so an offset before the start is large too
            return [(slice(None), region, offsets.view(np.int64))]
    pointers = from_host(pointers)
    numbers = pointers // np.uint64(_SPACING)
    parts: list[tuple[Any, _Region, Array]] = []
    outside = np.ones(pointers.size, bool)
    for number in np.unique(numbers).tolist():
        if 0 < number <= len(_regions):
            region, lanes = _regions[number - 1], numbers == number
            offsets = pointers[lanes] - np.uint64(region.base)
            outside[lanes] = offsets >= len(region.cells(dtype))
            parts.append((lanes, region, offsets.view(np.int64)))
    if outside.any():
        raise program.fault(_describe(int(pointers[outside][0]), int(outside.sum()), dtype.itemsize, action))
    return parts


def _describe(pointer: int, count: int, itemsize: int, action: str) -> str:
    lanes = f"{count} lanes are" if count > 1 else "1 lane is"
    region = _region_of(pointer)
    if region is None:
        return f"{action} at address {pointer:#x}, which is in no tensor on the device ({lanes} out of bounds)"
    index = ((pointer & ~int(WRAPPED)) - region.base - region.first) // itemsize
    if pointer & int(WRAPPED):
        return (
            f"{action} at index {index} of {region.name}, after the offset overflowed 32 bits and wrapped. "
            "Cast to tl.int64 before the offset is computed, as in `tl.program_id(0).to(tl.int64) * stride`"
        )
    lowest, highest = -(region.first // itemsize), (region.storage.nbytes() - region.first) // itemsize - 1
    holds = f"holds indices {lowest} to {highest}" if highest >= lowest else "is empty"
    return f"{action} out of bounds at index {index} of {region.name}, whose storage {holds} ({lanes} outside)"
