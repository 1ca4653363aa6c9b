"""Which bytes of a storage some work touches. Two streams may work on different parts of one buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

Geometry = tuple[torch.dtype, Sequence[int], Sequence[int], Any]
"""A tensor's dtype, sizes, strides and storage offset."""


@dataclass(eq=False)
class Slices:
    """Some slices of a tensor along one dimension."""

    geometry: Geometry
    dim: int
    indices: Tensor


@dataclass(eq=False)
class Bytes:
    """A flag for each byte from `start` on."""

    start: int
    flags: Tensor


Footprint: TypeAlias = Geometry | Slices | Bytes | None
"""None is the whole storage."""

_ALONG_A_DIM = frozenset(
    "gather index_add index_copy index_fill index_reduce index_select scatter scatter_add scatter_reduce".split()
)
_BY_A_LIST = frozenset({"index", "index_put", "_index_put_impl"})
_CACHES = "key_cache", "value_cache"
INDEXED = _ALONG_A_DIM | _BY_A_LIST | {"embedding"}


def of_stretch(start: int, size: int, storage_size: int) -> Footprint:
    return None if size == storage_size else (torch.uint8, (size,), (1,), start)


def of_cells(flags: Any, first: int, itemsize: int, storage_size: int) -> Footprint:
    """Take a numpy array with a flag for each element from `first` on. Most launches touch one stretch."""
    start, size = first * itemsize, len(flags) * itemsize
    if flags.all():
        return of_stretch(start, size, storage_size)
    return Bytes(start, torch.from_numpy(flags.repeat(itemsize)))


def bytes_needed(geometry: Geometry) -> int:
    dtype, sizes, strides, offset = geometry
    if 0 in sizes:
        return 0
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return int((last + 1) * dtype.itemsize)


def selections(name: str, call: Mapping[str, Any]) -> dict[str, tuple[int, Tensor, int]]:
    """Name the arguments of which a call touches only some slices, each with the dimension and the indices.

    The last number divides the indices: a paged cache is written by slot, and has many slots in each slice.
    """
    if name in _ALONG_A_DIM:
        return {"self": (call["dim"], call["index"], 1)}
    if name in _BY_A_LIST:
        dim, first = next(((dim, each) for dim, each in enumerate(call["indices"]) if each is not None), (0, None))
        return {"self": (dim, first, 1)} if first is not None and first.dtype in (torch.int32, torch.int64) else {}
    if name == "embedding":
        return {"weight": (0, call["indices"], 1)}
    if name == "npu_scatter_nd_update_" and call["indices"].shape[-1:] == (1,):
        return {"self": (0, call["indices"], 1)}
    caches = [each for each in _CACHES if each in call]
    if (table := call.get("block_table", call.get("block_tables"))) is not None:
        return dict.fromkeys(caches or {"key", "value", "key_rope"} & call.keys(), (0, table, 1))
    if caches and (slots := call.get("slot_indices", call.get("slot_mapping"))) is not None and call["key"].numel():
        return dict.fromkeys(
            caches, (0, slots, max(call["key_cache"].shape[1:].numel() // call["key"].shape[1:].numel(), 1))
        )
    return {}


def _span(footprint: Geometry | Slices | Bytes) -> tuple[int, int]:
    if isinstance(footprint, Bytes):
        return footprint.start, footprint.start + len(footprint.flags)
    geometry = footprint.geometry if isinstance(footprint, Slices) else footprint
    return geometry[3] * geometry[0].itemsize, bytes_needed(geometry)


def _flags(footprint: Geometry | Slices | Bytes) -> Tensor:
    if isinstance(footprint, Bytes):
        return footprint.flags
    dtype, sizes, strides, _ = footprint.geometry if isinstance(footprint, Slices) else footprint
    start, stop = _span(footprint)
    flags = torch.zeros(stop - start, dtype=torch.bool, device="cpu")
    sizes = [size if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
    cells = flags.as_strided([*sizes, dtype.itemsize], [*(stride * dtype.itemsize for stride in strides), 1])
    if isinstance(footprint, Slices) and sizes:
        dim = footprint.dim % len(sizes)
        cells.movedim(dim, 0)[footprint.indices.flatten().long().unique() % sizes[dim]] = True
    else:
        cells.fill_(True)
    return flags


def overlap(first: Footprint, second: Footprint) -> bool:
    if first is None or second is None:
        return True
    (first_start, first_stop), (second_start, second_stop) = _span(first), _span(second)
    start, stop = max(first_start, second_start), min(first_stop, second_stop)
    if start >= stop:
        return False
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        ours, theirs = _flags(first)[start - first_start :], _flags(second)[start - second_start :]
        return bool((ours[: stop - start] & theirs[: stop - start]).any())
