"""The memory that a launch can reach. Every access is checked here, before it touches a byte.

A kernel never holds a host address. Each storage gets a range of its own, far from the others, so a pointer still names
its argument after any arithmetic, and one that leaves its storage cannot land in the next.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from npu_testkit._sim import usage
from npu_testkit._sim.ordering import footprints
from npu_testkit._sim.triton import program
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
    _cells: dict[np.dtype[Any], Array] = field(default_factory=dict)
    touched: dict[bool, Array] = field(default_factory=dict)  # a flag for each byte that was written, or was read

    def note(self, offsets: Array, dtype: np.dtype[Any], writes: bool) -> None:
        if writes not in self.touched:
            self.touched[writes] = np.zeros(self.storage.nbytes(), bool)
        flags, word = self.touched[writes], np.dtype(f"V{dtype.itemsize}")
        np.ndarray(max(len(flags) - word.itemsize + 1, 0), word, flags, strides=(1,))[offsets] = b"\1" * word.itemsize

    def cells(self, dtype: np.dtype[Any]) -> Array:
        """Return an array whose element i is the one that starts at byte i."""
        if dtype not in self._cells:
            buffer = bytes_of(self.storage)
            self._cells[dtype] = np.ndarray(max(len(buffer) - dtype.itemsize + 1, 0), dtype, buffer, strides=(1,))
        return self._cells[dtype]


_regions: list[_Region] = []


def clear() -> None:
    _regions.clear()


def note_accesses() -> None:
    """Tell the race detector which bytes the launch has read and written."""
    from npu_testkit._sim import memory, queue  # they need the device, which may start after Triton is imported

    for region in _regions:
        if region.touched and region.storage.device.type == "npu":
            whole = memory.device_view(region.storage, memory.byte_geometry(region.storage.nbytes()))
            for writes, flags in region.touched.items():
                queue.touch(whole, writes, footprints.Bytes.of(flags))


def add(name: str, storage: torch.UntypedStorage, address: int) -> int:
    """Make a storage reachable, and return the pointer for a host address in it."""
    if len(_regions) == _MOST_REGIONS:
        raise program.not_modelled(f"a launch that reaches more than {_MOST_REGIONS} storages")
    base = (len(_regions) + 1) * _SPACING + _SPACING // 2
    _regions.append(_Region(name, storage, base, address - storage.data_ptr() if address else 0))
    return base + _regions[-1].first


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
            base = region.base if region else add("a tensor reached by its address", storage, storage.data_ptr())
            pointers[inside] = offsets[inside] + np.uint64(base)
            unknown &= ~inside
    return pointers


def _reachable() -> Iterator[tuple[torch.UntypedStorage, _Region | None]]:
    from npu_testkit._sim import memory

    yield from [(region.storage, region) for region in _regions]
    yield from ((memory.storage_of(held), None) for held in usage.live())


def read(pointers: Array, dtype: np.dtype[Any], action: str = "load") -> Array:
    """Return the elements behind a flat array of pointers."""
    result = np.empty(pointers.size, dtype)
    for lanes, cells, offsets in _checked(pointers, dtype, action):
        result[lanes] = cells[offsets]
    return result


def write(pointers: Array, data: Array) -> None:
    for lanes, cells, offsets in _checked(pointers, data.dtype, "store"):
        cells[offsets] = data[lanes]


def _checked(pointers: Array, dtype: np.dtype[Any], action: str) -> list[tuple[Any, Array, Array]]:
    """Return for each storage its lanes, its cells and their offsets, or raise if any lane is outside."""
    if not pointers.size:
        return []
    if region := _region_of(int(pointers[0])):
        offsets, cells = pointers - np.uint64(region.base), region.cells(dtype)
        if int(offsets.max()) < len(cells):  # unsigned, so an offset before the start is large too
            region.note(offsets.view(np.int64), dtype, action == "store")
            return [(slice(None), cells, offsets.view(np.int64))]
    pointers = from_host(pointers)
    numbers = pointers // np.uint64(_SPACING)
    parts: list[tuple[Any, Array, Array]] = []
    outside = np.ones(pointers.size, bool)
    for number in np.unique(numbers).tolist():
        if 0 < number <= len(_regions):
            region, lanes = _regions[number - 1], numbers == number
            offsets, cells = pointers[lanes] - np.uint64(region.base), region.cells(dtype)
            outside[lanes] = offsets >= len(cells)
            region.note(offsets[offsets < len(cells)].view(np.int64), dtype, action == "store")
            parts.append((lanes, cells, offsets.view(np.int64)))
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
